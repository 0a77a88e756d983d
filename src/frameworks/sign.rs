//! What a kind of program is known by. The tables of servers, notebooks and the like are lists of these.

use super::Program;
use super::program::has_word;

#[derive(Clone, Copy, Debug)]
pub enum Sign {
    /// A program that the command starts, as [`Invocation::is`](super::Invocation::is) reads it.
    Runs(&'static str),
    /// A whole word in the last part of the image's name, or in its tag.
    Image(&'static str),
    /// The same, in its tag alone.
    Tag(&'static str),
    /// A folder of the image's name, such as `nim` in `nim/meta/llama`.
    Publisher(&'static str),
    /// Here and in the next, `_` and `-` in a flag are the same.
    Flag(&'static str),
    /// The flag's value has this word.
    FlagHas(&'static str, &'static str),
    /// The last word of an argument that is no path, such as `nvenc` in `h264_nvenc`.
    Argument(&'static str),
    /// It is set, and not to nothing.
    Variable(&'static str),
    /// The variable's value has this word, in any case.
    VariableHas(&'static str, &'static str),
}

impl Program {
    pub fn shows(&self, signs: &[Sign]) -> bool {
        signs.iter().any(|sign| self.shows_one(*sign))
    }

    fn shows_one(&self, sign: Sign) -> bool {
        let name_and_tag = || {
            let image = self.image.split('@').next().unwrap_or_default();
            image.rsplit('/').next().unwrap_or_default()
        };
        match sign {
            Sign::Runs(pattern) => self.invocations().iter().any(|run| run.is(pattern)),
            Sign::Image(word) => has_word(name_and_tag(), word),
            Sign::Tag(word) => name_and_tag()
                .split_once(':')
                .is_some_and(|(_, tag)| has_word(tag, word)),
            Sign::Publisher(name) => self.repository().rsplit('/').skip(1).any(|own| own == name),
            Sign::Flag(name) => {
                let mut names = self.words().filter_map(|word| word.split('=').next());
                names.any(|own| is_same_flag(own, name))
            }
            Sign::FlagHas(name, word) => self
                .flag_where(|own| is_same_flag(own, name))
                .is_some_and(|value| has_word(&value, word)),
            Sign::Argument(last) => self.words().any(|word| {
                !word.contains('/')
                    && word.rsplit(|c: char| !c.is_ascii_alphanumeric()).next() == Some(last)
            }),
            Sign::Variable(name) => self.is_set(name) && self.value(name) != Some(""),
            Sign::VariableHas(name, word) => self
                .value(name)
                .is_some_and(|value| has_word(&value.to_ascii_lowercase(), word)),
        }
    }
}

pub fn is_same_flag(a: &str, b: &str) -> bool {
    let dashed = |c: u8| if c == b'_' { b'-' } else { c };
    a.bytes().map(dashed).eq(b.bytes().map(dashed))
}
