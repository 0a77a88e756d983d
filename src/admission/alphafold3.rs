//! What the webhook does for AlphaFold 3 alone: it counts the input, and estimates a need before any run.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{ConfigMap, Container, Pod};

use super::choice::{Choice, Grant, Question, fit};
use super::mounted::Files;
use super::program::program;
use super::subject::Subject;
use crate::cluster::offers::{Offers, SAME_SIZE};
use crate::cluster::pods;
use crate::frameworks::Framework;
use crate::frameworks::alphafold3::{self, Command, InputPath};
use crate::sizing::{CONTEXT_RESERVE, Run};
use crate::units::Mib;

/// Of a card that has proved too small, where the estimate says less.
const BEYOND_A_FAILURE: f64 = 1.25;

/// The largest of the inputs, if all of them are mounted from ConfigMaps.
pub fn count_tokens(
    pod: &Pod,
    container: &Container,
    command: &Command,
    config_maps: &BTreeMap<String, ConfigMap>,
) -> Result<Option<u64>> {
    let files = Files::of(pod, container, config_maps);
    let absolute =
        |path: &str| Path::new(container.working_dir.as_deref().unwrap_or_default()).join(path);
    let mut largest = None;
    for input in command.inputs().unwrap_or_default() {
        let is_input = |path: &Path| match &input {
            InputPath::File(file) => path == absolute(file),
            InputPath::Folder(folder) => {
                path.parent() == Some(&absolute(folder))
                    && path
                        .extension()
                        .is_some_and(|extension| extension == "json")
                    && files.covers(&absolute(folder))
            }
        };
        let found: Vec<_> = files
            .by_path
            .iter()
            .filter(|(path, _)| is_input(path))
            .collect();
        if found.is_empty() {
            return Ok(None);
        }
        for (path, json) in found {
            let tokens = count_file(path, json, &files.by_path)
                .with_context(|| format!("cannot count {}", path.display()))?;
            largest = largest.max(tokens);
        }
    }
    Ok(largest)
}

/// A packed userCCD is not opened here: a small one can unpack to gigabytes.
fn count_file(path: &Path, json: &[u8], files: &BTreeMap<PathBuf, &[u8]>) -> Result<Option<u64>> {
    let read = |name: &str| {
        let bytes = files
            .get(&path.with_file_name(name))
            .context("it is in no ConfigMap")?;
        String::from_utf8(bytes.to_vec())
            .ok()
            .context("it is packed")
    };
    let jobs = alphafold3::read_jobs(json)?;
    jobs.iter().try_fold(None, |largest, job| {
        Ok(largest.max(Some(alphafold3::count_tokens(job, read)?)))
    })
}

/// Where the buckets cannot be read, the count stands for itself.
pub fn padded(tokens: f64, command: &Command) -> f64 {
    command.buckets().map_or(tokens, |buckets| {
        alphafold3::bucket(tokens.ceil() as u64, &buckets) as f64
    })
}

/// For an input larger than any that has succeeded. Absent where the general rule is the answer.
pub fn choose_unproved(question: &Question, offers: &Offers) -> Option<Choice> {
    let Question { subject, need, .. } = *question;
    let bucket = subject
        .inputs
        .size
        .filter(|_| subject.framework == Some(Framework::Alphafold3))?;
    let covers = |run: &Run| {
        run.outcome.is_success() && !run.unified && run.peak.is_some() && run.size >= Some(bucket)
    };
    if subject.history.runs.iter().any(covers) {
        return None;
    }
    let (estimate, largest) = (alphafold3::estimate(bucket), offers.full_card(None)?.memory);
    let why = format!("that is an estimate for {bucket} padded tokens, which no run has measured");
    if let Some(choice) = spill(subject, offers, estimate, &why) {
        return Some(choice);
    }
    let command = Command::of(&subject.program);
    let may_try = question.will_retry && command.is_typical() && command.buckets().is_some();
    let estimate = estimate.times(1.0 / question.pool_share).max(
        need.floor
            .map_or(Mib(0), |floor| floor.plus(CONTEXT_RESERVE)),
    );
    // A fit to smaller inputs can only raise it: AlphaFold 3 changes its chunking as inputs grow.
    (may_try && need.memory < Some(estimate))
        .then(|| fit(question, offers, estimate.min(largest), why))
}

pub fn spill_beyond(subject: &Subject, offers: &Offers, floor: Mib, why: &str) -> Option<Choice> {
    let estimate = subject
        .inputs
        .size
        .map(alphafold3::estimate)
        .unwrap_or_default();
    spill(
        subject,
        offers,
        estimate.max(floor.times(BEYOND_A_FAILURE)),
        why,
    )
}

pub fn spill(subject: &Subject, offers: &Offers, need: Mib, why: &str) -> Option<Choice> {
    // Cards of one nominal size differ a little, which is no reason to spill.
    let pick = offers
        .full_card(None)
        .filter(|pick| pick.memory < need.times(SAME_SIZE))?;
    (subject.framework == Some(Framework::Alphafold3)
        && alphafold3::may_spill(&subject.program, &subject.history.learned))
    .then(|| Choice {
        grant: Grant::Spill { pick, need },
        why: why.into(),
    })
}

/// The GPU is the pod's from its start, so a search in an init container leaves it idle too.
pub fn holds_gpu_through_search(pod: &Pod, config_maps: &BTreeMap<String, ConfigMap>) -> bool {
    pods::containers(pod)
        .any(|container| Command::of(&program(pod, container, config_maps)).searches())
}
