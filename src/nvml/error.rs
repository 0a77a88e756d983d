//! What the driver refused, and why.

use nvml_wrapper::error::NvmlError;

use crate::api::card_problem::CardProblem;

#[derive(Debug, thiserror::Error)]
#[error("cannot {action}: {}", describe(.cause))]
pub struct DriverError {
    action: String,
    cause: NvmlError,
}

fn describe(error: &NvmlError) -> String {
    match error {
        // The wrapper has no name for this code.
        NvmlError::UnexpectedVariant(23) => "the card has no room for it".into(),
        NvmlError::InUse => format!(
            "it is {}, by a process or by a monitor such as DCGM",
            CardProblem::InUse.words()
        ),
        other => other.to_string(),
    }
}

pub fn attempt<T>(
    action: impl ToString,
    call: impl FnOnce() -> Result<T, NvmlError>,
) -> Result<T, DriverError> {
    call().map_err(|cause| DriverError {
        action: action.to_string(),
        cause,
    })
}
