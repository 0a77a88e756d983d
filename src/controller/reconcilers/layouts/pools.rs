//! Which nodes each pod may use, worked out once for all pods with the same constraints.

use std::collections::HashMap;

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use crate::cluster::scheduling::NodeConstraints;
use crate::planner::Pool;

type NodesByValue<'a> = HashMap<&'a str, Vec<usize>>;

pub struct Pools<'a> {
    nodes: Vec<&'a Node>,
    by_label: HashMap<&'a str, NodesByValue<'a>>,
    by_constraints: HashMap<String, usize>,
    pub all: Vec<Pool>,
}

impl<'a> Pools<'a> {
    pub fn new(nodes: Vec<&'a Node>) -> Self {
        Self {
            nodes,
            by_label: HashMap::new(),
            by_constraints: HashMap::new(),
            all: Vec::new(),
        }
    }

    pub fn of(&mut self, constraints: &'a NodeConstraints) -> usize {
        let next = self.all.len();
        let pool = *self.by_constraints.entry(constraints.key()).or_insert(next);
        if pool == next {
            let candidates = self.candidates(constraints).into_iter();
            self.all.push(
                candidates
                    .filter(|index| constraints.may_run_now(self.nodes[*index]))
                    .collect(),
            );
        }
        pool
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
        node.labels()
            .get(key)
            .into_iter()
            .for_each(|value| found.entry(value).or_default().push(index));
    }
    found
}
