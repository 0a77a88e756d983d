//! The CDI spec of one device.

use anyhow::Result;
use semver::Version;
use serde::Serialize;

use super::vendor_spec::{ContainerEdits, DeviceNode, VendorSpec};
use crate::agent::device_id::DeviceId;
use crate::agent::device_nodes::{CharDevice, KernelTables};
use crate::api::names::NVIDIA_VISIBLE_DEVICES;
use crate::nvml::DeviceNumbers;

const KIND: &str = "migfit.io/gpu";
/// The first with `hostPath` on a device node.
const OLDEST_VERSION: Version = Version::new(0, 5, 0);

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DeviceSpec {
    cdi_version: String,
    kind: &'static str,
    devices: [SpecEntry; 1],
    container_edits: ContainerEdits,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct SpecEntry {
    name: String,
    container_edits: ContainerEdits,
}

pub fn qualified_name(id: &DeviceId) -> String {
    format!("{KIND}={}", id.file_name())
}

/// Each node states its numbers: a slice made from a container has no capability files on the host.
fn node(device: CharDevice) -> DeviceNode {
    DeviceNode {
        path: device.path,
        file_type: Some("c".into()),
        major: Some(device.major),
        minor: Some(device.minor),
        ..DeviceNode::default()
    }
}

impl DeviceSpec {
    pub fn new(
        id: &DeviceId,
        numbers: DeviceNumbers,
        vendor: &VendorSpec,
        kernel: &KernelTables,
    ) -> Result<Self> {
        let mut common = vendor.common.clone();
        // Any other could be a card or a capability that is not this device's.
        if let Some(nodes) = &mut common.device_nodes {
            nodes.retain(|node| node.path == "/dev/nvidia-modeset");
        }
        let own = ContainerEdits {
            // Otherwise NVIDIA's runtime would add every card for an image or a pod that says `all`.
            env: Some(vec![format!("{NVIDIA_VISIBLE_DEVICES}=void")]),
            device_nodes: Some(kernel.nodes(numbers)?.into_iter().map(node).collect()),
            ..ContainerEdits::default()
        };
        Ok(Self {
            cdi_version: vendor.version.clone().max(OLDEST_VERSION).to_string(),
            kind: KIND,
            devices: [SpecEntry {
                name: id.file_name(),
                container_edits: own,
            }],
            container_edits: common,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const MAJORS: &str = "Character devices:\n195 nvidia\n235 nvidia-caps-imex-channels\n236 nvidia-caps\n 99 nvidia-uvm\n";
    const CAPABILITIES: &str =
        "config 1\ngpu1/gi10/access 228\ngpu1/gi1/ci0/access 148\ngpu1/gi1/access 147\n";

    fn made(version: &str, instances: Option<(u32, u32)>, majors: &str) -> Result<Value> {
        let common = json!({"mounts": [{"hostPath": "/lib/libcuda.so"}], "deviceNodes": [{"path": "/dev/nvidia0"}]});
        let vendor = VendorSpec {
            version: version.parse().unwrap(),
            common: serde_json::from_value(common).unwrap(),
        };
        let kernel = KernelTables {
            majors: majors.into(),
            capabilities: CAPABILITIES.into(),
        };
        let id = DeviceId::parse("GPU-a/1g.10gb@3").unwrap();
        let numbers = DeviceNumbers {
            minor: 1,
            instances,
        };
        Ok(json!(DeviceSpec::new(&id, numbers, &vendor, &kernel)?))
    }

    #[test]
    fn a_slice_gets_its_own_two_capabilities_and_none_of_the_vendors_devices() {
        let nodes = [
            ("/dev/nvidiactl", 195, 255),
            ("/dev/nvidia-uvm", 99, 0),
            ("/dev/nvidia-uvm-tools", 99, 1),
            ("/dev/nvidia1", 195, 1),
            ("/dev/nvidia-caps/nvidia-cap147", 236, 147),
            ("/dev/nvidia-caps/nvidia-cap148", 236, 148),
        ]
        .map(|(path, major, minor)| json!({"path": path, "type": "c", "major": major, "minor": minor}));
        let expected = json!({
            "cdiVersion": "0.5.0",
            "kind": "migfit.io/gpu",
            "devices": [{
                "name": "GPU-a_1g.10gb_3",
                "containerEdits": {"env": ["NVIDIA_VISIBLE_DEVICES=void"], "deviceNodes": nodes},
            }],
            "containerEdits": {"mounts": [{"hostPath": "/lib/libcuda.so"}], "deviceNodes": []},
        });
        assert_eq!(made("0.3.0", Some((1, 0)), MAJORS).unwrap(), expected);
        let whole = made("0.3.0", None, MAJORS).unwrap();
        assert_eq!(
            whole["devices"][0]["containerEdits"]["deviceNodes"],
            json!(nodes[..4])
        );
    }

    #[test]
    fn versions_are_compared_as_numbers() {
        assert_eq!(
            made("0.10.0", None, MAJORS).unwrap()["cdiVersion"],
            "0.10.0"
        );
    }

    #[test]
    fn a_number_that_the_kernel_does_not_give_is_never_guessed() {
        let error = |instances, majors| made("0.5.0", instances, majors).unwrap_err().to_string();
        assert_eq!(
            error(Some((10, 0)), MAJORS),
            "the driver lists no capability for gpu1/gi10/ci0"
        );
        assert_eq!(
            error(None, "195 nvidia\n"),
            "the kernel has not loaded nvidia-uvm"
        );
    }
}
