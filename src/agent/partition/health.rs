//! Which devices a fault has taken out of service, and when they come back.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::agent::device_id::DeviceId;
use crate::api::gpu_node::CardStatus;
use crate::nvml::{Fault, FaultCause, NvmlCard};

/// A program's own errors, such as a page fault, which say nothing of the device.
const APPLICATION_XIDS: [u64; 6] = [13, 31, 43, 45, 68, 109];

/// A mark without a slice is of the whole card.
#[derive(Clone, Default)]
pub struct DeviceHealth(BTreeMap<DeviceId, FaultMark>);

#[derive(Clone)]
struct FaultMark {
    card_index: u32,
    cause: String,
    at: Instant,
}

impl DeviceHealth {
    /// The marks of the agent before this one. Their quiet time starts again.
    pub fn as_reported(cards: &[CardStatus], now: Instant) -> Self {
        let mut marks = BTreeMap::new();
        for card in cards {
            for (slice, cause) in card.faults() {
                let id = DeviceId {
                    card_uuid: card.uuid.clone(),
                    slice: slice.cloned(),
                };
                let mark = FaultMark {
                    card_index: card.index,
                    cause: cause.clone(),
                    at: now,
                };
                marks.insert(id, mark);
            }
        }
        Self(marks)
    }

    pub fn note(&mut self, card: &NvmlCard, fault: Fault, now: Instant) {
        if matches!(fault.cause, FaultCause::Xid(xid) if APPLICATION_XIDS.contains(&xid)) {
            return;
        }
        // A slice that is gone may have left its bad memory to another, so that counts for the card.
        let named = card
            .devices
            .iter()
            .find(|device| device.instance_id == fault.instance_id);
        let id = DeviceId {
            card_uuid: card.uuid.clone(),
            slice: named.and_then(|device| device.slice.clone()),
        };
        let cause = match fault.cause {
            FaultCause::Xid(xid) => format!("XID {xid}"),
            FaultCause::Ecc => "a double-bit ECC error".into(),
        };
        self.0.insert(
            id,
            FaultMark {
                card_index: card.index,
                cause,
                at: now,
            },
        );
    }

    /// No event announces a recovery, so a device comes back once it has been quiet and its card is sound.
    /// Returns whether any did.
    pub fn recover(
        &mut self,
        now: Instant,
        quiet: Duration,
        is_sound: impl Fn(u32) -> bool,
    ) -> bool {
        let before = self.0.len();
        self.0
            .retain(|_, mark| now.duration_since(mark.at) < quiet || !is_sound(mark.card_index));
        self.0.len() < before
    }

    pub fn of_card(&self, uuid: &str) -> Option<String> {
        self.of_itself(&DeviceId {
            card_uuid: uuid.into(),
            slice: None,
        })
    }

    pub fn of_device(&self, id: &DeviceId) -> Option<String> {
        self.of_itself(id).or_else(|| self.of_card(&id.card_uuid))
    }

    fn of_itself(&self, id: &DeviceId) -> Option<String> {
        self.0.get(id).map(|mark| mark.cause.clone())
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
    fn a_device_comes_back_once_it_is_both_quiet_and_sound() {
        let mut health = DeviceHealth::default();
        let start = Instant::now();
        let quiet = Duration::from_secs(60);
        health.note(
            &card(),
            Fault {
                card: 0,
                instance_id: None,
                cause: FaultCause::Ecc,
            },
            start,
        );
        for (after, is_sound, expected) in [
            (quiet / 2, true, true),
            (quiet, false, true),
            (quiet, true, false),
        ] {
            health.recover(start + after, quiet, |_| is_sound);
            assert_eq!(marked(&health), [expected; 2]);
        }
    }
}
