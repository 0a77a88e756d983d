//! Whether a card needs mending, as far as the driver will say.

use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper_sys::bindings::field_id::{
    NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, NVML_FI_DEV_REMAPPED_FAILURE,
    NVML_FI_DEV_REMAPPED_PENDING, NVML_FI_DEV_RETIRED_PENDING,
};
use nvml_wrapper_sys::bindings::{
    nvmlDeviceGpuRecoveryAction_s_NVML_GPU_RECOVERY_ACTION_GPU_RESET as GPU_RESET,
    nvmlDeviceGpuRecoveryAction_s_NVML_GPU_RECOVERY_ACTION_NODE_REBOOT as NODE_REBOOT,
    nvmlFieldValue_t,
};

use super::driver::Driver;
use super::error::{DriverError, attempt};
use super::faults::FaultCause;
use super::mig::Handle;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Condition {
    Sound,
    /// It responds, and says no more. A card with slices does so unless the driver has recovery actions.
    Unknown,
    /// It can run work, but bad memory is replaced only at its next reset.
    RepairPending,
    Faulty(FaultCause),
}

/// Each is absent if the driver does not answer, and zero if all is well.
#[derive(Clone, Copy)]
struct Answers {
    recovery_action: Option<u32>,
    repair_pending: Option<u32>,
    remap_failed: Option<u32>,
}

impl Answers {
    fn condition(self) -> Condition {
        match (self.recovery_action, self.repair_pending, self.remap_failed) {
            (_, _, Some(1..)) => Condition::Faulty(FaultCause::RemapFailed),
            (Some(GPU_RESET | NODE_REBOOT), _, _) => Condition::Faulty(FaultCause::ResetRequired),
            (Some(1..), _, _) | (_, Some(1..), _) => Condition::RepairPending,
            (None, None, _) => Condition::Unknown,
            _ => Condition::Sound,
        }
    }
}

impl Driver {
    pub fn condition(self, index: u32) -> Result<Condition, DriverError> {
        attempt(format_args!("check card {index}"), || {
            let card = self.0.device_by_index(index)?;
            // NVML may answer the other questions from what it has stored.
            match card.memory_info() {
                Ok(_) | Err(NvmlError::NotSupported) => {}
                Err(error) => return Err(error),
            }
            let (pending, failed) = answered(remapped_rows(&card))?.unzip();
            let ask = |id| answered(field(&card, id));
            let pending = pending
                .or(ask(NVML_FI_DEV_REMAPPED_PENDING)?)
                // Cards before Ampere retire pages instead.
                .or(ask(NVML_FI_DEV_RETIRED_PENDING)?);
            let answers = Answers {
                recovery_action: ask(NVML_FI_DEV_GET_GPU_RECOVERY_ACTION)?,
                repair_pending: pending,
                remap_failed: failed.or(ask(NVML_FI_DEV_REMAPPED_FAILURE)?),
            };
            Ok(answers.condition())
        })
    }
}

/// Drivers refuse a question in many ways. Only two of them say something of the card.
fn answered<T>(result: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    match result {
        Err(error @ (NvmlError::GpuLost | NvmlError::ResetRequired)) => Err(error),
        other => Ok(other.ok()),
    }
}

/// Whether a remapping is pending, and whether one has failed.
fn remapped_rows(card: &Handle) -> Result<(u32, u32), NvmlError> {
    let [mut corrected, mut uncorrected, mut pending, mut failed] = [0; 4];
    call!(
        card,
        nvmlDeviceGetRemappedRows(
            card.handle(),
            &mut corrected,
            &mut uncorrected,
            &mut pending,
            &mut failed
        )
    )?;
    Ok((pending, failed))
}

fn field(card: &Handle, id: u32) -> Result<u32, NvmlError> {
    // SAFETY: the struct holds only numbers.
    let mut field: nvmlFieldValue_t = unsafe { std::mem::zeroed() };
    field.fieldId = id;
    call!(card, nvmlDeviceGetFieldValues(card.handle(), 1, &mut field))?;
    nvml_try(field.nvmlReturn)?;
    // SAFETY: any bits are a valid integer. These fields are small integers, of whatever width.
    Ok(unsafe { field.value.uiVal })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_worst_answer_counts_and_silence_proves_nothing() {
        let reset = Condition::Faulty(FaultCause::ResetRequired);
        for (recovery_action, repair_pending, remap_failed, expected) in [
            (None, None, None, Condition::Unknown),
            (Some(0), None, None, Condition::Sound),
            (None, Some(0), Some(0), Condition::Sound),
            (Some(0), Some(1), Some(0), Condition::RepairPending),
            (Some(4), None, None, Condition::RepairPending),
            (Some(1), Some(0), Some(0), reset),
            (Some(2), None, None, reset),
            (
                Some(0),
                Some(0),
                Some(1),
                Condition::Faulty(FaultCause::RemapFailed),
            ),
        ] {
            let answers = Answers {
                recovery_action,
                repair_pending,
                remap_failed,
            };
            assert_eq!(answers.condition(), expected);
        }
    }
}
