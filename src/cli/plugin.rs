//! The command line as kubectl hands it to a plugin.

use std::ffi::OsString;
use std::path::Path;

/// People type these before the command, since kubectl takes them there. They cannot be clap's global
/// flags, as each command has its own formats for -o, and most have no use for the others.
const FLAGS_WITH_VALUES: [&str; 6] = [
    "-n",
    "--namespace",
    "-o",
    "--output",
    "--context",
    "--kubeconfig",
];
const SWITCHES: [&str; 2] = ["-A", "--all-namespaces"];

fn is_called(words: &[OsString], name: &str) -> bool {
    words
        .first()
        .and_then(|program| Path::new(program).file_name())
        .is_some_and(|file| file == name)
}

/// kubectl asks a program of this name what may come next.
pub fn is_completing(words: &[OsString]) -> bool {
    is_called(words, "kubectl_complete-migfit")
}

/// With the program's name as it was typed, for the usage text, and the command before all flags.
pub fn arguments(mut words: Vec<OsString>) -> Vec<OsString> {
    if is_called(&words, "kubectl-migfit") {
        words[0] = "kubectl migfit".into();
    }
    if let Some((_, rest)) = words.split_first_mut() {
        command_first(rest);
    }
    words
}

pub fn command_first(words: &mut [OsString]) {
    let mut index = 0;
    while let Some(word) = words.get(index).map(|word| word.to_string_lossy()) {
        if !word.starts_with('-') {
            return words[..=index].rotate_right(1);
        }
        index += match FLAGS_WITH_VALUES
            .iter()
            .find_map(|flag| word.strip_prefix(flag))
        {
            Some("") => 2,
            Some(_attached_value) => 1,
            None if SWITCHES.contains(&&*word) => 1,
            None => return,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_kubectls_own_flags_are_moved_behind_the_command() {
        for (typed, expected) in [
            (
                "migfit -n status report -o csv",
                "migfit|report|-n|status|-o|csv",
            ),
            (
                "/bin/kubectl-migfit -A --context=a -ojson status b",
                "kubectl migfit|status|-A|--context=a|-ojson|b",
            ),
            (
                "migfit measure -- train -n 3",
                "migfit|measure|--|train|-n|3",
            ),
            ("migfit --version status", "migfit|--version|status"),
            ("migfit -n", "migfit|-n"),
        ] {
            let words = arguments(typed.split(' ').map(OsString::from).collect());
            assert_eq!(words.join("|".as_ref()), expected);
        }
    }
}
