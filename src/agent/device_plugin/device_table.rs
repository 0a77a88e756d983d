//! What the device plugin lists and hands out. It answers from memory, since the kubelet waits on it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use crate::agent::devices::{DeviceId, DeviceList};
use crate::agent::{DeviceStrategy, lock};

const READMISSION: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct DeviceTable {
    listed: watch::Sender<DeviceList>,
    state: Mutex<State>,
    /// The probe's folder on the host.
    pub probe: Option<PathBuf>,
    pub strategy: DeviceStrategy,
}

#[derive(Default)]
struct State {
    /// Unlisted devices too: the kubelet may have picked one just before it was unlisted.
    existing: DeviceList,
    last_resort: BTreeSet<DeviceId>,
    handed_out: BTreeMap<DeviceId, Instant>,
    /// Handed out, and not yet known to be free again.
    taken: BTreeMap<DeviceId, Instant>,
    held: BTreeSet<DeviceId>,
    registered_at: Option<Instant>,
}

impl State {
    fn is_readmitting(&self) -> bool {
        self.registered_at
            .is_some_and(|at| at.elapsed() < READMISSION)
    }
}

impl DeviceTable {
    pub fn new(probe: Option<PathBuf>, strategy: DeviceStrategy) -> Self {
        Self {
            probe,
            strategy,
            ..Self::default()
        }
    }

    pub fn list(&self, mut stock: DeviceList) {
        let state = lock(&self.state);
        if state.is_readmitting() {
            stock
                .iter_mut()
                .filter(|(id, _)| state.held.contains(id))
                .for_each(|(_, ready)| ready.is_withheld = false);
        }
        self.listed
            .send_if_modified(|listed| std::mem::replace(listed, stock) != *listed);
    }

    /// A kubelet that has restarted admits its pods again, and fails one whose device is listed as unhealthy.
    pub fn note_registration(&self) {
        lock(&self.state).registered_at = Some(Instant::now());
        self.list(self.listed());
    }

    pub fn may_withhold(&self, id: &DeviceId) -> bool {
        let state = lock(&self.state);
        !(state.is_readmitting() && state.held.contains(id))
    }

    pub fn listed(&self) -> DeviceList {
        self.listed.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<DeviceList> {
        self.listed.subscribe()
    }

    pub fn set_existing(&self, stock: DeviceList) {
        lock(&self.state).existing = stock;
    }

    /// Devices to give out only when no other is left.
    pub fn set_last_resort(&self, ids: BTreeSet<DeviceId>) {
        lock(&self.state).last_resort = ids;
    }

    /// A kubelet that has just restarted lists no pods at first, so `held` may not be complete.
    pub fn free_all_but(&self, held: &BTreeSet<DeviceId>, is_complete: bool) {
        let state = &mut *lock(&self.state);
        state.held = if is_complete {
            held.clone()
        } else {
            &state.held | held
        };
        let State {
            taken, handed_out, ..
        } = state;
        taken.retain(|id, _| held.contains(id) || handed_out.contains_key(id));
    }

    /// A kubelet that clears away a finished pod in the middle of an Allocate call forgets the device in that
    /// call, and offers it again. So the device that was handed out last comes last.
    pub fn prefer(
        &self,
        available: Vec<String>,
        must_include: Vec<String>,
        count: usize,
    ) -> Vec<String> {
        let state = lock(&self.state);
        let mut others: Vec<_> = available
            .into_iter()
            .filter(|id| !must_include.contains(id))
            .collect();
        // In order of card, so that pods gather on few cards and others come free.
        others.sort_by_cached_key(|text| {
            let id = DeviceId::parse(text);
            let taken = id.as_ref().and_then(|id| state.taken.get(id)).copied();
            (
                taken,
                id.as_ref().is_none_or(|id| state.last_resort.contains(id)),
                id,
            )
        });
        let wanted = count.max(must_include.len());
        must_include
            .into_iter()
            .chain(others)
            .take(wanted)
            .collect()
    }

    /// The device's UUID, unless it does not exist.
    pub fn hand_out(&self, id: &str) -> Option<String> {
        let id = DeviceId::parse(id)?;
        let mut state = lock(&self.state);
        let uuid = state.existing.get(&id)?.uuid.clone();
        state.taken.insert(id.clone(), Instant::now());
        state.handed_out.insert(id, Instant::now());
        Some(uuid)
    }

    pub fn take_handed_out(&self) -> BTreeMap<DeviceId, Instant> {
        std::mem::take(&mut lock(&self.state).handed_out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_that_the_kubelet_offers_twice_is_passed_over_until_it_is_free() {
        let shelf = DeviceTable::default();
        let ids = [0, 2]
            .map(|start| format!("GPU-a/1g.20gb@{start}"))
            .to_vec();
        let ready = crate::agent::devices::Ready {
            uuid: "MIG-a".into(),
            numa_node: None,
            is_withheld: false,
        };
        shelf.set_existing(
            ids.iter()
                .map(|id| (DeviceId::parse(id).unwrap(), ready.clone()))
                .collect(),
        );
        shelf.hand_out(&ids[0]).unwrap();
        shelf.free_all_but(&BTreeSet::new(), true);
        assert_eq!(shelf.prefer(ids.clone(), vec![], 1), ids[1..]);
        shelf.take_handed_out();
        shelf.free_all_but(&BTreeSet::new(), true);
        assert_eq!(shelf.prefer(ids.clone(), vec![], 1), ids[..1]);
    }

    #[test]
    fn a_kubelet_that_restarts_finds_its_pods_devices_healthy() {
        let shelf = DeviceTable::default();
        let [held, idle] =
            [0, 2].map(|start| DeviceId::parse(&format!("GPU-a/1g.20gb@{start}")).unwrap());
        let ready = crate::agent::devices::Ready {
            uuid: "MIG-a".into(),
            numa_node: None,
            is_withheld: true,
        };
        shelf.list([(held.clone(), ready.clone()), (idle.clone(), ready)].into());
        shelf.free_all_but(&[held.clone()].into(), true);
        shelf.free_all_but(&BTreeSet::new(), false);
        shelf.note_registration();
        assert_eq!(
            [&held, &idle].map(|id| (shelf.listed()[id].is_withheld, shelf.may_withhold(id))),
            [(false, false), (true, true)]
        );
    }

    #[test]
    fn a_doomed_device_is_preferred_last() {
        let shelf = DeviceTable::default();
        let ids = |starts: &[u32]| {
            starts
                .iter()
                .map(|start| format!("GPU-a/1g.10gb@{start}"))
                .collect::<Vec<_>>()
        };
        shelf.set_last_resort(
            ids(&[0])
                .iter()
                .filter_map(|id| DeviceId::parse(id))
                .collect(),
        );
        assert_eq!(shelf.prefer(ids(&[2, 0, 1]), vec![], 1), ids(&[1]));
        assert_eq!(shelf.prefer(ids(&[2, 0, 1]), ids(&[2]), 2), ids(&[2, 1]));
        assert_eq!(shelf.prefer(ids(&[0]), vec![], 1), ids(&[0]));
    }
}
