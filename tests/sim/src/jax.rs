//! How JAX reads its environment and grows its memory pool.

use crate::world::MIB;

const NEW_FRACTION: &str = "XLA_CLIENT_MEM_FRACTION";
const OLD_FRACTION: &str = "XLA_PYTHON_CLIENT_MEM_FRACTION";

#[derive(Debug, PartialEq)]
pub struct Options {
    pub preallocate: bool,
    pub fraction: f64,
}

impl Options {
    /// An error here does not end JAX: it logs the text and runs on the CPU.
    pub fn from_env(env: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        let set = |name| env(name).filter(|value| !value.is_empty());
        let fraction = match (set(NEW_FRACTION), set(OLD_FRACTION)) {
            (Some(_), Some(_)) => {
                return Err(format!(
                    "{NEW_FRACTION} is specified together with {OLD_FRACTION}"
                ));
            }
            (Some(text), None) | (None, Some(text)) => text
                .trim()
                .parse()
                .map_err(|_| format!("could not convert string to float: '{text}'"))?,
            (None, None) => 0.75,
        };
        let preallocate = set("XLA_PYTHON_CLIENT_PREALLOCATE");
        Ok(Self {
            preallocate: !matches!(preallocate.as_deref(), Some("false" | "False" | "0")),
            fraction,
        })
    }
}

/// Regions are never given back, and a buffer lies within one.
pub struct Pool {
    cap: u64,
    size: u64,
    next_region: u64,
    room: Vec<u64>,
}

impl Pool {
    pub fn new(options: &Options, device_bytes: u64) -> Self {
        let cap = (device_bytes as f64 * options.fraction) as u64;
        Self {
            cap,
            size: 0,
            next_region: if options.preallocate {
                cap.max(1)
            } else {
                2 * MIB
            },
            room: Vec::new(),
        }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// `driver` is asked for each new region, and may refuse. False means out of memory.
    pub fn allocate(&mut self, bytes: u64, mut driver: impl FnMut(u64) -> bool) -> bool {
        let fitting = self.room.iter_mut().filter(|room| **room >= bytes);
        if let Some(room) = fitting.min() {
            *room -= bytes;
            return true;
        }
        let was_enough = self.next_region >= bytes;
        while self.next_region < bytes {
            self.next_region *= 2;
        }
        let mut region = self.next_region.min(self.cap - self.size);
        while region >= bytes && !driver(region) {
            region = region / 10 * 9;
        }
        if region < bytes {
            return false;
        }
        if was_enough {
            self.next_region *= 2;
        }
        self.size += region;
        self.room.push(region - bytes);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options(pairs: &[(&str, &str)]) -> Result<Options, String> {
        Options::from_env(|name| pairs.iter().find(|p| p.0 == name).map(|p| p.1.to_owned()))
    }

    /// The pool's size in MiB after 1.25 GiB of small buffers and one large one.
    fn pool(preallocate: bool, cap_mib: u64, large_mib: u64) -> Option<u64> {
        let options = Options {
            preallocate,
            fraction: 1.0,
        };
        let mut pool = Pool::new(&options, cap_mib * MIB);
        let mut buffers = std::iter::repeat_n(16, 80).chain([large_mib]);
        let fits = buffers.all(|mib| pool.allocate(mib * MIB, |_| true));
        fits.then(|| pool.size() / MIB)
    }

    #[test]
    fn the_pool_grows_by_doubling_up_to_its_cap() {
        assert_eq!(pool(false, 77824, 3994), Some(6 * 1024));
        assert_eq!(pool(false, 77824, 4198), Some(10 * 1024));
        assert_eq!(pool(false, 77824, 8294), Some(18 * 1024));
        assert_eq!(pool(false, 9247, 4198), Some(9247));
    }

    #[test]
    fn a_preallocated_pool_holds_what_a_grown_one_cannot() {
        assert_eq!(pool(false, 9247, 7680), None);
        assert_eq!(pool(true, 9247, 7680), Some(9247));
    }

    #[test]
    fn two_fraction_names_conflict_unless_one_is_empty() {
        let both = options(&[(NEW_FRACTION, "0.9"), (OLD_FRACTION, "0.9")]);
        assert!(both.unwrap_err().contains("is specified together with"));
        let blanked = options(&[(NEW_FRACTION, ""), (OLD_FRACTION, "0.9")]);
        assert_eq!(blanked.unwrap().fraction, 0.9);
        assert_eq!(options(&[]).unwrap().fraction, 0.75);
    }

    #[test]
    fn only_three_spellings_turn_preallocation_off() {
        for (text, on) in [
            ("false", false),
            ("False", false),
            ("0", false),
            ("FALSE", true),
            ("", true),
        ] {
            let options = options(&[("XLA_PYTHON_CLIENT_PREALLOCATE", text)]).unwrap();
            assert_eq!(options.preallocate, on, "{text:?}");
        }
    }
}
