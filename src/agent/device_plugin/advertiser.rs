//! Offers and withdraws devices so that the Node's count never exceeds the kubelet's list.
//!
//! If it did, the scheduler would bind a pod, the kubelet would fail it, and that would free the
//! count for the next one, until the whole queue was gone.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tokio::time::{Instant, sleep};

use super::device_list::{DeviceList, on_offer, withheld};
use super::device_table::DeviceTable;
use super::holds::Holds;
use super::node_port::{NodePod, NodePort, RunningPlugin, requested};
use crate::agent::device_id::{DeviceId, count_by_resource};
use crate::cluster::pods::Counts;
use crate::cluster::watch::Trigger;
use crate::device::Resource;

/// For the scheduler to see a lower count, and to finish the bindings that it had begun.
const SETTLE: Duration = Duration::from_millis(700);
/// For a status that the kubelet computed before a device was unlisted to arrive.
const WATCH: Duration = Duration::from_millis(700);
const KUBELET_TIMEOUT: Duration = Duration::from_secs(2);
/// Within the chart's termination grace period.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(40);

/// Why devices are taken off offer.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Purpose {
    /// No pod may hold the devices, or still need them.
    Destroy,
    /// Pods keep their devices, but each must have been given them.
    Leave,
    /// The same, and the devices stay listed, as unhealthy.
    Withhold,
}

/// Proof that the kubelet has just shown every device on offer. Without that, a lowered count could
/// still be more than the kubelet holds.
pub struct Offered(());

pub struct Advertiser<N: NodePort> {
    node: N,
    trigger: Trigger,
    table: Arc<DeviceTable>,
    plugins: BTreeMap<Resource, N::Plugin>,
    /// Muted, and kept while their names are another plugin's.
    conceded: BTreeMap<Resource, N::Plugin>,
}

impl<N: NodePort> Advertiser<N> {
    pub fn new(node: N, trigger: Trigger) -> Self {
        Self {
            node,
            trigger,
            table: Arc::default(),
            plugins: BTreeMap::new(),
            conceded: BTreeMap::new(),
        }
    }

    pub fn table(&self) -> &DeviceTable {
        &self.table
    }

    /// Asks the kubelet which devices these pods hold.
    pub async fn update_holds(&self, pods: &[NodePod]) -> Result<()> {
        let allocations = self.node.allocations().await?;
        self.table.update_holds(allocations, &requested(pods));
        Ok(())
    }

    /// The draining devices, and all others of a resource while a pod holds a draining one.
    ///
    /// That pod still counts against the Node. To fit one more pod under a count that is lower by
    /// three, the scheduler would preempt four. Under a count of zero it preempts none.
    pub fn unwanted_for_drain(&self, mut draining: BTreeSet<DeviceId>) -> BTreeSet<DeviceId> {
        let held = self.table.read_holds(Holds::held);
        let resources = count_by_resource(draining.intersection(&held));
        let existing = self.table.existing().into_keys();
        draining.extend(existing.filter(|id| resources.contains_key(&id.resource())));
        draining
    }

    /// Lists the devices that exist, and raises each count once the kubelet shows them. The
    /// unwanted devices should take no new pod.
    pub async fn offer(&mut self, unwanted: &BTreeSet<DeviceId>) -> Result<Offered> {
        self.conceded.clear();
        let before = self.table.listed();
        let mut list = self.table.existing();
        if before.keys().any(|id| !list.contains_key(id)) {
            // Something else destroyed a slice. Listing it any longer could only fail a pod, so an
            // error does not hold that up.
            let left = count_by_resource(on_offer(&before).filter(|id| list.contains_key(id)));
            if let Err(error) = self.set_counts(left).await {
                tracing::warn!(
                    error = format!("{error:#}"),
                    "unlisting a lost device all the same"
                );
            }
        }
        // Only `withhold` takes a device off offer, since its count must fall first. One that is new
        // to the list has never been counted.
        for (id, device) in &mut list {
            let was_on_offer = before.get(id).is_some_and(|listed| !listed.is_withheld);
            device.is_withheld = unwanted.contains(id) && !was_on_offer;
        }
        let resources = count_by_resource(list.keys()).into_keys();
        self.table.list(list);
        let offered: BTreeSet<_> = on_offer(&self.table.listed()).cloned().collect();
        for resource in resources {
            self.plugins
                .entry(resource.clone())
                .or_insert_with(|| self.node.start_plugin(resource, self.table.clone()));
        }
        if !on_offer(&before).eq(&offered) {
            tracing::debug!(devices = ?offered, "offering");
        }
        self.count_once_shown(&offered).await
    }

