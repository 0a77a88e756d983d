//! A node for a test to drive: the model, with the real agent on it.

mod ports;
mod shared;
mod state;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use self::ports::ModelCard;
use self::shared::SharedModel;
use self::state::{CARD_UUID, ModelPod, id_of};
pub use self::state::{KubeletStage, ModelState, PodStage, SMALL, Violation};
use crate::agent::partition::card_port::CardPort;
use crate::agent::partition::reconciler::{NodeReconciler, NodeSnapshot};
use crate::agent::status::status;
use crate::api::gpu_node::WantedCard;
use crate::device::{Resource, Slice, catalog};
use crate::nvml::{Fault, FaultCause};

pub const RECOVER_AFTER: Duration = Duration::from_secs(30);

pub fn slices(text: &str) -> Vec<Slice> {
    text.split_whitespace()
        .map(|slice| slice.parse().unwrap())
        .collect()
}

pub async fn pass_ms(millis: u64) {
    sleep(Duration::from_millis(millis)).await;
}

/// In these, a slice is written as `1g.10gb@3`.
impl ModelState {
    pub fn count(&self, profile: &str) -> u32 {
        *self
            .counts
            .get(&Resource::Slice(profile.into()))
            .unwrap_or(&0)
    }

    pub fn has(&self, layout: &str) -> bool {
        self.slices == slices(layout).into_iter().collect()
    }

    pub fn lists(&self, slice: &str) -> bool {
        let id = id_of(&slice.parse().unwrap());
        self.registrations
            .values()
            .any(|registration| registration.list.contains_key(&id))
    }

    pub fn lists_healthy(&self, slice: &str) -> bool {
        let id = id_of(&slice.parse().unwrap());
        self.healthy().any(|healthy| *healthy == id)
    }

    pub fn has_pod_on(&self, slice: &str) -> bool {
        self.is_held(&id_of(&slice.parse().unwrap()))
    }

    /// Every slice is listed and counted.
    pub fn offers_all(&self) -> bool {
        let all: Vec<_> = self.slices.iter().map(id_of).collect();
        self.healthy().count() == all.len()
            && self.healthy().all(|id| all.contains(id))
            && self.counts == self.kubelet_counts()
    }
}

pub struct TestNode {
    pub model: SharedModel,
    agent: Option<(CancellationToken, JoinHandle<Result<()>>)>,
}

impl TestNode {
    pub fn without_agent(seed: u64, layout: &str) -> Self {
        let state = ModelState::new(seed, slices(layout).into_iter().collect());
        Self {
            model: SharedModel::start(state),
            agent: None,
        }
    }

    /// Its kubelet posts no status unless it is told to.
    pub async fn serving(seed: u64, layout: &str) -> Self {
        let mut node = Self::without_agent(seed, layout);
        node.start_agent();
        node.until("the first offer", ModelState::offers_all).await;
        pass_ms(1000).await;
        node
    }

    pub fn start_agent(&mut self) {
        let card = ModelCard {
            shared: self.model.clone(),
            model: catalog::model("a100-80gb").unwrap(),
        };
        self.start_agent_on(card, RECOVER_AFTER);
    }

    pub fn start_agent_on(
        &mut self,
        cards: impl CardPort + Send + 'static,
        recover_after: Duration,
    ) {
        let trigger = self.model.trigger.clone();
        let reconciler = NodeReconciler::new(self.model.clone(), cards, trigger, recover_after);
        tokio::spawn(report(self.model.clone(), reconciler.snapshots()));
        let stop = CancellationToken::new();
        self.agent = Some((stop.clone(), tokio::spawn(reconciler.run(stop))));
    }

    pub fn ask_agent_to_stop(&self) {
        self.agent.as_ref().unwrap().0.cancel();
    }

    pub async fn stop_agent(&mut self) {
        self.ask_agent_to_stop();
        self.agent_ends().await.unwrap();
    }

    pub async fn agent_ends(&mut self) -> Result<()> {
        let (_, task) = self.agent.take().unwrap();
        timeout(Duration::from_secs(60), task)
            .await
            .expect("the agent ends")
            .unwrap()
    }

    pub fn is(&self, holds: impl FnOnce(&ModelState) -> bool) -> bool {
        self.model.with(|state| holds(state))
    }

    pub async fn until(&self, what: &str, holds: impl Fn(&ModelState) -> bool) {
        if timeout(Duration::from_secs(300), self.model.until(holds))
            .await
            .is_err()
        {
            panic!("never came: {what}; {:?}", self.violations());
        }
    }

    pub fn violations(&self) -> Vec<Violation> {
        self.model.change(|state| state.violations.clone())
    }

    #[track_caller]
    pub fn assert_safe(&self) {
        assert_eq!(self.violations(), []);
    }

    /// Writes GpuNode.spec, as the controller would.
    pub fn want(&self, layout: &str, draining: &str) {
        let card = WantedCard {
            uuid: CARD_UUID.into(),
            slices: slices(layout),
            draining: slices(draining),
            whole: false,
        };
        self.model
            .change(|state| Arc::make_mut(&mut state.gpu_node).spec.cards = vec![card]);
    }

    /// Returns the pod's name.
    pub fn submit(&self, profile: &str) -> String {
        self.model.change(|state| {
            state.pods_made += 1;
            let name = format!("pod-{}", state.pods_made);
            state.pods.push(ModelPod {
                name: name.clone(),
                resource: Resource::Slice(profile.into()),
                stage: PodStage::Pending,
                is_init_only: false,
            });
            name
        })
    }

    pub fn end_pod(&self, name: &str) {
        self.model.change(|state| state.end_pod(name));
    }

    pub fn fault(&self, slice: &Slice) {
        let fault = Fault {
            card: 0,
            instance_id: Some(slice.start),
            cause: FaultCause::Ecc,
        };
        self.model.with(|state| state.faults.push(fault));
        self.model.trigger.notify();
    }

    pub fn stop_kubelet(&self) {
        self.model.change(|state| {
            state.kubelet = KubeletStage::Down;
            state.kubelet_stops += 1;
            state.registrations.clear();
        });
    }

    /// Returns once it has admitted its pods again.
    pub async fn start_kubelet(&self, startup_ms: u64) {
        self.model
            .change(|state| state.kubelet = KubeletStage::Starting);
        pass_ms(startup_ms).await;
        self.model.change(ModelState::readmit);
    }
}

/// Stands in for the reporter.
async fn report(model: SharedModel, mut snapshots: watch::Receiver<Option<NodeSnapshot>>) {
    while snapshots.changed().await.is_ok() {
        let snapshot = snapshots.borrow_and_update().clone().unwrap();
        let stored = model.with(|state| state.gpu_node.clone());
        let status = status(
            &snapshot,
            stored.reported_cards(),
            &[],
            &|_| None,
            Vec::new(),
        );
        if model.with(|state| state.gpu_node.reported_cards() != status.cards) {
            model.change(|state| Arc::make_mut(&mut state.gpu_node).status = Some(status));
        }
    }
}
