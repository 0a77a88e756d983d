//! Least squares, up to a parabola.

/// A higher degree must cut the error to this share, or it only follows noise.
const WORTHWHILE: f64 = 0.75;

#[derive(Clone, Copy, Debug)]
pub(super) struct Point {
    pub size: f64,
    pub mib: f64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Fit {
    /// The curve's value at the size that was asked for.
    pub mib: f64,
    /// The standard deviation of the points around the curve.
    pub error: f64,
    /// The most by which a point lies above it.
    pub worst: f64,
}

/// The simplest polynomial that explains the points, read at `size`.
///
/// Each degree adds one term that is orthogonal to those before, so there are no equations to solve.
pub(super) fn fit(points: &[Point], most_degree: usize, size: f64) -> Option<Fit> {
    let scale = points.iter().map(|point| point.size).reduce(f64::max)?;
    let sizes = Term {
        at_points: points.iter().map(|point| point.size / scale).collect(),
        at_size: size / scale,
    };
    let mut residuals: Vec<_> = points.iter().map(|point| point.mib).collect();
    let mut mib = 0.0;
    let mut terms = Vec::<Term>::new();
    let mut best = None::<Fit>;
    for degree in 0..=most_degree {
        let mut term = match terms.last() {
            Some(last) => last.times(&sizes),
            None => Term {
                at_points: vec![1.0; points.len()],
                at_size: 1.0,
            },
        };
        for earlier in &terms {
            let share = earlier.take_out_of(&mut term.at_points);
            term.at_size -= share * earlier.at_size;
        }
        // Too few different sizes for this degree.
        if dot(&term.at_points, &term.at_points) < 1e-18 {
            break;
        }
        mib += term.take_out_of(&mut residuals) * term.at_size;
        terms.push(term);

        let freedom = points.len().saturating_sub(degree + 1).max(1);
        let error = (dot(&residuals, &residuals) / freedom as f64).sqrt();
        if best.is_none_or(|best| error < WORTHWHILE * best.error) {
            let worst = residuals.iter().copied().fold(0.0, f64::max);
            best = Some(Fit { mib, error, worst });
        }
    }
    best
}

/// A polynomial, as its values.
struct Term {
    at_points: Vec<f64>,
    /// At the size that was asked for.
    at_size: f64,
}

impl Term {
    fn times(&self, other: &Self) -> Self {
        let pairs = self.at_points.iter().zip(&other.at_points);
        Self {
            at_points: pairs.map(|(a, b)| a * b).collect(),
            at_size: self.at_size * other.at_size,
        }
    }

    /// Subtracts the multiple of this term that explains the values best, and returns that multiple.
    fn take_out_of(&self, values: &mut [f64]) -> f64 {
        let share = dot(values, &self.at_points) / dot(&self.at_points, &self.at_points);
        for (value, own) in values.iter_mut().zip(&self.at_points) {
            *value -= share * own;
        }
        share
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
