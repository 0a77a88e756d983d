//! The size of the allocation that failed, from a container's termination message.

use crate::units::Mib;

/// What stands before the size: JAX's, PyTorch's, Paddle's and TensorFlow's.
const LEAD_INS: [&str; 4] = [
    "trying to allocate ",
    "allocate request for ",
    "Tried to allocate ",
    "Cannot allocate ",
];

/// The last that is named, since earlier ones may be of trials that did no harm.
pub fn failed_allocation(text: &str) -> Option<Mib> {
    let places = LEAD_INS
        .iter()
        .flat_map(|lead_in| text.match_indices(lead_in));
    let sizes = places.filter_map(|(at, lead_in)| Some((at, amount(&text[at + lead_in.len()..])?)));
    sizes.max().map(|(_, size)| size)
}

/// Paddle writes GB for 2^30 bytes, so every unit is taken as binary.
fn amount(text: &str) -> Option<Mib> {
    let rest = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let number: f64 = text[..text.len() - rest.len()].parse().ok()?;
    let power = match rest
        .trim_start()
        .split(|c: char| !c.is_ascii_alphabetic())
        .next()?
    {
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
