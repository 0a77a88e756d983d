//! What a container's spec tells of the program in it.

use super::{Argv, SimpleCommand, SpecEnv, SpecValue};

#[derive(Clone, Debug, Default)]
pub struct Program {
    pub image: String,
    pub argv: Argv,
    pub env: SpecEnv,
    commands: Vec<SimpleCommand>,
    unquoted_commands: Vec<SimpleCommand>,
}

impl Program {
    pub fn new(image: String, argv: Argv, env: SpecEnv) -> Self {
        Self {
            commands: argv.simple_commands(&env),
            unquoted_commands: argv.unquoted_commands(&env),
            image,
            argv,
            env,
        }
    }

    /// A shell that runs this script.
    #[cfg(any(test, feature = "fuzz"))]
    pub fn of(script: &str, env: &[(&str, &str)]) -> Self {
        let argv = Argv(["sh", "-c", "--", script].map(String::from).into());
        let env = env
            .iter()
            .map(|(name, value)| (name.to_string(), SpecValue::from(*value)));
        Self::new(String::new(), argv, env.collect())
    }

    /// The image's name without registry, tag or digest.
    pub fn repository(&self) -> &str {
        let path = match self.image.split_once('/') {
            Some((host, path)) if host.contains(['.', ':']) => path,
            _ => &self.image,
        };
        path.split([':', '@']).next().unwrap_or(path)
    }

    /// In the order in which they are written.
    pub fn commands(&self) -> &[SimpleCommand] {
        &self.commands
    }

    /// With quoted text taken for commands too, as a wrapper script or a later `$CMD` may run it.
    /// What is not found in [`Self::commands`] is looked for here: to miss it could cost a run.
    pub(super) fn unquoted_commands(&self) -> &[SimpleCommand] {
        &self.unquoted_commands
    }

    /// The last value that the command itself gives a variable, as in `NAME=value python train.py`.
    pub fn assigned(&self, name: &str) -> Option<&str> {
        let mut commands = self.commands.iter().rev();
        let mut unquoted = self.unquoted_commands.iter().rev();
        commands
            .find_map(|command| command.assigned(name))
            .or_else(|| unquoted.find_map(|command| command.assigned_anywhere(name)))
    }

    /// The value that the program will see. Absent if it is not set, or is hidden.
    pub fn value(&self, name: &str) -> Option<&str> {
        self.assigned(name).or_else(|| self.env.get(name)?.known())
    }

    pub fn is_set(&self, name: &str) -> bool {
        self.assigned(name).is_some() || self.env.contains_key(name)
    }

    pub fn is_hidden(&self, name: &str) -> bool {
        self.assigned(name).is_none() && self.env.get(name) == Some(&SpecValue::Hidden)
    }

    /// The last value of `--flag=value` or `--flag value`.
    pub fn flag(&self, name: &str) -> Option<String> {
        self.flag_where(|word| word == name)
    }

    pub fn flag_where(&self, is_it: impl Fn(&str) -> bool) -> Option<String> {
        let mut last_first = self.unquoted_commands.iter().chain(&self.commands).rev();
        last_first.find_map(|command| Some(command.flag(&is_it)?.to_owned()))
    }

    /// Without a bare shell, which only waits for its input.
    pub fn program_names(&self) -> Vec<String> {
        let commands = self
            .commands
            .iter()
            .filter(|command| !command.is_bare_shell());
        commands
            .filter_map(SimpleCommand::program_name)
            .map(String::from)
            .collect()
    }

    /// Anywhere in its arguments, also in a path or a quotation.
    pub fn mentions(&self, word: &str) -> bool {
        has_word(&self.argv.joined(), word)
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
        for (script, expected) in [
            ("A=0.9 python x", Some("0.9")),
            ("cd /w;export A=\"0.5\"&&python x", Some("0.5")),
            ("A=1 x\nA='2' y", Some("2")),
            ("(A='a b' x)", Some("a b")),
            ("A=$B x", Some("0.7")),
            ("env XA=1 AB=2 python --A=3", None),
            ("A=1 x; echo 'set A=2 next' # A=3", Some("1")),
            ("(export A=0.3); x", Some("0.3")),
            ("(cd /w; export A=0.3); x", Some("0.3")),
            ("/entrypoint.sh 'A=0.3 python x'", Some("0.3")),
            ("CMD='env A=0.3 python x'; $CMD", Some("0.3")),
            ("python -c \"os.environ.update(A='0.3')\"", Some("0.3")),
        ] {
            let program = Program::of(script, &[("B", "0.7")]);
            assert_eq!(program.assigned("A"), expected, "{script}");
        }
    }

    #[test]
    fn a_flag_is_found_in_quoted_text_that_may_be_run() {
        for script in [
            "ARGS=\"--nproc_per_node 1 --nnodes 4\"\ntorchrun $ARGS x",
            "CMD='torchrun --nnodes=4 x'; eval $CMD",
            "/entrypoint.sh 'torchrun --nnodes=4 x'",
            "echo 'torchrun --nnodes=4 x' >run.sh; bash run.sh",
            "bash /entry.sh bash -c 'torchrun --nnodes=4 x'",
            "torchrun --nnodes=4 x; echo 'try --nnodes=8 next'",
        ] {
            let found = Program::of(script, &[]).flag("--nnodes");
            assert_eq!(found.as_deref(), Some("4"), "{script}");
        }
    }
}
