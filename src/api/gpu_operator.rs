//! The node labels of NVIDIA's GPU Operator.

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

const DEPLOY_PREFIX: &str = "nvidia.com/gpu.deploy.";
const MIG_CONFIG_STATE: &str = "nvidia.com/mig.config.state";

/// Why the Operator has stopped the driver's clients on a node.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
pub enum Pause {
    #[strum(to_string = "a driver upgrade")]
    DriverUpgrade,
    #[strum(to_string = "a MIG change")]
    MigChange,
}

/// With the label that says so.
pub fn pause(node: &Node) -> Option<(Pause, &str)> {
    let labels = node.labels();
    // A MIG manager that fails leaves its labels paused for good.
    let has_failed = labels
        .get(MIG_CONFIG_STATE)
        .is_some_and(|state| state == "failed");
    let mut deploy = labels
        .iter()
        .filter(|(name, _)| name.starts_with(DEPLOY_PREFIX));
    deploy.find_map(|(name, value)| {
        // The driver manager appends this to a value other than `true`.
        if value.ends_with("paused-for-driver-upgrade") {
            Some((Pause::DriverUpgrade, name.as_str()))
        } else {
            let is_paused = value == "paused-for-mig-change" && !has_failed;
            is_paused.then_some((Pause::MigChange, name.as_str()))
        }
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn any_operands_label_tells_of_a_pause_until_the_mig_manager_has_failed() {
        let (client, dcgm) = ("nvidia.com/gpu.deploy.client", "nvidia.com/gpu.deploy.dcgm");
        let (upgrade, change) = ("paused-for-driver-upgrade", "paused-for-mig-change");
        for (labels, expected) in [
            (json!({client: "true", dcgm: "false", "a": upgrade}), None),
            (json!({client: upgrade}), Some(Pause::DriverUpgrade)),
            (
                json!({dcgm: format!("own_{upgrade}"), MIG_CONFIG_STATE: "failed"}),
                Some(Pause::DriverUpgrade),
            ),
            (
                json!({dcgm: change, MIG_CONFIG_STATE: "pending"}),
                Some(Pause::MigChange),
            ),
            (json!({dcgm: change, MIG_CONFIG_STATE: "failed"}), None),
        ] {
            let node = serde_json::from_value(json!({"metadata": {"labels": labels}})).unwrap();
            assert_eq!(pause(&node).map(|(why, _)| why), expected, "{labels}");
        }
    }
}
