//! Peak against size, by least squares: a part that is fixed, and a part that grows if the runs show one.

/// Runs of one size are taken to differ by this share, so that two points do not make a certain line.
const NOISE: f64 = 0.05;
/// A slope is known to within this many standard errors.
const STANDARD_ERRORS: f64 = 2.0;
/// Another shape must cut the line's error to this share, or it only follows noise.
const WORTHWHILE: f64 = 0.9;
/// The share of a peak that is taken to grow with size, until runs show otherwise. The rest, such as the
/// context and the weights, is fixed.
const GROWING_SHARE: f64 = 0.5;

#[derive(Clone, Copy, Debug)]
pub(super) struct Point {
    pub size: f64,
    pub mib: f64,
}

/// How the part that is not fixed grows with size.
#[derive(Clone, Copy, Debug)]
enum Shape {
    Linear,
    Square,
    Logarithmic,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Curve {
    shape: Shape,
    /// The largest size. Sizes are divided by it, so that their squares stay finite.
    scale: f64,
    /// The curve passes through the mean of the points.
    mean_term: f64,
    mean_mib: f64,
    slope: f64,
    slope_error: f64,
    /// The sizes are too few or too alike to show whether they drive memory.
    is_undecided: bool,
}

impl Curve {
    /// Flat, unless the peaks rise with size by more than their scatter explains.
    pub fn fit(points: &[Point]) -> Option<Self> {
        let scale = points.iter().map(|point| point.size).reduce(f64::max)?;
        let (line, line_error) = Self::least_squares(points, Shape::Linear, scale);
        let doubt = STANDARD_ERRORS * line.slope_error;
        // Two close sizes with different peaks make a line that is steeper than any square.
        let is_plausible = line.slope * line.mean_term <= 2.0 * line.mean_mib;
        if line.slope <= doubt || !is_plausible {
            return Some(Self {
                slope: 0.0,
                is_undecided: line.slope + doubt > GROWING_SHARE * line.mean_mib,
                ..line
            });
        }
        let (mut best, mut error_to_beat) = (line, WORTHWHILE * line_error);
        for shape in [Shape::Square, Shape::Logarithmic] {
            let (curve, error) = Self::least_squares(points, shape, scale);
            if error < error_to_beat {
                (best, error_to_beat) = (curve, error);
            }
        }
        Some(best)
    }

    pub fn at(&self, size: f64) -> f64 {
        let growth = size / self.scale;
        if self.is_undecided && growth > 1.0 {
            self.mean_mib * (1.0 + GROWING_SHARE * (growth - 1.0))
        } else if self.slope == 0.0 {
            self.mean_mib
        } else {
            self.mean_mib + self.slope * (self.shape.term(growth) - self.mean_term)
        }
    }

    /// The standard deviation of the points around the curve.
    pub fn deviation(&self, points: &[Point]) -> f64 {
        let parameters = if self.slope == 0.0 { 1 } else { 2 };
        let freedom = points.len().saturating_sub(parameters).max(1);
        let squares = self.residuals(points).map(|residual| residual * residual);
        (squares.sum::<f64>() / freedom as f64).sqrt()
    }

    /// How far each point lies above the curve.
    pub fn residuals(&self, points: &[Point]) -> impl Iterator<Item = f64> {
        points.iter().map(|point| point.mib - self.at(point.size))
    }

    /// The best curve of this shape that does not fall, and its error.
    fn least_squares(points: &[Point], shape: Shape, scale: f64) -> (Self, f64) {
        let count = points.len() as f64;
        let term = |point: &Point| shape.term(point.size / scale);
        let mean_term = points.iter().map(term).sum::<f64>() / count;
        let mean_mib = points.iter().map(|point| point.mib).sum::<f64>() / count;
        // Not zero, so that runs of one size give no slope and an enormous error.
        let (mut xx, mut xy, mut yy) = (f64::EPSILON, 0.0, 0.0);
        for point in points {
            let (x, y) = (term(point) - mean_term, point.mib - mean_mib);
            xx += x * x;
            xy += x * y;
            yy += y * y;
        }
        let slope = (xy / xx).max(0.0);
        let squares = (yy - slope * xy).max(0.0) + (NOISE * mean_mib).powi(2);
        let error = (squares / (count - 1.0).max(1.0)).sqrt();
        let curve = Self {
            shape,
            scale,
            mean_term,
            mean_mib,
            slope,
            slope_error: error / xx.sqrt(),
            is_undecided: false,
        };
        (curve, error)
    }
}

impl Shape {
    fn term(self, size: f64) -> f64 {
        match self {
            Self::Linear => size,
            Self::Square => size * size,
            Self::Logarithmic => size.ln(),
        }
    }
}
