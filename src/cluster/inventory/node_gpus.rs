//! What one node's cards can be made into.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Node;

use crate::api::gpu_node::{CardStatus, GpuNodeStatus};
use crate::cluster::pods::{self, Counts};
use crate::device::{Model, Resource};
use crate::planner;
use crate::policy::Candidate;

/// All that a decision can read of a node's GPUs. Busy slices and peaks are not among it.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct NodeGpus {
    cards: Vec<LikeCards>,
    plugin: DevicePlugin,
}

#[derive(PartialEq, Eq, Hash)]
enum DevicePlugin {
    /// It can create any profile.
    Migfit,
    /// It offers only what it advertises now.
    Other { advertised: Counts },
}

#[derive(PartialEq, Eq, Hash)]
struct LikeCards {
    model: Model,
    setup: CardSetup,
    count: usize,
}

#[derive(PartialEq, Eq, Hash)]
struct CardSetup {
    mig_enabled: bool,
    switchable: bool,
    /// Of the slices that exist. Only read beside another plugin.
    profiles: BTreeSet<String>,
}

impl CardSetup {
    fn read(card: &CardStatus, plugin: &DevicePlugin) -> Self {
        let slices = card
            .devices
            .iter()
            .filter_map(|device| device.slice.as_ref());
        Self {
            mig_enabled: card.mig_enabled,
            switchable: card.switchable,
            profiles: match plugin {
                DevicePlugin::Migfit => BTreeSet::new(),
                DevicePlugin::Other { .. } => slices.map(|slice| slice.profile.clone()).collect(),
            },
        }
    }

    fn can_be_whole(&self) -> bool {
        !self.mig_enabled || self.switchable
    }

    fn can_be_sliced(&self) -> bool {
        self.mig_enabled || self.switchable
    }
}

impl NodeGpus {
    pub fn read(node: &Node, status: &GpuNodeStatus) -> Self {
        let plugin = if status.is_served(node) {
            DevicePlugin::Migfit
        } else {
            DevicePlugin::Other {
                advertised: pods::node_gpu_capacity(node),
            }
        };
        let mut cards = Vec::<LikeCards>::new();
        for (card, model) in status.cards_with_models() {
            let setup = CardSetup::read(card, &plugin);
            match cards
                .iter_mut()
                .find(|like| like.model.name == model.name && like.setup == setup)
            {
                Some(like) => like.count += 1,
                None => cards.push(LikeCards {
                    model: model.clone(),
                    setup,
                    count: 1,
                }),
            }
        }
        Self { cards, plugin }
    }

    pub fn is_served(&self) -> bool {
        self.plugin == DevicePlugin::Migfit
    }

    pub fn models(&self) -> impl Iterator<Item = &Model> {
        self.cards.iter().map(|like| &like.model)
    }

    pub fn card_count(&self) -> usize {
        self.cards.iter().map(|like| like.count).sum()
    }

    /// Whether a whole card here can be a V100 or a T4.
    pub fn has_capability_7(&self) -> bool {
        let mut whole = self.cards.iter().filter(|like| like.setup.can_be_whole());
        whole.any(|like| like.model.compute_capability == Some(7))
    }

    pub fn candidates(&self) -> BTreeMap<Resource, Candidate> {
        let mut by_name = BTreeMap::<Resource, Candidate>::new();
        for candidate in self.cards.iter().flat_map(|like| self.candidates_of(like)) {
            match by_name.get_mut(&candidate.resource) {
                Some(known) => known.merge(candidate),
                None => _ = by_name.insert(candidate.resource.clone(), candidate),
            }
        }
        if let DevicePlugin::Other { advertised } = &self.plugin {
            by_name.retain(|resource, _| advertised.contains_key(resource));
        }
        by_name
    }

    fn candidates_of(
        &self,
        LikeCards {
            model,
            setup,
            count,
        }: &LikeCards,
    ) -> Vec<Candidate> {
        let mut candidates = Vec::new();
        if setup.can_be_whole() {
            candidates.push(Candidate::whole_card(model));
        }
        for profile in &model.profiles {
            let can_have = match self.plugin {
                DevicePlugin::Migfit => setup.can_be_sliced(),
                DevicePlugin::Other { .. } => setup.profiles.contains(&profile.name),
            };
            if can_have {
                candidates.push(Candidate::slice(model, profile));
            }
        }
        for candidate in &mut candidates {
            // A card that switches on demand offers both, but a measuring run is no reason to
            // switch it.
            let needs_a_switch = candidate.profile.is_some() != setup.mig_enabled;
            candidate.full_cards *= if needs_a_switch { 0 } else { *count };
        }
        candidates
    }

    /// Whether the node could supply all these devices at once, were it empty.
    pub fn can_hold(&self, counts: &Counts) -> bool {
        if let DevicePlugin::Other { advertised } = &self.plugin {
            return counts
                .iter()
                .all(|(resource, count)| advertised.get(resource).is_some_and(|has| has >= count));
        }
        let cards = self
            .cards
            .iter()
            .flat_map(|like| std::iter::repeat_n(like, like.count));
        let mut cards: Vec<_> = cards.collect();
        // Whole cards come first from those that can be nothing else.
        cards.sort_by_key(|card| (!card.setup.can_be_whole(), card.setup.switchable));
        let wanted_whole = counts
            .get(&Resource::Card)
            .map_or(0, |count| *count as usize);
        let Some((whole, others)) = cards.split_at_checked(wanted_whole) else {
            return false;
        };
        let sliced = others.iter().filter(|card| card.setup.can_be_sliced());
        let models = sliced.map(|card| &card.model);
        whole.iter().all(|card| card.setup.can_be_whole())
            && planner::can_hold(models, &pods::profiles(counts))
    }
}
