//! The memory that successful runs have proved to be enough.

use super::evidence::Evidence;
use super::query::Query;
use super::run::{Fact, floor};
use crate::units::Mib;

/// The nearest size at or above the pod's that succeeded stands for it. Smaller inputs can raise the need,
/// since real curves are not always monotonic. The error says why nothing is proved.
pub(super) fn proof(facts: &[Fact], query: &Query) -> Result<(Mib, Evidence), Evidence> {
    let successes = || facts.iter().filter(|fact| fact.succeeded_on().is_some());
    let sizes = successes().map(|fact| fact.size);
    let stand_in = sizes
        .filter(|size| size.is_some() == query.size.is_some() && *size >= query.size)
        .reduce(|a, b| if b < a { b } else { a })
        .ok_or_else(|| {
            successes()
                .next()
                .map_or(Evidence::NoSuccess, |_| Evidence::NoSuccessAtSize)
        })?;
    let floor = floor(facts, stand_in);
    let mut proofs: Vec<_> = successes().filter(|fact| fact.size == stand_in).collect();
    if let Some((on, failed_at)) = floor {
        // The other successes were easier than the run that failed, so they no longer prove anything.
        proofs.retain(|fact| {
            let was_harder = fact.measured().or(fact.succeeded_on()) > Some(on);
            was_harder
                || fact.index > failed_at
                    && fact
                        .peak()
                        .is_some_and(|seen| query.room_for_seen(seen) > on)
        });
        if proofs.is_empty() {
            return Err(Evidence::OutOfMemory { on });
        }
    }

    let bearing = || facts.iter().filter(|fact| fact.bears_on(stand_in));
    let peaks = || bearing().filter_map(Fact::peak);
    let devices = || proofs.iter().filter_map(|fact| fact.succeeded_on());
    let from_peaks = peaks()
        .map(|seen| query.room_for_seen(seen))
        .max()
        .unwrap_or_default();
    match Evidence::of_peaks(bearing())
        .filter(|_| proofs.iter().any(|fact| fact.measured().is_some()))
    {
        Some(evidence) => {
            // A slice that has served, and holds every peak, is not given up for the sake of a margin.
            let held = peaks()
                .map(|(peak, capacity)| query.device_for(peak).min(capacity))
                .max();
            let served = devices().filter(|device| Some(*device) >= held);
            Ok((served.fold(from_peaks, Mib::min), evidence))
        }
        None => {
            let on = devices().max().ok_or(Evidence::NoSuccess)?;
            Ok((on.max(from_peaks), Evidence::Reserved { on }))
        }
    }
}
