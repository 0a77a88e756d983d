//! Finds slices for waiting pods.

use std::cmp::Reverse;

use super::card::{Card, Cost};
use crate::units::Mib;

/// What a pod needs of a node besides slices, or what a node has left.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Room {
    pub millicores: u64,
    pub memory: Mib,
    pub whole_cards: u32,
}

impl Room {
    pub fn less(self, other: Self) -> Self {
        Self {
            millicores: self.millicores.saturating_sub(other.millicores),
            memory: Mib(self.memory.0.saturating_sub(other.memory.0)),
            whole_cards: self.whole_cards.saturating_sub(other.whole_cards),
        }
    }

    fn holds(self, other: Self) -> bool {
        self.millicores >= other.millicores
            && self.memory >= other.memory
            && self.whole_cards >= other.whole_cards
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Demand {
    /// One profile name for each slice.
    pub profiles: Vec<String>,
    pub room: Room,
}

/// A node's cards in MIG mode.
#[derive(Clone, Debug)]
pub struct Host<'a> {
    pub cards: Vec<Card<'a>>,
    pub room: Room,
}

#[derive(Clone, Debug)]
pub struct Waiting {
    pub priority: i32,
    pub created_second: i64,
    pub demand: Demand,
    /// Indices of the hosts on which the scheduler could put it.
    pub hosts: Vec<usize>,
}

/// How many slices must be carved, then what each placement costs.
type Price = (usize, Vec<Cost>);

impl Host<'_> {
    /// Counts in the slices of pods that are bound here, which may not have been seen on them yet.
    pub fn honour(&mut self, profiles: &[String]) {
        for (index, profile) in profiles.iter().enumerate() {
            let wanted = profiles[..=index].iter().filter(|other| *other == profile).count();
            if self.cards.iter().map(|card| card.count_taken(profile)).sum::<usize>() < wanted {
                self.place(profile);
            }
        }
    }

    pub fn can_hold(&self, profiles: &[String]) -> bool {
        self.with(profiles).is_some()
    }

    fn place(&mut self, profile: &str) -> Option<(bool, Cost)> {
        let offers = self.cards.iter_mut().filter_map(|card| Some((card.best_placement(profile)?, card)));
        let ((cost, slice), card) = offers.min_by(|a, b| a.0.0.cmp(&b.0.0))?;
        card.take(slice);
        Some(cost)
    }

    fn with(&self, profiles: &[String]) -> Option<(Price, Self)> {
        let mut largest_first: Vec<_> = profiles.iter().collect();
        largest_first.sort_by_key(|profile| {
            Reverse((self.cards.iter().map(|card| card.slots_of(profile)).max(), *profile))
        });
        let (mut after, mut price) = (self.clone(), Price::default());
        for profile in largest_first {
            let (is_new, cost) = after.place(profile)?;
            price.0 += usize::from(is_new);
            price.1.push(cost);
        }
        Some((price, after))
    }
}

