//! The linear layer: each task takes a block of rows through a block of weights.

use std::iter::zip;
use std::ops::Range;

use candle_core::Result;
use fearless_simd::f32x16;
use fearless_simd::prelude::*;
use rayon::prelude::*;

use super::buffer::{Aligned, Output};
use super::gemm::{Gemm, PANEL_STRIPS, TILE_ROWS};
use super::simd::{Widen, prefetch, widen_into};
use super::{Isa, LANES, math, peak};
use crate::matrix::with_strips;
use crate::operand::Floats;
use crate::{Activation, Linear, Lora, Tensor};

/// Inputs are summed in blocks of this many, then the blocks in turn. It keeps widened weights
/// in L2 and rounding error low, and it is part of every result: changing it changes bits.
const BLOCK_K: usize = 512;

/// Columns in a task: widened, a block of their weights takes 256 KB.
const BLOCK_N: usize = 2 * PANEL_STRIPS * LANES;

/// Enough rows that widening costs under 1%, and few enough that they stay in L3.
const MAX_BLOCK_M: usize = 768;

/// Rows that are multiplied and finished together. No more than this many are bound by memory,
/// so they widen weights in registers instead of keeping a widened copy.
const RUN_ROWS: usize = 2 * TILE_ROWS;

/// Bytes in a cache line.
const CACHE_LINE: usize = 64;

pub(crate) fn run(isa: Isa, x: &Tensor, op: Linear) -> Result<Tensor> {
    op.weight.check_packed()?;
    let (rows, inputs) = x.dims2()?;
    let width = op.weight.outputs();
    peak::count(rows * inputs * width);
    let project = |lora: &Lora| {
        lora.up.check_packed()?;
        run(isa, &lora.input_rows(x)?, Linear::new(lora.down, None))?
            .map_host(|hidden| hidden * f64::from(lora.scale))
    };
    let projected = op.loras.iter().map(project).collect::<Result<Vec<_>>>()?;
    let loras = op.loras.iter().zip(&projected);
    let loras = loras.map(|(lora, projected)| Ok((lora, Floats::of(projected)?)));
    let layer = Layer {
        isa,
        inputs,
        width,
        input: Floats::of(x)?,
        loras: loras.collect::<Result<_>>()?,
        bias: op.bias.map(Floats::dense).transpose()?,
        activation: op.activation,
        gate: op.gate.map(|rows| rows.borrow()).transpose()?,
        residual: op.residual.map(|rows| rows.borrow()).transpose()?,
        output: Output::new(rows * width),
    };
    // Tasks are even in size and divide evenly among the threads.
    let blocks_n = width.div_ceil(BLOCK_N);
    let threads = rayon::current_num_threads();
    let mut blocks_m = rows.div_ceil(MAX_BLOCK_M).max(1);
    while blocks_n * blocks_m < 4 * threads && !(blocks_n * blocks_m).is_multiple_of(threads) {
        blocks_m += 1;
    }
    let block_rows = rows.div_ceil(blocks_m).max(1).next_multiple_of(TILE_ROWS);
    let widened_len = if rows > RUN_ROWS { inputs.min(BLOCK_K) * BLOCK_N } else { 0 };
    let acc_len = if inputs > BLOCK_K { block_rows } else { RUN_ROWS } * BLOCK_N;
    (0..rows.div_ceil(block_rows) * blocks_n).par_bridge().for_each_init(
        || Workspace { widened: Aligned::zeros(widened_len), acc: Aligned::zeros(acc_len) },
        |workspace, task| {
            let row = task / blocks_n * block_rows;
            let column = task % blocks_n * BLOCK_N;
            let rows = row..(row + block_rows).min(rows);
            let columns = column..(column + BLOCK_N).min(width);
            with_strips!(op.weight, strips => layer.block(workspace, strips, &rows, &columns));
        },
    );
    // SAFETY: the tasks covered every row and column.
    let output = unsafe { layer.output.into_values() };
    Tensor::from_vec(output, (rows, width))
}

struct Workspace {
    widened: Aligned,
    acc: Aligned,
}

struct Layer<'a> {
    isa: Isa,
    inputs: usize,
    width: usize,
    input: Floats<'a>,
    /// Each LoRA, with `scale · x·downᵀ` for its rows.
    loras: Vec<(&'a Lora<'a>, Floats<'a>)>,
    bias: Option<Floats<'a>>,
    activation: Option<Activation>,
    gate: Option<Floats<'a>>,
    residual: Option<Floats<'a>>,
    output: Output,
}

