//! Which devices a fault has taken out of service, and when they come back.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::agent::device_id::DeviceId;
use crate::api::card_problem::{CardProblem, Problem};
use crate::api::gpu_node::CardStatus;
use crate::device::Slice;
use crate::nvml::{Condition, Fault, FaultCause, NvmlCard};

/// A program's own errors, such as a page fault, which say nothing of the device.
const APPLICATION_XIDS: [u64; 6] = [13, 31, 43, 45, 68, 109];
/// Uncorrectable errors, and rows or pages that are to be replaced.
const MEMORY_XIDS: [u64; 6] = [48, 63, 64, 94, 95, 140];
const OFF_THE_BUS_XID: u64 = 79;
/// Of the causes other than an XID.
const DESCRIPTIONS: [(FaultCause, CardProblem, &str); 5] = [
    (
        FaultCause::Ecc,
        CardProblem::BadMemory,
        "a double-bit ECC error",
    ),
    (
        FaultCause::RemapFailed,
        CardProblem::BadMemory,
        "a failure to remap a row of memory",
    ),
    (FaultCause::Lost, CardProblem::Lost, "falling off the bus"),
    (
        FaultCause::ResetRequired,
        CardProblem::ResetRequired,
        "the driver asked for a reset or a reboot",
    ),
    (
        FaultCause::Hung,
        CardProblem::Hung,
        "a driver call that has not returned",
    ),
];

/// A mark without a slice is of the whole card.
#[derive(Clone, Default)]
pub struct DeviceHealth(BTreeMap<DeviceId, FaultMark>);

#[derive(Clone)]
struct FaultMark {
    problem: Problem,
    at: Instant,
    /// The driver's last word since the fault is that the card is sound. It may fall silent once
    /// the card has slices again.
    is_mended: bool,
}

fn describe(cause: FaultCause) -> Option<Problem> {
    let FaultCause::Xid(xid) = cause else {
        let (_, kind, text) = DESCRIPTIONS.iter().find(|(known, ..)| *known == cause)?;
        return Some(Problem::new(*kind, *text));
    };
    let kind = match xid {
        _ if APPLICATION_XIDS.contains(&xid) => return None,
        _ if MEMORY_XIDS.contains(&xid) => CardProblem::BadMemory,
        OFF_THE_BUS_XID => CardProblem::Lost,
        _ => CardProblem::Xid,
    };
    Some(Problem::new(kind, format!("XID {xid}")))
}

/// An earlier release stored only the text.
fn cause_in(text: &str) -> Option<FaultCause> {
    match text.strip_prefix("XID ") {
        Some(number) => number.parse().ok().map(FaultCause::Xid),
        None => Some(DESCRIPTIONS.iter().find(|(.., known)| *known == text)?.0),
    }
}

/// A mark keeps its worst fault. Among equals, an XID gives more to search for.
fn severity(problem: &Problem) -> (u8, bool) {
    let rank = match problem.cause {
        Some(CardProblem::BadMemory) => 3,
        Some(CardProblem::Lost | CardProblem::ResetRequired) => 2,
        Some(CardProblem::Hung) => 0,
        _ => 1,
    };
    (
        rank,
        matches!(cause_in(&problem.text), Some(FaultCause::Xid(_))),
    )
}

impl FaultMark {
    fn new(problem: Problem, at: Instant) -> Self {
        Self {
            problem,
            at,
            is_mended: false,
        }
    }

    /// No event announces a recovery, so a device comes back once it has been quiet and nothing speaks against it.
    fn is_over(&self, condition: Condition, now: Instant, quiet: Duration) -> bool {
        let is_quiet = now.duration_since(self.at) >= quiet;
        match self.problem.cause {
            // The card has just answered.
            Some(CardProblem::Hung) => true,
            Some(CardProblem::BadMemory) => is_quiet && self.is_mended,
            _ => is_quiet && matches!(condition, Condition::Sound | Condition::Unknown),
        }
    }
}

impl DeviceHealth {
    /// The marks of the agent before this one. Their quiet time starts again.
    pub fn as_reported(cards: &[CardStatus], now: Instant) -> Self {
        let mut marks = BTreeMap::new();
        for card in cards {
            for (slice, text) in card.faults() {
                let id = DeviceId {
                    card_uuid: card.uuid.clone(),
                    slice: slice.cloned(),
                };
                let problem = cause_in(text).and_then(describe).unwrap_or(Problem {
                    cause: card.unhealthy_cause,
                    text: text.clone(),
                });
                marks.insert(id, FaultMark::new(problem, now));
            }
        }
        Self(marks)
    }

    pub fn note(&mut self, card: &NvmlCard, fault: Fault, now: Instant) {
        // A slice that is gone may have left its bad memory to another, so that counts for the card.
        let named = card
            .devices
            .iter()
            .find(|device| device.instance_id == fault.instance_id);
        let slice = named.and_then(|device| device.slice.clone());
        self.mark(&card.uuid, slice, fault.cause, now);
    }

    fn mark(&mut self, uuid: &str, slice: Option<Slice>, cause: FaultCause, now: Instant) {
        let Some(mut problem) = describe(cause) else {
            return;
        };
        let id = DeviceId {
            card_uuid: uuid.into(),
            slice,
        };
        if let Some(old) = self.0.remove(&id)
            && severity(&old.problem) > severity(&problem)
        {
            problem = old.problem;
        }
        self.0.insert(id, FaultMark::new(problem, now));
    }

