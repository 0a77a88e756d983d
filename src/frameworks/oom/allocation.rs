//! The size of the allocation that failed, from the line that tells of it.

use crate::units::Mib;

/// What stands before the size, and the unit where none follows.
const LEAD_INS: [(&str, &str); 7] = [
    ("to allocate ", ""),
    ("allocate request for ", ""),
    ("Cannot allocate ", ""),
    ("allocating ", ""),
    ("amount of GPU memory (", ""),
    ("requested buffer of size ", "B"),
    ("requested bytes of ", "B"),
];

/// The last that is named, since earlier ones may be of trials that did no harm.
pub(super) fn failed_allocation(text: &str) -> Option<Mib> {
    let mut sizes = Vec::new();
    for (lead_in, unit) in LEAD_INS {
        for (at, _) in text.match_indices(lead_in) {
            sizes.extend(amount(&text[at + lead_in.len()..], unit).map(|size| (at, size)));
        }
    }
    sizes.into_iter().max().map(|(_, size)| size)
}

/// Paddle writes GB for 2^30 bytes, so every unit is taken as binary. CuPy puts commas between thousands.
fn amount(text: &str, known_unit: &str) -> Option<Mib> {
    let rest = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.' || c == ',');
    let digits = text[..text.len() - rest.len()].replace(',', "");
    let number: f64 = digits.parse().ok()?;
    let mut words = rest.trim_start().split(|c: char| !c.is_ascii_alphabetic());
    let unit = if known_unit.is_empty() {
        words.next()?
    } else {
        known_unit
    };
    let power = match unit {
        "B" | "bytes" => 0,
        "KiB" | "kB" | "KB" => 1,
        "MiB" | "MB" => 2,
        "GiB" | "GB" => 3,
        "TiB" | "TB" => 4,
        _ => return None,
    };
    Some(Mib::from_bytes((number * 1024f64.powi(power)) as u64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_frameworks_size_is_read() {
        for (text, expected) in [
            (
                "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 12582912000 bytes.",
                Some(12000),
            ),
            (
                "while trying to allocate 7.99GiB with allocator GPU_0_bfc on device 0",
                Some(8182),
            ),
            (
                "Failed to allocate request for 512.00MiB (536870912B) on device ordinal 0",
                Some(512),
            ),
            (
                "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 9.50 GiB",
                Some(2048),
            ),
            (
                "Out of memory error on GPU 0. Cannot allocate 1.500000GB memory on GPU 0",
                Some(1536),
            ),
            (
                "ran out of memory trying to allocate 40GiB; no failure\nTried to allocate 20.00 MiB",
                Some(20),
            ),
            ("NVML_SUCCESS == r INTERNAL ASSERT FAILED", None),
            (
                "Cannot allocate memory; trying to allocate 1.2.3 GiB; trying to allocate 4 élans",
                None,
            ),
        ] {
            assert_eq!(failed_allocation(text), expected.map(Mib), "{text}");
        }
    }
}
