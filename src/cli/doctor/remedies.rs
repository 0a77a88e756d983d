//! What to do about a driver or a card, whether an agent or this command came upon it.

use super::finding::Finding;
use crate::api::card_problem::CardProblem;
use crate::device::DriverVersion;

/// Earlier releases of R535 list processes in other ways, or not at all.
const OLDEST_DRIVER: DriverVersion = DriverVersion(535, 104);

pub fn for_card(cause: Option<CardProblem>) -> &'static str {
    match cause {
        Some(CardProblem::NoPermission) => {
            "Carving needs root, CAP_SYS_ADMIN and /dev/nvidia-caps/nvidia-cap1. In a container, run privileged."
        }
        Some(CardProblem::NoCdiSpec) => {
            "Under the GPU Operator, turn on cdi.enabled. Otherwise run on the node: nvidia-ctk cdi generate --output=/var/run/cdi/nvidia.yaml. If that finds no device, add --mode=management --vendor=management.nvidia.com"
        }
        Some(CardProblem::MigSwitch) => {
            "Drain the node, stop DCGM and the agent, switch with nvidia-smi -mig, and reset the card or reboot."
        }
        Some(CardProblem::InUse) => {
            "End the process, or restart DCGM, which can hold an idle slice."
        }
        Some(CardProblem::Lost) => {
            "Drain the node and reboot it. If the card is lost again, have its power, cooling and seating checked."
        }
        Some(CardProblem::ResetRequired) => "Drain the node and reboot it, which resets the card.",
        Some(CardProblem::BadMemory) => {
            "Drain the node and reboot it, so that the card remaps the bad rows. If nvidia-smi -q -d ROW_REMAPPER then shows a failure, replace the card."
        }
        Some(CardProblem::Hung) => {
            "It comes back by itself if the driver answers. If not, look for an Xid in the kernel's log, drain the node and reboot it."
        }
        Some(CardProblem::NoProfiles) => {
            "Label the node migfit.io/mig=enable, since this driver lists profiles only with MIG on, or upgrade the driver."
        }
        Some(CardProblem::Xid) => {
            "It comes back by itself after a quiet time. If it does not, drain the node and reboot it, which resets the card."
        }
        Some(CardProblem::Other) | None => "See nvidia-smi and the kernel's log on the node.",
    }
}

/// A version that is no number is given the benefit of the doubt.
pub fn if_too_old(version: &str, machine: &str) -> Option<Finding> {
    (DriverVersion::parse(version)? < OLDEST_DRIVER).then(|| {
        Finding::problem(
            "driver",
            format!("{machine} has driver {version}, which is too old for migfit"),
            format!("Upgrade NVIDIA's driver to {OLDEST_DRIVER} or later."),
        )
    })
}
