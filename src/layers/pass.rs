//! What one forward pass runs with. Models hand it on unread.

use candle_core::{Result, Tensor, bail};
use rollflow_kernels::{Kernels, LowRank, Paged, Span, Sums};

use crate::weights::{Adapter, MatrixId, Stack, TensorId, Weights};

#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub kernels: &'a Kernels,
    pub weights: &'a Weights,
    adapters: &'a [Adapter],
    /// One for each sample.
    stacks: &'a [Stack],
    /// Each sample's rows, which matter only when their stacks differ.
    spans: &'a [Span],
    pub(super) paged: Option<Paged<'a>>,
    pub(super) sums: Sums,
}

impl<'a> Pass<'a> {
    pub fn new(kernels: &'a Kernels, weights: &'a Weights) -> Self {
        Self {
            kernels,
            weights,
            adapters: &[],
            stacks: &[],
            spans: &[],
            paged: None,
            sums: Sums::Tuned,
        }
    }

    /// For rows of several sequences, whose earlier tokens are in pages.
    pub fn paged(self, paged: Paged<'a>) -> Self {
        Self { paged: Some(paged), sums: Sums::Steady, ..self }
    }

    pub fn adapted(self, adapters: &'a [Adapter], stacks: &'a [Stack]) -> Self {
        Self { adapters, stacks, ..self }
    }

    /// For layers whose input has sample `i` in `spans[i]`. Samples may share rows.
    pub fn over(self, spans: &'a [Span]) -> Self {
        Self { spans, ..self }
    }

    /// A vector, with what the adapters add to it. Samples whose offsets differ cannot share a pass.
    pub(super) fn vector(self, id: TensorId) -> Result<Tensor> {
        let offsets = |stack: &'a Stack| {
            stack
                .0
                .iter()
                .filter_map(move |&(place, scale)| Some((self.adapters[place].offset(id)?, scale)))
        };
        let mut vector = self.weights.tensor(id).clone();
        let Some(stack) = self.stacks.iter().find(|stack| offsets(stack).next().is_some()) else {
            return Ok(vector);
        };
        if self.stacks.iter().any(|other| other != stack) {
            bail!("samples with different offsets were put in one pass");
        }
        for (offset, scale) in offsets(stack) {
            let row = self.kernels.activations(&vector.unsqueeze(0)?)?;
            let offset = self.kernels.affine(&offset.unsqueeze(0)?, scale, 0.0)?;
            vector = self.kernels.add(&row, &offset)?.squeeze(0)?;
        }
        Ok(vector)
    }

    pub(super) fn vector_if_any(self, id: Option<TensorId>) -> Result<Option<Tensor>> {
        id.map(|id| self.vector(id)).transpose()
    }

    /// What the adapters add to a layer that is given this many rows.
    pub(super) fn low_ranks(self, layer: MatrixId, rows: usize) -> Result<Vec<LowRank<'a>>> {
        let mut runs = Vec::new();
        if self.stacks.iter().all(|stack| *stack == self.stacks[0]) {
            runs.extend(self.stacks.first().map(|stack| (0..rows, stack)));
        } else {
            runs.extend(self.spans.iter().map(|span| span.rows.clone()).zip(self.stacks));
            runs.sort_by_key(|(own, _)| own.start);
            runs.dedup_by(|(next, its_stack), (run, stack)| {
                let joins = stack == its_stack && next.start <= run.end;
                run.end = if joins { next.end } else { run.end };
                joins
            });
            if runs.iter().map(|(own, _)| own.len()).sum::<usize>() != rows {
                bail!("a layer was not told whose its {rows} rows are");
            }
        }
        let pairs = runs.into_iter().flat_map(|(rows, stack)| {
            stack.0.iter().flat_map(move |&(place, strength)| {
                let rows = rows.clone();
                self.adapters[place].pairs(layer).map(move |([down, up], scale)| LowRank {
                    down,
                    up,
                    scale: scale * strength,
                    rows: rows.clone(),
                })
            })
        });
        Ok(pairs.collect())
    }
}
