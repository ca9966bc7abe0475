//! Linear layers on few rows, as in decoding. Each weight is used only a few times, so it is widened
//! in registers as it streams from memory. The bits are those of [`super::linear`].

use std::ops::Range;

use rayon::prelude::*;

use super::LANES;
use super::buffer::Aligned;
use super::dequantize::Strip;
use super::gemm::{Gemm, streamed_strips};
use super::layer::{BLOCK_K, BLOCK_N, Layer};
use crate::matrix::with_strips;

/// With more rows than this, a widened copy of the weights pays for itself.
pub(crate) const MAX_ROWS: usize = 48;

/// Fewer multiplications than this are not worth handing to another thread.
const MIN_TASK_WORK: usize = 1 << 15;

/// A thread's share is cut into tasks of about this many multiplications, so that an idle thread can
/// take some over. It runs them in order, which keeps its stream from memory whole.
const TASK_WORK: usize = 1 << 19;

/// Runs layers that have the same input as if they were one, so that the threads meet only once.
pub(super) fn run(layers: &[Layer]) {
    let Layer { arithmetic, rows, inputs, .. } = layers[0];
    let strips: usize = layers.iter().map(|layer| layer.weight.strip_count()).sum();
    let work = rows * strips * LANES * inputs;
    let tasks = work.div_ceil(TASK_WORK).next_multiple_of(rayon::current_num_threads());
    // Tasks are cut between panels, since a part of one takes narrower tiles.
    let panel = streamed_strips(arithmetic.isa, rows);
    let panels = strips.div_ceil(panel);
    let tasks = tasks.min(work / MIN_TASK_WORK).min(panels).max(1);
    (0..tasks).into_par_iter().with_max_len(1).for_each(|task| {
        let mut acc = Aligned::zeros(rows * BLOCK_N);
        let mut copy = None;
        let mut share = task * panels / tasks * panel..(task + 1) * panels / tasks * panel;
        for layer in layers {
            let count = layer.weight.strip_count();
            let end = (share.end.min(count) * LANES).min(layer.width);
            for first in (share.start * LANES..end).step_by(BLOCK_N) {
                let columns = first..end.min(first + BLOCK_N);
                match layer.weight.quantization() {
                    Some(quantization)
                        if rows == 1
                            && !layer.arithmetic.rounds()
                            && quantization.rotation().is_none() =>
                    {
                        quantized_row(layer, &columns, &mut acc)
                    }
                    _ => block(layer, &columns, &mut acc, &mut copy),
                }
                layer.finish(0..rows, &columns, &mut acc);
            }
            share = share.start.saturating_sub(count)..share.end.saturating_sub(count);
        }
    });
}

/// One panel of strips after another, each from its first input to its last, as they lie in memory.
/// Weights that take more than a shift to widen go through `copy`.
fn block(layer: &Layer, columns: &Range<usize>, acc: &mut [f32], copy: &mut Option<Aligned>) {
    let arithmetic = layer.arithmetic;
    let panel_columns = streamed_strips(arithmetic.isa, layer.rows) * LANES;
    let stride = layer.inputs * LANES;
    let rounded = layer.rounded_strips();
    let must_round = arithmetic.rounds() && rounded.is_none();
    let needs_copy = must_round || layer.weight.quantization().is_some();
    for first in columns.clone().step_by(panel_columns) {
        let panel = first..columns.end.min(first + panel_columns);
        for inputs in layer.input_blocks() {
            let acc = &mut acc[first - columns.start..];
            if needs_copy {
                let slots = arithmetic.slots(layer.inputs.min(BLOCK_K));
                let copy = copy.get_or_insert_with(|| Aligned::zeros(panel_columns * slots));
                let stride = layer.pack_strips(&inputs, &panel, copy);
                let gemm = layer.gemm(0..layer.rows, &inputs, &panel, copy, stride);
                arithmetic.multiply(&gemm, acc, BLOCK_N);
                continue;
            }
            let start = first / LANES * stride + inputs.start * LANES;
            let (rows, strip_end) = (0..layer.rows, layer.inputs - inputs.start);
            match rounded {
                Some(strips) => {
                    let gemm = layer.gemm(rows, &inputs, &panel, &strips[start..], stride);
                    arithmetic.multiply_bf16(Gemm { strip_end, ..gemm }, acc, BLOCK_N)
                }
                None => with_strips!(layer.weight, strips => {
                    let gemm = layer.gemm(rows, &inputs, &panel, &strips[start..], stride);
                    Gemm { strip_end, ..gemm }.write(arithmetic.isa, acc, BLOCK_N)
                }),
            }
        }
    }
}

/// Two strips at a time, whose sums hide each other's latency. An odd strip is taken twice.
fn quantized_row(layer: &Layer, columns: &Range<usize>, acc: &mut [f32]) {
    let end = columns.end.div_ceil(LANES);
    for (first, acc) in (columns.start / LANES..end).step_by(2).zip(acc.chunks_mut(2 * LANES)) {
        let strips = [first, (first + 1).min(end - 1)]
            .map(|index| layer.weight.quantized_strip(index).expect("the weight is quantized"));
        for inputs in layer.input_blocks() {
            let is_first = inputs.start == 0;
            let sums = Strip::dot(layer.arithmetic.isa, strips, layer.input.row(0), inputs);
            for (total, sum) in acc.iter_mut().zip(sums.as_flattened()) {
                *total = if is_first { *sum } else { sum + *total };
            }
        }
    }
}