    /// Whether the card or any of its slices is marked.
    pub fn concerns(&self, uuid: &str) -> bool {
        self.0.keys().any(|id| id.card_uuid == uuid)
    }

    /// Takes in what the card has just said of itself. Returns whether any of its devices came back.
    pub fn update(
        &mut self,
        uuid: &str,
        condition: Condition,
        now: Instant,
        quiet: Duration,
    ) -> bool {
        if let Condition::Faulty(cause) = condition {
            self.mark(uuid, None, cause, now);
        }
        let before = self.0.len();
        self.0.retain(|id, mark| {
            if id.card_uuid != uuid {
                return true;
            }
            if condition != Condition::Unknown {
                mark.is_mended = condition == Condition::Sound;
            }
            !mark.is_over(condition, now, quiet)
        });
        self.0.len() < before
    }

    pub fn of_card(&self, uuid: &str) -> Option<Problem> {
        self.of_itself(&DeviceId {
            card_uuid: uuid.into(),
            slice: None,
        })
    }

    pub fn of_device(&self, id: &DeviceId) -> Option<Problem> {
        self.of_itself(id).or_else(|| self.of_card(&id.card_uuid))
    }

    fn of_itself(&self, id: &DeviceId) -> Option<Problem> {
        self.0.get(id).map(|mark| mark.problem.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nvml::{DeviceState, NvmlDevice};
    use crate::units::Mib;

    fn card() -> NvmlCard {
        let device = |start: u32| NvmlDevice {
            slice: format!("1g.10gb@{start}").parse().ok(),
            instance_id: Some(start + 7),
            memory: Mib(0),
            sm_count: None,
            state: DeviceState::HalfMade,
        };
        NvmlCard {
            uuid: "GPU-a".into(),
            devices: vec![device(0), device(1)],
            ..NvmlCard::default()
        }
    }

    fn marked(health: &DeviceHealth) -> Vec<bool> {
        card()
            .devices
            .iter()
            .map(|device| health.of_device(&DeviceId::of(&card(), device)).is_some())
            .collect()
    }

    #[test]
    fn a_fault_marks_the_slice_that_it_names_or_else_the_card() {
        for (instance_id, cause, expected) in [
            (Some(8), FaultCause::Xid(94), [false, true]),
            (Some(7), FaultCause::Ecc, [true, false]),
            (None, FaultCause::Xid(79), [true, true]),
            (Some(3), FaultCause::Xid(48), [true, true]),
            (None, FaultCause::Xid(31), [false, false]),
        ] {
            let mut health = DeviceHealth::default();
            health.note(
                &card(),
                Fault {
                    card: 0,
                    instance_id,
                    cause,
                },
                Instant::now(),
            );
            assert_eq!(marked(&health), expected, "{cause:?}");
        }
    }

    #[test]
    fn a_new_agent_takes_over_the_marks() {
        let devices = serde_json::json!([{"slice": "1g.10gb@0"}, {"slice": "1g.10gb@1", "unhealthy": "XID 94"}]);
        for (of_card, expected) in [(None, [false, true]), (Some("XID 79"), [true, true])] {
            let card =
                serde_json::json!({"uuid": "GPU-a", "unhealthy": of_card, "devices": devices});
            let health =
                DeviceHealth::as_reported(&[serde_json::from_value(card).unwrap()], Instant::now());
            assert_eq!(marked(&health), expected);
        }
    }

    #[test]
    fn a_device_comes_back_once_it_is_quiet_and_bad_memory_only_on_the_drivers_word() {
        use Condition::{RepairPending, Sound, Unknown};
        use FaultCause::{Ecc, Hung, Lost, Xid};
        let (start, quiet) = (Instant::now(), Duration::from_secs(60));
        // The last answer comes after the quiet time, and the others within it.
        let cases: [(&[FaultCause], &[Condition], bool); 11] = [
            (&[Ecc], &[Sound, Sound], true),
            (&[Ecc], &[RepairPending], false),
            (&[Ecc], &[Unknown], false),
            (&[Ecc], &[Sound, Unknown], true),
            (&[Ecc], &[Sound, RepairPending, Unknown], false),
            (&[Xid(95), Xid(119), Lost, Hung], &[Unknown], false),
            (&[Xid(119)], &[Unknown, Unknown], true),
            (&[Xid(119)], &[RepairPending], false),
            (&[Lost], &[Unknown], true),
            (&[Hung], &[RepairPending], true),
            (&[], &[Condition::Faulty(FaultCause::ResetRequired)], false),
        ];
        for (causes, conditions, is_back) in cases {
            let mut health = DeviceHealth::default();
            for cause in causes {
                health.note(&card(), Fault::of_card(0, *cause), start);
            }
            let (last, earlier) = conditions.split_last().unwrap();
            for condition in earlier {
                assert!(!health.update("GPU-a", *condition, start + quiet / 2, quiet));
            }
            health.update("GPU-a", *last, start + quiet, quiet);
            assert_eq!(marked(&health), [!is_back; 2], "{causes:?} {conditions:?}");
        }
    }

    #[test]
    fn every_cause_is_known_again_by_its_text() {
        for cause in DESCRIPTIONS
            .map(|(cause, ..)| cause)
            .into_iter()
            .chain([FaultCause::Xid(95)])
        {
            assert_eq!(cause_in(&describe(cause).unwrap().text), Some(cause));
        }
    }
}
