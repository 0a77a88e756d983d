//! The devices that a pod could be given, on the nodes that it may use.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Node, NodeSelectorRequirement};
use kube::ResourceExt;

use super::fleet::Fleet;
use super::{pods, scheduling::NodeConstraints};
use crate::api::gpu_node::{GpuNode, GpuNodeStatus};
use crate::device::{Profile, Resource};
use crate::planner::{Card, Host};
use crate::sizing::Candidate;
use crate::units::Mib;

/// Cards of one nominal size differ a little, and a full-size slice is a little smaller than its card.
pub const SAME_SIZE: f64 = 0.95;

pub const PRODUCT_LABEL: &str = "nvidia.com/gpu.product";

#[derive(Clone)]
struct Site<'a> {
    node: &'a Node,
    status: &'a GpuNodeStatus,
    served: bool,
    /// How many nodes it stands for.
    count: usize,
    offers: Vec<Offer<'a>>,
}

#[derive(Clone)]
struct Offer<'a> {
    resource: Resource,
    memory: Mib,
    profile: Option<&'a Profile>,
    is_full_card: bool,
    is_capability_7: bool,
}

#[derive(Clone)]
pub struct Offers<'a>(Vec<Site<'a>>);

/// A resource, and the least memory that it must have on the pod's node.
#[derive(Clone, Debug, PartialEq)]
pub struct Pick {
    pub resource: Resource,
    pub memory: Mib,
}

impl From<&Candidate> for Pick {
    fn from(slice: &Candidate) -> Self {
        Self {
            resource: Resource::Slice(slice.profile.clone()),
            memory: slice.memory,
        }
    }
}

impl<'a> Site<'a> {
    /// A node that migfit serves can carve any profile. Another offers only what it advertises now.
    fn new(node: &'a Node, status: &'a GpuNodeStatus) -> Self {
        let (served, advertised) = (status.is_served(node), pods::node_gpu_capacity(node));
        let mut offers = Vec::new();
        for (card, model) in status.cards_with_models() {
            // A card that switches on demand offers both, but a measuring run is no reason to switch it.
            if !card.mig_enabled || card.switchable {
                offers.push(Offer {
                    resource: Resource::Card,
                    memory: model.memory,
                    profile: None,
                    is_full_card: !card.mig_enabled,
                    is_capability_7: model.compute_capability == Some(7),
                });
            }
            let can_have = |profile: &&Profile| match served {
                true => card.mig_enabled || card.switchable,
                false => card
                    .devices
                    .iter()
                    .flat_map(|device| &device.slice)
                    .any(|slice| slice.profile == profile.name),
            };
            offers.extend(model.profiles.iter().filter(can_have).map(|profile| Offer {
                resource: Resource::Slice(profile.name.clone()),
                memory: profile.memory,
                profile: Some(profile),
                is_full_card: card.mig_enabled && model.full_profile() == Some(profile),
                is_capability_7: false,
            }));
        }
        offers.retain(|offer| served || advertised.contains_key(&offer.resource));
        Self {
            node,
            status,
            served,
            count: 1,
            offers,
        }
    }

    /// The kubelet may hand out any device of that name, so the smallest counts.
    fn memory_of(&self, resource: &Resource) -> Option<Mib> {
        self.offers
            .iter()
            .filter(|offer| offer.resource == *resource)
            .map(|offer| offer.memory)
            .min()
    }

    fn has_memory(&self) -> bool {
        self.offers
            .iter()
            .any(|offer| self.memory_of(&offer.resource) > Some(Mib(0)))
    }

    fn can_supply(&self, pick: &Pick) -> bool {
        self.memory_of(&pick.resource) >= Some(pick.memory)
    }

