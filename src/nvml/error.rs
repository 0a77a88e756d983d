//! What the driver refused, and why.

use nvml_wrapper::error::NvmlError;

use super::faults::FaultCause;
use crate::api::card_problem::CardProblem;

#[derive(Debug, thiserror::Error)]
#[error("cannot {action}: {}", describe(.cause))]
pub struct DriverError {
    action: String,
    cause: NvmlError,
}

impl DriverError {
    /// Absent unless it blames the card itself.
    pub fn fault(&self) -> Option<FaultCause> {
        match self.cause {
            NvmlError::GpuLost => Some(FaultCause::Lost),
            NvmlError::ResetRequired => Some(FaultCause::ResetRequired),
            _ => None,
        }
    }

    pub fn problem(&self) -> Option<CardProblem> {
        match self.cause {
            NvmlError::NoPermission => Some(CardProblem::NoPermission),
            NvmlError::InUse => Some(CardProblem::InUse),
            NvmlError::GpuLost => Some(CardProblem::Lost),
            NvmlError::ResetRequired => Some(CardProblem::ResetRequired),
            _ => None,
        }
    }
}

fn describe(error: &NvmlError) -> String {
    match error {
        // The wrapper has no name for this code.
        NvmlError::UnexpectedVariant(23) => "the card has no room for it".into(),
        NvmlError::InUse => "it is in use, by a process or by a monitor such as DCGM".into(),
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
