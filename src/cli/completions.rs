//! Completions: a script for `migfit`, and answers for `kubectl migfit`.

use std::ffi::OsString;

use anyhow::Result;
use clap::{Arg, Command};
use clap_complete::Shell;

use super::plugin;

#[derive(clap::Args)]
pub struct Args {
    shell: Shell,
}

pub fn run(args: &Args, mut root: Command) -> Result<()> {
    // The library panics where it cannot write, as into a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut root, "migfit", &mut script);
    super::print(&String::from_utf8_lossy(&script))
}

/// What the last word could become, a line each, and then kubectl's code for whether file names would do.
pub fn for_kubectl(mut root: Command, words: &[OsString]) -> String {
    root.build();
    let mut before = words.to_vec();
    let begun = before
        .pop()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned();
    let previous = before
        .last()
        .map(|word| word.to_string_lossy().into_owned())
        .unwrap_or_default();
    plugin::command_first(&mut before);
    let mut choices = match before.first().and_then(|name| root.find_subcommand(name)) {
        Some(command) => within(command, &previous, &begun),
        None => root
            .get_subcommands()
            .map(|command| command.get_name().to_owned())
            .collect(),
    };
    choices.retain(|choice| choice.starts_with(&begun));
    choices.push(if choices.is_empty() { ":0" } else { ":4" }.into());
    choices.join("\n") + "\n"
}

fn within(command: &Command, previous: &str, begun: &str) -> Vec<String> {
    let long = |arg: &Arg| arg.get_long().map(|name| format!("--{name}"));
    if begun.starts_with('-') {
        return command.get_arguments().filter_map(long).collect();
    }
    let is_previous = |arg: &&Arg| {
        let spellings = [
            long(arg),
            arg.get_short().map(|letter| format!("-{letter}")),
        ];
        arg.get_action().takes_values() && spellings.iter().flatten().any(|flag| flag == previous)
    };
    let arg = command
        .get_arguments()
        .find(is_previous)
        .or(command.get_positionals().next());
    arg.into_iter()
        .flat_map(Arg::get_possible_values)
        .map(|value| value.get_name().to_owned())
        .collect()
}