    fn can_hold(&self, counts: &pods::Counts) -> bool {
        if !self.served {
            let advertised = pods::node_gpu_capacity(self.node);
            return counts
                .iter()
                .all(|(resource, count)| advertised.get(resource) >= Some(count));
        }
        // Whole cards come first from those that can be nothing else.
        let mut cards: Vec<_> = self.status.cards_with_models().collect();
        cards.sort_by_key(|(card, _)| (card.mig_enabled && !card.switchable, card.switchable));
        let wanted_whole = counts
            .get(&Resource::Card)
            .map_or(0, |count| *count as usize);
        let Some((whole, others)) = cards.split_at_checked(wanted_whole) else {
            return false;
        };
        let sliced = others
            .iter()
            .filter(|(card, _)| card.mig_enabled || card.switchable);
        let host = Host {
            cards: sliced.map(|(_, model)| Card::empty(model)).collect(),
            ..Host::default()
        };
        whole
            .iter()
            .all(|(card, _)| !card.mig_enabled || card.switchable)
            && host.can_hold(&pods::profiles(counts))
    }
}

impl<'a> Offers<'a> {
    pub fn anywhere(nodes: &'a [(Arc<Node>, Arc<GpuNode>)]) -> Self {
        let sites = nodes
            .iter()
            .filter_map(|(node, gpu_node)| Some(Site::new(node, gpu_node.status.as_ref()?)));
        Self(sites.filter(|site| !site.offers.is_empty()).collect())
    }

    /// On the nodes that the pod may use, those that are cordoned or down included.
    pub fn eventually(
        nodes: &'a [(Arc<Node>, Arc<GpuNode>)],
        constraints: &NodeConstraints,
    ) -> Self {
        let mut offers = Self::anywhere(nodes);
        offers.0.retain(|site| constraints.may_run_later(site.node));
        offers
    }

    /// As [`Self::eventually`], with one node for each kind.
    pub fn by_kind(fleet: &'a Fleet, constraints: &NodeConstraints) -> Self {
        let allowed = fleet
            .kinds_for(constraints)
            .into_iter()
            .filter(|(node, ..)| constraints.may_run_later(node));
        let sites = allowed.filter_map(|(node, gpu_node, count)| {
            Some(Site {
                count,
                ..Site::new(node, gpu_node.status.as_ref()?)
            })
        });
        Self(sites.filter(|site| !site.offers.is_empty()).collect())
    }

    /// A pod's request is for good, so where every node is cordoned or down it is sized for their return.
    pub fn preferring_ready(&self, constraints: &NodeConstraints) -> Self {
        let mut offers = self.clone();
        offers.narrow(|site| site.has_memory() && constraints.may_run_now(site.node));
        offers
    }

    /// Unless nothing else would be left, such cards count as having no memory. No pod is then sized for them,
    /// and [`Self::affinity`] keeps it off their nodes.
    pub fn shun_capability_7(&mut self) {
        let mut without = self.clone();
        let offers = without.0.iter_mut().flat_map(|site| &mut site.offers);
        offers
            .filter(|offer| offer.is_capability_7)
            .for_each(|offer| offer.memory = Mib(0));
        if without.0.iter().any(Site::has_memory) {
            *self = without;
        }
    }

    pub fn may_be_capability_7(&self, pick: &Pick) -> bool {
        let offers = self
            .0
            .iter()
            .filter(|site| site.can_supply(pick))
            .flat_map(|site| &site.offers);
        offers
            .into_iter()
            .any(|offer| offer.is_capability_7 && offer.resource == pick.resource)
    }

    /// Only migfit's own device plugin mounts the probe.
    pub fn any_is_served(&self) -> bool {
        self.0.iter().any(|site| site.served)
    }

    /// Another plugin may give one card to several pods.
    pub fn all_are_served(&self) -> bool {
        self.0.iter().all(|site| site.served)
    }

    /// Leaves all nodes where none would be left.
    fn narrow(&mut self, keep: impl Fn(&Site) -> bool) {
        if self.0.iter().any(&keep) {
            self.0.retain(keep);
        }
    }

