//! A container's command and arguments, and the simple commands that they come to.

use super::script_variables::ScriptVariables;
use super::variables::{Expander, is_all_parameters, is_in_a_name};
use super::{SpecEnv, shell};

const SHELLS: [&str; 6] = ["sh", "bash", "dash", "ash", "ksh", "zsh"];
/// These hand their `-c` argument to a shell, and take a user or a file before it.
const SHELL_STARTERS: [&str; 3] = ["su", "runuser", "flock"];
const LEAD_INS: [&str; 8] = ["env", "exec", "time", "if", "then", "else", "do", "!"];
/// A shell that is started by more shells than this is a program like any other.
const MOST_NESTED_SHELLS: usize = 4;

#[derive(Clone, Debug, Default)]
pub struct Argv(pub Vec<String>);

/// One program with its arguments, without quotes, and with the variables that the spec shows filled in.
#[derive(Clone, Debug)]
pub struct SimpleCommand(pub Vec<String>);

impl Argv {
    /// For searching by a marker. The arguments' bounds are lost.
    pub fn joined(&self) -> String {
        self.0.join(" ")
    }

    /// The joined text, split at spaces. Stored workload names hash these.
    pub fn joined_words(&self) -> impl Iterator<Item = &str> {
        self.0.iter().flat_map(|word| word.split_whitespace())
    }

    /// The commands of the joined text, whatever its quotes say.
    pub(super) fn unquoted_commands(&self, env: &SpecEnv) -> Vec<SimpleCommand> {
        let script = Expander::new(env).for_either(&self.joined());
        let commands = shell::ignoring_quotes(&script);
        commands.into_iter().map(SimpleCommand).collect()
    }

    /// Itself, or else the commands of the script that it gives to a shell.
    pub(super) fn simple_commands(&self, env: &SpecEnv) -> Vec<SimpleCommand> {
        let mut expander = Expander::new(env);
        self.unfolded(env, &mut |words, parameters| {
            expander.for_shell(words, parameters)
        })
    }

    /// As [`Self::simple_commands`], with the script's own variables and defaults filled in too.
    pub(super) fn resolved_commands(
        &self,
        env: &SpecEnv,
        variables: &mut ScriptVariables,
    ) -> Vec<SimpleCommand> {
        self.unfolded(env, &mut |words, parameters| {
            variables.expand(words, parameters)
        })
    }

    /// The same for [`Self::unquoted_commands`].
    pub(super) fn resolved_unquoted_commands(
        &self,
        env: &SpecEnv,
        variables: &mut ScriptVariables,
    ) -> Vec<SimpleCommand> {
        let script = Expander::new(env).for_kubelet(&self.joined());
        let commands = shell::ignoring_quotes(&script).into_iter();
        commands
            .map(|words| SimpleCommand(variables.expand(&words, &[])))
            .collect()
    }

    fn unfolded(&self, env: &SpecEnv, expand: &mut Expand) -> Vec<SimpleCommand> {
        let mut expander = Expander::new(env);
        let mut words: Vec<_> = self
            .0
            .iter()
            .map(|word| expander.for_kubelet(word))
            .collect();
        // No program has such a name, so the image's entry point is a shell.
        match words.first() {
            Some(first) if first == "-c" => words.insert(0, "sh".into()),
            Some(first) if first.contains(char::is_whitespace) && words.len() == 1 => {
                words.splice(0..0, ["sh", "-c", "--"].map(String::from));
            }
            _ => {}
        }
        let mut commands = unfold(words, expand, 0);
        commands.retain(|words| !words.is_empty());
        commands.into_iter().map(SimpleCommand).collect()
    }
}

impl SimpleCommand {
    /// Past keywords and assignments. Absent if there is nothing else.
    pub fn program_name(&self) -> Option<&str> {
        // Flags at the start are the entry point's, and so are their values.
        let has_flags_first = self.0.first()?.starts_with('-');
        self.0
            .iter()
            .skip_while(|word| has_flags_first && *word != "--")
            .filter(|word| assignment(word).is_none() && !word.starts_with('-'))
            .map(|word| file_name(word))
            .find(|name| !LEAD_INS.contains(name))
    }

    pub fn is_bare_shell(&self) -> bool {
        matches!(&self.0[..], [word] if SHELLS.contains(&file_name(word)))
    }

    /// The last value of `FLAG=value` or `FLAG value`.
    pub fn flag(&self, is_it: impl Fn(&str) -> bool) -> Option<&str> {
        for (index, word) in self.0.iter().enumerate().rev() {
            match (word.split_once('='), self.0.get(index + 1)) {
                (Some((name, value)), _) if is_it(name) => return Some(value),
                (None, Some(next)) if is_it(word) => return Some(next),
                _ => {}
            }
        }
        None
    }

    /// The last value of `NAME=value` before the program's name, or after `export`.
    pub fn assigned(&self, name: &str) -> Option<&str> {
        let mut found = None;
        for word in &self.0 {
            match assignment(word) {
                Some((assigned, value)) if assigned == name => found = Some(value),
                Some(_) => {}
                None if word == "export" || LEAD_INS.contains(&word.as_str()) => {}
                None => break,
            }
        }
        found
    }

    /// The last value of `NAME=value`, wherever that stands.
    pub fn assigned_anywhere(&self, name: &str) -> Option<&str> {
        let mut parts = self.0.iter().flat_map(|word| word.split(['(', ')'])).rev();
        parts.find_map(|part| part.strip_prefix(name)?.strip_prefix('='))
    }
}

