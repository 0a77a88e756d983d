//! The manual's links, and its commands that need no cluster. `tests/cluster/lifecycle.rs` runs the others.

use std::path::Path;

use self::machine::Machine;

#[path = "support/machine.rs"]
mod machine;
#[path = "support/manual.rs"]
mod manual;

#[test]
fn each_command_succeeds_and_prints_what_is_shown() {
    let blocks: Vec<_> = manual::blocks()
        .into_iter()
        .filter(|block| !block.needs_a_cluster())
        .collect();
    assert!(blocks.len() >= 5, "{blocks:?}");
    for block in blocks {
        let machine = Machine::with_cards("a100-80gb,h100-80gb:mig");
        let folder = machine.0.path();
        manual::furnish(folder);
        let script = format!("PATH=$PWD/bin:$PATH HOME=$PWD; exec 2>&1\n{}", block.script);
        let output = machine
            .command("bash".as_ref())
            .args(["-euo", "pipefail", "-c", &script])
            .output()
            .unwrap();
        let printed = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success(), "{}: {printed}", block.place);
        block.check(&printed);
    }
}

fn has_heading(page: &Path, anchor: &str) -> bool {
    let slug = |line: &str| {
        let title = line
            .trim_start_matches(['#', ' '])
            .to_lowercase()
            .replace(' ', "-");
        title.replace(|c: char| !c.is_alphanumeric() && c != '-', "")
    };
    std::fs::read_to_string(page)
        .unwrap()
        .lines()
        .any(|line| line.starts_with('#') && slug(line) == anchor)
}

#[test]
fn each_link_leads_somewhere() {
    for page in manual::pages() {
        let text = std::fs::read_to_string(&page).unwrap();
        let links = text
            .split("](")
            .skip(1)
            .filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.starts_with("http")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() {
                page.clone()
            } else {
                page.with_file_name(file)
            };
            assert!(
                target.exists() && (anchor.is_empty() || has_heading(&target, anchor)),
                "{page:?}: {link}"
            );
        }
    }
}
