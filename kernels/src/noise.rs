//! Standard normal noise from a seed. It is frozen: every release and device gives the same bits.

use std::f64::consts::TAU;

use candle_core::Result;
use rand_chacha::ChaCha12Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};

use crate::{Kernels, Tensor, cpu};

impl Kernels {
    /// Draws f32 values by Box–Muller. Elements 2i and 2i + 1 come from the low 24 bits of words
    /// 2i and 2i + 1 of ChaCha12, so any part can be drawn by itself.
    pub fn noise(&self, seed: u64, shape: &[usize]) -> Result<Tensor> {
        match self {
            Self::Fast(_) => draw(seed, shape, cpu::noise::normal_pair),
            Self::Reference => draw(seed, shape, reference),
            Self::Cuda(gpu) => crate::cuda::step::noise(gpu, seed, shape),
        }
    }
}

fn draw(seed: u64, shape: &[usize], pair: impl Fn(u32, u32) -> [f32; 2]) -> Result<Tensor> {
    let mut key = [0; 32];
    key[..8].copy_from_slice(&seed.to_le_bytes());
    let mut words = ChaCha12Rng::from_seed(key);
    let mut word = || words.next_u32() & 0xff_ffff;
    let values = std::iter::repeat_with(|| pair(word(), word())).flatten();
    Tensor::from_vec(values.take(shape.iter().product()).collect(), shape)
}

fn reference(radial: u32, angular: u32) -> [f32; 2] {
    let uniform = |word: u32| f64::from(word) / f64::from(1 << 24);
    let radius = (-2.0 * libm::log(1.0 - uniform(radial))).sqrt();
    let (sin, cos) = libm::sincos(TAU * uniform(angular));
    [(radius * cos) as f32, (radius * sin) as f32]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_series_hold_at_every_seam_and_end() {
        let seams = (0..24).flat_map(|bit| [1 << bit, (1 << bit) - 1, (4 << bit) / 3, 3 << bit]);
        let words = seams.flat_map(|word: u32| [word, !word]).map(|word| word & 0xff_ffff);
        for (radial, angular) in words.clone().flat_map(|a| words.clone().map(move |b| (a, b))) {
            let got = cpu::noise::normal_pair(radial, angular);
            let want = reference(radial, angular);
            for (got, want) in got.into_iter().zip(want) {
                assert!((got - want).abs() <= 1.2e-7 * want.abs() + 1e-14, "{radial} {angular}");
            }
        }
    }
}
