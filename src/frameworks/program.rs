//! What a container's spec tells of the program in it.

use std::collections::BTreeMap;

use super::script_variables::ScriptVariables;
use super::{Argv, Invocation, MountedFiles, SimpleCommand, SpecEnv, SpecValue};

/// They only show their arguments, or search for them.
const PRINTERS: [&str; 3] = ["echo", "printf", "grep"];
/// A webhook has little time, so it reads only so many scripts from files, of so many bytes.
const MOST_SCRIPT_FILES: usize = 8;
const LONGEST_SCRIPT_FILE: usize = 1 << 16;

#[derive(Clone, Debug, Default)]
pub struct Program {
    pub image: String,
    pub argv: Argv,
    pub env: SpecEnv,
    /// These two have only the spec's values filled in, which are sure.
    commands: Vec<SimpleCommand>,
    unquoted_commands: Vec<SimpleCommand>,
    resolved: Resolved,
}

/// The commands as they most likely run: with a script's own variables and defaults filled in.
#[derive(Clone, Debug, Default)]
struct Resolved {
    commands: Vec<SimpleCommand>,
    /// What is not found in `commands` is looked for here: to miss it could cost a run.
    unquoted_commands: Vec<SimpleCommand>,
    invocations: Vec<Invocation>,
    defaults: BTreeMap<String, String>,
}

impl Resolved {
    fn add(&mut self, argv: &Argv, env: &SpecEnv) {
        let [mut own, mut unquoted] = [env, env].map(ScriptVariables::new);
        let commands = argv.resolved_commands(env, &mut own);
        self.invocations
            .extend(commands.iter().flat_map(Invocation::all_in));
        self.commands.extend(commands);
        self.unquoted_commands
            .extend(argv.resolved_unquoted_commands(env, &mut unquoted));
        for (name, default) in own.defaults.into_iter().chain(unquoted.defaults) {
            self.defaults.entry(name).or_insert(default);
        }
    }
}

impl Program {
    pub fn new(image: String, argv: Argv, env: SpecEnv) -> Self {
        let mut resolved = Resolved::default();
        resolved.add(&argv, &env);
        Self {
            commands: argv.simple_commands(&env),
            unquoted_commands: argv.unquoted_commands(&env),
            resolved,
            image,
            argv,
            env,
        }
    }

    /// Takes in the shell scripts that it runs from these files.
    pub fn with_scripts(mut self, files: &MountedFiles) -> Self {
        let mut scripts = Vec::new();
        let mut folder = files.working_dir.clone();
        for run in self.invocations() {
            if run.is("cd") {
                folder.extend(run.arguments.first());
            } else if let Some(bytes) = files.by_path.get(&folder.join(&run.path))
                && bytes.len() <= LONGEST_SCRIPT_FILE
                && let Ok(text) = str::from_utf8(bytes)
                && is_shell_script(&run.path, text)
                && scripts.len() < MOST_SCRIPT_FILES
            {
                let call = ["sh", "-c", "--", text, &run.path].map(String::from);
                scripts.push(Argv([&call[..], &run.arguments].concat()));
            }
        }
        for script in scripts {
            self.resolved.add(&script, &self.env);
        }
        self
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
    pub(super) fn unquoted_commands(&self) -> &[SimpleCommand] {
        &self.unquoted_commands
    }

    /// In the order in which they are written, each wrapper before what it starts.
    pub fn invocations(&self) -> &[Invocation] {
        &self.resolved.invocations
    }

    /// Of its commands, without comments and what it only prints.
    pub(super) fn words(&self) -> impl Iterator<Item = &str> {
        let prints = |command: &&SimpleCommand| {
            command
                .program_name()
                .is_some_and(|name| PRINTERS.contains(&name))
        };
        let commands = self
            .resolved
            .commands
            .iter()
            .filter(move |command| !prints(command));
        commands
            .flat_map(|command| &command.0)
            .flat_map(|word| word.split_whitespace())
    }

    /// What the command gives a variable that has no value, as in `NAME=${NAME:-1}`.
    pub(super) fn default_of(&self, name: &str) -> Option<&str> {
        self.resolved.defaults.get(name).map(String::as_str)
    }

    /// The last value that the command itself gives a variable, as in `NAME=value python train.py`.
    pub fn assigned(&self, name: &str) -> Option<&str> {
        let mut commands = self.resolved.commands.iter().rev();
        let mut unquoted = self.resolved.unquoted_commands.iter().rev();
        commands
            .find_map(|command| command.assigned(name))
            .or_else(|| unquoted.find_map(|command| command.assigned_anywhere(name)))
    }

    /// The value that the program will see. Absent if it is not set, or is hidden.
    pub fn value(&self, name: &str) -> Option<&str> {
        self.assigned(name).or_else(|| match self.env.get(name) {
            Some(value) if value.may_hold_text() => value.known(),
            empty => self.default_of(name).or(empty.and_then(SpecValue::known)),
        })
    }

    pub fn is_set(&self, name: &str) -> bool {
        self.assigned(name).or(self.default_of(name)).is_some() || self.env.contains_key(name)
    }

    pub fn is_hidden(&self, name: &str) -> bool {
        self.assigned(name).is_none() && self.env.get(name) == Some(&SpecValue::Hidden)
    }

    /// The last value of `--flag=value` or `--flag value`.
    pub fn flag(&self, name: &str) -> Option<String> {
        self.flag_where(|word| word == name)
    }

    pub fn flag_where(&self, is_it: impl Fn(&str) -> bool) -> Option<String> {
        let resolved = &self.resolved;
        let mut last_first = resolved
            .unquoted_commands
            .iter()
            .chain(&resolved.commands)
            .rev();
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

fn is_shell_script(path: &str, text: &str) -> bool {
    let first_line = text.lines().next().unwrap_or_default();
    let names_a_shell = ["sh", "bash"]
        .iter()
        .any(|shell| has_word(first_line, shell));
    path.ends_with(".sh") || first_line.starts_with("#!") && names_a_shell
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
