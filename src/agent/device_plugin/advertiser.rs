//! Advertiser and withdraws devices so that the Node's count never exceeds the kubelet's list.
//!
//! If it did, the scheduler would bind a pod, the kubelet would fail it, and that would free the count for
//! the next one, until the whole queue was gone.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use tokio::time::{sleep, timeout};

use super::device_table::DeviceTable;
use super::holds::{self, Usage};
use super::kubelet::Kubelet;
use super::server::Plugin;
use crate::agent::devices::{DeviceId, DeviceList, on_offer};
use crate::agent::{NodeCaches, pods_on};
use crate::cluster::pods::{self, Counts};
use crate::device::Resource;

/// For the scheduler to see a lower count, and to finish the bindings that it had begun.
const SETTLE: Duration = Duration::from_millis(700);
/// For a status that the kubelet computed before a device was unlisted to arrive.
const WATCH: Duration = Duration::from_millis(700);
const KUBELET_PATIENCE: Duration = Duration::from_secs(2);
const API_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    /// No pod may hold the devices, or still need them.
    Destroy,
    /// Pods keep their devices, but each must have been given them.
    Leave,
    /// The same, and the devices stay listed, as unhealthy.
    Withhold,
}

pub struct Advertiser {
    cluster: NodeCaches,
    kubelet: Kubelet,
    shelf: Arc<DeviceTable>,
    plugins: BTreeMap<Resource, Plugin>,
    /// Muted, and kept while their names are another plugin's.
    conceded: BTreeMap<Resource, Plugin>,
    stock: DeviceList,
    /// Devices that a process uses, which the kubelet may think free.
    occupied: BTreeSet<DeviceId>,
    /// Devices that should take no new pod.
    unwanted: BTreeSet<DeviceId>,
    pub usage: Usage,
}

impl Advertiser {
    pub fn new(cluster: NodeCaches, kubelet: Kubelet, shelf: DeviceTable) -> Self {
        Self {
            cluster,
            kubelet,
            shelf: Arc::new(shelf),
            plugins: BTreeMap::new(),
            conceded: BTreeMap::new(),
            stock: DeviceList::new(),
            occupied: BTreeSet::new(),
            unwanted: BTreeSet::new(),
            usage: Usage::default(),
        }
    }

    pub fn set_stock(&mut self, stock: DeviceList) {
        self.shelf.set_existing(stock.clone());
        self.stock = stock;
    }

    pub fn set_occupied(&mut self, occupied: BTreeSet<DeviceId>) {
        self.shelf.set_last_resort(occupied.clone());
        self.occupied = occupied;
    }

    pub fn withheld(&self) -> BTreeSet<DeviceId> {
        self.shelf
            .listed()
            .into_iter()
            .filter(|(_, ready)| ready.is_withheld)
            .map(|(id, _)| id)
            .collect()
    }

    pub fn set_unwanted(&mut self, unwanted: BTreeSet<DeviceId>) {
        self.unwanted = unwanted;
    }

    pub async fn update_usage(&mut self, requested: &Counts) -> Result<()> {
        let allocations = self.kubelet.allocations().await?;
        let is_complete = allocations.len() >= requested.values().sum::<u32>() as usize;
        self.usage.update(
            &self.stock,
            allocations,
            requested,
            self.shelf.take_handed_out(),
            Instant::now(),
        );
        self.shelf.free_all_but(&self.usage.held(), is_complete);
        Ok(())
    }

    /// Returns the resources of which a bound pod may hold any device: a kubelet that has just restarted lists none.
    pub async fn update_usage_afresh(&mut self) -> Result<BTreeSet<Resource>> {
        let requested = holds::requested(&self.bound_pods().await?);
        self.update_usage(&requested).await?;
        Ok(self.usage.unaccounted_for(requested))
    }

    /// Lists the stock, and raises each count once the kubelet shows the devices.
    pub async fn offer(&mut self) -> Result<()> {
        self.conceded.clear();
        let before = self.shelf.listed();
        if before.keys().any(|id| !self.stock.contains_key(id)) {
            // Something else destroyed a slice. Listing it any longer could only fail a pod, so errors wait.
            let _ = self
                .set_counts(holds::count(
                    on_offer(&before).filter(|id| self.stock.contains_key(id)),
                ))
                .await;
        }
        let mut stock = self.stock.clone();
        // Only `withhold` takes a device off offer, since its count must fall first. One that is new to
        // the list has never been counted.
        for (id, ready) in stock
            .iter_mut()
            .filter(|(id, _)| self.unwanted.contains(id))
        {
            ready.is_withheld = before.get(id).is_none_or(|listed| listed.is_withheld);
        }
        self.shelf.list(stock);
        let offered: BTreeSet<_> = on_offer(&self.shelf.listed()).cloned().collect();
        for resource in holds::count(self.stock.keys()).into_keys() {
            let start = || {
                Plugin::start(
                    resource.clone(),
                    self.kubelet.clone(),
                    self.shelf.clone(),
                    self.cluster.trigger.clone(),
                )
            };
            self.plugins.entry(resource.clone()).or_insert_with(start);
        }
        let is_complete = |shown: &[DeviceId]| offered.iter().all(|id| shown.contains(id));
        // While the kubelet is away nothing counts, so that no pod is bound for it to fail when it is back.
        let shown = self.wait_for_kubelet(is_complete).await.unwrap_or_default();
        self.set_counts(holds::count(shown.iter().filter(|id| offered.contains(id))))
            .await?;
        ensure!(
            is_complete(&shown),
            "the kubelet does not show all the devices yet"
        );
        Ok(())
    }

