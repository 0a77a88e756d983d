//! What a container's spec tells of the program in it.

use super::{Env, shell};

#[derive(Clone, Debug, Default)]
pub struct Program {
    pub image: String,
    /// The command and its arguments, joined by spaces, so that shell strings and wrappers read alike.
    pub command: String,
    /// A value that cannot be seen, such as a Secret's, is [`Program::HIDDEN`].
    pub env: Env,
}

impl Program {
    pub const HIDDEN: &str = "<hidden>";

    /// The image's name without registry, tag or digest.
    pub fn repository(&self) -> &str {
        let path = match self.image.split_once('/') {
            Some((host, path)) if host.contains(['.', ':']) => path,
            _ => &self.image,
        };
        path.split([':', '@']).next().unwrap_or(path)
    }

    /// The last value that the command itself gives a variable, as in `NAME=value python train.py`.
    pub fn assigned(&self, name: &str) -> Option<&str> {
        let words = self
            .command
            .split(|c: char| c.is_whitespace() || ";&|()".contains(c));
        let mut values = words.filter_map(|word| {
            word.trim_start_matches(['"', '\''])
                .strip_prefix(name)?
                .strip_prefix('=')
        });
        values
            .next_back()
            .map(|value| value.trim_matches(['"', '\'']))
    }

    /// The value that the program will see, as far as the spec shows.
    pub fn value(&self, name: &str) -> Option<&str> {
        self.assigned(name)
            .or(self.env.get(name).map(String::as_str))
    }

    /// The last value of `--flag=value` or `--flag value`.
    pub fn flag(&self, name: &str) -> Option<String> {
        self.flag_where(|word| word == name)
    }

    pub fn flag_where(&self, is_it: impl Fn(&str) -> bool) -> Option<String> {
        self.commands()
            .iter()
            .rev()
            .find_map(|words| shell::flag(words, &is_it))
            .map(String::from)
    }

    pub fn program_names(&self) -> Vec<String> {
        self.commands()
            .iter()
            .filter_map(|words| shell::program_name(words))
            .map(String::from)
            .collect()
    }

    /// The words of each command in turn, with the variables that the spec shows filled in.
    pub fn commands(&self) -> Vec<Vec<String>> {
        let known = |name: &str| {
            self.env
                .get(name)
                .map(String::as_str)
                .filter(|value| *value != Self::HIDDEN)
        };
        shell::commands(&shell::expand(&self.command, known))
    }

    #[cfg(test)]
    pub fn of(command: &str, env: &[(&str, &str)]) -> Self {
        let env = env
            .iter()
            .map(|(name, value)| (name.to_string(), value.to_string()))
            .collect();
        Self {
            command: command.into(),
            env,
            ..Self::default()
        }
    }

    pub fn mentions(&self, word: &str) -> bool {
        has_word(&self.command, word)
    }
}

pub(super) fn has_word(text: &str, word: &str) -> bool {
    let is_letter = |c: char| c.is_ascii_alphanumeric();
    text.match_indices(word).any(|(at, _)| {
        !text[..at].ends_with(is_letter) && !text[at + word.len()..].starts_with(is_letter)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn assignments_are_found_inside_shell_strings() {
        for (command, expected) in [
            ("bash -c A=0.9 python x", Some("0.9")),
            ("sh -c cd /w;export A=\"0.5\"&&python x", Some("0.5")),
            ("A=1 x\nA='2' y", Some("2")),
            ("env XA=1 AB=2 python --A=3", None),
        ] {
            assert_eq!(
                Program {
                    command: command.into(),
                    ..Program::default()
                }
                .assigned("A"),
                expected,
                "{command}"
            );
        }
    }
}
