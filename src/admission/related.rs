//! Tells which containers are related work, and in which settings they differ.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, Pod};
use kube::ResourceExt;
use serde_json::json;

use super::identity::{fingerprint, launcher_group, quiet_words, work_variables};
use crate::api::admitted::Relation;
use crate::api::names::short_hash;
use crate::cluster::config_maps::ConfigMaps;
use crate::cluster::owner::COMPLETION_INDEX;
use crate::frameworks::{Invocation, Program};
use crate::policy::drives_memory;

/// Each run's record holds its settings. Any beyond these count as one.
const MOST_SETTINGS: usize = 32;

/// Related containers differ only in tag, index, and settings that are not known to drive memory.
pub fn relation(
    pod: &Pod,
    container: &Container,
    program: &Program,
    config_maps: &ConfigMaps,
) -> Relation {
    let mut shared = Vec::new();
    let mut settings = BTreeMap::<String, String>::new();
    let arguments = arguments(&quiet_words(&program.argv)).into_iter();
    for (place, (name, value)) in arguments.chain(work_variables(program)).enumerate() {
        if drives_memory(name, value) {
            shared.push((name, value));
        } else {
            let key = if name.is_empty() {
                place.to_string()
            } else {
                name.to_owned()
            };
            settings.entry(key).or_default().extend([" ", value]);
        }
    }
    let index = pod.annotations().get(COMPLETION_INDEX);
    let own = [("the image", Some(&program.image)), ("the index", index)];
    let own = own
        .into_iter()
        .filter_map(|(name, value)| Some((name.to_owned(), value?.clone())));

    let repository = Program::new(
        program.repository().to_owned(),
        Default::default(),
        Default::default(),
    );
    let surroundings = fingerprint(pod, container, &repository, config_maps);
    let shared = json!([surroundings, programs(program), launcher_group(pod), shared]);
    Relation {
        shared: short_hash(&shared.to_string()),
        settings: hashed(own.chain(settings).collect()),
    }
}

/// Arguments for the image's entry point can stand where a program would, as in `0.01` or `model.lr=0.01`.
fn programs(program: &Program) -> Vec<&str> {
    let is_setting = |word: &str| word.contains('=') || word.parse::<f64>().is_ok();
    let invocations = program.invocations().iter();
    invocations
        .filter(|invocation| !is_setting(&invocation.path))
        .map(Invocation::name)
        .collect()
}

/// As names and values. A positional argument has no name, and a switch has no value.
fn arguments<'a>(words: &[&'a str]) -> Vec<(&'a str, &'a str)> {
    let is_flag = |word: &str| word.starts_with('-') && word.parse::<f64>().is_err();
    let words = words.iter().map(|word| word.trim_matches(['"', '\'', ';']));
    let mut words = words.filter(|word| *word != "\\").peekable();
    let mut arguments = Vec::new();
    while let Some(word) = words.next() {
        arguments.push(match word.split_once('=') {
            Some(pair) => pair,
            None if is_flag(word) => (
                word,
                words
                    .next_if(|next| !is_flag(next) && !next.contains('='))
                    .unwrap_or_default(),
            ),
            None => ("", word),
        });
    }
    arguments
}

/// Four digits tell values apart, and are too few to give away one that is secret.
fn hashed(mut settings: Vec<(String, String)>) -> String {
    if settings.len() > MOST_SETTINGS {
        let rest = settings.split_off(MOST_SETTINGS - 1);
        settings.push(("the rest".into(), json!(rest).to_string()));
    }
    let digits = |text: &str| short_hash(text).chars().take(4).collect::<String>();
    let pair = |(name, value): &(String, String)| format!("{}={}", digits(name), digits(value));
    settings.iter().map(pair).collect::<Vec<_>>().join(" ")
}
