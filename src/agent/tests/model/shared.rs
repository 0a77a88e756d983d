//! The model's state, shared among its tasks, and those tasks.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::state::{Delays, KubeletStage, Millis, ModelRegistration, ModelState, PodStage, SMALL};
use crate::agent::device_plugin::device_table::DeviceTable;
use crate::cluster::watch::Trigger;
use crate::device::Resource;

#[derive(Clone)]
pub struct SharedModel {
    state: Arc<Mutex<ModelState>>,
    /// Not a watch channel, which wakes its receivers in a random order: a seed must repeat its run.
    changes: Arc<Notify>,
    /// The agent's.
    pub trigger: Trigger,
}

impl SharedModel {
    pub fn start(state: ModelState) -> Self {
        let model = Self {
            state: Arc::new(Mutex::new(state)),
            changes: Arc::default(),
            trigger: Trigger::default(),
        };
        tokio::spawn(model.clone().fill_caches());
        tokio::spawn(model.clone().schedule());
        tokio::spawn(model.clone().admit());
        model
    }

    /// For what neither the invariant nor a waiting task depends on.
    pub fn with<T>(&self, access: impl FnOnce(&mut ModelState) -> T) -> T {
        access(&mut self.state.lock())
    }

    /// The check before the change finds an excess that has lasted too long.
    pub fn change<T>(&self, change: impl FnOnce(&mut ModelState) -> T) -> T {
        let state = &mut *self.state.lock();
        state.check_counts();
        let result = change(state);
        state.check_counts();
        self.changes.notify_waiters();
        result
    }

    pub async fn until(&self, holds: impl Fn(&ModelState) -> bool) {
        loop {
            // Made first, so that a change on another thread is not missed.
            let changed = self.changes.notified();
            if self.with(|state| holds(state)) {
                return;
            }
            changed.await;
        }
    }

    pub async fn wait(&self, delay: impl FnOnce(Delays) -> Millis) {
        sleep(self.with(|state| state.draw(delay(state.delays.clone())))).await;
    }

    async fn fill_caches(self) {
        loop {
            self.until(|state| state.cached != state.objects()).await;
            let objects = self.with(|state| state.objects());
            self.wait(|delays| delays.watch).await;
            self.with(|state| state.cached = objects);
            self.trigger.notify();
        }
    }

    async fn schedule(self) {
        loop {
            self.until(|state| !state.pods_that_fit().is_empty()).await;
            let names = self.with(|state| state.pods_that_fit());
            self.wait(|delays| delays.bind).await;
            self.change(|state| {
                for name in names {
                    state.pod(&name).unwrap().stage = PodStage::Bound;
                }
            });
        }
    }

    async fn admit(self) {
        let is_admitting = |state: &ModelState| state.kubelet == KubeletStage::Admitting;
        loop {
            self.until(|state| !state.names_at(&PodStage::Bound).is_empty())
                .await;
            let names = self.with(|state| state.names_at(&PodStage::Bound));
            self.wait(|delays| delays.admit).await;
            self.until(is_admitting).await;
            for name in names {
                self.change(|state| state.admit(&name));
            }
            self.trigger.notify();
        }
    }

    /// The kubelet posts the size of its list whenever the Node says otherwise.
    pub async fn post_statuses(self, period: Millis) {
        loop {
            self.wait(|_| period.clone()).await;
            let counts = self.with(|state| state.kubelet_counts());
            if self.with(|state| state.kubelet != KubeletStage::Down && state.counts != counts) {
                self.wait(|delays| delays.post).await;
                self.change(|state| state.post_status(counts));
            }
        }
    }

    /// Stands in for the gRPC server: it registers, and carries each list to the kubelet.
    pub async fn serve_plugin(self, resource: Resource, table: Arc<DeviceTable>) {
        loop {
            self.until(|state| state.kubelet != KubeletStage::Down)
                .await;
            let stops = self.with(|state| state.kubelet_stops);
            let registered = async {
                sleep(Duration::from_millis(100)).await;
                table.note_registration();
                self.trigger.notify();
                self.carry_lists(&resource, &table).await;
            };
            tokio::select! {
                biased;
                () = self.until(|state| state.kubelet_stops != stops) => self.trigger.notify(),
                () = registered => {}
            }
        }
    }

    async fn carry_lists(&self, resource: &Resource, table: &Arc<DeviceTable>) {
        let mut lists = table.subscribe();
        loop {
            let mut list = lists.borrow_and_update().clone();
            list.retain(|id, _| id.resource() == *resource);
            self.with(|state| state.lists_sent += 1);
            self.wait(|delays| delays.list).await;
            let table = table.clone();
            self.change(|state| {
                state
                    .registrations
                    .insert(resource.clone(), ModelRegistration { table, list })
            });
            lists.changed().await.unwrap();
            // The table's channel wakes the plugins in a random order, and this puts them in line.
            let is_small = resource.profile() == Some(SMALL);
            sleep(Duration::from_millis(if is_small { 1 } else { 2 })).await;
        }
    }
}
