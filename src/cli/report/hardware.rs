//! Which model of card a run had, and what part of it.

use std::collections::HashMap;

use kube::ResourceExt;

use crate::api::device_label::DeviceLabel;
use crate::api::gpu_node::{GpuNode, Role};
use crate::api::gpu_workload::RunRecord;
use crate::cluster::card_models::{card_models, possible_devices};
use crate::device::{DeviceSize, Model, catalog, is_same_size};
use crate::policy::Candidates;
use crate::units::Mib;

pub struct Hardware {
    /// The cluster's first, then the built-in table's.
    models: Vec<Model>,
    cluster_models: usize,
    /// By node and card index.
    cards: HashMap<(String, u32), Card>,
    /// Stands for a whole card that is in neither.
    unknown: Model,
    /// What the cluster's cards could offer. Absent for a user who may not list GpuNodes.
    pub devices: Option<Candidates>,
}

struct Card {
    model: String,
    /// migfit may create slices on it.
    is_carvable: bool,
}

/// What a run had.
#[derive(Clone, Copy)]
pub struct Device<'a> {
    pub model: &'a Model,
    pub size: DeviceSize,
    pub count: usize,
    /// Its card is known, and is not migfit's to carve.
    pub is_on_fixed_card: bool,
}

impl Hardware {
    pub fn new(gpu_nodes: Option<&[GpuNode]>) -> Self {
        let mut cards = HashMap::new();
        for gpu_node in gpu_nodes.unwrap_or_default() {
            let Some(status) = &gpu_node.status else {
                continue;
            };
            for card in &status.cards {
                let can_be_sliced = card.mig_enabled || card.switchable;
                let known = Card {
                    model: card.model.clone(),
                    is_carvable: status.role == Role::Serving && can_be_sliced,
                };
                cards.insert((gpu_node.name_any(), card.index), known);
            }
        }
        let mut models = card_models(gpu_nodes.unwrap_or_default());
        let cluster_models = models.len();
        models.extend(catalog::models().into_iter().map(|(_, model)| model));
        Self {
            models,
            cluster_models,
            cards,
            unknown: Model::default(),
            devices: gpu_nodes.map(possible_devices),
        }
    }

    /// The cluster's largest card that has MIG.
    pub fn mig_model(&self) -> Option<&Model> {
        let models = self.models[..self.cluster_models].iter();
        models
            .filter(|model| !model.profiles.is_empty())
            .max_by_key(|model| model.memory)
    }

    /// Of the device that a running pod has. Absent if its card is unknown.
    pub fn memory_of(&self, record: &RunRecord) -> Option<Mib> {
        let DeviceLabel { card_index, slice } = record.slice.as_ref()?.iter().next()?;
        let card = self.cards.get(&(record.node.clone(), card_index));
        let mut models = self.models.iter();
        match (card, slice) {
            (None, None) => None,
            // A profile's name all but gives its memory.
            (None, Some(slice)) => Some(models.find_map(|m| m.profile(&slice.profile))?.memory),
            (Some(card), slice) => {
                let model = models.find(|model| model.name == card.model)?;
                match slice {
                    Some(slice) => Some(model.profile(&slice.profile)?.memory),
                    None => Some(model.memory),
                }
            }
        }
    }

    /// Absent if it never reached a GPU, or had a slice of no known card.
    pub fn device_of(&self, record: &RunRecord) -> Option<Device<'_>> {
        let labels = record.slice.as_ref()?;
        let DeviceLabel { card_index, slice } = labels.iter().next()?;
        let capacity = record.run.capacity?;
        let card = self.cards.get(&(record.node.clone(), card_index));
        let mut possible = Vec::new();
        for model in &self.models {
            let (profile, memory) = match slice.as_ref().map(|slice| model.profile(&slice.profile))
            {
                Some(Some(profile)) => (Some(profile), profile.memory),
                Some(None) => continue,
                None => (model.full_profile(), model.memory),
            };
            let own_sms = record.run.sm_count;
            // Another tool may give a slice only the SMs of a profile with less memory.
            let compute_slices = profile.map(|it| it.compute_slices);
            let mut alike =
                (model.profiles.iter()).filter(|it| Some(it.compute_slices) == compute_slices);
            let has_its_sms = own_sms.is_none_or(|own| alike.any(|it| it.sm_count == own));
            if has_its_sms && is_same_size(memory, capacity) {
                // A node may be gone, or hold other cards by now, so its word only decides between
                // cards that could be.
                let is_other = card.is_none_or(|card| card.model != model.name);
                possible.push((model, (is_other, memory.0.abs_diff(capacity.0))));
            }
        }
        let model = match possible.into_iter().min_by_key(|(_, distance)| *distance) {
            Some((model, _)) => model,
            None if slice.is_none() => &self.unknown,
            None => return None,
        };
        let profile = slice.and_then(|slice| model.profile(&slice.profile));
        Some(Device {
            model,
            size: DeviceSize::of(model, profile),
            count: labels.iter().count(),
            is_on_fixed_card: card.is_some_and(|card| !card.is_carvable),
        })
    }
}
