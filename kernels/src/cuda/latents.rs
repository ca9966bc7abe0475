//! Launches `latents.cu`.

use candle_core::{DType, Result};

use super::Gpu;
use super::launch::{Kernel, RawRows, grid_for, to_i32};
use super::memory::Address;
use crate::latents::MAX_TERMS;
use crate::{Rescaled, Tensor};

#[repr(C)]
struct MixArguments {
    terms: [Address; MAX_TERMS],
    output: Address,
    count: u64,
    weights: [f32; MAX_TERMS],
}

pub(crate) fn mix(gpu: &Gpu, terms: &[(&Tensor, f32)]) -> Result<Tensor> {
    let output = gpu.empty(terms[0].0.dims(), DType::F32)?;
    let mut arguments = MixArguments {
        terms: <_>::default(),
        output: gpu.address(&output)?,
        count: output.elem_count() as u64,
        weights: <_>::default(),
    };
    for (i, &(x, weight)) in terms.iter().enumerate() {
        (arguments.terms[i], arguments.weights[i]) = (gpu.dense(x, DType::F32)?, weight);
    }
    let grid = grid_for(output.elem_count().div_ceil(8));
    // SAFETY: the struct mirrors the kernel's, and every term has the output's shape.
    unsafe { gpu.launch(Kernel::plain("mix_latents"), grid, &arguments)? };
    Ok(output)
}

#[repr(C)]
struct RescaleArguments {
    conditional: Address,
    unconditional: Address,
    output: Address,
    channels: i32,
    height: i32,
    width: i32,
    patch: i32,
    weight: f32,
}

pub(crate) fn rescaled_guidance(gpu: &Gpu, op: Rescaled) -> Result<Tensor> {
    let (channels, height, width) = op.conditional.dims3()?;
    let output = gpu.empty(op.conditional.dims(), DType::F32)?;
    let arguments = RescaleArguments {
        conditional: gpu.dense(op.conditional, DType::F32)?,
        unconditional: gpu.dense(op.unconditional, DType::F32)?,
        output: gpu.address(&output)?,
        channels: to_i32(channels)?,
        height: to_i32(height)?,
        width: to_i32(width)?,
        patch: to_i32(op.patch)?,
        weight: op.weight,
    };
    let grid = grid_for(height * width / op.patch.pow(2));
    // SAFETY: the struct mirrors the kernel's, and the patches were checked to tile both tensors.
    unsafe { gpu.launch(Kernel::plain("rescale_guidance"), grid, &arguments)? };
    Ok(output)
}

#[repr(C)]
struct ChangeArguments {
    now: RawRows,
    before: RawRows,
    sums: Address,
    rows: u64,
    width: i32,
}

pub(crate) fn row_changes(gpu: &Gpu, now: &Tensor, before: &Tensor) -> Result<Tensor> {
    let (rows, width) = now.dims2()?;
    let sums = gpu.empty(&[rows, 2], DType::F32)?;
    let arguments = ChangeArguments {
        now: gpu.rows(now)?,
        before: gpu.rows(before)?,
        sums: gpu.address(&sums)?,
        rows: rows as u64,
        width: to_i32(width)?,
    };
    // SAFETY: the struct mirrors the kernel's, and both matrices have this shape.
    unsafe { gpu.launch(Kernel::plain("row_changes"), grid_for(32 * rows), &arguments)? };
    Ok(sums)
}
