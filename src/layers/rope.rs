//! Rotary position embeddings (Su et al., 2021).

use std::collections::HashMap;

use candle_core::Result;
use rollflow_kernels::Tensor;

use super::ForwardContext;

/// RoPE over one or more axes, each of which rotates its own part of a head.
pub struct Rope {
    /// For each axis, the inverse frequency of each pair of features.
    inv_freq: Vec<Vec<f64>>,
    /// Whether the reference computes its angles in f32, which shows at distant positions.
    f32_angles: bool,
    attention_factor: f64,
}

impl Rope {
    pub fn new(axes_dims: &[usize], theta: f64) -> Self {
        let axis = |&dim: &usize| {
            (0..dim / 2)
                .map(|pair| libm::pow(theta, 2.0 * pair as f64 / dim as f64).recip())
                .collect()
        };
        let inv_freq = axes_dims.iter().map(axis).collect();
        Self { inv_freq, f32_angles: false, attention_factor: 1.0 }
    }

    /// RoPE over one axis, with f32 angles. `attention_factor` scales the cosines and sines.
    pub fn from_inv_freq(inv_freq: impl Iterator<Item = f32>, attention_factor: f64) -> Self {
        let inv_freq = vec![inv_freq.map(f64::from).collect()];
        Self { inv_freq, f32_angles: true, attention_factor }
    }

    pub fn with_f32_angles(axes_dims: &[usize], theta: f64) -> Self {
        Self { f32_angles: true, ..Self::new(axes_dims, theta) }
    }

    /// f32 `[tokens, head_dim]` on the device: a cosine and a sine for each pair.
    pub fn cos_sin<const AXES: usize>(
        &self,
        ctx: ForwardContext,
        positions: impl IntoIterator<Item = [isize; AXES]>,
    ) -> Result<Tensor> {
        let mut cache = HashMap::new();
        let mut cos_sin = Vec::new();
        for token in positions {
            for (axis, position) in token.into_iter().enumerate() {
                let pairs = cache
                    .entry((axis, position))
                    .or_insert_with(|| self.axis_cos_sin(axis, position));
                cos_sin.extend_from_slice(pairs);
            }
        }
        self.upload(ctx, cos_sin)
    }

    /// Qwen's M-RoPE, for a RoPE with one list of frequencies: pair `i` turns by a token's position
    /// on the axis `axis_of_pair[i]`.
    pub fn multimodal_cos_sin(
        &self,
        ctx: ForwardContext,
        positions: &[[usize; 3]],
        axis_of_pair: &[usize],
    ) -> Result<Tensor> {
        let end = positions.as_flattened().iter().max().map_or(0, |last| last + 1);
        let table =
            Vec::from_iter((0..end as isize).map(|position| self.axis_cos_sin(0, position)));
        let mut cos_sin = Vec::new();
        for token in positions {
            for (pair, &axis) in axis_of_pair.iter().enumerate() {
                cos_sin.extend_from_slice(&table[token[axis]][2 * pair..][..2]);
            }
        }
        self.upload(ctx, cos_sin)
    }

    fn upload(&self, ctx: ForwardContext, cos_sin: Vec<f32>) -> Result<Tensor> {
        let head_dim = 2 * self.inv_freq.iter().map(Vec::len).sum::<usize>();
        let rows = cos_sin.len() / head_dim;
        ctx.kernels.upload_unrounded(&Tensor::from_vec(cos_sin, (rows, head_dim))?)
    }

    fn axis_cos_sin(&self, axis: usize, position: isize) -> Vec<f32> {
        let pair = |&frequency: &f64| {
            let angle = match self.f32_angles {
                true => f64::from(position as f32 * frequency as f32),
                false => position as f64 * frequency,
            };
            let (sine, cosine) = libm::sincos(angle);
            [cosine, sine].map(|value| (self.attention_factor * value) as f32)
        };
        self.inv_freq[axis].iter().flat_map(pair).collect()
    }
}
