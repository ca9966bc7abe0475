//! Attention over pages, which are laid out as the GEMM reads them.

use std::ops::Range;

use candle_core::Result;
use rayon::prelude::*;

use super::buffer::Output;
use super::gemm::{Gemm, TILE_ROWS};
use super::softmax::OnlineSoftmax;
use super::{Isa, LANES};
use crate::operand::Floats;
use crate::{Chunk, PAGE_TOKENS, PageShape, Tensor};

/// About this many pairs of a token and a head pass over a page together.
const PAIRS: usize = 8 * TILE_ROWS;

/// Below this many multiplications, other threads would take longer to start than to help.
const MIN_PARALLEL_WORK: usize = 1 << 16;

/// One head of one layer of a page: keys as `[token / 16][feature][token % 16]`, then values as
/// `[feature / 16][token][feature % 16]`.
pub(crate) struct HeadPage;

impl HeadPage {
    pub fn values(head_dim: usize) -> usize {
        PAGE_TOKENS * (head_dim + head_dim.next_multiple_of(LANES))
    }

    /// The offsets of a feature of a token's key, and of its value.
    fn offsets(head_dim: usize, token: usize, feature: usize) -> [usize; 2] {
        [
            (token / LANES * head_dim + feature) * LANES + token % LANES,
            PAGE_TOKENS * head_dim
                + (feature / LANES * PAGE_TOKENS + token) * LANES
                + feature % LANES,
        ]
    }
}

pub(crate) struct Layer<'a> {
    pub values: &'a mut [f32],
    pub shape: PageShape,
    pub layer: usize,
}

impl Layer<'_> {
    /// The offset of the [`HeadPage`] that holds a position.
    fn page_start(&self, chunk: &Chunk, position: usize, head: usize) -> usize {
        let page = chunk.pages[position / PAGE_TOKENS] as usize;
        let shape = self.shape;
        ((page * shape.layers + self.layer) * shape.kv_heads + head)
            * HeadPage::values(shape.head_dim)
    }

    pub fn store(&mut self, chunks: &[Chunk], key: &Tensor, value: &Tensor) -> Result<()> {
        let key = Floats::of(key)?;
        let value = Floats::of(value)?;
        let head_dim = self.shape.head_dim;
        let tokens =
            chunks.iter().flat_map(|chunk| chunk.positions.clone().map(move |i| (chunk, i)));
        for (row, (chunk, position)) in tokens.enumerate() {
            for (head, (key, value)) in
                key.row(row).chunks(head_dim).zip(value.row(row).chunks(head_dim)).enumerate()
            {
                let start = self.page_start(chunk, position, head);
                let page = &mut self.values[start..];
                for (feature, (&key, &value)) in key.iter().zip(value).enumerate() {
                    let [for_key, for_value] =
                        HeadPage::offsets(head_dim, position % PAGE_TOKENS, feature);
                    (page[for_key], page[for_value]) = (key, value);
                }
            }
        }
        Ok(())
    }

    /// The sequence's keys and values up to the chunk's end, as ordinary matrices.
    pub fn read(&self, chunk: &Chunk) -> Result<[Tensor; 2]> {
        let head_dim = self.shape.head_dim;
        let columns = self.shape.kv_heads * self.shape.head_dim;
        let half = |half: usize| {
            let value = |i: usize| {
                let position = i / columns;
                let column = i % columns;
                self.values[self.page_start(chunk, position, column / head_dim)
                    + HeadPage::offsets(head_dim, position % PAGE_TOKENS, column % head_dim)[half]]
            };
            Tensor::vector((0..chunk.positions.end * columns).map(value))?.reshape(((), columns))
        };
        Ok([half(0)?, half(1)?])
    }

    pub fn attend(&self, isa: Isa, chunks: &[Chunk], query: &Tensor, scale: f32) -> Result<Tensor> {
        let PageShape { heads, kv_heads, head_dim, .. } = self.shape;
        let group = heads / kv_heads;
        let queries = Floats::of(query)?;
        let output = Output::new(query.elem_count());
        let step = PAIRS.div_ceil(group);
        let mut tasks = Vec::new();
        let mut row = 0;
        for chunk in chunks {
            for first in chunk.positions.clone().step_by(step) {
                let positions = first..chunk.positions.end.min(first + step);
                tasks.extend((0..kv_heads).map(|head| (chunk, row, positions.clone(), head)));
                row += positions.len();
            }
        }
        let run = |&(chunk, row, ref positions, head): &(&Chunk, usize, Range<usize>, usize)| {
            let rows = row..row + positions.len();
            let columns = head * group * head_dim..(head + 1) * group * head_dim;
            let block: Vec<&[f32]> = rows.map(|row| &queries.row(row)[columns.clone()]).collect();
            let mut softmax =
                self.attend_block(isa, chunk, head, &block.concat(), positions, scale);
            for pair in 0..positions.len() * group {
                let i = (row + pair / group) * heads * head_dim
                    + columns.start
                    + pair % group * head_dim;
                // SAFETY: no other task has both this token and this head.
                unsafe { output.write(i, softmax.finish(pair)) };
            }
        };
        let work: usize =
            chunks.iter().map(|chunk| chunk.positions.len() * chunk.positions.end).sum();
        if work * heads * head_dim < MIN_PARALLEL_WORK {
            tasks.iter().for_each(run)
        } else {
            tasks.par_iter().for_each(run)
        }
        // SAFETY: the tasks covered every head of every row.
        Tensor::from_vec(unsafe { output.into_values() }, query.shape())
    }

    /// `queries` has a run of heads for each position.
    fn attend_block(
        &self,
        isa: Isa,
        chunk: &Chunk,
        head: usize,
        queries: &[f32],
        positions: &Range<usize>,
        scale: f32,
    ) -> OnlineSoftmax {
        let head_dim = self.shape.head_dim;
        let group = self.shape.heads / self.shape.kv_heads;
        let rows = positions.len() * group;
        let mut softmax = OnlineSoftmax::new(rows, PAGE_TOKENS, head_dim);
        for first in (0..positions.end).step_by(PAGE_TOKENS) {
            let page = &self.values[self.page_start(chunk, first, head)..];
            let count = PAGE_TOKENS.min(positions.end - first);
            let qk = Gemm {
                a: queries,
                lda: head_dim,
                m: rows,
                k: head_dim,
                strips: page,
                strip_stride: head_dim * LANES,
                strip_count: count.div_ceil(LANES),
                accumulate: false,
                prefetch_next: None,
            };
            softmax.score(isa, &qk);
            vectorized!(isa, simd => for row in 0..rows {
                let visible = (positions.start + row / group + 1).saturating_sub(first).min(count);
                softmax.update(simd, row, [visible, count], scale, |_| None);
            });
            let values = &page[PAGE_TOKENS * head_dim..];
            softmax.accumulate_values(isa, rows, count, values, PAGE_TOKENS * LANES);
        }
        softmax
    }
}
