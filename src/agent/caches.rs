//! The agent's view of its own node in the API server.

use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::runtime::reflector::Store;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client};

use crate::api::gpu_node::GpuNode;
use crate::cluster::relists::Relists;
use crate::cluster::supervisor::Supervisor;
use crate::cluster::trim;
use crate::cluster::watch::{Trigger, named, reflect};

#[derive(Clone)]
pub struct NodeCaches {
    pub node_name: String,
    /// Notified of every change.
    pub trigger: Trigger,
    node: Store<Node>,
    /// Of the Node.
    pub relists: Arc<Relists>,
    gpu_node: Store<GpuNode>,
    pods: Store<Pod>,
}

/// A field selector.
pub fn pods_on(node_name: &str) -> String {
    format!("spec.nodeName={node_name}")
}

impl NodeCaches {
    pub fn watch(
        supervisor: &mut Supervisor,
        client: &Client,
        node_name: &str,
        trigger: &Trigger,
        on_pod_event: impl Fn(&Event<Pod>, &Store<Pod>) + Send + 'static,
    ) -> Self {
        let relists = Arc::new(Relists::default());
        let (of_node, node_trigger) = (relists.clone(), trigger.clone());
        let node = reflect(
            supervisor,
            Api::all(client.clone()),
            named(node_name),
            trim::node,
            move |event, _| {
                of_node.update(event, Timestamp::now());
                node_trigger.notify();
            },
        );
        let gpu_node = reflect(
            supervisor,
            Api::all(client.clone()),
            named(node_name),
            |_| {},
            trigger.on_any_event(),
        );
        let pod_trigger = trigger.clone();
        let pods = reflect(
            supervisor,
            Api::all(client.clone()),
            watcher::Config::default().fields(&pods_on(node_name)),
            trim::pod,
            move |event, pods| {
                on_pod_event(event, pods);
                pod_trigger.notify();
            },
        );
        Self {
            node_name: node_name.to_owned(),
            trigger: trigger.clone(),
            node,
            relists,
            gpu_node,
            pods,
        }
    }

    pub async fn wait_until_ready(&self) -> Result<()> {
        tokio::try_join!(
            self.node.wait_until_ready(),
            self.gpu_node.wait_until_ready(),
            self.pods.wait_until_ready()
        )?;
        Ok(())
    }

    pub fn node(&self) -> Option<Arc<Node>> {
        self.node.find(|_| true)
    }

    pub fn gpu_node(&self) -> Option<Arc<GpuNode>> {
        self.gpu_node.find(|_| true)
    }

    pub fn pods(&self) -> Vec<Arc<Pod>> {
        self.pods.state()
    }
}
