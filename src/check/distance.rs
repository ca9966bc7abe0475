//! How far a model's results are from the reference's.

use crate::request::Trajectory;

/// Both are relative to the reference's standard deviation, and NaN if any result was NaN.
#[derive(Clone, Copy, Default)]
pub struct Distance {
    /// The root mean square of the errors.
    pub rms: f64,
    /// The largest error, which shows one wrong row or tile that the mean would hide. A value that
    /// is further from the mean than the deviation is measured against that distance instead.
    pub worst: f64,
}

/// Rounding to bf16 adds up to a hundredth or two through a model, and its worst element has up to
/// ten times that. A wrong index or a lost term gives errors as large as the values themselves.
pub const BF16_LIMIT: Distance = Distance { rms: 5e-2, worst: 3e-1 };
pub const F32_LIMIT: Distance = Distance { rms: 1e-4, worst: 6e-4 };

/// Unlike `f64::max`, it keeps a NaN.
fn larger(left: f64, right: f64) -> f64 {
    if left.is_nan() || left > right { left } else { right }
}

impl Distance {
    pub fn between(got: &[f32], want: &[f32]) -> Self {
        let count = want.len() as f64;
        let mean = want.iter().map(|&x| f64::from(x)).sum::<f64>() / count;
        let variance = want.iter().map(|&x| (f64::from(x) - mean).powi(2)).sum::<f64>() / count;
        let deviation = variance.max(f64::MIN_POSITIVE).sqrt();
        let mut squares = 0.0;
        let mut worst = 0.0;
        for (&got, &want) in got.iter().zip(want) {
            let error = f64::from(got - want).abs();
            squares += error * error;
            worst = larger(worst, error / deviation.max((f64::from(want) - mean).abs()));
        }
        Self { rms: (squares / count).sqrt() / deviation, worst }
    }

    /// Compares the first steps' updates, since the latents' noise would hide a wrong velocity.
    pub fn between_steps(ours: &Trajectory, reference: &Trajectory) -> Self {
        let moved = |trajectory: &Trajectory| -> Vec<f32> {
            let [start, end] =
                [0, 1].map(|index| trajectory.tensors["latents"].at(&[0, index]).values());
            start.iter().zip(end).map(|(start, end)| end - start).collect()
        };
        Self::between(&moved(ours), &moved(reference))
    }

    pub fn max(self, other: Self) -> Self {
        Self { rms: larger(self.rms, other.rms), worst: larger(self.worst, other.worst) }
    }

    pub fn is_within(self, limit: Self) -> bool {
        self.rms <= limit.rms && self.worst <= limit.worst
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_wrong_row_among_thousands_is_a_miss_and_so_is_a_nan() {
        let want: Vec<f32> = (0..4096 * 16).map(|index| (index as f32).sin()).collect();
        let mut got: Vec<f32> = want.iter().map(|x| 1.01 * x).collect();
        assert!(Distance::between(&got, &want).is_within(BF16_LIMIT));
        got[160..176].fill(0.0);
        let distance = Distance::between(&got, &want);
        assert!(distance.rms < BF16_LIMIT.rms && !distance.is_within(BF16_LIMIT));
        let nan = Distance::between(&[f32::NAN, 1.0], &[0.0, 1.0]);
        assert!(!Distance::default().max(nan).max(Distance::default()).is_within(BF16_LIMIT));
    }
}
