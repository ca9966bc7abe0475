//! A linear layer's operands, and all that follows its GEMM.

use std::iter::zip;
use std::ops::Range;

use candle_core::Result;
use fearless_simd::f32x16;
use fearless_simd::prelude::*;
use half::bf16;

use super::arithmetic::Arithmetic;
use super::buffer::Output;
use super::gemm::{Gemm, PANEL_STRIPS};
use super::simd::prefetch;
use super::{LANES, math};
use crate::matrix::{Strips, with_strips};
use crate::operand::Floats;
use crate::{Activation, Linear, Lora, Matrix, Tensor};

/// Inputs are summed in blocks of this many, then the blocks in turn. It keeps widened weights
/// in L2 and rounding error low, and it is part of every result: changing it changes bits.
pub(super) const BLOCK_K: usize = 512;

/// Columns that are accumulated together: widened, a block of their weights takes 256 KB.
pub(super) const BLOCK_N: usize = 2 * PANEL_STRIPS * LANES;

pub(super) struct Layer<'a> {
    pub arithmetic: Arithmetic,
    pub weight: &'a Matrix,
    pub rows: usize,
    pub inputs: usize,
    pub width: usize,
    /// In the slots of `arithmetic`.
    pub input: Floats<'a>,
    /// Each LoRA, with `scale · x·downᵀ` for its rows.
    loras: Vec<(&'a Lora<'a>, Floats<'a>)>,
    magnitude: Option<Floats<'a>>,
    addend: Option<Floats<'a>>,
    bias: Option<Floats<'a>>,
    activation: Option<Activation>,
    gate: Option<Floats<'a>>,
    residual: Option<Floats<'a>>,
    output: Output,
}

impl<'a> Layer<'a> {
    pub fn new(
        arithmetic: Arithmetic,
        input: &'a Tensor,
        op: Linear<'a>,
        projected: &'a [Tensor],
    ) -> Result<Self> {
        op.weight.check_packed()?;
        let rows = input.dim(0)?;
        let loras = zip(op.loras, projected).map(|(lora, x)| Ok((lora, Floats::of(x)?)));
        Ok(Self {
            arithmetic,
            weight: op.weight,
            rows,
            inputs: op.weight.inputs(),
            width: op.weight.outputs(),
            input: Floats::of(input)?,
            loras: loras.collect::<Result<_>>()?,
            magnitude: op.magnitude.map(Floats::dense).transpose()?,
            addend: op.addend.map(Floats::of).transpose()?,
            bias: op.bias.map(Floats::dense).transpose()?,
            activation: op.activation,
            gate: op.gate.map(|rows| rows.borrow()).transpose()?,
            residual: op.residual.map(|rows| rows.borrow()).transpose()?,
            output: Output::new(rows * op.weight.outputs()),
        })
    }

    /// # Safety
    /// Every row and column must have been [finished](Self::finish).
    pub unsafe fn into_output(self) -> Result<Tensor> {
        // SAFETY: the caller vouches for it.
        Tensor::from_vec(unsafe { self.output.into_values() }, (self.rows, self.width))
    }

    pub fn input_blocks(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.inputs).step_by(BLOCK_K).map(|first| first..(first + BLOCK_K).min(self.inputs))
    }

    /// The weights, if the layer computes in bf16 and can take them as they are.
    pub fn rounded_strips(&self) -> Option<&'a [bf16]> {
        let Strips::Bf16(strips) = &self.weight.strips else { return None };
        let has_pairs = self.arithmetic.rounds() && self.inputs.is_multiple_of(2);
        (has_pairs && self.weight.is_rounded()).then_some(strips)
    }

    /// Copies one block of inputs of some columns' strips, in the slots of `arithmetic`. Returns the
    /// distance between the copies.
    pub fn pack_strips(
        &self,
        inputs: &Range<usize>,
        columns: &Range<usize>,
        to: &mut [f32],
    ) -> usize {
        let Self { arithmetic, weight, .. } = *self;
        let stride = arithmetic.slots(inputs.len()) * LANES;
        let length = inputs.len() * LANES;
        let mut unrounded = Vec::new();
        for (strip, copy) in
            (columns.start / LANES..columns.end.div_ceil(LANES)).zip(to.chunks_mut(stride))
        {
            match weight.quantized_strip(strip) {
                Some(strip) if arithmetic.rounds() => {
                    unrounded.resize(length, 0.0);
                    strip.write(arithmetic.isa, inputs.clone(), &mut unrounded);
                    arithmetic.pack_strip(&unrounded, copy);
                }
                Some(strip) => strip.write(arithmetic.isa, inputs.clone(), copy),
                None => {
                    let start = (strip * self.inputs + inputs.start) * LANES;
                    match self.rounded_strips() {
                        Some(strips) => {
                            arithmetic.pack_rounded_strip(&strips[start..][..length], copy)
                        }
                        None => {
                            with_strips!(weight, strips => arithmetic.pack_strip(&strips[start..][..length], copy))
                        }
                    }
                }
            }
        }
        stride
    }

    /// The GEMM that adds one block of inputs to the accumulators.
    pub fn gemm<'b, W>(
        &'b self,
        rows: Range<usize>,
        inputs: &Range<usize>,
        columns: &Range<usize>,
        strips: &'b [W],
        strip_stride: usize,
    ) -> Gemm<'b, W> {
        let lda = self.input.stride();
        Gemm {
            a: &self.input.values()[rows.start * lda + self.arithmetic.slots(inputs.start)..],
            lda,
            m: rows.len(),
            k: self.arithmetic.slots(inputs.len()),
            strips,
            strip_stride,
            strip_count: columns.len().div_ceil(LANES),
            accumulate: inputs.start > 0,
            ..Gemm::EMPTY
        }
    }

    /// Writes the accumulators out. No two tasks may finish the same row and column.
    pub fn finish(&self, run: Range<usize>, columns: &Range<usize>, acc: &mut [f32]) {
        for (row, acc) in run.clone().zip(acc.chunks_mut(BLOCK_N)) {
            if let Some(magnitude) = &self.magnitude {
                zip(&mut *acc, &magnitude.values()[columns.clone()])
                    .for_each(|(y, m)| *y *= 1.0 + m);
            }
            if let Some(addend) = &self.addend {
                zip(acc, &addend.row(row)[columns.clone()]).for_each(|(y, x)| *y += x);
            }
        }
        self.add_loras(&run, columns, acc);
        vectorized!(self.arithmetic.isa, simd => for (row, acc) in run.zip(acc.chunks_mut(BLOCK_N)) {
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
                ..Gemm::EMPTY
            }
            .write(self.arithmetic.isa, &mut acc[(rows.start - run.start) * BLOCK_N..], BLOCK_N));
        }
    }

    /// Asks for the memory that finishing a row touches.
    pub fn prefetch(&self, row: usize, columns: &Range<usize>) {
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