/// Serves pods by priority, then age, and leaves in `hosts` the layouts to carve.
/// Returns, for each pod, the host that has room for it.
pub fn plan(hosts: &mut [Host<'_>], waiting: &[Waiting]) -> Vec<Option<usize>> {
    let mut queue: Vec<_> = waiting.iter().enumerate().collect();
    queue.sort_by_key(|(_, pod)| (Reverse(pod.priority), pod.created_second));
    let mut placed = vec![None; waiting.len()];
    for (index, pod) in queue {
        placed[index] = serve(hosts, pod);
    }
    placed
}

fn serve(hosts: &mut [Host<'_>], pod: &Waiting) -> Option<usize> {
    let Demand { profiles, room } = &pod.demand;
    let allowed = pod.hosts.iter().filter_map(|index| Some((*index, hosts.get(*index)?)));
    let roomy = allowed.filter(|(_, host)| host.room.holds(*room));
    let options = roomy.filter_map(|(index, host)| Some((index, host.with(profiles)?)));
    let (index, (_, after)) = options.min_by(|a, b| a.1.0.cmp(&b.1.0))?;
    hosts[index] = Host { room: after.room.less(*room), ..after };
    Some(index)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;
    use crate::layout::{Model, Slice, catalog};

    fn a100() -> Model {
        catalog::model("a100-80gb").unwrap()
    }

    fn slices(text: &str) -> BTreeSet<Slice> {
        text.split_whitespace().map(|slice| slice.parse().unwrap()).collect()
    }

    /// Each card as its taken and its free slices.
    fn host<'a>(model: &'a Model, cards: &[(&str, &str)]) -> Host<'a> {
        let cards = cards.iter().map(|(taken, free)| Card::new(model, slices(taken), slices(free)));
        Host { cards: cards.collect(), room: Room { millicores: 1000, ..Room::default() } }
    }

    fn pod(profiles: &str) -> Waiting {
        let profiles = profiles.split(' ').map(String::from).collect();
        Waiting {
            priority: 0,
            created_second: 0,
            demand: Demand { profiles, ..Demand::default() },
            hosts: vec![0, 1],
        }
    }

    fn layout(host: &Host) -> Vec<String> {
        let text = |card: &Card| card.slices().iter().map(Slice::to_string).collect::<Vec<_>>().join(" ");
        host.cards.iter().map(text).collect()
    }

    const HERE: Option<usize> = Some(0);

    #[test]
    fn an_idle_full_slice_becomes_seven_small_ones_and_the_eighth_pod_waits() {
        let model = a100();
        let mut hosts = [host(&model, &[("", "7g.80gb@0")])];
        let placed = plan(&mut hosts, &vec![pod("1g.10gb"); 8]);
        assert_eq!(placed, [&[HERE; 7][..], &[None]].concat());
        assert_eq!(hosts[0].cards[0].slices().len(), 7);
    }

    #[test]
    fn new_slices_leave_the_largest_room_whole() {
        let model = a100();
        for (profile, expected) in
            [("1g.10gb", "1g.10gb@6"), ("3g.40gb", "3g.40gb@4"), ("2g.20gb", "2g.20gb@4")]
        {
            let mut hosts = [host(&model, &[("", "")])];
            plan(&mut hosts, &[pod(profile)]);
            assert_eq!(layout(&hosts[0]), [expected]);
        }
    }

    #[test]
    fn free_slices_stay_until_their_room_is_needed() {
        let model = a100();
        let mut hosts = [host(&model, &[("", "2g.20gb@0 1g.10gb@5")])];
        plan(&mut hosts, &[pod("2g.20gb"), pod("2g.20gb")]);
        assert_eq!(layout(&hosts[0]), ["2g.20gb@0 2g.20gb@2 1g.10gb@5"]);
    }

    #[test]
    fn a_ready_slice_elsewhere_beats_carving() {
        let model = a100();
        let mut hosts = [host(&model, &[("1g.10gb@6", "")]), host(&model, &[("", "1g.10gb@0")])];
        assert_eq!(plan(&mut hosts, &[pod("1g.10gb")]), [Some(1)]);
    }

    #[test]
    fn a_card_in_use_is_filled_before_a_whole_one_is_split() {
        let model = a100();
        let mut hosts = [host(&model, &[("", "7g.80gb@0"), ("3g.40gb@4", "4g.40gb@0")])];
        plan(&mut hosts, &[pod("2g.20gb")]);
        assert_eq!(layout(&hosts[0]), ["7g.80gb@0", "2g.20gb@0 3g.40gb@4"]);
    }

    #[test]
    fn priority_comes_first_and_then_age() {
        let model = a100();
        let waiting = [(0, 1), (5, 3), (5, 2)].map(|(priority, created_second)| Waiting {
            priority,
            created_second,
            ..pod("7g.80gb")
        });
        let placed = plan(&mut [host(&model, &[("", "")])], &waiting);
        assert_eq!(placed, [None, None, HERE]);
    }

    #[test]
    fn nothing_is_carved_for_a_pod_that_could_not_run_there() {
        let model = a100();
        let mut hosts = [host(&model, &[("", "7g.80gb@0")])];
        let mut hungry = pod("1g.10gb");
        hungry.demand.room.millicores = 2000;
        let elsewhere = Waiting { hosts: vec![], ..pod("1g.10gb") };
        let placed = plan(&mut hosts, &[hungry, elsewhere, pod("1g.5gb"), pod("4g.40gb 4g.40gb")]);
        assert_eq!(placed, [None; 4]);
        assert_eq!(layout(&hosts[0]), ["7g.80gb@0"]);
    }

    #[test]
    fn a_bound_pod_keeps_a_slice_before_it_is_seen_on_one() {
        let model = a100();
        let mut hosts = [host(&model, &[("", "1g.10gb@3")])];
        hosts[0].honour(&["1g.10gb".into()]);
        assert_eq!(plan(&mut hosts, &[pod("7g.80gb")]), [None]);
    }

    #[test]
    fn an_empty_card_gets_its_full_size_slice() {
        assert_eq!(layout(&host(&a100(), &[("", "")])), ["7g.80gb@0"]);
    }

    proptest! {
        #[test]
        fn plans_are_legal_and_settle_on_every_model(
            model in prop::sample::select(catalog::models()).prop_filter("has MIG", |m| !m.1.profiles.is_empty()),
            rounds in prop::collection::vec(prop::collection::vec(any::<prop::sample::Index>(), 1..9), 1..4),
        ) {
            let model = model.1;
            let mut carved = BTreeSet::new();
            for picks in rounds {
                let waiting: Vec<_> = picks.iter().map(|pick| pod(&pick.get(&model.profiles).name)).collect();
                let replan = |free: &BTreeSet<Slice>| {
                    let mut hosts = [Host { cards: vec![Card::new(&model, BTreeSet::new(), free.clone())], room: Room::default() }];
                    plan(&mut hosts, &waiting);
                    hosts[0].cards[0].slices().into_iter().collect::<BTreeSet<_>>()
                };
                // A second look can find that the new slices let an older pod in, but it must not go on.
                carved = (0..3).fold(carved, |carved, _| replan(&carved));
                let mut slots = BTreeSet::new();
                for slice in &carved {
                    let profile = model.profile(&slice.profile).unwrap();
                    prop_assert!(profile.starts.contains(&slice.start));
                    prop_assert!((slice.start..slice.start + profile.slots).all(|slot| slots.insert(slot)));
                    let alike = carved.iter().filter(|other| other.profile == slice.profile).count();
                    prop_assert!(alike <= profile.max_instances as usize);
                }
                prop_assert_eq!(&replan(&carved), &carved, "the same pods must not keep changing the layout");
            }
        }
    }
}
