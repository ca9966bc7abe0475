//! Tables of rotary positions (Su et al., 2021).

use std::collections::HashMap;

use candle_core::Result;
use rollflow_kernels::Tensor;

use super::ForwardContext;

/// How a head's columns are shared out among a token's coordinates.
pub struct Rotary {
    /// For each axis, each of its pairs' frequency.
    frequencies: Vec<Vec<f64>>,
    /// Whether the reference computes its angles in f32, which shows at distant positions.
    is_single: bool,
    amplitude: f64,
}

impl Rotary {
    pub fn new(axis_widths: &[usize], theta: f64) -> Self {
        let axis = |&width: &usize| {
            (0..width / 2)
                .map(|pair| libm::pow(theta, 2.0 * pair as f64 / width as f64).recip())
                .collect()
        };
        Self {
            frequencies: axis_widths.iter().map(axis).collect(),
            is_single: false,
            amplitude: 1.0,
        }
    }

    /// For one axis, in single precision. Every turn also scales by `amplitude`.
    pub fn of_frequencies(frequencies: impl Iterator<Item = f32>, amplitude: f64) -> Self {
        Self { frequencies: vec![frequencies.map(f64::from).collect()], is_single: true, amplitude }
    }

    pub fn in_single_precision(axis_widths: &[usize], theta: f64) -> Self {
        Self { is_single: true, ..Self::new(axis_widths, theta) }
    }

    /// f32 `[tokens, head width]` on the device: a cosine and a sine for each pair.
    pub fn turns<const AXES: usize>(
        &self,
        ctx: ForwardContext,
        tokens: impl IntoIterator<Item = [isize; AXES]>,
    ) -> Result<Tensor> {
        let (mut known, mut table) = (HashMap::new(), Vec::new());
        for token in tokens {
            for (axis, position) in token.into_iter().enumerate() {
                let turns =
                    known.entry((axis, position)).or_insert_with(|| self.along(axis, position));
                table.extend_from_slice(turns);
            }
        }
        let width = 2 * self.frequencies.iter().map(Vec::len).sum::<usize>();
        let rows = table.len() / width;
        ctx.kernels.upload_unrounded(&Tensor::from_vec(table, (rows, width))?)
    }

    fn along(&self, axis: usize, position: isize) -> Vec<f32> {
        let turn = |&frequency: &f64| {
            let angle = match self.is_single {
                true => f64::from(position as f32 * frequency as f32),
                false => position as f64 * frequency,
            };
            let (sine, cosine) = libm::sincos(angle);
            [cosine, sine].map(|own| (self.amplitude * own) as f32)
        };
        self.frequencies[axis].iter().flat_map(turn).collect()
    }
}