    pub fn narrow_to(&mut self, pick: &Pick) {
        self.narrow(|site| site.can_supply(pick));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn all(&self) -> impl Iterator<Item = &Offer<'a>> {
        self.0.iter().flat_map(|site| &site.offers)
    }

    pub fn smallest(&self, resource: &Resource) -> Option<Mib> {
        self.0
            .iter()
            .filter_map(|site| site.memory_of(resource))
            .min()
    }

    pub fn has_none_above(&self, memory: Mib) -> bool {
        self.all()
            .map(|offer| offer.memory)
            .max()
            .is_some_and(|largest| memory >= largest.times(SAME_SIZE))
    }

    pub fn can_hold(&self, counts: &pods::Counts) -> bool {
        self.0.iter().any(|site| site.can_hold(counts))
    }

    /// One for each name. Where a name has several sizes, the smallest is trusted.
    pub fn slices(&self) -> Vec<Candidate> {
        let mut by_name = BTreeMap::<&str, &Profile>::new();
        for profile in self
            .all()
            .filter_map(|offer| offer.profile)
            .filter(|profile| profile.is_plain())
        {
            let known = by_name.entry(&profile.name).or_insert(profile);
            if (profile.memory, profile.sm_count) < (known.memory, known.sm_count) {
                *known = profile;
            }
        }
        by_name.into_values().map(Profile::to_candidate).collect()
    }

    /// A card with MIG off or a full-size slice: the largest there is, or any that has `enough`.
    /// Of two names that would do, the one that more cards answer to.
    pub fn full_card(&self, enough: Option<Mib>) -> Option<Pick> {
        let cards = self.0.iter().flat_map(|site| {
            let full = site.offers.iter().filter(|offer| offer.is_full_card);
            full.filter_map(|offer| {
                Some((
                    &offer.resource,
                    site.memory_of(&offer.resource)?,
                    site.count,
                ))
            })
        });
        let largest = cards.clone().map(|(_, memory, _)| memory).max()?;
        let least = enough
            .filter(|enough| *enough <= largest)
            .unwrap_or(largest.times(SAME_SIZE));
        let mut by_name = BTreeMap::<&Resource, (usize, Mib)>::new();
        for (resource, memory, nodes) in cards.filter(|(_, memory, _)| *memory >= least) {
            let (count, smallest) = by_name.entry(resource).or_insert((0, memory));
            (*count, *smallest) = (*count + nodes, memory.min(*smallest));
        }
        let (resource, (_, memory)) = by_name
            .into_iter()
            .rev()
            .max_by_key(|(_, (count, _))| *count)?;
        Some(Pick {
            resource: resource.clone(),
            memory,
        })
    }

    /// A rule that keeps the pod off nodes where a picked name stands for a smaller device. It names the
    /// nodes to avoid, not those to use, so that nodes which join later qualify.
    pub fn affinity(&self, picks: &[&Pick]) -> Option<NodeSelectorRequirement> {
        let too_small = |site: &&Site| {
            picks.iter().any(|pick| {
                site.memory_of(&pick.resource)
                    .is_some_and(|memory| memory < pick.memory)
            })
        };
        let (avoid, keep): (Vec<_>, Vec<_>) = self.0.iter().partition(too_small);
        [PRODUCT_LABEL, "kubernetes.io/hostname"]
            .into_iter()
            .find_map(|key| {
                let values = avoid
                    .iter()
                    .map(|site| site.node.labels().get(key).cloned())
                    .collect::<Option<BTreeSet<_>>>()?;
                let spares_the_rest = keep.iter().all(|site| {
                    site.node
                        .labels()
                        .get(key)
                        .is_none_or(|value| !values.contains(value))
                });
                (spares_the_rest && !values.is_empty()).then(|| NodeSelectorRequirement {
                    key: key.into(),
                    operator: "NotIn".into(),
                    values: Some(values.into_iter().collect()),
                })
            })
    }
}
