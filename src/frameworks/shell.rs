//! Splits a shell script into its simple commands. `shlex` reads the quotes, escapes and comments.
//!
//! Keywords, redirections and substitutions stay among the words, for callers to take as doubt.

/// Each ends a command, unless it is quoted. The spaces make it a word of its own for `shlex`.
const SEPARATORS: [(&str, &str); 3] = [(";", " ; "), ("|", " | "), ("&", " & ")];
/// How far the end of a quotation or of a continued line is looked for.
const MOST_LINES_IN_A_COMMAND: usize = 128;

/// The words of each command.
///
/// A script whose quoting cannot be followed, as with a here-document, is read without it. It then
/// starts with a bare `eval`, since it may run anything.
pub fn simple_commands(script: &str) -> Vec<Vec<String>> {
    if !script.contains("<<")
        && let Some(commands) = split(script)
    {
        return commands;
    }
    [vec![vec!["eval".to_owned()]], ignoring_quotes(script)].concat()
}

/// Only whole lines count as comments here, since a # further on may have been quoted.
pub fn ignoring_quotes(script: &str) -> Vec<Vec<String>> {
    let script = script.replace("\\\n", " ").replace(['"', '\'', '\\'], "");
    let code: Vec<_> = script
        .lines()
        .filter(|line| !line.trim_start().starts_with('#'))
        .collect();
    split(&code.join("\n").replace('#', "\\#")).unwrap_or_default()
}

fn split(script: &str) -> Option<Vec<Vec<String>>> {
    // The & of `2>&1` ends nothing.
    let mut script = script.replace(">&", ">").replace("&>", ">");
    for (separator, spaced) in SEPARATORS {
        script = script.replace(separator, spaced);
    }
    let is_separator = |word: &String| SEPARATORS.iter().any(|(separator, _)| word == separator);
    let lines: Vec<_> = script.lines().collect();
    let mut rest = &lines[..];
    let mut commands = Vec::new();
    while !rest.is_empty() {
        let (mut words, line_count) = first_complete_line(rest)?;
        // `shlex` makes an empty word of a backslash that continues a line.
        words.retain(|word| !word.is_empty());
        for command in words.split(is_separator).filter(|words| !words.is_empty()) {
            commands.push(command.iter().map(|word| unspaced(word)).collect());
        }
        rest = &rest[line_count..];
    }
    Some(commands)
}

/// Its words, and how many lines it takes. `shlex` refuses a text that ends in a quotation or a backslash.
fn first_complete_line(lines: &[&str]) -> Option<(Vec<String>, usize)> {
    (1..=lines.len().min(MOST_LINES_IN_A_COMMAND))
        .find_map(|count| Some((shlex::split(&lines[..count].join("\n"))?, count)))
}

fn unspaced(word: &str) -> String {
    let mut word = word.to_owned();
    for (separator, spaced) in SEPARATORS {
        word = word.replace(spaced, separator);
    }
    word
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_script_falls_into_its_commands() {
        let script =
            "cd /w&&A=/b python x \\\n --n='2' 2>&1 | tee log # a; b\n # python y \\\nbash z.sh";
        let expected: [&[&str]; 4] = [
            &["cd", "/w"],
            &["A=/b", "python", "x", "--n=2", "2>1"],
            &["tee", "log"],
            &["bash", "z.sh"],
        ];
        assert_eq!(simple_commands(script), expected);
    }

    #[test]
    fn what_is_quoted_stays_one_word() {
        let script = "echo 'a;b ; c' \";\" \"it's\n# |&\";ls";
        let expected: [&[&str]; 2] = [&["echo", "a;b ; c", ";", "it's\n# |&"], &["ls"]];
        assert_eq!(simple_commands(script), expected);
    }

    #[test]
    fn quoting_that_cannot_be_followed_hides_no_command() {
        for script in ["echo it's\nfit --n 2", "cat <<A\n'\nA\nfit --n 2\necho \\'"] {
            let commands = simple_commands(script);
            assert_eq!(commands[0], ["eval"], "{script}");
            assert!(commands.iter().any(|words| *words == ["fit", "--n", "2"]));
        }
    }
}