    async fn count_once_shown(&self, offered: &BTreeSet<DeviceId>) -> Result<Offered> {
        let shown = self
            .wait_for_kubelet(|shown| offered.is_subset(shown))
            .await;
        let counts = match &shown {
            Ok(shown) => count_by_resource(shown.intersection(offered)),
            // While the kubelet is away nothing counts, so that no pod is bound for it to fail when
            // it is back.
            Err(_) => Counts::new(),
        };
        self.set_counts(counts).await?;
        ensure!(
            offered.is_subset(&shown?),
            "the kubelet does not show all the devices yet"
        );
        Ok(Offered(()))
    }

    /// On success the devices are unlisted and no pod has them. Either way their counts may be left
    /// low, until the next [`Self::offer`].
    pub async fn withdraw(&mut self, _: Offered, doomed: &BTreeSet<DeviceId>) -> Result<()> {
        self.take_off_offer(doomed, Purpose::Destroy).await
    }

    /// Takes the unwanted devices off offer, and leaves them to their pods. Only the faulty ones
    /// among them cannot wait for a scheduler that lags.
    pub async fn withhold(
        &mut self,
        offered: Offered,
        unwanted: &BTreeSet<DeviceId>,
        faulty: &BTreeSet<DeviceId>,
    ) -> Result<Offered> {
        let to_withhold = if self.node.may_scheduler_lag() {
            faulty
        } else {
            unwanted
        };
        let due: BTreeSet<_> = on_offer(&self.table.listed())
            .filter(|id| to_withhold.contains(id) && !self.table.awaits_readmission(id))
            .cloned()
            .collect();
        if due.is_empty() {
            return Ok(offered);
        }
        if let Err(reason) = self.take_off_offer(&due, Purpose::Withhold).await {
            tracing::info!(
                reason = format!("{reason:#}"),
                "backed out of withholding devices"
            );
        }
        self.offer(unwanted).await
    }

