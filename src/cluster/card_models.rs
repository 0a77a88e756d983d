//! What the cluster's cards could be carved into, whatever their MIG mode and device plugin today.

use std::collections::BTreeMap;

use crate::api::gpu_node::GpuNode;
use crate::device::{Model, catalog, is_same_size};
use crate::policy::{Candidate, Candidates};

/// Each model once. The driver may list no profiles for a card with MIG off, so such a model takes
/// those of its like, in the cluster or in the built-in table.
pub fn card_models<'a>(gpu_nodes: impl IntoIterator<Item = &'a GpuNode>) -> Vec<Model> {
    let mut models = Vec::<Model>::new();
    for status in gpu_nodes.into_iter().flat_map(|node| &node.status) {
        for (_, model) in status.cards_with_models() {
            if !models.contains(model) {
                models.push(model.clone());
            }
        }
    }
    let mut with_profiles = models.clone();
    with_profiles.extend(catalog::models().into_iter().map(|(_, model)| model));
    with_profiles.retain(|model| !model.profiles.is_empty());
    for model in &mut models {
        if model.profiles.is_empty()
            && let Some(like) = with_profiles.iter().find(|like| is_same_card(model, like))
        {
            model.profiles = like.profiles.clone();
        }
    }
    models
}

/// What advice chooses among: every slice that a card could hold, and each full card under the name
/// that it has now. So it is of use before any node has been handed to migfit.
pub fn possible_devices<'a>(
    gpu_nodes: impl IntoIterator<Item = &'a GpuNode> + Clone,
) -> Candidates {
    let mut counts = BTreeMap::<(&str, bool), usize>::new();
    for gpu_node in gpu_nodes.clone() {
        for card in gpu_node.reported_cards() {
            *counts.entry((&card.model, card.mig_enabled)).or_default() += 1;
        }
    }
    let mut devices = Vec::new();
    for model in card_models(gpu_nodes) {
        let cards = |mig_enabled| counts.get(&(model.name.as_str(), mig_enabled)).copied();
        for profile in &model.profiles {
            let slice = Candidate::slice(&model, profile);
            if slice.full_cards == 0 {
                devices.push(slice);
            } else if let Some(full_cards) = cards(true) {
                devices.push(Candidate {
                    full_cards,
                    ..slice
                });
            }
        }
        if let Some(full_cards) = cards(false) {
            devices.push(Candidate {
                full_cards,
                ..Candidate::whole_card(&model)
            });
        }
    }
    devices.into_iter().collect()
}

/// An "A100 80GB PCIe" is partitioned like an "A100-SXM4-80GB".
fn is_same_card(a: &Model, b: &Model) -> bool {
    fn family(model: &Model) -> Option<&str> {
        let mut words = model.name.split([' ', '-']);
        words.find(|word| word.contains(|c: char| c.is_ascii_digit()))
    }
    family(a) == family(b) && is_same_size(a.memory, b.memory)
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::policy::{self, Limits};
    use crate::sizing::Query;

    fn advice(model: &str, memory: &str, mig_enabled: bool, peak: &str) -> String {
        let status = json!({
            "cards": [{"model": model, "migEnabled": mig_enabled}],
            "models": [{"name": model, "memory": memory}],
        });
        let node = from_value(json!({"metadata": {}, "spec": {}, "status": status})).unwrap();
        let run = json!({"outcome": "Succeeded", "peak": peak, "capacity": memory});
        let advice = policy::advise(
            &[from_value(run).unwrap()],
            Query::plain(None),
            &possible_devices([&node]),
            &Limits::default(),
        );
        advice.unwrap().to_string()
    }

    #[test]
    fn a_card_with_mig_off_is_advised_the_slices_of_its_like_and_is_full_under_its_own_name() {
        let a100 = |mig_enabled, peak| advice("NVIDIA A100 80GB PCIe", "80Gi", mig_enabled, peak);
        assert_eq!(a100(false, "6Gi"), "nvidia.com/mig-1g.10gb");
        assert_eq!(a100(false, "60Gi"), "nvidia.com/gpu");
        assert_eq!(a100(true, "60Gi"), "nvidia.com/mig-7g.80gb");
        // It has an A30's memory, and no MIG.
        let a5000 = advice("NVIDIA RTX A5000", "24564Mi", false, "2Gi");
        assert_eq!(a5000, "nvidia.com/gpu");
    }
}
