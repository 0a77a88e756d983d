//! Fits a run's time against its device's share of a card.
//!
//! On a share `s`, a run takes `sqrt(1 - x^2 + (x / s)^2)` times as long as on the full card. `x`,
//! the scaling, is 0 for work that gains nothing from more of a card, and 1 for work that gains in
//! proportion.

/// What is assumed before two devices have been timed.
const PRIOR_SCALING: f64 = 0.5;
const PRIOR_DEVIATION: f64 = 0.35;
/// The variance of the logarithm of like runs' times, until runs show more: a deviation of 10%.
const LEAST_VARIANCE: f64 = 0.01;
/// With that variance, a device's own times and the curve weigh the same at this many runs.
const RUNS_TO_TRUST: f64 = 2.0;
/// A scaling whose misfit is within this of the best is within two standard deviations.
const PLAUSIBLE: f64 = 4.0;
const SCALING_STEPS: u32 = 100;

/// Devices that are taken to be equally fast.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct SpeedClass {
    pub speed_share: f64,
    /// The card's memory, over the largest card's.
    pub card_size: f64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Timing {
    pub class: SpeedClass,
    /// Equal for inputs of one size.
    pub size_band: Option<i64>,
    pub log_seconds: f64,
}

#[derive(Clone, Debug)]
pub(super) struct SpeedCurve {
    scaling: f64,
    /// The logarithm of how much slower than the curve each timed class is taken to be.
    corrections: Vec<(SpeedClass, f64)>,
}

/// The runs of one size on one class of device.
struct Sample {
    class: SpeedClass,
    size_band: Option<i64>,
    runs: f64,
    mean_log_seconds: f64,
}

impl SpeedClass {
    pub const FULL_CARD: Self = Self {
        speed_share: 1.0,
        card_size: 1.0,
    };

    /// A smaller card is taken for a slice of that much memory. Its SMs tend to be slower too, so
    /// work that gains nothing from more SMs still loses there.
    fn log_slowdown(self, scaling: f64) -> f64 {
        let on = |x: f64, share: f64| (1.0 - x * x + (x / share).powi(2)).ln() / 2.0;
        on(scaling, self.speed_share) + on(scaling.max(PRIOR_SCALING), self.card_size)
    }
}

impl Default for SpeedCurve {
    fn default() -> Self {
        Self {
            scaling: PRIOR_SCALING,
            corrections: Vec::new(),
        }
    }
}

impl SpeedCurve {
    pub fn slowdown(&self, class: SpeedClass) -> f64 {
        let correction = |wanted: SpeedClass| {
            let found = self.corrections.iter().find(|(class, _)| *class == wanted);
            found.map_or(0.0, |(_, correction)| *correction)
        };
        let corrected = correction(class) - correction(SpeedClass::FULL_CARD);
        (class.log_slowdown(self.scaling) + corrected)
            .max(0.0)
            .exp()
    }

    /// Each class keeps a part of its distance from the curve, and more of it the more runs agree.
    fn corrected(scaling: f64, sizes: &[&[Sample]], variance: f64) -> Self {
        let mut sums = Vec::<(SpeedClass, f64, f64)>::new();
        for samples in sizes {
            let on_the_largest = samples
                .iter()
                .filter(|sample| sample.class.card_size == 1.0);
            let Some(level) = mean_level(on_the_largest, scaling) else {
                continue;
            };
            for sample in *samples {
                let distance = sample.runs * (sample.level(scaling) - level);
                match sums.iter_mut().find(|(class, ..)| *class == sample.class) {
                    Some((_, runs, sum)) => (*runs, *sum) = (*runs + sample.runs, *sum + distance),
                    None => sums.push((sample.class, sample.runs, distance)),
                }
            }
        }
        let doubt = RUNS_TO_TRUST * variance / LEAST_VARIANCE;
        let correction = |(class, runs, sum): (_, f64, f64)| (class, sum / (runs + doubt));
        Self {
            scaling,
            corrections: sums.into_iter().map(correction).collect(),
        }
    }
}

impl Sample {
    /// The logarithm of the time that it implies for a full card.
    fn level(&self, scaling: f64) -> f64 {
        self.mean_log_seconds - self.class.log_slowdown(scaling)
    }
}

/// The likeliest curve, and the steepest that is plausible.
pub(super) fn fit_curves(timings: &[Timing]) -> (SpeedCurve, SpeedCurve) {
    let (samples, variance) = samples_and_variance(timings);
    let by_size = samples.chunk_by(|a, b| a.size_band == b.size_band);
    let sizes: Vec<_> = by_size.filter(|samples| samples.len() > 1).collect();
    // Another card's time says nothing of how the work scales within one.
    let by_card = sizes
        .iter()
        .flat_map(|samples| samples.chunk_by(|a, b| a.class.card_size == b.class.card_size));
    let comparable: Vec<_> = by_card.filter(|samples| samples.len() > 1).collect();

    let mut misfits = Vec::new();
    for step in 0..=SCALING_STEPS {
        let scaling = f64::from(step) / f64::from(SCALING_STEPS);
        let spread: f64 = comparable.iter().map(|alike| spread(alike, scaling)).sum();
        let from_prior = ((scaling - PRIOR_SCALING) / PRIOR_DEVIATION).powi(2);
        misfits.push((scaling, spread / variance + from_prior));
    }
    let best = misfits.iter().copied().min_by(|a, b| a.1.total_cmp(&b.1));
    let (likely, least) = best.unwrap_or((PRIOR_SCALING, 0.0));
    let steepest = misfits
        .iter()
        .rfind(|(_, misfit)| *misfit <= least + PLAUSIBLE)
        .map_or(likely, |(scaling, _)| *scaling);
    (
        SpeedCurve::corrected(likely, &sizes, variance),
        SpeedCurve::corrected(steepest, &sizes, variance),
    )
}

/// In order of size and card. The variance is that of runs around the means of their samples.
fn samples_and_variance(timings: &[Timing]) -> (Vec<Sample>, f64) {
    let key = |timing: &Timing| {
        let class = timing.class;
        // Positive floats sort as their bits do.
        let bits = [class.card_size, class.speed_share].map(f64::to_bits);
        (timing.size_band, bits)
    };
    let mut sorted = timings.to_vec();
    sorted.sort_by_key(key);
    let mut samples = Vec::new();
    let mut squares = 0.0;
    for alike in sorted.chunk_by(|a, b| key(a) == key(b)) {
        let logs = alike.iter().map(|timing| timing.log_seconds);
        let runs = alike.len() as f64;
        let mean = logs.clone().sum::<f64>() / runs;
        squares += logs.map(|log| (log - mean).powi(2)).sum::<f64>();
        samples.push(Sample {
            class: alike[0].class,
            size_band: alike[0].size_band,
            runs,
            mean_log_seconds: mean,
        });
    }
    let freedom = (timings.len() - samples.len()).max(1);
    (samples, (squares / freedom as f64).max(LEAST_VARIANCE))
}

fn mean_level<'a>(samples: impl Iterator<Item = &'a Sample>, scaling: f64) -> Option<f64> {
    let (mut runs, mut sum) = (0.0, 0.0);
    for sample in samples {
        runs += sample.runs;
        sum += sample.runs * sample.level(scaling);
    }
    (runs > 0.0).then(|| sum / runs)
}

/// How much these samples disagree on a full card's time, as a sum of squares.
fn spread(samples: &[Sample], scaling: f64) -> f64 {
    let mean = mean_level(samples.iter(), scaling).unwrap_or_default();
    let square = |sample: &Sample| sample.runs * (sample.level(scaling) - mean).powi(2);
    samples.iter().map(square).sum()
}