impl Layer<'_> {
    fn block<W: Widen>(
        &self,
        workspace: &mut Workspace,
        weights: &[W],
        rows: &Range<usize>,
        columns: &Range<usize>,
    ) {
        let stride = self.inputs * LANES;
        for first in (0..self.inputs).step_by(BLOCK_K) {
            let inputs = first..(first + BLOCK_K).min(self.inputs);
            let strips = &weights[columns.start / LANES * stride + first * LANES..];
            if rows.len() <= RUN_ROWS {
                self.multiply((strips, stride), rows, &inputs, columns, &mut workspace.acc, |_| {});
                continue;
            }
            let wide_stride = inputs.len() * LANES;
            let widened =
                workspace.widened.chunks_mut(wide_stride).take(columns.len().div_ceil(LANES));
            for (narrow, wide) in strips.chunks(stride).zip(widened) {
                widen_into(self.isa, narrow, wide);
            }
            // The next block's weights come from memory meanwhile, a slice of each strip with each run.
            let next = strips.as_ptr().wrapping_add(wide_stride);
            let runs = rows.len().div_ceil(RUN_ROWS);
            let slice = (self.inputs - inputs.end).min(BLOCK_K).div_ceil(runs) * LANES;
            let fetch = |run: usize| {
                for strip in 0..columns.len().div_ceil(LANES) {
                    let start = next.wrapping_add(strip * stride + run * slice);
                    (0..slice)
                        .step_by(CACHE_LINE / size_of::<W>())
                        .for_each(|i| prefetch(start.wrapping_add(i)));
                }
            };
            let wide = (&workspace.widened[..], wide_stride);
            self.multiply(wide, rows, &inputs, columns, &mut workspace.acc, fetch);
        }
    }

    /// Adds one block of inputs to the accumulators, and after the last block writes them out.
    fn multiply<W: Widen>(
        &self,
        (strips, strip_stride): (&[W], usize),
        rows: &Range<usize>,
        inputs: &Range<usize>,
        columns: &Range<usize>,
        acc: &mut [f32],
        before_run: impl Fn(usize),
    ) {
        let is_last = inputs.end == self.inputs;
        for (index, first) in rows.clone().step_by(RUN_ROWS).enumerate() {
            before_run(index);
            let run = first..(first + RUN_ROWS).min(rows.end);
            // With one block of inputs, every run reuses the same accumulators.
            let kept = if self.inputs > BLOCK_K { first - rows.start } else { 0 };
            let acc = &mut acc[kept * BLOCK_N..];
            if inputs.start > 0 {
                acc.iter().take(run.len() * BLOCK_N).step_by(LANES).for_each(|sum| prefetch(sum));
            }
            if is_last {
                run.clone().for_each(|row| self.prefetch(row, columns));
            }
            let gemm = Gemm {
                a: &self.input.values()[first * self.input.stride() + inputs.start..],
                lda: self.input.stride(),
                m: run.len(),
                k: inputs.len(),
                strips,
                strip_stride,
                strip_count: columns.len().div_ceil(LANES),
                accumulate: inputs.start > 0,
                prefetch_next: None,
            };
            gemm.write(self.isa, acc, BLOCK_N);
            if is_last {
                self.finish(run, columns, acc);
            }
        }
    }

    /// Not generic, so that the epilogue is compiled once and not for each dtype of weights.
    fn finish(&self, run: Range<usize>, columns: &Range<usize>, acc: &mut [f32]) {
        self.add_loras(&run, columns, acc);
        vectorized!(self.isa, simd => for (row, acc) in run.zip(acc.chunks_mut(BLOCK_N)) {
            self.epilogue(simd, acc, row, columns);
        });
    }

    /// Each LoRA's second GEMM, while the accumulators are in cache.
    fn add_loras(&self, run: &Range<usize>, columns: &Range<usize>, acc: &mut [f32]) {
        for (lora, projected) in &self.loras {
            let rows = run.start.max(lora.rows.start)..run.end.min(lora.rows.end);
            if rows.is_empty() {
                continue;
            }
            let rank = lora.up.inputs();
            with_strips!(lora.up, strips => Gemm {
                a: &projected.values()[(rows.start - lora.rows.start) * rank..],
                lda: rank,
                m: rows.len(),
                k: rank,
                strips: &strips[columns.start * rank..],
                strip_stride: rank * LANES,
                strip_count: columns.len().div_ceil(LANES),
                accumulate: true,
                prefetch_next: None,
            }
            .write(self.isa, &mut acc[(rows.start - run.start) * BLOCK_N..], BLOCK_N));
        }
    }

    fn prefetch(&self, row: usize, columns: &Range<usize>) {
        let residual = self.residual.as_ref().map(|residual| residual.row(row));
        for column in columns.clone().step_by(LANES) {
            self.output.prefetch(row * self.width + column);
            if let Some(residual) = residual {
                prefetch(&residual[column]);
            }
        }
    }

    /// A short pass for each stage, since one loop with every branch spills its vectors.
    #[inline(always)]
    fn epilogue<S: Simd>(&self, simd: S, acc: &mut [f32], row: usize, columns: &Range<usize>) {
        if let Some(bias) = &self.bias {
            zip(&mut *acc, &bias.values()[columns.clone()]).for_each(|(y, bias)| *y += bias);
        }
        if let Some(activation) = self.activation {
            for lanes in &mut acc.as_chunks_mut().0[..columns.len().div_ceil(LANES)] {
                math::activate(f32x16::load_array_ref(simd, lanes), activation).store_array(lanes);
            }
        }
        if let Some(gate) = &self.gate {
            zip(&mut *acc, &gate.row(row)[columns.clone()]).for_each(|(y, gate)| *y *= gate);
        }
        if let Some(residual) = &self.residual {
            zip(&mut *acc, &residual.row(row)[columns.clone()]).for_each(|(y, x)| *y += x);
        }
        // SAFETY: no other task has both this row and these columns.
        unsafe { self.output.write(row * self.width + columns.start, &acc[..columns.len()]) };
    }
}
