//! The CDI spec of one device.

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::agent::devices::DeviceId;
use crate::api::names::NVIDIA_VISIBLE_DEVICES;
use crate::nvml::Address;

const KIND: &str = "migfit.io/gpu";
/// The first with `hostPath` on a device node.
const OLDEST_VERSION: &str = "0.5.0";
const NVIDIA_MAJOR: u32 = 195;
const CONTROL_MINOR: u32 = 255;

/// A spec of NVIDIA's toolkit. Its devices go stale with each carve, so only what is common to them is read.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Template {
    cdi_version: String,
    pub kind: String,
    /// The driver's libraries, and the hooks that link them.
    container_edits: Map<String, Value>,
}

/// The kernel's tables of device numbers.
pub struct Kernel {
    /// /proc/devices
    pub majors: String,
    /// /proc/driver/nvidia-caps/mig-minors
    pub capabilities: String,
}

/// As stable as the ID, so that a container that starts after a reboot gets the slice that was carved again.
pub fn device_name(id: &DeviceId) -> String {
    id.to_string().replace(['/', '@'], "_")
}

pub fn qualified_name(id: &DeviceId) -> String {
    format!("{KIND}={}", device_name(id))
}

/// Each node states its numbers: a slice carved from a container has no capability files on the host.
fn node(path: &str, major: u32, minor: u32) -> Value {
    json!({"path": path, "type": "c", "major": major, "minor": minor})
}

impl Kernel {
    fn major(&self, driver: &str) -> Result<u32> {
        let of_line = |line: &str| {
            line.strip_suffix(driver)?
                .strip_suffix(' ')?
                .trim()
                .parse()
                .ok()
        };
        self.majors
            .lines()
            .find_map(of_line)
            .with_context(|| format!("the kernel has not loaded {driver}"))
    }

    fn capability(&self, owner: &str) -> Result<Value> {
        let of_line = |line: &str| {
            line.strip_prefix(owner)?
                .strip_prefix("/access ")?
                .trim()
                .parse()
                .ok()
        };
        let minor = self.capabilities.lines().find_map(of_line);
        let minor = minor.with_context(|| format!("the driver lists no capability for {owner}"))?;
        Ok(node(
            &format!("/dev/nvidia-caps/nvidia-cap{minor}"),
            self.major("nvidia-caps")?,
            minor,
        ))
    }

    fn nodes(&self, Address { minor, instances }: Address) -> Result<Vec<Value>> {
        let unified_memory = self.major("nvidia-uvm")?;
        let mut nodes = vec![
            node("/dev/nvidiactl", NVIDIA_MAJOR, CONTROL_MINOR),
            node("/dev/nvidia-uvm", unified_memory, 0),
            node("/dev/nvidia-uvm-tools", unified_memory, 1),
            node(&format!("/dev/nvidia{minor}"), NVIDIA_MAJOR, minor),
        ];
        if let Some((instance, compute)) = instances {
            nodes.push(self.capability(&format!("gpu{minor}/gi{instance}"))?);
            nodes.push(self.capability(&format!("gpu{minor}/gi{instance}/ci{compute}"))?);
        }
        Ok(nodes)
    }
}

pub fn spec(
    id: &DeviceId,
    address: Address,
    template: &Template,
    kernel: &Kernel,
) -> Result<Value> {
    let mut common = template.container_edits.clone();
    // Any other could be a card or a capability that is not this device's.
    if let Some(Value::Array(nodes)) = common.get_mut("deviceNodes") {
        nodes.retain(|node| node["path"] == "/dev/nvidia-modeset");
    }
    // Otherwise NVIDIA's runtime would add every card for an image or a pod that says `all`.
    let env = [format!("{NVIDIA_VISIBLE_DEVICES}=void")];
    let edits = json!({"env": env, "deviceNodes": kernel.nodes(address)?});
    Ok(json!({
        "cdiVersion": template.cdi_version.as_str().max(OLDEST_VERSION),
        "kind": KIND,
        "devices": [{"name": device_name(id), "containerEdits": edits}],
        "containerEdits": common,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn made(instances: Option<(u32, u32)>, majors: &str) -> Result<Value> {
        let common = json!({"mounts": [{"hostPath": "/lib/libcuda.so"}], "deviceNodes": [{"path": "/dev/nvidia0"}]});
        let template =
            json!({"cdiVersion": "0.3.0", "kind": "nvidia.com/gpu", "containerEdits": common});
        let capabilities =
            "config 1\ngpu1/gi10/access 228\ngpu1/gi1/ci0/access 148\ngpu1/gi1/access 147\n".into();
        let (id, kernel) = (
            DeviceId::parse("GPU-a/1g.10gb@3").unwrap(),
            Kernel {
                majors: majors.into(),
                capabilities,
            },
        );
        spec(
            &id,
            Address {
                minor: 1,
                instances,
            },
            &serde_json::from_value(template).unwrap(),
            &kernel,
        )
    }

    const MAJORS: &str = "Character devices:\n195 nvidia\n235 nvidia-caps-imex-channels\n236 nvidia-caps\n 99 nvidia-uvm\n";

    #[test]
    fn a_slice_gets_its_own_two_capabilities_and_none_of_the_templates_devices() {
        let spec = made(Some((1, 0)), MAJORS).unwrap();
        let expected = [
            node("/dev/nvidiactl", 195, 255),
            node("/dev/nvidia-uvm", 99, 0),
            node("/dev/nvidia-uvm-tools", 99, 1),
            node("/dev/nvidia1", 195, 1),
            node("/dev/nvidia-caps/nvidia-cap147", 236, 147),
            node("/dev/nvidia-caps/nvidia-cap148", 236, 148),
        ];
        assert_eq!(
            spec["devices"][0]["containerEdits"]["deviceNodes"],
            json!(expected)
        );
        assert_eq!(
            (&spec["devices"][0]["name"], &spec["cdiVersion"]),
            (&json!("GPU-a_1g.10gb_3"), &json!("0.5.0"))
        );
        assert_eq!(
            spec["containerEdits"],
            json!({"mounts": [{"hostPath": "/lib/libcuda.so"}], "deviceNodes": []})
        );
        assert_eq!(
            made(None, MAJORS).unwrap()["devices"][0]["containerEdits"]["deviceNodes"],
            json!(expected[..4])
        );
    }

    #[test]
    fn a_number_that_the_kernel_does_not_give_is_never_guessed() {
        let error = |instances, majors| made(instances, majors).unwrap_err().to_string();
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