    /// On success the devices are unlisted and no pod has them. Either way, [`Self::offer`] comes next.
    /// It must have succeeded just before too, or the lowered count could be more than the kubelet holds.
    pub async fn withdraw(&mut self, doomed: &BTreeSet<DeviceId>) -> Result<()> {
        self.take_off_offer(doomed, Purpose::Destroy).await
    }

    /// Takes the unwanted devices off offer, and leaves them to their pods. [`Self::offer`] must just have succeeded.
    pub async fn withhold(&mut self) -> Result<()> {
        let listed = self.shelf.listed();
        let due = on_offer(&listed)
            .filter(|id| self.unwanted.contains(id) && self.shelf.may_withhold(id));
        let due: BTreeSet<_> = due.cloned().collect();
        if due.is_empty() {
            return Ok(());
        }
        if let Err(reason) = self.take_off_offer(&due, Purpose::Withhold).await {
            tracing::info!(
                reason = format!("{reason:#}"),
                "backed out of withholding devices"
            );
        }
        self.offer().await
    }

    async fn take_off_offer(&mut self, ids: &BTreeSet<DeviceId>, purpose: Purpose) -> Result<()> {
        self.shelf.set_last_resort(ids | &self.occupied);
        let result = self.unlist(ids, purpose).await;
        self.shelf.set_last_resort(self.occupied.clone());
        result
    }

    /// Zeroes the counts, lets bound pods in, and hangs up.
    pub async fn leave(&mut self, patience: Duration) {
        let give_up = Instant::now() + patience;
        while !self.plugins.is_empty() {
            let all = self.shelf.listed().into_keys().collect();
            match self.unlist(&all, Purpose::Leave).await {
                Ok(()) => break,
                Err(error) if Instant::now() > give_up => {
                    tracing::warn!(error = format!("{error:#}"), "leaving all the same");
                    break;
                }
                Err(error) => tracing::info!(reason = format!("{error:#}"), "not leaving yet"),
            }
            sleep(Duration::from_millis(100)).await;
        }
        self.plugins.clear();
        self.shelf.list(DeviceList::new());
    }

    /// Stops serving these resources and leaves their counts, which are now another plugin's.
    pub fn concede(&mut self, resource_names: &BTreeSet<String>) {
        let is_ours = |resource: &Resource| !resource_names.contains(&resource.to_string());
        self.conceded.extend(
            self.plugins
                .extract_if(.., |resource, _| !is_ours(resource)),
        );
        self.conceded.values().for_each(Plugin::mute);
        let mut listed = self.shelf.listed();
        listed.retain(|id, _| is_ours(&id.resource()));
        self.shelf.list(listed);
    }

    async fn unlist(&mut self, doomed: &BTreeSet<DeviceId>, purpose: Purpose) -> Result<()> {
        let listed = self.shelf.listed();
        let mut remaining = listed.clone();
        remaining.retain(|id, ready| {
            ready.is_withheld |= doomed.contains(id);
            purpose == Purpose::Withhold || !doomed.contains(id)
        });
        let left = holds::count(on_offer(&remaining));
        let lowered: Counts = holds::count(doomed)
            .into_keys()
            .map(|resource| (resource.clone(), left.get(&resource).copied().unwrap_or(0)))
            .collect();
        if on_offer(&remaining).count() < on_offer(&listed).count() {
            self.patch_counts(&lowered).await?;
            sleep(SETTLE).await;
            ensure!(!self.exceeds(&lowered), "the kubelet restored the count");
        }
        self.check_pods(doomed, &lowered, purpose).await?;

        self.shelf.list(remaining);
        let confirmed = self.confirm_unlisted(doomed, &lowered, purpose).await;
        if confirmed.is_err() {
            // Patching the count again would be too late for a pod that was bound meanwhile.
            self.shelf.list(listed);
        }
        confirmed
    }

