//! The memory that successful runs have proved to be enough.

use super::evidence::Evidence;
use super::query::Query;
use super::run::{Fact, covers, floor};
use crate::units::Mib;

/// The nearest size at or above the pod's that succeeded stands for it. Smaller inputs can raise the need,
/// since real curves are not always monotonic. The error says why nothing is proved.
pub(super) fn proof(facts: &[Fact], query: &Query) -> Result<(Mib, Evidence), Evidence> {
    let successes: Vec<_> = facts
        .iter()
        .filter(|fact| fact.succeeded_on().is_some())
        .collect();
    if successes.is_empty() {
        return Err(Evidence::NoSuccess);
    }
    let stand_in = successes
        .iter()
        .map(|fact| fact.size)
        .filter(|size| size.is_some() == query.size.is_some() && covers(*size, query.size))
        .reduce(|a, b| if covers(b, a) { a } else { b })
        .ok_or(Evidence::NoSuccessAtSize)?;
    let mut proofs = successes;
    proofs.retain(|fact| fact.size == stand_in);
    if let Some((on, failed_at)) = floor(facts, stand_in) {
        // The other successes were easier than the run that failed, so they no longer prove anything.
        proofs.retain(|fact| {
            let was_harder = fact
                .measured()
                .or(fact.succeeded_on())
                .is_some_and(|memory| memory > on);
            let calls_for_more = fact
                .peak()
                .is_some_and(|seen| query.room_for_seen(seen) > on);
            was_harder || (fact.index > failed_at && calls_for_more)
        });
        if proofs.is_empty() {
            return Err(Evidence::OutOfMemory { on });
        }
    }

    let bearing = || facts.iter().filter(|fact| fact.bears_on(stand_in));
    let peaks = || bearing().filter_map(Fact::peak);
    let devices = proofs.iter().filter_map(|fact| fact.succeeded_on());
    let from_peaks = peaks()
        .map(|seen| query.room_for_seen(seen))
        .max()
        .unwrap_or_default();
    if proofs.iter().any(|fact| fact.measured().is_some())
        && let Some(evidence) = Evidence::of_peaks(bearing())
    {
        // A slice that has served, and holds every peak, is not given up for the sake of a margin.
        let holds_every_peak = |device: &Mib| {
            peaks().all(|(peak, capacity)| *device >= query.device_for(peak).min(capacity))
        };
        return Ok((
            devices.filter(holds_every_peak).fold(from_peaks, Mib::min),
            evidence,
        ));
    }
    let on = devices.max().ok_or(Evidence::NoSuccess)?;
    Ok((on.max(from_peaks), Evidence::Reserved { on }))
}
