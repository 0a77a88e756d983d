//! Keeps hosts in order of price, so that a pod does not have to price every host.
//!
//! Pods that ask for the same GPUs share an order. Only a host that has changed is priced again.

use std::collections::{BTreeSet, HashMap};

/// Numbers each distinct request for GPUs.
pub(super) type Shape = usize;

/// How a host has changed during a plan.
#[derive(Clone, Copy)]
pub(super) enum Change {
    /// What did not fit there still does not.
    Loss(usize),
    Gain(usize),
}

/// One shape's.
struct Prices<P> {
    by_host: Vec<Option<P>>,
    in_order: BTreeSet<(P, usize)>,
    changes_read: usize,
}

pub(super) struct Ranking<P> {
    hosts: usize,
    by_shape: HashMap<Shape, Prices<P>>,
}

impl<P: Copy + Ord> Ranking<P> {
    pub fn new(hosts: usize) -> Self {
        Self {
            hosts,
            by_shape: HashMap::new(),
        }
    }

    /// The hosts that have a price, the cheapest first.
    pub fn cheapest(
        &mut self,
        shape: Shape,
        changes: &[Change],
        price_of: impl Fn(usize) -> Option<P>,
    ) -> impl Iterator<Item = (P, usize)> {
        let prices = self.by_shape.entry(shape).or_insert_with(|| {
            let by_host: Vec<_> = (0..self.hosts).map(&price_of).collect();
            let in_order = by_host
                .iter()
                .zip(0..)
                .filter_map(|(price, host)| Some(((*price)?, host)))
                .collect();
            Prices {
                by_host,
                in_order,
                changes_read: changes.len(),
            }
        });
        prices.catch_up(changes, price_of);
        prices.in_order.iter().copied()
    }
}

impl<P: Copy + Ord> Prices<P> {
    fn catch_up(&mut self, changes: &[Change], price_of: impl Fn(usize) -> Option<P>) {
        let stale = changes[self.changes_read..]
            .iter()
            .filter_map(|change| match *change {
                Change::Loss(host) => self.by_host[host].map(|_| host),
                Change::Gain(host) => Some(host),
            });
        for host in stale.collect::<BTreeSet<_>>() {
            let price = price_of(host);
            let before = std::mem::replace(&mut self.by_host[host], price);
            if before != price {
                if let Some(before) = before {
                    self.in_order.remove(&(before, host));
                }
                self.in_order.extend(price.map(|price| (price, host)));
            }
        }
        self.changes_read = changes.len();
    }
}
