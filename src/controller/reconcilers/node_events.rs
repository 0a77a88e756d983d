//! The Events that a GpuNode's status calls for.

use std::collections::BTreeMap;

use crate::api::gpu_node::{CardStatus, GpuNodeStatus, Holder, Role, device_label};
use crate::controller::events::Event;

/// The part of a node's status whose changes are Events.
#[derive(Default)]
pub struct CardStates {
    /// By card UUID: its index, and its layout in words.
    layouts: BTreeMap<String, (u32, String)>,
    /// By the label of the device or card.
    faults: BTreeMap<String, String>,
}

impl CardStates {
    pub fn of(status: &GpuNodeStatus) -> Self {
        let mut states = Self::default();
        for card in &status.cards {
            states
                .layouts
                .insert(card.uuid.clone(), (card.index, layout(card)));
            for (slice, fault) in card.faults() {
                states
                    .faults
                    .insert(device_label(card.index, slice), fault.clone());
            }
        }
        states
    }

    pub fn events_since(&self, before: &Self) -> Vec<Event> {
        let mut events = Vec::new();
        for (uuid, (index, layout)) in &self.layouts {
            if before
                .layouts
                .get(uuid)
                .is_some_and(|(_, old)| old != layout)
            {
                events.push(Event::normal(
                    "Carved",
                    format!("gpu{index} is now {layout}"),
                ));
            }
        }
        for (label, fault) in &self.faults {
            if before.faults.get(label) != Some(fault) {
                let message = format!("{label} takes no new pod, after {fault}");
                events.push(Event::warning("Unhealthy", message));
            }
        }
        for label in before.faults.keys() {
            let card = label
                .split_once('/')
                .map_or(label.as_str(), |(card, _)| card);
            if !self.faults.contains_key(label) && !self.faults.contains_key(card) {
                events.push(Event::normal(
                    "Recovered",
                    format!("{label} is in service again"),
                ));
            }
        }
        events
    }
}

fn layout(card: &CardStatus) -> String {
    let slices: Vec<_> = card
        .devices
        .iter()
        .flat_map(|device| &device.slice)
        .map(ToString::to_string)
        .collect();
    if !card.mig_enabled {
        "whole, with MIG off".into()
    } else if slices.is_empty() {
        "in MIG mode, with no slices".into()
    } else {
        slices.join(" ")
    }
}

/// What keeps migfit from serving the node or one of its cards.
pub fn problems(status: &GpuNodeStatus) -> Vec<Event> {
    let mut events = Vec::new();
    if status.problem.is_some() {
        events.push(Event::warning("DriverRefused", status.message.clone()));
    } else if status.role == Role::Measuring && !status.message.is_empty() {
        let message = format!("migfit only measures: {}", status.message);
        events.push(Event::normal("OnlyMeasuring", message));
    }
    for card in &status.cards {
        if let Some(problem) = &card.problem {
            events.push(Event::warning(
                "DriverRefused",
                format!("gpu{}: {problem}", card.index),
            ));
        }
    }
    events
}

/// Absent for a pod that migfit did not size.
pub fn holding(device: &str, holder: &Holder) -> Option<Event> {
    let decision = holder.decision.as_ref()?;
    let message = format!(
        "{}/{} holds {device}. {decision}",
        holder.namespace, holder.pod
    );
    Some(Event::normal("Holding", message).with_key(&holder.pod_uid))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn only_a_change_of_layout_or_health_is_an_event() {
        let sliced = |fault: Value| json!({"migEnabled": true, "devices": [{"slice": "1g.10gb@0", "unhealthy": fault}]});
        let mut lost = sliced(Value::Null);
        lost["unhealthy"] = json!("XID 79");
        let mut before = CardStates::default();
        for (card, expected) in [
            (json!({}), ""),
            (sliced(Value::Null), "Carved: gpu0 is now 1g.10gb@0"),
            (sliced(Value::Null), ""),
            (
                sliced(json!("XID 94")),
                "Unhealthy: gpu0/1g.10gb@0 takes no new pod, after XID 94",
            ),
            (lost, "Unhealthy: gpu0 takes no new pod, after XID 79"),
            (sliced(Value::Null), "Recovered: gpu0 is in service again"),
        ] {
            let now = CardStates::of(&from_value(json!({"cards": [card]})).unwrap());
            let events = now.events_since(&before);
            let text: Vec<_> = events
                .iter()
                .map(|event| format!("{}: {}", event.reason, event.message))
                .collect();
            assert_eq!(text.join("; "), expected);
            before = now;
        }
    }
}
