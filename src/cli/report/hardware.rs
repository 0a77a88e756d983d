//! Which model of card a recorded run had, and what part of it.

use std::collections::HashMap;

use kube::ResourceExt;

use crate::api::device_label::DeviceLabel;
use crate::api::gpu_node::GpuNode;
use crate::api::gpu_workload::RunRecord;
use crate::device::{Model, Profile, SAME_SIZE, catalog};
use crate::units::Mib;

pub struct Hardware {
    /// The cluster's first, then the built-in table's.
    models: Vec<Model>,
    /// By node and card index.
    model_names: HashMap<(String, u32), String>,
    /// Stands for a whole card that is in neither.
    unknown: Model,
}

/// A run that was seen on a GPU.
pub struct Placed<'a> {
    pub record: &'a RunRecord,
    pub model: &'a Model,
    /// Absent for a full card, with MIG on or off.
    pub slice: Option<&'a Profile>,
    pub devices: usize,
}

impl Hardware {
    pub fn new(gpu_nodes: &[GpuNode]) -> Self {
        let mut models = Vec::new();
        let mut model_names = HashMap::new();
        for gpu_node in gpu_nodes {
            for (card, model) in gpu_node
                .status
                .iter()
                .flat_map(|status| status.cards_with_models())
            {
                model_names.insert((gpu_node.name_any(), card.index), model.name.clone());
                if !models.contains(model) {
                    models.push(model.clone());
                }
            }
        }
        models.extend(catalog::models().into_iter().map(|(_, model)| model));
        let known = models.clone();
        for model in &mut models {
            // The driver lists no profiles for a card with MIG off, which is where most is still to save.
            if model.profiles.is_empty() {
                let twin = known
                    .iter()
                    .find(|other| !other.profiles.is_empty() && is_same_card(model, other));
                model.profiles = twin.map(|twin| twin.profiles.clone()).unwrap_or_default();
            }
        }
        Self {
            models,
            model_names,
            unknown: Model::default(),
        }
    }

    /// Absent if it never reached a GPU, or had a slice of no known card.
    pub fn place<'a>(&'a self, record: &'a RunRecord) -> Option<Placed<'a>> {
        let labels = record.slice.as_ref()?;
        let DeviceLabel { card_index, slice } = labels.iter().next()?;
        let capacity = record.run.capacity?;
        // A node may be gone, or hold other cards by now, so its word only decides between cards that could be.
        let name = self.model_names.get(&(record.node.clone(), card_index));
        let with_distance = |model: &'a Model| {
            let (memory, sm_count) = match &slice {
                Some(slice) => model
                    .profile(&slice.profile)
                    .map(|profile| (profile.memory, Some(profile.sm_count)))?,
                None => (model.memory, model.full_profile().map(|full| full.sm_count)),
            };
            let could_be = is_about(memory, capacity)
                && (record.run.sm_count.is_none() || record.run.sm_count == sm_count);
            could_be.then_some((
                model,
                (Some(&model.name) != name, memory.0.abs_diff(capacity.0)),
            ))
        };
        let possible = self.models.iter().filter_map(with_distance);
        let model = possible
            .min_by_key(|(_, distance)| *distance)
            .map(|(model, _)| model);
        let model = model.or(slice.is_none().then_some(&self.unknown))?;
        let slice = slice.and_then(|slice| model.profile(&slice.profile));
        Some(Placed {
            record,
            model,
            slice: less_than_full(model, slice),
            devices: labels.iter().count(),
        })
    }
}

fn is_about(a: Mib, b: Mib) -> bool {
    a.min(b) >= a.max(b).times(SAME_SIZE)
}

/// An "A100 80GB PCIe" is partitioned like an "A100-SXM4-80GB".
fn is_same_card(a: &Model, b: &Model) -> bool {
    let family = |model: &Model| {
        model
            .name
            .split([' ', '-'])
            .find(|word| word.contains(|c: char| c.is_ascii_digit()))
            .map(String::from)
    };
    family(a) == family(b) && is_about(a.memory, b.memory)
}

pub fn less_than_full<'a>(model: &Model, slice: Option<&'a Profile>) -> Option<&'a Profile> {
    slice.filter(|slice| model.full_profile() != Some(slice))
}

/// The larger of its shares of the memory slots and of the compute slices, since either can fill a card.
pub fn share_of_card(model: &Model, slice: Option<&Profile>) -> f64 {
    let share = |part, whole: u32| f64::from(part) / f64::from(whole.max(1));
    slice
        .zip(model.full_profile())
        .map_or(1.0, |(slice, full)| {
            share(slice.slots, full.slots).max(share(slice.compute_slices, full.compute_slices))
        })
}
