//! Which nodes each pod may use, worked out once for all pods with the same constraints.

use std::collections::HashMap;

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::scheduling::NodeConstraints;
use crate::planner::NodeSet;

type NodesByValue<'a> = HashMap<&'a str, Vec<usize>>;

pub struct NodeSets<'a> {
    nodes: Vec<&'a Node>,
    by_label: HashMap<&'a str, NodesByValue<'a>>,
    by_constraints: HashMap<String, usize>,
    pub sets: Vec<NodeSet>,
}

impl<'a> NodeSets<'a> {
    pub fn new(nodes: Vec<&'a Node>) -> Self {
        Self {
            nodes,
            by_label: HashMap::new(),
            by_constraints: HashMap::new(),
            sets: Vec::new(),
        }
    }

    /// Which of the sets is this pod's.
    pub fn index_for(&mut self, constraints: &'a NodeConstraints) -> usize {
        let key = constraints.key();
        if let Some(index) = self.by_constraints.get(&key) {
            return *index;
        }
        let candidates = self.candidates(constraints).into_iter();
        let set = candidates.filter(|node| constraints.may_run_now(self.nodes[*node]));
        let index = self.sets.len();
        self.sets.push(set.collect());
        self.by_constraints.insert(key, index);
        index
    }

    /// Pods that each select a node of their own would otherwise each cost a look at every node.
    fn candidates(&mut self, constraints: &'a NodeConstraints) -> Vec<usize> {
        let labelled = constraints.node_selector.iter().map(|(key, value)| {
            let by_value = self
                .by_label
                .entry(key)
                .or_insert_with(|| by_value(&self.nodes, key));
            by_value.get(value.as_str()).cloned().unwrap_or_default()
        });
        labelled
            .min_by_key(Vec::len)
            .unwrap_or_else(|| (0..self.nodes.len()).collect())
    }
}

fn by_value<'a>(nodes: &[&'a Node], key: &str) -> NodesByValue<'a> {
    let mut found = NodesByValue::new();
    for (index, node) in nodes.iter().enumerate() {
        if let Some(value) = node.labels().get(key) {
            found.entry(value).or_default().push(index);
        }
    }
    found
}
