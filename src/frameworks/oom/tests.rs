use super::*;

/// Each text of the data file with its heading, less the name of its source.
fn samples() -> impl Iterator<Item = (&'static str, &'static str)> {
    let file = include_str!("../../../tests/data/oom-texts.txt");
    file.split("\n== ").skip(1).map(|sample| {
        let (heading, text) = sample.split_once('\n').unwrap();
        (heading.split_once(": ").unwrap().0, text)
    })
}

#[test]
fn each_runtimes_text_is_read_for_what_it_is() {
    let mut misread = Vec::new();
    for (expected, text) in samples() {
        let found = match find_oom(text).map(|oom| oom.failed_allocation) {
            None => "no".to_owned(),
            Some(None) => "oom".to_owned(),
            Some(Some(size)) => format!("oom {}", size.0),
        };
        if found != expected {
            misread.push(format!("{found}, not {expected}: {text}"));
        }
    }
    assert!(misread.is_empty(), "{}", misread.join("\n"));
}

#[test]
fn each_row_has_a_text() {
    let lines = samples().flat_map(|(_, text)| text.lines());
    let matched: Vec<_> = lines
        .flat_map(|line| PATTERNS.matches(line.as_bytes()))
        .collect();
    let mut rows = TEXTS.iter().enumerate();
    assert_eq!(rows.find(|(row, _)| !matched.contains(row)), None);
}

#[test]
fn a_trial_excuses_only_the_errors_just_before_it() {
    let log = |lines_between| {
        let between = "working\n".repeat(lines_between);
        find_oom(&format!("CUDA out of memory\n{between}Skipping tactic 3"))
    };
    assert_eq!(log(2), None);
    assert_eq!(log(20), Some(Oom::default()));
}
