//! Seeds, and the standard normal noise that they stand for.
//!
//! All of this is frozen: a seed keeps its noise across releases and platforms.

use std::f32::consts::TAU;

use rand_mt::Mt;
use rollflow_kernels::{Kernels, Tensor};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::error::{Computed, Result, failed};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum, utoipa::ToSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Rng {
    Chacha,
    Torch,
}

/// Seeds fit a signed 64-bit integer.
pub const SEED_LIMIT: u64 = 1 << 63;

/// Seeds that we choose have 53 bits, so that JavaScript reads them exactly.
const SPARE_BITS: u32 = 64 - 53;

pub fn random_seed() -> Result<u64> {
    let bits = getrandom::u64().map_err(|error| failed!("cannot draw a seed: {error}"))?;
    Ok(bits >> SPARE_BITS)
}

fn derive(seed: u64, index: usize, purpose: &[u8]) -> u64 {
    let digest =
        Sha256::digest([&seed.to_le_bytes(), &(index as u64).to_le_bytes(), purpose].concat());
    u64::from_le_bytes(std::array::from_fn(|byte| digest[byte])) >> SPARE_BITS
}

pub fn row_seed(seed: u64, row: usize) -> u64 {
    if row == 0 { seed } else { derive(seed, row, b"") }
}

pub fn step_seed(row_seed: u64, step: usize) -> u64 {
    derive(row_seed, step, b"step")
}

/// The number in `[0, 1)` that samples the token at `index` of a completion.
pub fn token_uniform(row_seed: u64, index: usize) -> f64 {
    derive(row_seed, index, b"token") as f64 / (1u64 << 53) as f64
}

/// f32 noise on the kernels' device.
pub fn randn(kernels: &Kernels, rng: Rng, seed: u64, shape: &[usize]) -> Result<Tensor> {
    let values = match (rng, shape.iter().product()) {
        (Rng::Chacha, _) => return kernels.noise(seed, shape).computed(),
        (Rng::Torch, count @ ..TORCH_BLOCK) => torch_below_one_block(seed, count),
        (Rng::Torch, count) => torch(seed, count),
    };
    Tensor::from_vec(values, shape).and_then(|x| kernels.upload_unrounded(&x)).computed()
}

/// Box–Muller, from the low 24 bits of two words.
fn normal_pair(radial: u32, angular: u32) -> [f32; 2] {
    let uniform = |word: u32| (word & 0xff_ffff) as f32 / (1 << 24) as f32;
    let radius = (-2.0 * libm::logf(1.0 - uniform(radial))).sqrt();
    let (sin, cos) = libm::sincosf(TAU * uniform(angular));
    [radius * cos, radius * sin]
}

const TORCH_BLOCK: usize = 16;

/// `torch.randn` on a CPU generator, which keeps only the low 32 bits of its seed.
fn torch(seed: u64, count: usize) -> Vec<f32> {
    let mut twister = Mt::new(seed as u32);
    let block = |twister: &mut Mt| {
        let words: [u32; TORCH_BLOCK] = std::array::from_fn(|_| twister.next_u32());
        let pairs: [[f32; 2]; 8] = std::array::from_fn(|i| normal_pair(words[i], words[i + 8]));
        (0..TORCH_BLOCK).map(move |i| pairs[i % 8][i / 8])
    };
    let mut values: Vec<f32> = (0..count / TORCH_BLOCK).flat_map(|_| block(&mut twister)).collect();
    if values.len() < count {
        // PyTorch spends words on the ragged end, then draws the last sixteen values afresh.
        for _ in values.len()..count {
            twister.next_u32();
        }
        values.truncate(count - TORCH_BLOCK);
        values.extend(block(&mut twister));
    }
    values
}

/// PyTorch draws less than a block in f64, with the roles of the two uniforms exchanged.
fn torch_below_one_block(seed: u64, count: usize) -> Vec<f32> {
    let mut twister = Mt::new(seed as u32);
    let mut uniform = || (twister.next_u64() & ((1 << 53) - 1)) as f64 / (1u64 << 53) as f64;
    let pair = || {
        let (sin, cos) = libm::sincos(std::f64::consts::TAU * uniform());
        let radius = (-2.0 * libm::log1p(-uniform())).sqrt();
        [(radius * cos) as f32, (radius * sin) as f32]
    };
    std::iter::repeat_with(pair).flatten().take(count).collect()
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;
    use crate::testing;

    #[derive(Deserialize)]
    struct Records {
        draws: Vec<(Rng, u64, Vec<f32>)>,
        seeds: Vec<(u64, usize, u64, u64)>,
    }

    #[test]
    fn noise_and_seeds_match_independent_implementations() {
        let Records { draws, seeds } = testing::json("noise.json");
        assert!(!draws.is_empty() && !seeds.is_empty());
        for (rng, seed, expected) in draws {
            let kernels = Kernels::Fast(rollflow_kernels::Isa::best());
            let drawn: Vec<f32> =
                randn(&kernels, rng, seed, &[expected.len()]).unwrap().to_vec1().unwrap();
            assert_eq!(drawn.len(), expected.len());
            for (got, want) in drawn.iter().zip(&expected) {
                assert!(
                    (got - want).abs() < 2e-6,
                    "{rng:?} {seed}, {} values: {got} is not {want}",
                    drawn.len()
                );
            }
        }
        for (seed, index, row, step) in seeds {
            assert_eq!((row_seed(seed, index), step_seed(seed, index)), (row, step));
        }
    }
}
