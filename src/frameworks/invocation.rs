//! The programs that a command starts. A path or an argument that only holds a name starts nothing.

use super::argv::{assignment, file_name};
use super::{SimpleCommand, shell};

const KEYWORDS: [&str; 9] = [
    "if", "elif", "then", "else", "while", "until", "do", "!", "{",
];

/// Programs that start another: the name with any subcommand, the options that take a value, and
/// how many operands stand before the other program.
const WRAPPERS: &[(&str, &str, usize)] = &[
    (".", "", 0),
    ("bash", "-o", 0),
    ("catatonit", "", 0),
    ("chroot", "", 1),
    ("conda run", "-n -p --name --prefix --cwd", 0),
    ("ddtrace-run", "", 0),
    ("dumb-init", "-r", 0),
    ("env", "-u -C", 0),
    ("exec", "-a", 0),
    ("gosu", "", 1),
    ("mamba run", "-n -p --name --prefix", 0),
    ("micromamba run", "-n -p --name --prefix", 0),
    ("mpirun", "-n -np -x -H --host --hostfile", 0),
    ("newrelic-admin run-program", "", 0),
    ("nice", "-n", 0),
    ("nohup", "", 0),
    ("numactl", "-N -m", 0),
    ("opentelemetry-instrument", "", 0),
    ("pdm run", "", 0),
    ("pipenv run", "", 0),
    ("pixi run", "-e --environment --manifest-path", 0),
    ("poetry run", "", 0),
    ("python", "-W -X", 0),
    ("retry", "", 0),
    ("runuser", "-u", 0),
    ("setsid", "", 0),
    ("sh", "-o", 0),
    ("source", "", 0),
    ("stdbuf", "", 0),
    ("su-exec", "", 1),
    ("sudo", "-u -g", 0),
    ("taskset", "", 1),
    ("time", "", 0),
    ("timeout", "-s -k", 1),
    ("tini", "-p -e", 0),
    (
        "uv run",
        "--with --project --directory --python -p --extra --group",
        0,
    ),
    ("uvx", "--from --with", 0),
    ("vglrun", "-d", 0),
    ("xvfb-run", "-s -n -e -f", 0),
];
const LONGEST_CHAIN: usize = 8;

#[derive(Clone, Debug)]
pub struct Invocation {
    /// As it is written. For `python -m`, the module.
    pub path: String,
    pub arguments: Vec<String>,
}

impl Invocation {
    /// Each wrapper, and then what that starts.
    pub fn all_in(command: &SimpleCommand) -> Vec<Self> {
        let mut found = Vec::new();
        follow(&command.0, LONGEST_CHAIN, &mut found);
        found
    }

    /// Without its folder, and without the version of `python3.12` or `pip3`.
    pub fn name(&self) -> &str {
        let name = file_name(&self.path);
        match name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.') {
            plain @ ("python" | "pip") => plain,
            _ => name,
        }
    }

    /// A name, which may end in `*`, and then words that its arguments must hold, as in `git pull`.
    pub fn is(&self, pattern: &str) -> bool {
        let mut words = pattern.split(' ');
        let name = words.next().unwrap_or_default();
        let is_named = match name.strip_suffix('*') {
            Some(start) => self.name().starts_with(start),
            None => self.name() == name,
        };
        // In `nbconvert --to notebook`, the last word is an option's value.
        let is_value = |at: usize| {
            let flag = self.arguments[..at].last();
            flag.is_some_and(|flag| flag.starts_with("--") && !flag.contains('='))
                && !self.arguments[0].starts_with('-')
        };
        let has = |word: &str| {
            let mut arguments = self.arguments.iter().enumerate();
            arguments.any(|(at, own)| own == word && (word.starts_with('-') || !is_value(at)))
        };
        is_named && words.all(has)
    }

    /// How many of its arguments stand before a program that it starts.
    fn before_the_next(&self) -> Option<usize> {
        let arguments = &self.arguments;
        for &(wrapper, with_values, mut operands) in WRAPPERS {
            let (name, subcommand) = wrapper.split_once(' ').unwrap_or((wrapper, ""));
            let mut at = usize::from(!subcommand.is_empty());
            if name != self.name() || at == 1 && arguments.first()? != subcommand {
                continue;
            }
            loop {
                match arguments.get(at)?.as_str() {
                    "-c" | "-" => return None,
                    flag if flag.starts_with('-') => {
                        at += usize::from(with_values.split(' ').any(|known| known == flag));
                    }
                    _ if operands == 0 => return Some(at),
                    _ => operands -= 1,
                }
                at += 1;
            }
        }
        // An entry point commonly runs its arguments.
        let first = arguments.first()?;
        let is_entry_point = self.path.ends_with(".sh") || self.name().contains("entrypoint");
        let is_path = first.split(' ').next()?.contains('/') && !first.contains("bin/");
        if is_entry_point && !first.starts_with('-') && !is_path {
            return Some(0);
        }
        Some(arguments.iter().position(|word| word == "--")? + 1)
    }
}

fn follow(words: &[String], links_left: usize, found: &mut Vec<Invocation>) {
    let is_lead_in = |word: &String| {
        KEYWORDS.contains(&word.as_str())
            || word == "("
            || word.ends_with("()")
            || assignment(word).is_some()
    };
    let start = words.iter().take_while(|word| is_lead_in(word)).count();
    let Some((path, arguments)) = words[start..].split_first() else {
        return;
    };
    // Flags alone go to the image's entry point.
    if links_left == 0 || path.starts_with('-') {
        return;
    }
    if path.contains(char::is_whitespace) {
        for words in shell::simple_commands(path) {
            follow(&words, links_left - 1, found);
        }
        return;
    }
    // A subshell's brackets stay on its first and last words.
    let bare = |word: &String| word.trim_end_matches(')').to_owned();
    let invocation = Invocation {
        path: bare(path).trim_start_matches('(').to_owned(),
        arguments: arguments.iter().map(bare).collect(),
    };
    let next = invocation.before_the_next();
    found.push(invocation);
    if let Some(at) = next {
        follow(&arguments[at..], links_left - 1, found);
    }
}

#[cfg(test)]
mod tests {
    use crate::frameworks::Program;

    #[test]
    fn programs_are_found_behind_wrappers_and_not_among_arguments() {
        for (script, expected) in [
            ("A=1 /opt/bin/tool /home/other", "tool"),
            ("python3.12 -u -m tool other", "python tool"),
            ("python -c 'tool'", "python"),
            ("sudo -u other timeout 5h tool", "sudo timeout tool"),
            ("conda run --no-capture-output -n other tool", "conda tool"),
            ("conda install other", "conda"),
            ("uv run --with other tool", "uv tool"),
            ("argoexec emissary --loglevel info -- tool", "argoexec tool"),
            ("/start.sh 'cd /w; tool a'", "start.sh cd tool"),
            ("bash fit.sh /data/other", "bash fit.sh"),
            ("if a; then (cd /w; tool); fi", "a cd tool fi"),
            ("RUN='tool a'; exec $RUN", "exec tool"),
            ("start() { ddtrace-run tool; }", "ddtrace-run tool }"),
            ("--mode other", ""),
        ] {
            let program = Program::of(script, &[]);
            let names: Vec<_> = program.invocations().iter().map(|i| i.name()).collect();
            assert_eq!(names.join(" "), expected, "{script}");
        }
    }
}
