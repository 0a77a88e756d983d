//! Known models of card, for commands that run without one. On a node, they only fill
//! in what NVML leaves out or gets wrong.

use serde::Deserialize;

use super::{Model, Profile};
use crate::units::Mib;

#[derive(Deserialize)]
struct ModelEntry {
    key: String,
    name: String,
    compute_capability: (u32, u32),
    memory_mib: u64,
    profiles: Vec<ProfileEntry>,
}

#[derive(Deserialize)]
struct ProfileEntry {
    name: String,
    memory_mib: u64,
    compute_slices: u32,
    sm_count: u32,
    max_instances: u32,
    slots: u32,
    starts: Vec<u32>,
}

/// Each model with its key, such as `a100-80gb`.
pub fn models() -> Vec<(String, Model)> {
    #[expect(
        clippy::expect_used,
        reason = "the table is built in, and a test reads it"
    )]
    let entries: Vec<ModelEntry> =
        serde_json::from_str(include_str!("cards.json")).expect("cards.json is valid");
    let model = |entry: ModelEntry| {
        let profiles = entry.profiles.into_iter().map(|profile| Profile {
            name: Profile::name_from_nvml(&profile.name),
            memory: Mib(profile.memory_mib),
            compute_slices: profile.compute_slices,
            sm_count: profile.sm_count,
            max_instances: profile.max_instances,
            slots: profile.slots,
            starts: profile.starts,
        });
        let memory = Mib(entry.memory_mib);
        let compute_capability = Some(entry.compute_capability.0);
        (
            entry.key,
            Model {
                name: entry.name,
                memory,
                reserved: None,
                compute_capability,
                profiles: profiles.collect(),
            },
        )
    };
    entries.into_iter().map(model).collect()
}

pub fn model(key: &str) -> Option<Model> {
    models()
        .into_iter()
        .find_map(|(known, model)| (known == key).then_some(model))
}

/// The profiles of the model that the driver calls by this name.
pub fn profiles_of(name: &str) -> Vec<Profile> {
    let known = models().into_iter().find(|(_, model)| model.name == name);
    known.map(|(_, model)| model.profiles).unwrap_or_default()
}

/// NVML is wrong about how many instances of a profile an A30 holds.
pub fn correct_counts(model: &mut Model) {
    if model.name != "NVIDIA A30" {
        return;
    }
    for known in profiles_of(&model.name) {
        for profile in model.profiles.iter_mut().filter(|it| it.name == known.name) {
            profile.max_instances = known.max_instances;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_model_is_read_with_its_full_size_profile() {
        assert_eq!(models().len(), 13);
        let full = |key| Some(model(key)?.full_profile()?.name.clone());
        assert_eq!(full("a100-80gb").as_deref(), Some("7g.80gb"));
        assert_eq!(full("rtx-pro-6000-blackwell").as_deref(), Some("4g.96gb"));
        assert_eq!(full("t4"), None);
        assert!(model("a30").unwrap().profile("1g.6gb.me").is_some());
    }
}
