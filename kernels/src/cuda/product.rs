//! Launches `product.cu`.

use candle_core::{DType, Result, Tensor};

use super::elementwise::activation_code;
use super::launch::{Kernel, RawRows, int, runs};
use super::memory::Address;
use super::{Gpu, arrange};
use crate::{Activation, Linear, Matrix, Sums};

/// Each has three stages of two tiles.
const FEW: (Kernel, usize) = (Kernel::tiled("product_few", 3 * 2 * 32 * 256), 32);
const MANY: (Kernel, usize) = (Kernel::tiled("product_many", 3 * 2 * 128 * 64), 128);
const MOST_GROUPS: usize = 128;

#[repr(C)]
struct Arguments {
    operands: Operands,
    weights: [Address; MOST_GROUPS],
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Operands {
    pub x: RawRows,
    pub output: RawRows,
    pub gate: RawRows,
    pub residual: RawRows,
    pub bias: Address,
    pub before: Address,
    pub unrounded: Address,
    pub counts: Address,
    pub lists: Address,
    pub rows: i32,
    pub inputs: i32,
    pub outputs: i32,
    pub copies: i32,
    pub activation: i32,
    pub scale: f32,
}

impl Operands {
    /// `x` is [`whole`].
    pub fn new(gpu: &Gpu, x: &Tensor, activation: Option<Activation>) -> Result<Self> {
        let (rows, inputs) = x.dims2()?;
        let (x, activation) = (gpu.rows(x)?, activation_code(activation));
        Ok(Self {
            x,
            rows: int(rows)?,
            inputs: int(inputs)?,
            copies: 1,
            activation,
            scale: 1.0,
            ..Self::default()
        })
    }

    /// Queues the product for each of `weights`, whose groups have about `usual_rows` each.
    ///
    /// # Safety
    ///
    /// Every operand must cover the rows, or with `lists` those that are listed, and the weights'
    /// outputs. The weights must have x's inputs.
    pub unsafe fn queue(self, gpu: &Gpu, weights: &[&Matrix], usual_rows: usize) -> Result<()> {
        let (kernel, edge) = if usual_rows <= 2 * FEW.1 { FEW } else { MANY };
        for (first, weights) in (0..).step_by(MOST_GROUPS).zip(weights.chunks(MOST_GROUPS)) {
            let held =
                weights.iter().map(|own| whole(gpu, own.plain()?)).collect::<Result<Vec<_>>>()?;
            let (outputs, rows) = (weights[0].outputs(), self.rows as u64);
            let operands = Self {
                outputs: int(outputs)?,
                counts: self.counts + 4 * first,
                lists: self.lists + 4 * first * rows,
                ..self
            };
            let mut arguments = Arguments { operands, weights: [0; MOST_GROUPS] };
            for (address, weight) in arguments.weights.iter_mut().zip(&held) {
                *address = gpu.address(weight)?;
            }
            // SAFETY: the struct mirrors the kernel's, and the caller vouches for the operands.
            unsafe {
                gpu.launch(
                    kernel,
                    [usual_rows.div_ceil(edge), outputs.div_ceil(edge), held.len()],
                    &arguments,
                )?
            };
        }
        Ok(())
    }
}

/// A matrix whose rows are whole, aligned chunks of eight.
pub(super) fn whole(gpu: &Gpu, x: &Tensor) -> Result<Tensor> {
    let x = gpu.resident(x)?;
    if x.dim(1)?.is_multiple_of(8) {
        arrange::aligned(gpu, &x, 16)
    } else {
        arrange::padded(gpu, &x)
    }
}

pub(crate) fn linear(gpu: &Gpu, x: &Tensor, op: Linear) -> Result<Tensor> {
    let (x, shape) = (whole(gpu, x)?, [x.dim(0)?, op.weight.outputs()]);
    let at_row =
        |sums: Address, row: usize| if sums == 0 { 0 } else { sums + (4 * row * shape[1]) as u64 };

    // The pairs are summed first, in f32, and the layer's own product adds them.
    let updates = (!op.low_ranks.is_empty()).then(|| gpu.empty(&shape, DType::F32)).transpose()?;
    updates.iter().try_for_each(|own| gpu.clear(own))?;
    let updates_at = gpu.dense(updates.as_ref(), DType::F32)?;
    for pair in op.low_ranks {
        let down = Linear { sums: Sums::Steady, ..Linear::new(pair.down, None) };
        let (hidden, sums) = (
            whole(gpu, &linear(gpu, &pair.own_rows(&x)?, down)?)?,
            at_row(updates_at, pair.rows.start),
        );
        let up = Operands {
            before: sums,
            unrounded: sums,
            scale: pair.scale,
            ..Operands::new(gpu, &hidden, None)?
        };
        // SAFETY: `Kernels::linear` checked the pair's shapes and its rows.
        unsafe { up.queue(gpu, &[pair.up], pair.rows.len())? };
    }

    let is_unrounded = op.sums == Sums::Unrounded;
    let (output, bias) = (
        gpu.empty(&shape, if is_unrounded { DType::F32 } else { DType::BF16 })?,
        gpu.resident_if_any(op.bias)?,
    );
    for run in runs(shape[0], &[op.gate, op.residual]) {
        let mut operands = Operands {
            gate: gpu.run_rows(op.gate, &run)?,
            residual: gpu.run_rows(op.residual, &run)?,
            bias: gpu.dense(bias.as_ref(), DType::BF16)?,
            before: at_row(updates_at, run.start),
            ..Operands::new(gpu, &x.narrow(0, run.start, run.len())?, op.activation)?
        };
        match is_unrounded {
            true => operands.unrounded = at_row(gpu.address(&output)?, run.start),
            false => operands.output = gpu.rows(&output)?.starting_at(run.start),
        }
        // SAFETY: `Kernels::linear` checked every operand.
        unsafe { operands.queue(gpu, &[op.weight], run.len())? };
    }
    Ok(output)
}
