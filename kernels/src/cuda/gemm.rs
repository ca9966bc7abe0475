//! Launches `gemm.cu`.

use candle_core::{DType, Result, bail};

use super::elementwise::activation_code;
use super::launch::{Kernel, MixedRows, RawRows, grid_for, runs, to_i32};
use super::memory::Address;
use super::{Gpu, copy};
use crate::copy::Conversion;
use crate::{Activation, GemmKind, Linear, Matrix, Tensor};

/// Each kernel, with three stages of two tiles in shared memory, and the side of its output tile.
const SMALL: (Kernel, usize) = (Kernel::tensor_core("gemm_small", 3 * 2 * 32 * 256), 32);
const LARGE: (Kernel, usize) = (Kernel::tensor_core("gemm_large", 3 * 2 * 128 * 64), 128);
const MAX_GROUPS: usize = 128;

#[repr(C)]
struct Arguments {
    operands: Operands,
    weights: [Address; MAX_GROUPS],
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Operands {
    pub x: RawRows,
    pub output: RawRows,
    pub residual: RawRows,
    pub gate: MixedRows,
    pub bias: Address,
    pub addend: Address,
    pub output_f32: Address,
    pub counts: Address,
    pub lists: Address,
    pub rows: i32,
    pub inputs: i32,
    pub outputs: i32,
    pub rows_per_input: i32,
    pub activation: i32,
    pub scale: f32,
}

impl Operands {
    /// `x` is [`vec_aligned`].
    pub fn new(gpu: &Gpu, x: &Tensor, activation: Option<Activation>) -> Result<Self> {
        let (rows, inputs) = x.dims2()?;
        let x = gpu.rows(x)?;
        let activation = activation_code(activation);
        Ok(Self {
            x,
            rows: to_i32(rows)?,
            inputs: to_i32(inputs)?,
            rows_per_input: 1,
            activation,
            scale: 1.0,
            ..Self::default()
        })
    }

