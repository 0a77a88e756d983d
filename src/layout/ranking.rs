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

/// Which hosts have changed during a plan.
pub(super) struct Changes {
    log: Vec<usize>,
    counts: Vec<u32>,
}

impl Changes {
    pub fn new(hosts: usize) -> Self {
        Self { log: Vec::new(), counts: vec![0; hosts] }
    }

    pub fn note(&mut self, host: usize) {
        self.log.push(host);
        self.counts[host] += 1;
    }
}

#[derive(Clone, Copy)]
struct Quote<P> {
    changes: u32,
    price: Option<P>,
}

struct Order<P> {
    hosts: BTreeSet<(P, usize)>,
    /// The price at which each host of the pool stands there.
    listed: Vec<Option<P>>,
    /// How much of the log it reflects.
    read: Option<usize>,
}

pub(super) struct Ranking<P> {
    by_shape: HashMap<usize, Vec<Option<Quote<P>>>>,
    by_class: HashMap<Class, Order<P>>,
}

impl<P: Copy + Ord> Ranking<P> {
    pub fn new() -> Self {
        Self { by_shape: HashMap::new(), by_class: HashMap::new() }
    }

    /// The hosts of the pool that have a price, the cheapest first.
    pub fn cheapest(
        &mut self,
        class: Class,
        pool: &[usize],
        changes: &Changes,
        price_of: impl Fn(usize) -> Option<P>,
    ) -> impl Iterator<Item = (P, usize)> {
        let quotes = self.by_shape.entry(class.shape).or_insert_with(|| vec![None; changes.counts.len()]);
        let order = self.by_class.entry(class).or_insert_with(|| Order {
            hosts: BTreeSet::new(),
            listed: vec![None; pool.len()],
            read: None,
        });
        let unread = order.read.replace(changes.log.len()).map(|read| &changes.log[read..]);
        let update = |position: usize| {
            let (host, changes) = (pool[position], changes.counts[pool[position]]);
            quotes[host].take_if(|quote| quote.changes != changes);
            let price = quotes[host].get_or_insert_with(|| Quote { changes, price: price_of(host) }).price;
            let listed = std::mem::replace(&mut order.listed[position], price);
            if listed != price {
                listed.map(|listed| order.hosts.remove(&(listed, host)));
                order.hosts.extend(price.map(|price| (price, host)));
            }
        };
        match unread.filter(|unread| unread.len() < pool.len()) {
            Some(unread) => unread.iter().filter_map(|host| pool.binary_search(host).ok()).for_each(update),
            None => (0..pool.len()).for_each(update),
        }
        order.hosts.iter().copied()
    }
}
