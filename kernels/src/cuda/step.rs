//! Launches `step.cu` and `noise.cu`.

use candle_core::{DType, Result};

use super::Gpu;
use super::launch::{Kernel, THREADS, grid_for, precision};
use super::memory::Address;
use crate::{Outcome, Step, Stepped, Tensor};

/// The squared error is summed in at most this many parts. It is part of every result.
const MAX_BLOCKS: usize = 256;

#[repr(C)]
struct StepArguments {
    latent: Address,
    conditional: Address,
    unconditional: Address,
    skipped: Address,
    history: Address,
    noise: Address,
    given: Address,
    mask: Address,
    kept: Address,
    next: Address,
    mean: Address,
    denoised: Address,
    squared_error: Address,
    count: u64,
    guidance: f32,
    skip_guidance: f32,
    latent_weight: f32,
    velocity_weight: f32,
    history_weight: f32,
    deviation: f32,
    sigma: f32,
    rounding: i32,
}

pub(crate) fn run(gpu: &Gpu, latent: &Tensor, op: Step) -> Result<Stepped> {
    let blocks = latent.elem_count().div_ceil(8 * THREADS).min(MAX_BLOCKS);
    let blank = || gpu.empty(latent.dims(), DType::F32);
    let stepped = Stepped {
        next: blank()?,
        mean: blank()?,
        denoised: op.denoise_from.map(|_| blank()).transpose()?,
        squared_error: gpu.empty(&[blocks], DType::F64)?,
    };
    let term = |term: Option<(&Tensor, f32)>| -> Result<(Address, f32)> {
        let (tensor, weight) = term.unzip();
        Ok((gpu.dense(tensor, DType::F32)?, weight.unwrap_or(0.0)))
    };
    let (drawn, given) = match op.outcome {
        Outcome::Mean => (None, None),
        Outcome::Drawn(noise, deviation) => (Some((noise, deviation)), None),
        Outcome::Given(next) => (None, Some(next)),
    };
    let (unconditional, guidance) = term(op.velocity.unconditional)?;
    let (skipped, skip_guidance) = term(op.velocity.skipped)?;
    let (history, history_weight) = term(op.history)?;
    let (noise, deviation) = term(drawn)?;
    let (denoised, sigma) = term(stepped.denoised.as_ref().zip(op.denoise_from))?;
    let arguments = StepArguments {
        latent: gpu.dense(latent, DType::F32)?,
        conditional: gpu.dense(op.velocity.conditional, DType::F32)?,
        unconditional,
        skipped,
        history,
        noise,
        given: gpu.dense(given, DType::F32)?,
        mask: gpu.dense(op.kept.map(|kept| kept.mask), DType::F32)?,
        kept: gpu.dense(op.kept.map(|kept| kept.values), DType::F32)?,
        next: gpu.address(&stepped.next)?,
        mean: gpu.address(&stepped.mean)?,
        denoised,
        squared_error: gpu.address(&stepped.squared_error)?,
        count: latent.elem_count() as u64,
        guidance,
        skip_guidance,
        latent_weight: op.latent_weight,
        velocity_weight: op.velocity_weight,
        history_weight,
        deviation,
        sigma,
        rounding: precision(op.round_to)?,
    };
    // SAFETY: the struct mirrors the kernel's, and `Kernels::step` checked every shape.
    unsafe { gpu.launch(Kernel::reducing("sampler_step", 1), [blocks, 1, 1], &arguments)? };
    Ok(stepped)
}

#[repr(C)]
struct NoiseArguments {
    output: Address,
    count: u64,
    seed: u64,
}

pub(crate) fn noise(gpu: &Gpu, seed: u64, shape: &[usize]) -> Result<Tensor> {
    let output = gpu.empty(shape, DType::F32)?;
    let count = output.elem_count();
    let arguments = NoiseArguments { output: gpu.address(&output)?, count: count as u64, seed };
    // SAFETY: the struct mirrors the kernel's, which writes `count` values.
    unsafe { gpu.launch(Kernel::plain("chacha_noise"), grid_for(count.div_ceil(16)), &arguments)? };
    Ok(output)
}