    /// Queues the GEMM for each of `weights`, whose groups have about `typical_rows` each.
    ///
    /// # Safety
    ///
    /// Every operand must cover the rows, or with `lists` those that are listed, and the weights'
    /// outputs. The weights must have x's inputs.
    pub unsafe fn queue(self, gpu: &Gpu, weights: &[&Matrix], typical_rows: usize) -> Result<()> {
        let (kernel, tile) = if typical_rows <= 2 * SMALL.1 { SMALL } else { LARGE };
        for (first, weights) in (0..).step_by(MAX_GROUPS).zip(weights.chunks(MAX_GROUPS)) {
            let resident = weights.iter().map(|weight| vec_aligned(gpu, weight.plain()?));
            let resident = resident.collect::<Result<Vec<_>>>()?;
            let outputs = weights[0].outputs();
            let rows = self.rows as u64;
            let operands = Self {
                outputs: to_i32(outputs)?,
                counts: self.counts + 4 * first,
                lists: self.lists + 4 * first * rows,
                ..self
            };
            let mut arguments = Arguments { operands, weights: [0; MAX_GROUPS] };
            for (address, weight) in arguments.weights.iter_mut().zip(&resident) {
                *address = gpu.address(weight)?;
            }
            let grid = [typical_rows.div_ceil(tile), outputs.div_ceil(tile), resident.len()];
            // SAFETY: the struct mirrors the kernel's, and the caller vouches for the operands.
            unsafe { gpu.launch(kernel, grid, &arguments)? };
        }
        Ok(())
    }
}

/// A matrix whose rows are whole, aligned chunks of eight.
pub(super) fn vec_aligned(gpu: &Gpu, x: &Tensor) -> Result<Tensor> {
    let x = gpu.resident(x)?;
    if x.dim(1)?.is_multiple_of(8) { copy::aligned(gpu, &x, 16) } else { copy::padded(gpu, &x) }
}

/// The address of a row of an f32 matrix, or zero if there is none.
fn f32_row(gpu: &Gpu, values: Option<&Tensor>, row: usize) -> Result<Address> {
    values.map_or(Ok(0), |values| gpu.address(&values.narrow(0, row, 0)?))
}

/// The LoRAs' output in f32, which the layer's GEMM adds to its accumulators.
fn lora_delta(gpu: &Gpu, x: &Tensor, op: Linear) -> Result<Option<Tensor>> {
    if op.loras.is_empty() {
        return Ok(None);
    }
    let delta = gpu.empty(&[x.dim(0)?, op.weight.outputs()], DType::F32)?;
    gpu.clear(&delta)?;
    for lora in op.loras {
        let down = Linear { gemm_kind: GemmKind::BatchInvariant, ..Linear::new(lora.down, None) };
        let hidden = vec_aligned(gpu, &linear(gpu, &lora.input_rows(x)?, down)?)?;
        let values = f32_row(gpu, Some(&delta), lora.rows.start)?;
        let up = Operands {
            addend: values,
            output_f32: values,
            scale: lora.scale,
            ..Operands::new(gpu, &hidden, None)?
        };
        // SAFETY: `Kernels::linear` checked the LoRA's shapes and its rows.
        unsafe { up.queue(gpu, &[lora.up], lora.rows.len())? };
    }
    Ok(Some(delta))
}

pub(crate) fn linear(gpu: &Gpu, x: &Tensor, op: Linear) -> Result<Tensor> {
    let (x, shape) = (vec_aligned(gpu, x)?, [x.dim(0)?, op.weight.outputs()]);
    let delta = lora_delta(gpu, &x, op)?;
    let is_f32 = op.gemm_kind == GemmKind::BatchInvariantF32;
    let output = gpu.empty(&shape, if is_f32 { DType::F32 } else { DType::BF16 })?;
    let bias = gpu.resident_if_any(op.bias)?;
    for run in runs(shape[0], &[op.gate, op.residual]) {
        let mut operands = Operands {
            gate: gpu.mixed_run_rows(op.gate, &run)?,
            residual: gpu.run_rows(op.residual, &run)?,
            bias: gpu.dense(bias.as_ref(), DType::BF16)?,
            addend: f32_row(gpu, delta.as_ref(), run.start)?,
            ..Operands::new(gpu, &x.narrow(0, run.start, run.len())?, op.activation)?
        };
        match is_f32 {
            true => operands.output_f32 = f32_row(gpu, Some(&output), run.start)?,
            false => operands.output = gpu.rows(&output)?.starting_at(run.start),
        }
        // SAFETY: `Kernels::linear` checked every operand.
        unsafe { operands.queue(gpu, &[op.weight], run.len())? };
    }
    Ok(output)
}

#[repr(C)]
struct FloatArguments {
    x: Address,
    weight: Address,
    bias: Address,
    addend: Address,
    output: Address,
    rows: i32,
    inputs: i32,
    outputs: i32,
    activation: i32,
}

/// For a layer whose weights are f32. So is its result.
pub(crate) fn linear_f32(gpu: &Gpu, x: &Tensor, op: Linear) -> Result<Tensor> {
    if op.gate.is_some() || op.residual.is_some() {
        bail!("on a GPU, a layer in f32 takes no gate or residual");
    }
    let (rows, inputs) = x.dims2()?;
    let outputs = op.weight.outputs();
    let [floats, rounded] =
        [DType::F32, DType::BF16].map(|dtype| copy::convert(gpu, x, Conversion::to(dtype)));
    let floats = floats?;
    let delta = lora_delta(gpu, &rounded?, op)?;
    let weight = gpu.resident(op.weight.plain()?)?;
    let bias = gpu.resident_if_any(op.bias)?;
    let output = gpu.empty(&[rows, outputs], DType::F32)?;
    let arguments = FloatArguments {
        x: gpu.address(&floats)?,
        weight: gpu.dense(&weight, DType::F32)?,
        bias: gpu.dense(bias.as_ref(), DType::F32)?,
        addend: gpu.dense(delta.as_ref(), DType::F32)?,
        output: gpu.address(&output)?,
        rows: to_i32(rows)?,
        inputs: to_i32(inputs)?,
        outputs: to_i32(outputs)?,
        activation: activation_code(op.activation),
    };
    // SAFETY: the struct mirrors the kernel's, and `Kernels::linear` checked every operand.
    unsafe { gpu.launch(Kernel::plain("gemm_f32"), grid_for(32 * rows * outputs), &arguments)? };
    Ok(output)
}
