//! What each model of card can be carved into.

use std::sync::LazyLock;

use serde::Deserialize;

#[derive(Deserialize)]
pub struct Model {
    pub key: String,
    pub name: String,
    pub architecture: String,
    pub compute_capability: (i32, i32),
    pub memory_mib: u64,
    pub profiles: Vec<Profile>,
}

#[derive(Deserialize)]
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
    serde_json::from_str(include_str!("../../../src/device/cards.json"))
        .expect("cards.json is valid")
});

impl Model {
    /// The compute instance profile that an NVML constant stands for inside a GPU instance.
    pub fn compute_profile(&self, parent: &Profile, constant: u32) -> Option<ComputeProfile> {
        let slices = *[1, 2, 3, 4, 7, 8, 6, 1].get(constant as usize)?;
        let plain = self.profiles.iter().find(|p| p.compute_slices == slices)?;
        // Where a one-slice instance has extra SMs, only the revised constant reaches them.
        let sm_count = match constant {
            7 if parent.compute_slices == 1 && parent.sm_count > plain.sm_count => parent.sm_count,
            7 => return None,
            _ => plain.sm_count,
        };
        (slices <= parent.compute_slices).then_some(ComputeProfile { slices, sm_count })
    }
}
