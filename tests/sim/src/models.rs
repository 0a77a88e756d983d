//! What each model of card can be carved into.

use std::sync::LazyLock;

use serde::Deserialize;

#[derive(Clone, Deserialize)]
pub struct Model {
    pub key: String,
    pub name: String,
    pub architecture: String,
    pub compute_capability: (i32, i32),
    pub memory_mib: u64,
    pub profiles: Vec<Profile>,
}

#[derive(Clone, Deserialize)]
pub struct Profile {
    pub name: String,
    pub nvml_constant: u32,
    pub id: u32,
    pub compute_slices: u32,
    pub max_instances: u32,
    pub memory_mib: u64,
    pub sm_count: u32,
    pub starts: Vec<u32>,
    pub slots: u32,
}

pub struct ComputeProfile {
    pub slices: u32,
    pub sm_count: u32,
}

pub static MODELS: LazyLock<Vec<Model>> = LazyLock::new(|| {
    let mut models: Vec<Model> =
        serde_json::from_str(include_str!("../../../src/device/cards.json"))
            .expect("cards.json is valid");
    let h200 = models.iter().find(|model| model.key == "h200-141gb");
    let gh200 = Model {
        key: "gh200".into(),
        name: "NVIDIA GH200 144G HBM3e".into(),
        ..h200.expect("cards.json has the H200").clone()
    };
    let gb10 = Model {
        key: "gb10".into(),
        name: "NVIDIA GB10".into(),
        architecture: "blackwell".into(),
        compute_capability: (12, 1),
        memory_mib: 120 << 10,
        profiles: Vec::new(),
    };
    models.extend([gh200, gb10]);
    models
});

impl Model {
    /// Of an H100's 81559 MiB, CUDA sees 79.2 GiB. The other cards' figures are not known.
    pub fn reserved_mib(&self) -> u64 {
        if self.key == "h100-80gb" { 458 } else { 0 }
    }

    /// The kernel then manages its memory, and keeps the pages of a process that has ended.
    pub fn is_numa_node(&self) -> bool {
        self.key == "gh200"
    }

    /// It has no memory of its own to report.
    pub fn uses_host_memory(&self) -> bool {
        self.key == "gb10"
    }

    /// NVML's counts for an A30 are known to be wrong. The wrong value here is invented.
    pub fn reported_count(&self, count: u32) -> u32 {
        if self.key == "a30" { 1 } else { count }
    }

    /// The compute instance profile that an NVML constant stands for inside a GPU instance.
    pub fn compute_profile(&self, parent: &Profile, constant: u32) -> Option<ComputeProfile> {
        let slices = *[1, 2, 3, 4, 7, 8, 6, 1, 7].get(constant as usize)?;
        let plain = self.profiles.iter().find(|p| p.compute_slices == slices)?;
        // Where a one-slice instance has extra SMs, only the revised constant reaches them.
        let sm_count = match constant {
            7 if parent.compute_slices == 1 && parent.sm_count > plain.sm_count => parent.sm_count,
            7 => return None,
            // 7_SLICE_NVL, as large as 7_SLICE.
            8 if self.key != "b200" => return None,
            _ => plain.sm_count,
        };
        (slices <= parent.compute_slices).then_some(ComputeProfile { slices, sm_count })
    }
}