    /// Zeroes the counts, lets bound pods in, and hangs up.
    pub async fn leave(&mut self) {
        let give_up = Instant::now() + LEAVE_TIMEOUT;
        while !self.plugins.is_empty() {
            let all = self.table.listed().into_keys().collect();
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
        self.table.list(DeviceList::new());
    }

    /// Stops serving these resources and leaves their counts, which are now another plugin's.
    pub fn concede(&mut self, resource_names: &BTreeSet<String>) {
        let is_theirs = |resource: &Resource| resource_names.contains(&resource.to_string());
        for (resource, plugin) in self
            .plugins
            .extract_if(.., |resource, _| is_theirs(resource))
        {
            tracing::debug!(%resource, "conceding to another plugin");
            plugin.mute();
            self.conceded.insert(resource, plugin);
        }
        let mut listed = self.table.listed();
        listed.retain(|id, _| !is_theirs(&id.resource()));
        self.table.list(listed);
    }

    async fn take_off_offer(&self, doomed: &BTreeSet<DeviceId>, purpose: Purpose) -> Result<()> {
        self.table.set_doomed(doomed.clone());
        let result = self.unlist(doomed, purpose).await;
        self.table.set_doomed(BTreeSet::new());
        result
    }

    async fn unlist(&self, doomed: &BTreeSet<DeviceId>, purpose: Purpose) -> Result<()> {
        tracing::debug!(devices = ?doomed, ?purpose, "taking off offer");
        let listed = self.table.listed();
        let remaining = without(&listed, doomed, purpose);
        let lowered = lowered_counts(doomed, &remaining);
        if on_offer(&listed).any(|id| doomed.contains(id)) {
            let was_lag_known = self.node.may_scheduler_lag();
            self.patch_counts(&lowered).await?;
            sleep(SETTLE).await;
            self.check_count(&lowered)?;
            ensure!(
                was_lag_known || !self.node.may_scheduler_lag(),
                "the API server has just been away"
            );
        }
        self.check_pods(doomed, &lowered, purpose).await?;

        self.table.list(remaining);
        if let Err(reason) = self.confirm_unlisted(doomed, &lowered, purpose).await {
            // Patching the count again would be too late for a pod that was bound meanwhile.
            self.table.list(listed);
            return Err(reason);
        }
        tracing::debug!(devices = ?doomed, ?purpose, "taken off offer");
        Ok(())
    }

    async fn confirm_unlisted(
        &self,
        doomed: &BTreeSet<DeviceId>,
        lowered: &Counts,
        purpose: Purpose,
    ) -> Result<()> {
        let mut changes = self.trigger.subscribe();
        let until = Instant::now() + WATCH;
        while Instant::now() < until {
            self.check_count(lowered)?;
            changes
                .wait(until.saturating_duration_since(Instant::now()))
                .await;
        }
        let shown = self
            .wait_for_kubelet(|shown| shown.is_disjoint(doomed))
            .await?;
        ensure!(
            shown.is_disjoint(doomed),
            "the kubelet still lists the devices"
        );
        self.check_pods(doomed, lowered, purpose).await?;
        self.check_count(lowered)
    }

    /// The kubelet posts the size of its own list every ten seconds, over whatever was patched.
    fn check_count(&self, lowered: &Counts) -> Result<()> {
        let counts = self.node.counts();
        for (resource, limit) in lowered {
            let count = counts.get(resource).unwrap_or(&0);
            ensure!(count <= limit, "the kubelet restored the count");
        }
        Ok(())
    }

    async fn check_pods(
        &self,
        doomed: &BTreeSet<DeviceId>,
        lowered: &Counts,
        purpose: Purpose,
    ) -> Result<()> {
        let pods = self.node.list_pods().await?;
        if purpose == Purpose::Destroy {
            self.update_holds(&pods).await?;
            return self.check_unneeded(doomed, lowered, &requested(&pods));
        }
        if let Some(pod) = pods.iter().find(|pod| !pod.is_admitted) {
            bail!("the kubelet has not yet admitted pod {}", pod.name);
        }
        Ok(())
    }

    fn check_unneeded(
        &self,
        doomed: &BTreeSet<DeviceId>,
        lowered: &Counts,
        requested: &Counts,
    ) -> Result<()> {
        // A pod on a withheld device takes none of those that are left.
        let allocated = self.table.read_holds(Holds::allocated);
        let aside =
            count_by_resource(withheld(&self.table.listed()).filter(|id| allocated.contains(id)));
        for (resource, left) in lowered {
            let served = left + aside.get(resource).unwrap_or(&0);
            let needed = *requested.get(resource).unwrap_or(&0);
            ensure!(needed <= served, "a bound pod needs {resource}");
        }
        let held = self.table.read_holds(Holds::held);
        ensure!(
            held.is_disjoint(doomed),
            "a pod was given one of the devices"
        );
        Ok(())
    }

    /// What the kubelet shows once `done` holds, or when time is up.
    async fn wait_for_kubelet(
        &self,
        done: impl Fn(&BTreeSet<DeviceId>) -> bool,
    ) -> Result<BTreeSet<DeviceId>> {
        let give_up = Instant::now() + KUBELET_TIMEOUT;
        loop {
            let shown = self.node.allocatable().await?.ours;
            if done(&shown) || Instant::now() > give_up {
                return Ok(shown);
            }
            sleep(Duration::from_millis(30)).await;
        }
    }

    /// Every GPU resource that `counts` leaves out becomes zero.
    async fn set_counts(&self, mut counts: Counts) -> Result<()> {
        let current = self.node.counts();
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
        tracing::debug!(?counts, "setting the Node's counts");
        self.node.patch_counts(counts).await
    }
}

fn without(listed: &DeviceList, doomed: &BTreeSet<DeviceId>, purpose: Purpose) -> DeviceList {
    let mut remaining = listed.clone();
    for id in doomed {
        if purpose != Purpose::Withhold {
            remaining.remove(id);
        } else if let Some(device) = remaining.get_mut(id) {
            device.is_withheld = true;
        }
    }
    remaining
}

/// What is left on offer of each resource that has a doomed device, even if that is nothing.
fn lowered_counts(doomed: &BTreeSet<DeviceId>, remaining: &DeviceList) -> Counts {
    let left = count_by_resource(on_offer(remaining));
    let mut lowered = Counts::new();
    for resource in doomed.iter().map(DeviceId::resource) {
        let count = *left.get(&resource).unwrap_or(&0);
        lowered.insert(resource, count);
    }
    lowered
}
