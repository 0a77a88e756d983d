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
    let dot = |a: &[f64], b: &[f64]| {
        a.iter()
            .zip(b)
            .take(points.len())
            .map(|(a, b)| a * b)
            .sum::<f64>()
    };
    let scale = points.iter().map(|point| point.size).reduce(f64::max)?;
    // `size` rides along as one more point, of no weight and of value zero.
    let sizes: Vec<_> = points
        .iter()
        .map(|point| point.size)
        .chain([size])
        .map(|size| size / scale)
        .collect();
    let mut residuals: Vec<_> = points.iter().map(|point| point.mib).chain([0.0]).collect();
    let (mut terms, mut best) = (Vec::<(Vec<f64>, f64)>::new(), None::<Fit>);
    for degree in 0..=most_degree {
        let mut term = match terms.last() {
            Some((last, _)) => last
                .iter()
                .zip(&sizes)
                .map(|(value, size)| value * size)
                .collect(),
            None => vec![1.0; sizes.len()],
        };
        for (other, norm) in &terms {
            let share = dot(&term, other) / norm;
            subtract(&mut term, share, other);
        }
        let norm = dot(&term, &term);
        // Too few different sizes for this degree.
        if norm < 1e-18 {
            break;
        }
        let share = dot(&residuals, &term) / norm;
        subtract(&mut residuals, share, &term);
        terms.push((term, norm));

        let (at_size, at_points) = residuals.split_last()?;
        let freedom = points.len().saturating_sub(degree + 1).max(1);
        let error = (dot(at_points, at_points) / freedom as f64).sqrt();
        if best.is_none_or(|best| error < WORTHWHILE * best.error) {
            best = Some(Fit {
                mib: -at_size,
                error,
                worst: at_points.iter().copied().fold(0.0, f64::max),
            });
        }
    }
    best
}

fn subtract(values: &mut [f64], share: f64, term: &[f64]) {
    values
        .iter_mut()
        .zip(term)
        .for_each(|(value, term)| *value -= share * term);
}
