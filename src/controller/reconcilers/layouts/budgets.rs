//! Each node's budget for drains, from one pass to the next.

use std::collections::HashMap;
use std::time::Instant;

use crate::planner::{DrainBudget, Host};

#[derive(Default)]
pub struct Budgets {
    /// A node whose budget is untouched has no entry.
    by_node: HashMap<String, DrainBudget>,
    epoch: Option<Instant>,
}

impl Budgets {
    pub fn is_spent(&self, node: &str, now: Instant) -> bool {
        self.by_node
            .get(node)
            .zip(self.epoch)
            .is_some_and(|(budget, epoch)| budget.is_spent(now - epoch))
    }

    /// Takes every node as the latest plan has left it.
    pub fn note<'h, 'a: 'h>(
        &mut self,
        hosts: impl Iterator<Item = (&'h str, &'h Host<'a>)>,
        now: Instant,
    ) {
        let time = now - *self.epoch.get_or_insert(now);
        let noted = hosts.filter_map(|(node, host)| {
            let mut budget = self.by_node.get(node).copied().unwrap_or_default();
            let was_spent = budget.renewal().is_some();
            budget.note(host, time);
            if budget.is_spent(time) && !was_spent {
                tracing::info!(node, "resting from drains, which have idled too much of it");
            }
            (!budget.is_untouched()).then(|| (node.to_owned(), budget))
        });
        self.by_node = noted.collect();
    }
}
