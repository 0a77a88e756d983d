//! The model as the agent sees it.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use rand::RngExt;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::shared::SharedModel;
use super::state::{CARD_UUID, KubeletStage, ModelState, PodStage, Violation, id_of};
use crate::agent::device_id::DeviceId;
use crate::agent::device_plugin::device_table::DeviceTable;
use crate::agent::device_plugin::node_port::{
    AllocatableDevices, DeviceAllocation, NodePod, NodePort, RunningPlugin,
};
use crate::agent::partition::card_port::CardPort;
use crate::api::gpu_node::GpuNode;
use crate::api::names::MIG_LABEL;
use crate::cluster::pods::Counts;
use crate::device::{MigMode, Model, Resource, Slice};
use crate::nvml::{Condition, DeviceState, Fault, NvmlCard, NvmlDevice, NvmlMigMode};
use crate::units::Mib;

impl SharedModel {
    async fn travel(&self) -> Result<()> {
        self.wait(|delays| delays.call).await;
        let is_lost = self.with(|state| state.rng.random_bool(state.failure_rate));
        ensure!(!is_lost, "the connection was lost");
        Ok(())
    }

    async fn ask<T>(&self, answer: impl FnOnce(&mut ModelState) -> T) -> Result<T> {
        self.travel().await?;
        let answer = self.with(answer);
        self.travel().await?;
        Ok(answer)
    }

    async fn ask_kubelet<T>(&self, answer: impl FnOnce(&ModelState) -> T) -> Result<T> {
        self.ask(|state| {
            ensure!(state.kubelet != KubeletStage::Down, "the kubelet is down");
            Ok(answer(state))
        })
        .await?
    }
}

impl NodePort for SharedModel {
    type Plugin = ModelPlugin;

    fn label(&self, name: &str) -> Option<String> {
        (name == MIG_LABEL).then(|| self.with(|state| state.cached.label.to_owned()))
    }

    fn gpu_node(&self) -> Option<Arc<GpuNode>> {
        Some(self.with(|state| state.cached.gpu_node.clone()))
    }

    fn counts(&self) -> Counts {
        self.with(|state| state.cached.counts.clone())
    }

    fn may_scheduler_lag(&self) -> bool {
        self.with(|state| state.stale_counts.is_some())
    }

    fn cached_pods(&self) -> Vec<NodePod> {
        self.with(|state| state.cached.pods.clone())
    }

    async fn patch_counts(&self, counts: &Counts) -> Result<()> {
        self.travel().await?;
        self.change(|state| {
            state.counts.extend(counts.clone());
            state.counts.retain(|_, count| *count > 0);
        });
        self.travel().await
    }

    async fn list_pods(&self) -> Result<Vec<NodePod>> {
        self.ask(|state| state.bound_pods()).await
    }

    async fn allocatable(&self) -> Result<AllocatableDevices> {
        self.ask_kubelet(|state| AllocatableDevices {
            ours: state.healthy().cloned().collect(),
            of_other_plugins: state
                .other_plugin_serves
                .iter()
                .map(Resource::to_string)
                .collect(),
        })
        .await
    }

    async fn allocations(&self) -> Result<Vec<DeviceAllocation>> {
        self.ask_kubelet(|state| {
            let mut allocations = Vec::new();
            for pod in &state.pods {
                let is_listed = state.kubelet == KubeletStage::Admitting && !pod.is_init_only;
                if is_listed && let PodStage::Admitted(id) = &pod.stage {
                    allocations.push(DeviceAllocation {
                        namespace: "lab".into(),
                        pod: pod.name.clone(),
                        container: "main".into(),
                        resource: pod.resource.clone(),
                        id: id.to_string(),
                    });
                }
            }
            allocations
        })
        .await
    }

    fn start_plugin(&self, resource: Resource, table: Arc<DeviceTable>) -> ModelPlugin {
        ModelPlugin {
            task: tokio::spawn(self.clone().serve_plugin(resource.clone(), table)),
            model: self.clone(),
            resource,
        }
    }
}

pub struct ModelPlugin {
    task: JoinHandle<()>,
    model: SharedModel,
    resource: Resource,
}

impl RunningPlugin for ModelPlugin {
    fn mute(&self) {
        self.task.abort();
    }
}

impl Drop for ModelPlugin {
    /// The kubelet takes all of a plugin's devices for unhealthy once its stream ends.
    fn drop(&mut self) {
        self.task.abort();
        self.model
            .change(|state| state.registrations.remove(&self.resource));
    }
}

/// One card in MIG mode. Its pods have no process on it, as while they load their data, so the
/// driver would not stop the agent from destroying their slices.
pub struct ModelCard {
    pub shared: SharedModel,
    pub model: Model,
}

impl CardPort for ModelCard {
    fn card_count(&self) -> Result<u32> {
        Ok(1)
    }

    fn read(&mut self, index: u32) -> Result<NvmlCard> {
        let device = |slice: Slice| NvmlDevice {
            instance_id: Some(slice.start),
            memory: Mib(0),
            sm_count: None,
            state: DeviceState::Ready {
                uuid: format!("MIG-{slice}"),
            },
            slice: Some(slice),
        };
        let slices = self.shared.with(|state| state.slices.clone());
        Ok(NvmlCard {
            index,
            uuid: CARD_UUID.into(),
            model: self.model.clone(),
            mig_mode: NvmlMigMode::On,
            devices: slices.into_iter().map(device).collect(),
            ..NvmlCard::default()
        })
    }

    fn prepare(&mut self, _: &NvmlCard) -> Result<()> {
        Ok(())
    }

    fn is_prepared(&self, _: &DeviceId) -> bool {
        true
    }

    fn release(&mut self, _: u32, _: &BTreeSet<DeviceId>) {}

    fn create(&mut self, _: u32, slice: &Slice) -> Result<()> {
        self.shared
            .change(|state| state.slices.insert(slice.clone()));
        Ok(())
    }

    fn destroy(&mut self, _: u32, slice: &Slice) -> Result<()> {
        self.shared.change(|state| {
            state.destroy_calls.push(Instant::now());
            ensure!(!state.in_use.contains(slice), "it is in use");
            if state.is_held(&id_of(slice)) {
                state.note(Violation::HeldDeviceDestroyed(id_of(slice)));
            }
            state.slices.remove(slice);
            Ok(())
        })
    }

    fn switch_mig(&mut self, _: u32, _: MigMode) -> Result<()> {
        bail!("this card needs a reset for that")
    }

    fn occupied(&self) -> BTreeSet<DeviceId> {
        BTreeSet::new()
    }

    fn take_faults(&mut self) -> Vec<Fault> {
        assert!(!self.shared.with(|state| state.driver_panics), "a bug");
        self.shared.with(|state| std::mem::take(&mut state.faults))
    }

    fn condition(&mut self, _: u32) -> Result<Condition> {
        Ok(Condition::Sound)
    }
}