/// A subshell's brackets stay on its first and last words.
pub(super) fn assignment(word: &str) -> Option<(&str, &str)> {
    let (name, value) = word.trim_start_matches('(').split_once('=')?;
    let value = if value.contains('(') {
        value
    } else {
        value.trim_end_matches(')')
    };
    name.chars().all(is_in_a_name).then_some((name, value))
}

pub(super) fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// `WRAPPER... sh -c SCRIPT ARGUMENTS...`
struct ShellCall<'a> {
    wrapper: &'a [String],
    script: &'a str,
    /// From `$0` on.
    arguments: &'a [String],
}

impl<'a> ShellCall<'a> {
    fn find(words: &'a [String]) -> Option<Self> {
        let is_one_of = |names: &[&str], word: &str| names.contains(&file_name(word));
        let shell = words
            .iter()
            .position(|word| is_one_of(&SHELLS, word) || is_one_of(&SHELL_STARTERS, word))?;
        let mut operands_left = usize::from(is_one_of(&SHELL_STARTERS, &words[shell]));
        let mut has_c = false;
        let mut rest = &words[shell + 1..];
        loop {
            let mut taken = 1;
            match rest.first()?.strip_prefix(['-', '+']) {
                Some("-") if has_c => {
                    rest = &rest[1..];
                    break;
                }
                Some(long) if long.starts_with('-') => {}
                Some(letters) => {
                    has_c |= letters.contains('c');
                    // As in `-euo pipefail`.
                    taken += usize::from(letters.contains(['o', 'O']));
                }
                None if has_c => break,
                // It runs a file or a program, and any -c is that one's.
                None if operands_left == 0 => return None,
                None => operands_left -= 1,
            }
            rest = rest.get(taken..)?;
        }
        let (script, arguments) = rest.split_first()?;
        Some(Self {
            wrapper: &words[..shell],
            script,
            arguments,
        })
    }
}

/// Fills in the words of one command, given the script's parameters.
type Expand<'a> = dyn FnMut(&[String], &[String]) -> Vec<String> + 'a;

fn unfold(words: Vec<String>, expand: &mut Expand, depth: usize) -> Vec<Vec<String>> {
    let Some(call) = ShellCall::find(&words).filter(|_| depth < MOST_NESTED_SHELLS) else {
        return vec![words];
    };
    let script = shell::simple_commands(call.script);
    let parameters = call.arguments.get(1..).unwrap_or_default();
    let mut commands = Vec::new();
    for words in &script {
        let mut words = expand(words, parameters);
        if let [first, script @ ..] = &words[..]
            && first == "eval"
            && !script.is_empty()
        {
            words = vec!["sh".into(), "-c".into(), "--".into(), script.join(" ")];
        }
        commands.extend(unfold(words, expand, depth + 1));
    }
    // The script may still run them in some other way, as through `$0` or `$1`.
    if !script.iter().flatten().any(|word| is_all_parameters(word)) {
        commands.push(call.arguments.to_vec());
    }
    if let Some(first) = commands.first_mut() {
        first.splice(0..0, call.wrapper.iter().cloned());
    }
    commands
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Arguments are written with ~ between them, and commands with a space.
    fn commands(argv: &str) -> String {
        let argv = Argv(argv.split('~').map(String::from).collect());
        let env = SpecEnv::from([("A".into(), "--x 1".into())]);
        let commands = argv.simple_commands(&env);
        let texts: Vec<_> = commands.iter().map(|command| command.0.join("~")).collect();
        texts.join(" ")
    }

    #[test]
    fn only_a_shells_script_is_parsed() {
        for argv in [
            "fit~--note~a; b 'c~$A",
            "python~-c~import a; a.b()",
            "bash~run.sh~-c~a;b",
            "bash~-c",
            "flock~/lock~fit~-c~a;b",
            "runuser~-u~lab~--~fit~-c~a;b",
        ] {
            assert_eq!(commands(argv), argv);
        }
        assert_eq!(commands("fit~$(A)"), "fit~--x 1");
    }

    #[test]
    fn the_script_is_found_behind_wrappers_and_options() {
        for (argv, expected) in [
            ("/bin/bash~-euo~pipefail~-c~a 1; b", "a~1 b"),
            ("bash~--login~-lc~--~a $A", "a~--x~1"),
            ("tini~--~sh~-c~a; b", "tini~--~a b"),
            ("su~-~lab~-c~a; b", "a b"),
            ("sh~-c~a; bash -c 'b 1 | c'", "a b~1 c"),
            ("sh~-c~eval 'a 1; b'", "a~1 b"),
            ("-c~a; b", "a b"),
            ("a 1; b", "a~1 b"),
            ("sh~-c~a; exec \"$@\" 3~name~b~2", "a exec~b~2~3"),
            ("sh~-c~a~b~2", "a b~2"),
        ] {
            assert_eq!(commands(argv), expected, "{argv}");
        }
    }

    #[test]
    fn a_program_is_named_past_keywords_and_assignments() {
        for (words, expected) in [
            ("then env -i A=/b /bin/python x", Some("python")),
            ("bash", Some("bash")),
            ("bash -s echo", Some("bash")),
            ("./a=b.sh echo", Some("a=b.sh")),
            ("A=1", None),
            ("--label cat", None),
            ("-g -- sleep 9", Some("sleep")),
        ] {
            let command = SimpleCommand(words.split(' ').map(String::from).collect());
            assert_eq!(command.program_name(), expected, "{words}");
        }
    }

    #[test]
    fn a_flags_last_value_counts() {
        let command = SimpleCommand(["--n=1", "--n", "2", "--m=3"].map(String::from).into());
        assert_eq!(command.flag(|name| name == "--n"), Some("2"));
    }
}
