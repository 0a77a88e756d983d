//! How much of a Kueue quota a pod may take.

use std::sync::Arc;

use super::candidates::Candidate;
use crate::device::{Prices, Shares};

#[derive(Clone, Debug)]
pub struct Allowance {
    pub most: Shares,
    pub prices: Arc<Prices>,
}

impl Allowance {
    /// Those that it pays for, or else the cheapest.
    pub(super) fn within<'a>(&self, mut devices: Vec<&'a Candidate>) -> Vec<&'a Candidate> {
        let price = |device: &&Candidate| self.prices.of(&device.resource);
        let cheapest = devices.iter().map(price).min().unwrap_or_default();
        devices.retain(|device| price(device) <= self.most.max(cheapest));
        devices
    }
}
