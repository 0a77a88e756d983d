//! Which nodes a pod's constraints let it onto. The answer is kept, since it takes a look at every
//! node's labels, and many pods have the same constraints.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use k8s_openapi::api::core::v1::Node;

use crate::cluster::scheduling::NodeConstraints;

/// Pods can bring any number of different constraints.
const MOST_KEPT: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Access {
    Now,
    /// Once the node is ready and uncordoned.
    Later,
    Never,
}

#[derive(Default)]
pub(super) struct NodeAccess {
    nodes: Vec<Arc<Node>>,
    by_constraints: Mutex<HashMap<String, Arc<[Access]>>>,
}

impl NodeAccess {
    pub fn new(nodes: Vec<Arc<Node>>) -> Self {
        Self {
            nodes,
            by_constraints: Mutex::default(),
        }
    }

    /// In the order of the nodes.
    pub fn of(&self, constraints: &NodeConstraints) -> Arc<[Access]> {
        let access = |node: &Arc<Node>| {
            if !constraints.may_run_later(node) {
                Access::Never
            } else if constraints.may_run_now(node) {
                Access::Now
            } else {
                Access::Later
            }
        };
        let known = self.by_constraints.lock();
        let mut known = known.unwrap_or_else(PoisonError::into_inner);
        if known.len() >= MOST_KEPT {
            known.clear();
        }
        let entry = known.entry(constraints.key());
        entry
            .or_insert_with(|| self.nodes.iter().map(access).collect())
            .clone()
    }
}
