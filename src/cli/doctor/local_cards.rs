//! Checks of this machine's cards. None needs root.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use serde_json::json;

use super::finding::Finding;
use super::remedies;
use crate::api::card_problem::CardProblem;
use crate::cli::table::count;
use crate::nvml::{Condition, Driver, DriverError, FaultCause, NvmlMigMode};

const CHECK: &str = "cards";
pub const PATIENCE: Duration = Duration::from_secs(15);

/// For a call that can hang. Its thread does not keep the command from ending.
pub fn in_background<T: Send + 'static>(
    call: impl FnOnce() -> T + Send + 'static,
) -> mpsc::Receiver<T> {
    let (sender, answer) = mpsc::channel();
    std::thread::spawn(move || _ = sender.send(call()));
    answer
}

/// By card.
pub fn check(driver: Driver, card_count: u32) -> Vec<Vec<Finding>> {
    let give_up = Instant::now() + PATIENCE;
    let answers: Vec<_> = (0..card_count)
        .map(|index| in_background(move || check_one(driver, index)))
        .collect();
    let findings = |(index, answer): (usize, mpsc::Receiver<Result<_, DriverError>>)| match answer
        .recv_timeout(give_up.saturating_duration_since(Instant::now()))
    {
        Ok(Ok(findings)) => findings,
        Ok(Err(error)) => vec![refusal(&error)],
        Err(_) => vec![Finding::problem(
            CHECK,
            format!("gpu{index} does not answer"),
            remedies::for_card(Some(CardProblem::Hung)),
        )],
    };
    answers.into_iter().enumerate().map(findings).collect()
}

fn refusal(error: &DriverError) -> Finding {
    let remedy = remedies::for_card(error.problem());
    if error.problem() == Some(CardProblem::NoPermission) {
        Finding::warning(CHECK, error.to_string(), remedy)
    } else {
        Finding::problem(CHECK, error.to_string(), remedy)
    }
}

fn check_one(driver: Driver, index: u32) -> Result<Vec<Finding>, DriverError> {
    let mut findings = vec![mig_mode(driver, index)?];
    match driver.condition(index) {
        Ok(condition) => findings.extend(health(index, condition)),
        // Inside a slice the card itself is closed.
        Err(error) if error.problem() == Some(CardProblem::NoPermission) => {}
        Err(error) => findings.push(refusal(&error)),
    }
    Ok(findings)
}

fn health(index: u32, condition: Condition) -> Option<Finding> {
    let (what, cause) = match condition {
        Condition::Sound | Condition::Unknown => return None,
        Condition::RepairPending => ("waits for a reset to be repaired", CardProblem::BadMemory),
        Condition::Faulty(FaultCause::RemapFailed) => (
            "has bad memory that it could not remap",
            CardProblem::BadMemory,
        ),
        Condition::Faulty(_) => ("needs a reset", CardProblem::ResetRequired),
    };
    let remedy = remedies::for_card(Some(cause));
    Some(Finding::problem(
        CHECK,
        format!("gpu{index} {what}"),
        remedy,
    ))
}

fn mig_mode(driver: Driver, index: u32) -> Result<Finding, DriverError> {
    let (model, mode) = driver.name_and_mig_mode(index)?;
    let devices = driver.usable_devices(index)?;
    let name = format!("gpu{index} ({model})");
    let finding = match mode {
        NvmlMigMode::Unsupported => Finding::ok(
            "mig",
            format!("{name} has no MIG, and can be measured and offered whole"),
        ),
        NvmlMigMode::On | NvmlMigMode::OnUntilReset => Finding::ok(
            "mig",
            format!("{name} has it on, with {}", count(devices.len(), "slice")),
        ),
        NvmlMigMode::Off | NvmlMigMode::OffUntilReset => Finding::warning(
            "mig",
            format!("{name} has it off"),
            format!("For slices, run this while it is idle: nvidia-smi -i {index} -mig 1"),
        ),
    };
    let devices: Vec<_> = devices
        .iter()
        .map(|device| json!({"uuid": device.uuid, "memoryMib": device.memory.0}))
        .collect();
    let mig = (mode != NvmlMigMode::Unsupported).then_some(mode.is_on());
    let card = json!({"index": index, "name": model, "mig": mig, "devices": devices});
    Ok(finding.with("card", card))
}
