//! TeaCache's rescaling polynomials, which predict the change in the blocks' residual from the
//! change in their modulated input, and the file that stores them.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{Result, from_json, require};

const FORMAT: u32 = 1;
const TERMS: usize = 5;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Calibration {
    format: u32,
    /// The model that it was fitted on.
    pub model: String,
    /// A hash of the denoisers' tensor names and shapes, so that no other model can use it.
    pub fingerprint: String,
    /// The default for requests that turn TeaCache on and give no threshold.
    pub threshold: f64,
    /// One for each expert.
    pub curves: Vec<Curve>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Curve {
    /// From x⁴ down.
    coefficients: [f64; TERMS],
    /// The changes that it was fitted over. A polynomial says nothing beyond them.
    range: Option<[f64; 2]>,
}

impl Calibration {
    pub fn new(model: &str, fingerprint: &str, threshold: f64, curves: Vec<Curve>) -> Self {
        Self {
            format: FORMAT,
            model: model.to_owned(),
            fingerprint: fingerprint.to_owned(),
            threshold,
            curves,
        }
    }

    /// Coefficients that TeaCache's authors published for `model`.
    pub fn published(model: &str, threshold: f64, coefficients: [f64; TERMS]) -> Self {
        Self::new(model, "", threshold, vec![Curve { coefficients, range: None }])
    }

    pub fn from_json(json: Value) -> Result<Self> {
        let format = &json["format"];
        require!(
            *format == FORMAT,
            "calibration format {format} is unknown; this rollflow reads format {FORMAT}"
        );
        let calibration: Self = from_json(json)?;
        require!(calibration.threshold >= 0.0, "threshold must be 0 or more");
        Ok(calibration)
    }
}

impl Curve {
    pub fn at(&self, change: f64) -> f64 {
        let value =
            |x: f64| self.coefficients.iter().fold(0.0, |sum, coefficient| sum * x + coefficient);
        match self.range {
            Some([_, max]) if change > max => f64::INFINITY,
            Some([min, _]) => value(change.max(min)).max(0.0),
            None => value(change),
        }
    }

    /// The least-squares curve through pairs of changes: the input's, and the residual's. With too
    /// few to fit, it never lets a step be skipped.
    pub fn fit(pairs: &[[f64; 2]]) -> Self {
        let pairs: Vec<_> =
            pairs.iter().filter(|pair| pair.iter().all(|value| value.is_finite())).collect();
        let max = pairs.iter().map(|[x, _]| *x).fold(0.0, f64::max);
        if pairs.len() < TERMS || max == 0.0 {
            return Self { coefficients: [0.0; TERMS], range: Some([-1.0; 2]) };
        }
        // The normal equations, with x scaled to at most 1. The ridge keeps them solvable when the
        // input has few distinct values, as one that follows only the timestep does.
        let power = |x: f64, term: usize| (x / max).powi((TERMS - 1 - term) as i32);
        let mut rows: [[f64; TERMS + 1]; TERMS] = std::array::from_fn(|row| {
            std::array::from_fn(|column| {
                let product = |[x, y]: &&[f64; 2]| {
                    power(*x, row) * if column < TERMS { power(*x, column) } else { *y }
                };
                pairs.iter().map(product).sum::<f64>() + if row == column { 1e-10 } else { 0.0 }
            })
        });
        for pivot in 0..TERMS {
            let pivot_row = rows[pivot].map(|value| value / rows[pivot][pivot]);
            rows = rows.map(|row| {
                std::array::from_fn(|column| row[column] - row[pivot] * pivot_row[column])
            });
            rows[pivot] = pivot_row;
        }
        let min = pairs.iter().map(|[x, _]| *x).fold(max, f64::min);
        Self {
            coefficients: std::array::from_fn(|term| rows[term][TERMS] * power(1.0, term)),
            range: Some([min, max]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fit_finds_a_quartic_and_is_not_trusted_beyond_its_data() {
        let quartic =
            |x: f64| 500.0 * x.powi(4) - 280.0 * x.powi(3) + 56.0 * x * x - 3.8 * x + 0.26;
        let pairs: Vec<_> =
            (1..=30).map(|at| f64::from(at) / 100.0).map(|x| [x, quartic(x)]).collect();
        let curve = Curve::fit(&pairs);
        assert!(pairs.iter().all(|&[x, y]| (curve.at(x) - y).abs() < 1e-5), "{curve:?}");
        assert_eq!([curve.at(0.31), Curve::fit(&pairs[..4]).at(0.0)], [f64::INFINITY; 2]);
    }
}
