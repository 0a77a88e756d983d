//! How fast a run is on slices.

use std::ops::RangeInclusive;

/// For slices of one to four compute slices.
pub const SPEED_COLUMNS: [&str; 4] = ["speed_1g", "speed_2g", "speed_3g", "speed_4g"];
/// Noise can make a slice look a little faster than its card. More is a per cent or a time, typed by mistake.
pub const PLAUSIBLE_SPEEDS: RangeInclusive<f64> = 0.001..=2.0;

/// One for each of [`SPEED_COLUMNS`]. A full card's speed is 1.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SliceSpeeds(pub [Option<f64>; 4]);

impl SliceSpeeds {
    /// On so many of a card's compute slices. A speed that is not given lies on the straight line between its
    /// neighbours, counting 0 for no slice and 1 for the card. Real curves lie above that line.
    pub fn on(self, slices: u32, of_card: u32) -> f64 {
        if slices >= of_card {
            return 1.0;
        }
        let mut below = (0, 0.0);
        let mut above = (of_card, 1.0);
        for (count, speed) in (1..of_card).zip(self.0) {
            match speed {
                Some(speed) if count == slices => return speed,
                Some(speed) if count < slices => below = (count, speed),
                Some(speed) if count < above.0 => above = (count, speed),
                _ => {}
            }
        }
        let part = f64::from(slices - below.0) / f64::from(above.0 - below.0);
        below.1 + part * (above.1 - below.1)
    }

    pub fn is_empty(self) -> bool {
        self.0.iter().all(Option::is_none)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_speed_that_is_not_given_lies_between_its_neighbours() {
        for (given, of_card, expected) in [
            ([None; 4], 7, [0.143, 0.286, 0.429, 0.571]),
            ([Some(0.4), None, None, None], 7, [0.4, 0.5, 0.6, 0.7]),
            ([None, None, Some(0.6), Some(0.9)], 7, [0.2, 0.4, 0.6, 0.9]),
            // An A30 has four compute slices.
            ([Some(0.4), None, None, Some(0.5)], 4, [0.4, 0.6, 0.8, 1.0]),
        ] {
            let speed = |slices| (SliceSpeeds(given).on(slices, of_card) * 1e3).round() / 1e3;
            assert_eq!([1, 2, 3, 4].map(speed), expected, "{given:?}");
        }
    }
}