    async fn confirm_unlisted(
        &mut self,
        doomed: &BTreeSet<DeviceId>,
        lowered: &Counts,
        purpose: Purpose,
    ) -> Result<()> {
        let mut changes = self.cluster.trigger.subscribe();
        let until = Instant::now() + WATCH;
        while Instant::now() < until {
            ensure!(!self.exceeds(lowered), "the kubelet restored the count");
            changes
                .wait(until.saturating_duration_since(Instant::now()))
                .await;
        }
        let gone = |shown: &[DeviceId]| !shown.iter().any(|id| doomed.contains(id));
        ensure!(
            gone(&self.wait_for_kubelet(gone).await?),
            "the kubelet still lists the devices"
        );
        self.check_pods(doomed, lowered, purpose).await?;
        ensure!(!self.exceeds(lowered), "the kubelet restored the count");
        Ok(())
    }

    /// Asks the API server, since the cache may not yet show a pod that has just been bound.
    async fn bound_pods(&self) -> Result<Vec<Pod>> {
        let on_this_node = ListParams::default().fields(&pods_on(&self.cluster.node_name));
        let bound = timeout(
            API_PATIENCE,
            Api::<Pod>::all(self.cluster.client.clone()).list(&on_this_node),
        )
        .await;
        Ok(bound
            .context("the API server did not answer")?
            .context("cannot list this node's pods")?
            .items)
    }

    async fn check_pods(
        &mut self,
        doomed: &BTreeSet<DeviceId>,
        lowered: &Counts,
        purpose: Purpose,
    ) -> Result<()> {
        let bound = self.bound_pods().await?;
        if purpose != Purpose::Destroy {
            let admitted = |pod: &Pod| {
                pod.status
                    .as_ref()
                    .is_some_and(|status| status.start_time.is_some())
            };
            let waiting = bound.iter().find(|pod| {
                !pods::pod_gpus(pod).is_empty() && !pods::is_finished(pod) && !admitted(pod)
            });
            return waiting.map_or(Ok(()), |pod| {
                bail!("the kubelet has not yet admitted pod {}", pod.name_any())
            });
        }
        let requested = holds::requested(&bound);
        self.update_usage(&requested).await?;
        // A pod on a withheld device takes none of those that are left.
        let listed = self.shelf.listed();
        let allocated: BTreeSet<_> = self.usage.allocations.iter().map(|(id, _)| id).collect();
        let aside = holds::count(
            allocated
                .into_iter()
                .filter(|id| listed.get(id).is_some_and(|ready| ready.is_withheld)),
        );
        for (resource, left) in lowered {
            let served = left + aside.get(resource).unwrap_or(&0);
            ensure!(
                requested.get(resource).is_none_or(|count| *count <= served),
                "a bound pod needs {resource}"
            );
        }
        ensure!(
            self.usage.held().is_disjoint(doomed),
            "a pod was given one of the devices"
        );
        Ok(())
    }

    /// What the kubelet shows once `done` holds, or when patience runs out.
    async fn wait_for_kubelet(&self, done: impl Fn(&[DeviceId]) -> bool) -> Result<Vec<DeviceId>> {
        let give_up = Instant::now() + KUBELET_PATIENCE;
        loop {
            let healthy = self.kubelet.healthy().await?;
            if done(&healthy.ours) || Instant::now() > give_up {
                return Ok(healthy.ours);
            }
            sleep(Duration::from_millis(30)).await;
        }
    }

    fn node_counts(&self) -> Counts {
        self.cluster
            .node()
            .map(|node| pods::node_gpus(&node))
            .unwrap_or_default()
    }

    fn exceeds(&self, limits: &Counts) -> bool {
        self.node_counts()
            .iter()
            .any(|(resource, count)| limits.get(resource).is_some_and(|limit| count > limit))
    }

    /// Every GPU resource that `counts` leaves out becomes zero.
    async fn set_counts(&self, mut counts: Counts) -> Result<()> {
        let current = self.node_counts();
        if counts == current {
            return Ok(());
        }
        for resource in current.into_keys() {
            counts.entry(resource).or_default();
        }
        self.patch_counts(&counts).await
    }

    /// The kubelet would post the counts too, but up to ten seconds later.
    async fn patch_counts(&self, counts: &Counts) -> Result<()> {
        let nodes = Api::<Node>::all(self.cluster.client.clone());
        let (params, patch) = (
            PatchParams::default(),
            Patch::Merge(pods::counts_patch(counts)),
        );
        let patched = timeout(
            API_PATIENCE,
            nodes.patch_status(&self.cluster.node_name, &params, &patch),
        )
        .await;
        patched
            .context("the API server did not answer")?
            .context("cannot set the Node's device counts")?;
        Ok(())
    }
}
