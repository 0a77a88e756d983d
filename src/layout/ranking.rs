//! Keeps hosts in order of price, so that a pod does not have to look at every host.
//!
//! Pods that ask for the same GPUs share prices, and those that may also use the same hosts share an order.
//! Only a host that has changed is priced again.

use std::collections::{BTreeSet, HashMap};

/// Pods that differ in nothing but CPU, memory and rank.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Class {
    /// Numbers each distinct request for GPUs.
    pub shape: usize,
    pub pool: usize,
}

/// How a host has changed during a plan.
#[derive(Clone, Copy)]
pub(super) enum Change {
    /// What did not fit there still does not.
    Loss(usize),
    Gain(usize),
}

/// One shape's price on every host.
struct Prices<P> {
    by_host: Vec<Option<P>>,
    changes_read: usize,
    /// The hosts whose price has moved, in turn.
    moved: Vec<usize>,
}

/// One class's hosts.
struct Order<P> {
    hosts: BTreeSet<(P, usize)>,
    /// The price at which each host of the pool stands there.
    listed: Vec<Option<P>>,
    moves_read: usize,
}

pub(super) struct Ranking<P> {
    hosts: usize,
    by_shape: HashMap<usize, Prices<P>>,
    by_class: HashMap<Class, Order<P>>,
}

impl<P: Copy + Ord> Ranking<P> {
    pub fn new(hosts: usize) -> Self {
        Self { hosts, by_shape: HashMap::new(), by_class: HashMap::new() }
    }

    /// The hosts of the pool that have a price, the cheapest first.
    pub fn cheapest(
        &mut self,
        class: Class,
        pool: &[usize],
        changes: &[Change],
        price_of: impl Fn(usize) -> Option<P>,
    ) -> impl Iterator<Item = (P, usize)> {
        let prices = self.by_shape.entry(class.shape).or_insert_with(|| Prices {
            by_host: (0..self.hosts).map(&price_of).collect(),
            changes_read: changes.len(),
            moved: Vec::new(),
        });
        prices.catch_up(changes, price_of);
        let order = self.by_class.entry(class).or_insert_with(|| Order {
            hosts: pool.iter().filter_map(|host| Some((prices.by_host[*host]?, *host))).collect(),
            listed: pool.iter().map(|host| prices.by_host[*host]).collect(),
            moves_read: prices.moved.len(),
        });
        order.catch_up(pool, prices);
        order.hosts.iter().copied()
    }
}

impl<P: Copy + Ord> Prices<P> {
    fn catch_up(&mut self, changes: &[Change], price_of: impl Fn(usize) -> Option<P>) {
        let stale = changes[self.changes_read..].iter().filter_map(|change| match *change {
            Change::Loss(host) => self.by_host[host].map(|_| host),
            Change::Gain(host) => Some(host),
        });
        for host in stale.collect::<BTreeSet<_>>() {
            let price = price_of(host);
            if std::mem::replace(&mut self.by_host[host], price) != price {
                self.moved.push(host);
            }
        }
        self.changes_read = changes.len();
    }
}

impl<P: Copy + Ord> Order<P> {
    fn catch_up(&mut self, pool: &[usize], prices: &Prices<P>) {
        for &host in &prices.moved[self.moves_read..] {
            let Ok(position) = pool.binary_search(&host) else { continue };
            let price = prices.by_host[host];
            if let Some(listed) = std::mem::replace(&mut self.listed[position], price) {
                self.hosts.remove(&(listed, host));
            }
            self.hosts.extend(price.map(|price| (price, host)));
        }
        self.moves_read = prices.moved.len();
    }
}
