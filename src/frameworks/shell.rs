//! Enough of the shell's grammar to find programs and their flags. Quotes are dropped, not obeyed, since a
//! pod's `sh -c` string reaches here without its own.

/// So that many references to a long value cost little.
const LONGEST_EXPANSION: usize = 1 << 20;

/// Fills in `$NAME`, `${NAME}` and Kubernetes' `$(NAME)`, and leaves what it cannot.
pub fn expand<'a>(text: &str, value: impl Fn(&str) -> Option<&'a str>) -> String {
    let reference = |part| {
        let bracketed = |open, close| str::strip_prefix(part, open)?.split_once(close);
        let end = part
            .find(|c: char| !c.is_ascii_alphanumeric() && c != '_')
            .unwrap_or(part.len());
        bracketed('(', ')')
            .or_else(|| bracketed('{', '}'))
            .unwrap_or(part.split_at(end))
    };
    let mut parts = text.split('$');
    let mut expanded = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (name, rest) = reference(part);
        match value(name).filter(|_| expanded.len() < LONGEST_EXPANSION) {
            Some(value) => expanded.extend([value, rest]),
            None => expanded.extend(["$", part]),
        }
    }
    expanded
}

/// The words of each command, without lines of comment. A # further on may be quoted, so it stays.
pub fn commands(script: &str) -> Vec<Vec<String>> {
    let script = script
        .replace("\\\n", " ")
        .replace(">&", ">")
        .replace("&>", ">")
        .replace(['"', '\''], "");
    let mut commands = Vec::new();
    for code in script
        .lines()
        .filter(|line| !line.trim_start().starts_with('#'))
    {
        let words = |command: &str| {
            command
                .split_whitespace()
                .map(String::from)
                .collect::<Vec<_>>()
        };
        commands.extend(
            code.split([';', '|', '&'])
                .map(words)
                .filter(|words| !words.is_empty()),
        );
    }
    commands
}

/// The name of the program that a command runs, past `sh -c`, keywords and assignments.
pub fn program_name(words: &[String]) -> Option<&str> {
    let leads_in = |word: &&str| {
        [
            "sh", "bash", "dash", "env", "exec", "time", "pipefail", "if", "then", "else", "do",
            "!",
        ]
        .contains(word)
            || word.starts_with('-')
    };
    let names = words
        .iter()
        .filter(|word| !word.contains('='))
        .filter_map(|word| word.rsplit('/').next());
    names.into_iter().find(|name| !leads_in(name))
}

/// The last value of `FLAG=value` or `FLAG value`.
pub fn flag(words: &[String], is_it: impl Fn(&str) -> bool) -> Option<&str> {
    words
        .iter()
        .enumerate()
        .rev()
        .find_map(|(index, word)| match word.split_once('=') {
            Some((name, value)) => is_it(name).then_some(value),
            None => words
                .get(index + 1)
                .filter(|_| is_it(word))
                .map(String::as_str),
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_variables_are_filled_in() {
        let value = |name: &str| (name == "A").then_some("1");
        assert_eq!(
            expand("$A/${A}x $(A) $AB $(B) $(A $ é$é", value),
            "1/1x 1 $AB $(B) $(A $ é$é"
        );
    }

    #[test]
    fn a_script_falls_into_its_commands() {
        let script = "/bin/bash -euo pipefail -c cd /w && A=/b python x \\\n --n='2' 2>&1 | tee log\n # python y\nbash z.sh";
        let commands = commands(script);
        let names: Vec<_> = commands
            .iter()
            .filter_map(|words| program_name(words))
            .collect();
        assert_eq!(names, ["cd", "python", "tee", "z.sh"]);
        assert_eq!(flag(&commands[1], |name| name == "--n"), Some("2"));
    }
}
