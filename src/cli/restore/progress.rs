//! What restoring a node will change, and what it still waits for.

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use crate::api::gpu_node::{CardStatus, GpuNodeStatus, OriginalLayout, Role, device_label};
use crate::api::names::MIG_LABEL;
use crate::text::one_line;

fn owed(status: &GpuNodeStatus) -> impl Iterator<Item = (&CardStatus, &OriginalLayout)> {
    status
        .cards
        .iter()
        .filter_map(|card| Some((card, card.found.as_ref()?)))
}

pub fn is_migfits(node: &Node, status: Option<&GpuNodeStatus>) -> bool {
    node.labels().contains_key(MIG_LABEL)
        || status.is_some_and(|status| owed(status).next().is_some())
}

fn describe(layout: &OriginalLayout) -> String {
    match &layout.slices[..] {
        _ if !layout.mig_enabled => "MIG off".into(),
        [] => "MIG on with no slice".into(),
        slices => one_line(
            &slices
                .iter()
                .map(ToString::to_string)
                .collect::<Vec<_>>()
                .join(" "),
            200,
        ),
    }
}

pub fn plan(status: Option<&GpuNodeStatus>) -> Vec<String> {
    let changes = status
        .into_iter()
        .flat_map(owed)
        .filter_map(|(card, found)| {
            let slices = card
                .devices
                .iter()
                .filter_map(|device| device.slice.clone())
                .collect();
            let now = OriginalLayout {
                mig_enabled: card.mig_enabled,
                slices,
            };
            (now != *found).then(|| {
                format!(
                    "gpu{} goes from {} to {}",
                    card.index,
                    describe(&now),
                    describe(found)
                )
            })
        });
    changes
        .chain([format!(
            "migfit stops offering its devices, and the label {MIG_LABEL} is removed"
        )])
        .collect()
}

/// Empty once the node is handed back.
pub fn obstacles(status: &GpuNodeStatus) -> Vec<String> {
    if status.role == Role::Serving {
        return vec!["waiting for its agent".into()];
    }
    let of_card = |(card, found): (&CardStatus, &OriginalLayout)| {
        let in_the_way = card.devices.iter().filter(|device| {
            let stays = device
                .slice
                .as_ref()
                .map_or(!found.mig_enabled, |slice| found.slices.contains(slice));
            device.busy && !stays
        });
        let busy = in_the_way.map(|device| {
            let why = match (device.holders.first(), &device.unhealthy) {
                (Some(holder), _) => format!("is held by {}/{}", holder.namespace, holder.pod),
                (None, Some(fault)) => format!("is out of service after {fault}"),
                (None, None) => "is in use".into(),
            };
            format!("{} {why}", device_label(card.index, device.slice.as_ref()))
        });
        let troubles = card.problem.iter().chain(&card.unhealthy);
        let mut lines: Vec<_> = busy
            .chain(troubles.map(|text| format!("gpu{}: {text}", card.index)))
            .collect();
        if lines.is_empty() {
            lines.push(format!("gpu{}: {}", card.index, status.message));
        }
        lines
    };
    owed(status)
        .flat_map(of_card)
        .map(|line| one_line(&line, 400))
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn status(role: &str, found: Value) -> GpuNodeStatus {
        let held = |slice, pod| json!({"slice": slice, "busy": true, "holders": [{"namespace": "lab", "pod": pod}]});
        let devices =
            json!([held("1g.10gb@0", "a"), {"slice": "1g.10gb@1"}, held("3g.40gb@4", "b")]);
        let card = json!({"migEnabled": true, "found": found, "devices": devices});
        serde_json::from_value(json!({"role": role, "cards": [card]})).unwrap()
    }

    #[test]
    fn only_a_busy_slice_that_does_not_belong_is_waited_for() {
        let found = json!({"migEnabled": true, "slices": ["3g.40gb@4"]});
        assert_eq!(
            obstacles(&status("Measuring", found)),
            ["gpu0/1g.10gb@0 is held by lab/a"]
        );
        assert_eq!(
            obstacles(&status("Measuring", json!({"migEnabled": false}))).len(),
            2
        );
        assert!(obstacles(&status("Measuring", Value::Null)).is_empty());
        assert_eq!(
            obstacles(&status("Serving", Value::Null)),
            ["waiting for its agent"]
        );
    }

    #[test]
    fn the_plan_names_each_card_that_changes() {
        let plan = plan(Some(&status("Serving", json!({"migEnabled": false}))));
        assert_eq!(
            plan[0],
            "gpu0 goes from 1g.10gb@0 1g.10gb@1 3g.40gb@4 to MIG off"
        );
    }
}
