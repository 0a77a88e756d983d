//! What the device plugin lists and hands out. It answers from memory, since the kubelet waits on it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::time::Instant;

use tokio::sync::watch;

use super::devices::{DeviceId, Stock};
use super::lock;

#[derive(Default)]
pub struct Shelf {
    listed: watch::Sender<Stock>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Unlisted devices too: the kubelet may have picked one just before it was unlisted.
    existing: Stock,
    last_resort: BTreeSet<DeviceId>,
    handed_out: BTreeMap<DeviceId, Instant>,
}

impl Shelf {
    pub fn list(&self, stock: Stock) {
        self.listed.send_if_modified(|listed| std::mem::replace(listed, stock) != *listed);
    }

    pub fn listed(&self) -> Stock {
        self.listed.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Stock> {
        self.listed.subscribe()
    }

    pub fn set_existing(&self, stock: Stock) {
        lock(&self.state).existing = stock;
    }

    /// Devices to give out only when no other is left.
    pub fn set_last_resort(&self, ids: BTreeSet<DeviceId>) {
        lock(&self.state).last_resort = ids;
    }

    pub fn prefer(&self, available: Vec<String>, must_include: Vec<String>, count: usize) -> Vec<String> {
        let state = lock(&self.state);
        let mut others: Vec<_> = available.into_iter().filter(|id| !must_include.contains(id)).collect();
        // In order of card, so that pods gather on few cards and others come free.
        others.sort_by_cached_key(|text| {
            let id = DeviceId::parse(text);
            (id.as_ref().is_none_or(|id| state.last_resort.contains(id)), id)
        });
        let wanted = count.max(must_include.len());
        must_include.into_iter().chain(others).take(wanted).collect()
    }

    /// The device's UUID, unless it does not exist.
    pub fn hand_out(&self, id: &str) -> Option<String> {
        let id = DeviceId::parse(id)?;
        let mut state = lock(&self.state);
        let uuid = state.existing.get(&id)?.uuid.clone();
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
    fn a_doomed_device_is_preferred_last() {
        let shelf = Shelf::default();
        let ids =
            |starts: &[u32]| starts.iter().map(|start| format!("GPU-a/1g.10gb@{start}")).collect::<Vec<_>>();
        shelf.set_last_resort(ids(&[0]).iter().filter_map(|id| DeviceId::parse(id)).collect());
        assert_eq!(shelf.prefer(ids(&[2, 0, 1]), vec![], 1), ids(&[1]));
        assert_eq!(shelf.prefer(ids(&[2, 0, 1]), ids(&[2]), 2), ids(&[2, 1]));
        assert_eq!(shelf.prefer(ids(&[0]), vec![], 1), ids(&[0]));
    }
}
