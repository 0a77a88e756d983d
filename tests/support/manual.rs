//! The commands that the README and docs/ show.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

/// Before a block, with the reason.
const NOT_RUN: &str = "<!-- not run: ";

#[derive(Debug)]
pub struct Block {
    /// The page's name and the heading, as in `install.md: Upgrade`.
    pub place: String,
    pub script: String,
    /// The lines that it is shown to print.
    pub output: Vec<String>,
}

impl Block {
    pub fn needs_a_cluster(&self) -> bool {
        self.script.contains("kubectl ") || self.script.contains("helm ")
    }

    /// A line of `...` stands for any lines.
    pub fn check(&self, printed: &str) {
        let printed: String = printed
            .lines()
            .map(|line| format!("{}\n", line.trim_end()))
            .collect();
        let mut rest = printed.as_str();
        for part in self.output.split(|line| line == "...") {
            let part: String = part.iter().map(|line| format!("{line}\n")).collect();
            rest = rest
                .split_once(&part)
                .unwrap_or_else(|| panic!("{}: not\n{part}but\n{printed}", self.place))
                .1;
        }
    }
}

pub fn pages() -> Vec<PathBuf> {
    let repo = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut pages: Vec<_> = repo
        .join("docs")
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    pages.retain(|page| page.extension().is_some_and(|extension| extension == "md"));
    pages.push(repo.join("README.md"));
    pages.sort();
    pages
}

pub fn blocks() -> Vec<Block> {
    let mut blocks = Vec::new();
    for page in pages() {
        let text = std::fs::read_to_string(&page).unwrap();
        let (mut lines, mut heading, mut before) = (text.lines(), "", "");
        while let Some(line) = lines.next() {
            if let Some(language) = line.strip_prefix("```") {
                let body = lines.by_ref().take_while(|line| *line != "```");
                let (script, output): (Vec<_>, Vec<_>) =
                    body.partition(|line| language == "sh" || line.starts_with("$ "));
                if ["sh", "console"].contains(&language) && !before.starts_with(NOT_RUN) {
                    blocks.push(Block {
                        place: format!("{}: {heading}", page.file_name().unwrap().display()),
                        script: script
                            .iter()
                            .map(|line| format!("{}\n", line.trim_start_matches("$ ")))
                            .collect(),
                        output: output.into_iter().map(String::from).collect(),
                    });
                }
            } else if line.starts_with('#') {
                heading = line.trim_start_matches(['#', ' ']);
            }
            before = line;
        }
    }
    blocks
}

/// Gives the folder the examples, and a `bin` with migfit under both its names.
pub fn furnish(folder: &Path) {
    symlink(
        Path::new(env!("CARGO_MANIFEST_DIR")).join("examples"),
        folder.join("examples"),
    )
    .unwrap();
    std::fs::create_dir(folder.join("bin")).unwrap();
    for name in ["bin/migfit", "bin/kubectl-migfit"] {
        symlink(env!("CARGO_BIN_EXE_migfit"), folder.join(name)).unwrap();
    }
}
