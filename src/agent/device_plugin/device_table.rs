//! The state behind ListAndWatch and Allocate. It answers from memory, since the kubelet waits on it.

use std::collections::BTreeSet;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use super::device_list::DeviceList;
use super::holds::Holds;
use super::node_port::DeviceAllocation;
use crate::agent::device_id::DeviceId;
use crate::cluster::pods::Counts;

/// For a kubelet that has restarted to admit its pods again.
const READMISSION: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct DeviceTable {
    listed: watch::Sender<DeviceList>,
    state: Mutex<TableState>,
}

#[derive(Default)]
struct TableState {
    /// Unlisted devices too: the kubelet may have picked one just before it was unlisted.
    existing: DeviceList,
    holds: Holds,
    /// A process uses them, though the kubelet may think them free.
    occupied: BTreeSet<DeviceId>,
    /// They are being taken off offer.
    doomed: BTreeSet<DeviceId>,
    registered_at: Option<Instant>,
}

impl TableState {
    fn awaits_readmission(&self, id: &DeviceId) -> bool {
        let is_readmitting = self
            .registered_at
            .is_some_and(|at| at.elapsed() < READMISSION);
        is_readmitting && self.holds.is_held_or_missing(id)
    }

    fn keep_healthy_for_readmission(&self, list: &mut DeviceList) {
        for (id, device) in list {
            if self.awaits_readmission(id) {
                device.is_withheld = false;
            }
        }
    }
}

impl DeviceTable {
    pub fn list(&self, mut list: DeviceList) {
        let state = self.state.lock();
        state.keep_healthy_for_readmission(&mut list);
        self.send(list);
    }

    /// A kubelet that has restarted admits its pods again, and fails one whose device is listed as
    /// unhealthy.
    pub fn note_registration(&self) {
        let mut state = self.state.lock();
        state.registered_at = Some(Instant::now());
        let mut list = self.listed();
        state.keep_healthy_for_readmission(&mut list);
        self.send(list);
    }

    fn send(&self, list: DeviceList) {
        self.listed.send_if_modified(|listed| {
            let has_changed = *listed != list;
            *listed = list;
            has_changed
        });
    }

    /// Whether a pod had the device, and the kubelet may yet have to admit that pod again.
    pub fn awaits_readmission(&self, id: &DeviceId) -> bool {
        self.state.lock().awaits_readmission(id)
    }

    pub fn listed(&self) -> DeviceList {
        self.listed.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<DeviceList> {
        self.listed.subscribe()
    }

    pub fn existing(&self) -> DeviceList {
        self.state.lock().existing.clone()
    }

    pub fn set_existing(&self, existing: DeviceList) {
        self.state.lock().existing = existing;
    }

    pub fn set_occupied(&self, ids: BTreeSet<DeviceId>) {
        self.state.lock().occupied = ids;
    }

    pub fn set_doomed(&self, ids: BTreeSet<DeviceId>) {
        self.state.lock().doomed = ids;
    }

    pub fn update_holds(&self, allocations: Vec<DeviceAllocation>, requested: &Counts) {
        let state = &mut *self.state.lock();
        state
            .holds
            .update(&state.existing, allocations, requested, Instant::now());
    }

    pub fn read_holds<T>(&self, read: impl FnOnce(&Holds) -> T) -> T {
        read(&self.state.lock().holds)
    }

    /// A kubelet that clears away a finished pod in the middle of an Allocate call forgets the
    /// device in that call, and offers it again. So the device that was handed out last comes last.
    /// Before those come the occupied and the doomed. The rest are in order of card, so that pods
    /// gather on few cards and others come free.
    pub fn prefer(
        &self,
        available: Vec<String>,
        must_include: Vec<String>,
        count: usize,
    ) -> Vec<String> {
        let state = self.state.lock();
        let mut others = available;
        others.retain(|id| !must_include.contains(id));
        others.sort_by_key(|text| match DeviceId::parse(text) {
            Some(id) => {
                let is_last_resort = state.occupied.contains(&id) || state.doomed.contains(&id);
                (state.holds.handed_out_at(&id), is_last_resort, Some(id))
            }
            None => (None, true, None),
        });
        let wanted = count.max(must_include.len());
        must_include
            .into_iter()
            .chain(others)
            .take(wanted)
            .collect()
    }

    /// The device's UUID, unless it does not exist.
    pub fn hand_out(&self, id: &DeviceId) -> Option<String> {
        let mut state = self.state.lock();
        let uuid = state.existing.get(id)?.uuid.clone();
        state.holds.hand_out(id.clone(), Instant::now());
        Some(uuid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agent::device_plugin::device_list::ListedDevice;

    fn id(start: u32) -> DeviceId {
        DeviceId::parse(&format!("GPU-a/1g.10gb@{start}")).unwrap()
    }

    fn texts(starts: &[u32]) -> Vec<String> {
        starts.iter().map(|start| id(*start).to_string()).collect()
    }

    fn two_devices(is_withheld: bool) -> DeviceList {
        let device = ListedDevice {
            uuid: "MIG-a".into(),
            numa_node: None,
            is_withheld,
        };
        [(id(0), device.clone()), (id(1), device)].into()
    }

    #[tokio::test(start_paused = true)]
    async fn a_device_that_the_kubelet_offers_twice_is_passed_over_until_it_is_free() {
        let table = DeviceTable::default();
        table.set_existing(two_devices(false));
        table.hand_out(&id(0)).unwrap();
        table.update_holds(Vec::new(), &Counts::new());
        assert_eq!(table.prefer(texts(&[0, 1]), vec![], 1), texts(&[1]));
        tokio::time::sleep(Duration::from_secs(3)).await;
        table.update_holds(Vec::new(), &Counts::new());
        assert_eq!(table.prefer(texts(&[0, 1]), vec![], 1), texts(&[0]));
    }

    #[test]
    fn a_kubelet_that_restarts_finds_its_pods_devices_healthy() {
        let table = DeviceTable::default();
        table.list(two_devices(true));
        let allocation = DeviceAllocation {
            namespace: String::new(),
            pod: String::new(),
            container: String::new(),
            resource: id(0).resource(),
            id: id(0).to_string(),
        };
        let requested = Counts::from([(id(0).resource(), 1)]);
        table.update_holds(vec![allocation], &requested);
        table.update_holds(Vec::new(), &requested);
        table.note_registration();
        let state = |id| {
            (
                table.listed()[&id].is_withheld,
                table.awaits_readmission(&id),
            )
        };
        assert_eq!(state(id(0)), (false, true));
        assert_eq!(state(id(1)), (true, false));
    }

    #[test]
    fn a_doomed_or_occupied_device_is_preferred_last() {
        for mark in [DeviceTable::set_doomed, DeviceTable::set_occupied] {
            let table = DeviceTable::default();
            mark(&table, [id(0)].into());
            assert_eq!(table.prefer(texts(&[2, 0, 1]), vec![], 1), texts(&[1]));
            assert_eq!(
                table.prefer(texts(&[2, 0, 1]), texts(&[2]), 2),
                texts(&[2, 1])
            );
            assert_eq!(table.prefer(texts(&[0]), vec![], 1), texts(&[0]));
        }
    }
}
