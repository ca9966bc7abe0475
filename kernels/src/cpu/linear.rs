//! The linear layer: each task takes a block of rows through a block of weights.

use std::ops::Range;

use candle_core::Result;
use rayon::prelude::*;

use super::arithmetic::Arithmetic;
use super::buffer::Aligned;
use super::elementwise::by_rows_of;
use super::gemm::TILE_ROWS;
use super::layer::{BLOCK_K, BLOCK_N, Layer};
use super::simd::prefetch;
use super::{Isa, LANES, few_rows, peak};
use crate::operand::Floats;
use crate::{Linear, Lora, Tensor};

/// Enough rows that widening costs under 1%, and few enough that they stay in L3.
const MAX_BLOCK_M: usize = 768;

/// Rows that are multiplied and finished together.
const RUN_ROWS: usize = 2 * TILE_ROWS;

/// Bytes in a cache line.
const CACHE_LINE: usize = 64;

pub(crate) fn run(isa: Isa, x: &Tensor, op: Linear) -> Result<Tensor> {
    Ok(run_all(isa, x, &[op])?.swap_remove(0))
}

/// Takes one or more layers with the same input and compute dtype.
pub(crate) fn run_all(isa: Isa, x: &Tensor, ops: &[Linear]) -> Result<Vec<Tensor>> {
    let (rows, inputs) = x.dims2()?;
    let streams = rows <= few_rows::MAX_ROWS;
    let arithmetic = Arithmetic::new(isa, ops[0].compute_dtype);
    let arithmetic = if streams { arithmetic.for_streaming() } else { arithmetic };
    let input = pack_input(arithmetic, x)?;
    let project = |lora: &Lora| {
        lora.up.check_floats()?;
        run(isa, &lora.input_rows(x)?, Linear::new(lora.down, None))?
            .map_host(|hidden| hidden * f64::from(lora.scale))
    };
    let projected = ops.iter().map(|op| op.loras.iter().map(project).collect());
    let projected: Vec<Vec<Tensor>> = projected.collect::<Result<_>>()?;
    let layers = ops.iter().zip(&projected).map(|(&op, x)| Layer::new(arithmetic, &input, op, x));
    let layers = layers.collect::<Result<Vec<_>>>()?;
    // The first answer takes a pass over the weights, which every task would otherwise start.
    layers.iter().for_each(|layer| _ = layer.rounded_strips());
    peak::count(layers.iter().map(|layer| rows * inputs * layer.width).sum());
    match streams {
        _ if rows == 0 => {}
        true => few_rows::run(&layers),
        false => layers.iter().for_each(many_rows),
    }
    // SAFETY: the tasks covered every row and column.
    layers.into_iter().map(|layer| unsafe { layer.into_output() }).collect()
}

fn pack_input(arithmetic: Arithmetic, x: &Tensor) -> Result<Tensor> {
    if !arithmetic.rounds() {
        return Ok(x.clone());
    }
    let (rows, inputs) = x.dims2()?;
    let stride = arithmetic.row_stride(inputs);
    let x = Floats::of(x)?;
    by_rows_of(&[rows, stride], |first, packed| {
        arithmetic.pack_rows((first..first + packed.len() / stride).map(|row| x.row(row)), packed)
    })
}

struct Workspace {
    widened: Aligned,
    acc: Aligned,
}

fn many_rows(layer: &Layer) {
    let Layer { arithmetic, rows, inputs, width, .. } = *layer;
    // Tasks are even in size and divide evenly among the threads.
    let blocks_n = width.div_ceil(BLOCK_N);
    let threads = rayon::current_num_threads();
    let mut blocks_m = rows.div_ceil(MAX_BLOCK_M);
    while blocks_n * blocks_m < 4 * threads && !(blocks_n * blocks_m).is_multiple_of(threads) {
        blocks_m += 1;
    }
    let block_rows = rows.div_ceil(blocks_m).next_multiple_of(TILE_ROWS);
    let widened_len = arithmetic.slots(inputs.min(BLOCK_K)) * BLOCK_N;
    let acc_len = if inputs > BLOCK_K { block_rows } else { RUN_ROWS } * BLOCK_N;
    (0..rows.div_ceil(block_rows) * blocks_n).par_bridge().for_each_init(
        || Workspace { widened: Aligned::zeros(widened_len), acc: Aligned::zeros(acc_len) },
        |workspace, task| {
            let row = task / blocks_n * block_rows;
            let column = task % blocks_n * BLOCK_N;
            let rows = row..(row + block_rows).min(rows);
            let columns = column..(column + BLOCK_N).min(width);
            block(layer, workspace, &rows, &columns);
        },
    );
}

fn block(layer: &Layer, workspace: &mut Workspace, rows: &Range<usize>, columns: &Range<usize>) {
    let weights = layer.weight.packed().expect("the layer has checked it");
    let strip_bytes = weights.len() / layer.weight.strip_count();
    let offset_of = |input: usize| input.min(layer.inputs) * strip_bytes / layer.inputs;
    for inputs in layer.input_blocks() {
        layer.pack_strips(&inputs, columns, &mut workspace.widened);
        // The next block's weights come from memory meanwhile, a slice of each strip with each run.
        let next = offset_of(inputs.end)..offset_of(inputs.end + BLOCK_K);
        let slice = next.len().div_ceil(rows.len().div_ceil(RUN_ROWS));
        let fetch = |run: usize| {
            for strip in columns.start / LANES..columns.end.div_ceil(LANES) {
                let start =
                    weights.as_ptr().wrapping_add(strip * strip_bytes + next.start + run * slice);
                (0..slice).step_by(CACHE_LINE).for_each(|i| prefetch(start.wrapping_add(i)));
            }
        };
        multiply(layer, workspace, rows, &inputs, columns, &fetch);
    }
}

/// Adds one block of inputs to the accumulators, and after the last block writes them out.
fn multiply(
    layer: &Layer,
    Workspace { widened, acc }: &mut Workspace,
    rows: &Range<usize>,
    inputs: &Range<usize>,
    columns: &Range<usize>,
    before_run: &dyn Fn(usize),
) {
    let is_last = inputs.end == layer.inputs;
    let strip_stride = layer.arithmetic.slots(inputs.len()) * LANES;
    for (index, first) in rows.clone().step_by(RUN_ROWS).enumerate() {
        before_run(index);
        let run = first..(first + RUN_ROWS).min(rows.end);
        // With one block of inputs, every run reuses the same accumulators.
        let kept = if layer.inputs > BLOCK_K { first - rows.start } else { 0 };
        let acc = &mut acc[kept * BLOCK_N..];
        if inputs.start > 0 {
            acc.iter().take(run.len() * BLOCK_N).step_by(LANES).for_each(|sum| prefetch(sum));
        }
        if is_last {
            run.clone().for_each(|row| layer.prefetch(row, columns));
        }
        let gemm = layer.gemm(run.clone(), inputs, columns, widened, strip_stride);
        layer.arithmetic.multiply(&gemm, acc, BLOCK_N);
        if is_last {
            layer.finish(run, columns, acc);
        }
    }
}
