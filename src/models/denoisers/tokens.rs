//! A batch's hidden states, packed end to end with no padding.

use std::ops::Range;

use candle_core::Result;
use rollflow_kernels::{Modulation, Residual, Rows, Span, Tensor};

use super::Sample;
use crate::layers::{ForwardContext, Linear, Norm};

#[derive(Clone)]
pub struct Tokens {
    /// `[rows, hidden_size]`, without the pending update.
    residual: Tensor,
    pending: Option<Update>,
    /// Each sample's rows.
    pub spans: Vec<Span>,
    /// Each row's RoPE cosines and sines.
    pub(super) rope: Option<Tensor>,
    /// How many of each sample's last rows no token attends to.
    pub(super) padding: Option<Tensor>,
    /// Each token's row in `modulation`.
    pub(super) modulation_rows: Vec<u32>,
    /// The modulations of each distinct pair of prompt and timestep in the batch.
    modulation: Tensor,
}

/// A sub-layer's output. A GPU adds it to the residual in the next norm, which saves a pass.
#[derive(Clone)]
struct Update {
    values: Tensor,
    /// One of [`Tokens::modulation`].
    gate: Option<Tensor>,
}

/// The first sample with each distinct prompt and modulation, and every sample's index in that list.
/// On a GPU none are merged, since a graph must serve any batch of its size.
fn distinct<'a>(ctx: ForwardContext, batch: &[Sample<'a>]) -> (Vec<Sample<'a>>, Vec<usize>) {
    let mut unique: Vec<Sample> = Vec::new();
    let find_or_add = |sample: &Sample<'a>| {
        let identity = |sample: &Sample| [sample.modulation.id(), sample.prompt.text.id()];
        let same = |known: &Sample| !ctx.kernels.is_gpu() && identity(known) == identity(sample);
        unique.iter().position(same).unwrap_or_else(|| {
            unique.push(*sample);
            unique.len() - 1
        })
    };
    let indices = batch.iter().map(find_or_add).collect();
    (unique, indices)
}

/// Concatenates parts that are either all there or all absent.
pub fn concat_if_present<'a>(
    ctx: ForwardContext,
    parts: impl Iterator<Item = Option<&'a Tensor>>,
) -> Result<Option<Tensor>> {
    parts.collect::<Option<Vec<_>>>().map(|parts| ctx.kernels.concat(&parts, 0)).transpose()
}

impl Tokens {
    /// Tokens in which each sample has the rows that `patchify` gives it.
    pub(super) fn from_images(
        ctx: ForwardContext,
        batch: &[Sample],
        patchify: impl Fn(&Sample) -> Result<Tensor>,
    ) -> Result<Self> {
        Self::from_parts(ctx, batch, &batch.iter().map(patchify).collect::<Result<Vec<_>>>()?)
    }

    /// `parts` has each sample's rows.
    pub(super) fn from_parts(
        ctx: ForwardContext,
        batch: &[Sample],
        parts: &[Tensor],
    ) -> Result<Self> {
        let (unique, indices) = distinct(ctx, batch);
        let modulation = unique.iter().map(|sample| sample.modulation).collect::<Vec<_>>();
        let ropes = batch.iter().map(|sample| sample.prompt.image_rope.as_ref());
        let mut tokens = Self {
            residual: ctx.kernels.concat(parts, 0)?,
            pending: None,
            spans: Vec::new(),
            rope: concat_if_present(ctx, ropes)?,
            padding: None,
            modulation_rows: Vec::new(),
            modulation: ctx.kernels.concat(&modulation, 0)?,
        };
        for (part, index) in parts.iter().zip(indices) {
            tokens.push(part.dim(0)?, 1, index * modulation[0].dim(0)?);
        }
        Ok(tokens)
    }

    /// One sample's tokens, for blocks that run while its prompt is prepared.
    pub(super) fn of_prompt(hidden: Tensor, rope: Tensor, modulation: Tensor) -> Result<Self> {
        let rows = hidden.dim(0)?;
        Ok(Self {
            residual: hidden,
            pending: None,
            spans: vec![Span::from(0..rows)],
            rope: Some(rope),
            padding: None,
            modulation_rows: vec![0; rows],
            modulation,
        })
    }

    /// The text stream for these images. Samples with one prompt and modulation share rows until
    /// [`Self::unshare`].
    pub fn prompts(&self, ctx: ForwardContext, batch: &[Sample]) -> Result<Self> {
        let (unique, indices) = distinct(ctx, batch);
        let prompts = || unique.iter().map(|sample| sample.prompt);
        let hidden =
            ctx.kernels.concat(&prompts().map(|prompt| &prompt.text).collect::<Vec<_>>(), 0)?;
        let rope = concat_if_present(ctx, prompts().map(|prompt| prompt.text_rope.as_ref()))?;
        let mut tokens = self.with_rows(hidden, rope);
        let rows_per_modulation = batch[0].modulation.dim(0)?;
        for (index, prompt) in prompts().enumerate() {
            tokens.push(prompt.text.dim(0)?, prompt.last_repeats, index * rows_per_modulation);
        }
        tokens.padding =
            concat_if_present(ctx, batch.iter().map(|sample| sample.prompt.text_padding.as_ref()))?;
        tokens.spans = indices.iter().map(|&index| tokens.spans[index].clone()).collect();
        Ok(tokens)
    }

    fn with_rows(&self, hidden: Tensor, rope: Option<Tensor>) -> Self {
        Self {
            residual: hidden,
            pending: None,
            spans: Vec::new(),
            rope,
            padding: self.padding.clone(),
            modulation_rows: Vec::new(),
            modulation: self.modulation.clone(),
        }
    }

    fn push(&mut self, length: usize, last_repeats: usize, modulation_row: usize) {
        let start = self.modulation_rows.len();
        self.spans.push(Span { rows: start..start + length, last_repeats });
        self.modulation_rows.resize(start + length, modulation_row as u32);
    }

    pub(super) fn project(mut self, ctx: ForwardContext, layer: &Linear) -> Result<Self> {
        self.set_hidden(layer.forward(self.context(ctx), &self.hidden(ctx)?)?);
        Ok(self)
    }

    /// `[rows, hidden_size]`.
    pub fn hidden(&self, ctx: ForwardContext) -> Result<Tensor> {
        match &self.pending {
            Some(update) => ctx.kernels.add_residual(&update.values, self.residual_for(update)),
            None => Ok(self.residual.clone()),
        }
    }

    pub fn set_hidden(&mut self, hidden: Tensor) {
        self.residual = hidden;
        self.pending = None;
    }

    fn residual_for<'a>(&'a self, update: &'a Update) -> Residual<'a> {
        let gate = update.gate.as_ref().map(|gate| self.per_token(gate));
        Residual { values: &self.residual, gate }
    }

    /// Adds `gate · layer(x)` to the hidden states. The gate is one of [`Self::modulation`].
    pub(super) fn add(
        &mut self,
        ctx: ForwardContext,
        layer: &Linear,
        x: &Tensor,
        gate: Option<Tensor>,
    ) -> Result<()> {
        self.set_hidden(self.hidden(ctx)?);
        let ctx = self.context(ctx);
        if ctx.kernels.is_gpu() {
            self.pending = Some(Update { values: layer.forward(ctx, x)?, gate });
        } else {
            let gate = gate.as_ref().map(|gate| self.per_token(gate));
            self.residual = layer.forward_add(ctx, x, Rows::each(&self.residual), gate)?;
        }
        Ok(())
    }

    /// As [`Self::add`], for a sub-layer whose output does not come straight from a linear layer.
    pub(super) fn add_values(
        &mut self,
        ctx: ForwardContext,
        values: Tensor,
        gate: Option<Tensor>,
    ) -> Result<()> {
        self.set_hidden(self.hidden(ctx)?);
        self.pending = Some(Update { values, gate });
        Ok(())
    }

    /// Gives these of a sample's rows, which have no noise, its second row of modulations.
    pub(super) fn mark_clean(&mut self, sample: usize, rows: Range<usize>) {
        let modulation_rows = &mut self.modulation_rows[self.spans[sample].rows.clone()];
        modulation_rows[rows].iter_mut().for_each(|row| *row += 1);
    }

    /// The norm of the hidden states, with a shift and a scale from [`Self::modulation`] if any.
    pub(super) fn normed(
        &mut self,
        ctx: ForwardContext,
        norm: &Norm,
        shift_and_scale: Option<&[Tensor; 2]>,
    ) -> Result<Tensor> {
        let modulation = shift_and_scale.map(|[shift, scale]| Modulation {
            shift: self.per_token(shift),
            scale: self.per_token(scale),
        });
        let x = self.pending.as_ref().map_or(&self.residual, |update| &update.values);
        let residual = self.pending.as_ref().map(|update| self.residual_for(update));
        let normed = norm.modulated(ctx, x, residual, modulation)?;
        self.set_hidden(normed.input);
        Ok(normed.output)
    }

    /// One rank's tokens of each sample. `local_range` is given the sample's length.
    pub fn shard(
        &self,
        ctx: ForwardContext,
        local_range: impl Fn(usize) -> Range<usize>,
    ) -> Result<Self> {
        let ranges = self.spans.iter().map(|Span { rows, .. }| {
            let local = local_range(rows.len());
            rows.start + local.start..rows.start + local.end
        });
        let take = |x: &Tensor| {
            let parts = ranges.clone().map(|rows| x.narrow(0, rows.start, rows.len()));
            ctx.kernels.concat(&parts.collect::<Result<Vec<_>>>()?, 0)
        };
        let mut part =
            self.with_rows(take(&self.hidden(ctx)?)?, self.rope.as_ref().map(take).transpose()?);
        for rows in ranges {
            let start = part.modulation_rows.len();
            part.spans.push(Span::from(start..start + rows.len()));
            part.modulation_rows.extend(&self.modulation_rows[rows]);
        }
        Ok(part)
    }

    /// Each sample's hidden states.
    pub fn per_sample(&self, ctx: ForwardContext) -> Result<Vec<Tensor>> {
        let hidden = self.hidden(ctx)?;
        self.spans.iter().map(|span| hidden.narrow(0, span.rows.start, span.rows.len())).collect()
    }

    /// Gives every sample rows of its own.
    pub(super) fn unshare(&mut self, ctx: ForwardContext) -> Result<()> {
        if !self.spans.iter().flat_map(|span| span.rows.clone()).eq(0..self.modulation_rows.len()) {
            *self = Self::concat(ctx, &[self])?;
        }
        Ok(())
    }

    /// One stream, in which each sample has its rows of all `streams` in turn.
    pub(super) fn concat(ctx: ForwardContext, streams: &[&Self]) -> Result<Self> {
        let samples = 0..streams[0].spans.len();
        let interleave = |tensors: Vec<Tensor>| {
            let mut parts = Vec::new();
            for sample in samples.clone() {
                for (stream, x) in streams.iter().zip(&tensors) {
                    let rows = &stream.spans[sample].rows;
                    parts.push(x.narrow(0, rows.start, rows.len())?);
                }
            }
            ctx.kernels.concat(&parts, 0)
        };
        let hidden =
            interleave(streams.iter().map(|stream| stream.hidden(ctx)).collect::<Result<_>>()?)?;
        let ropes: Option<_> = streams.iter().map(|stream| stream.rope.clone()).collect();
        let mut tokens = streams[0].with_rows(hidden, ropes.map(interleave).transpose()?);
        for sample in samples {
            let spans: Vec<&Span> = streams.iter().map(|stream| &stream.spans[sample]).collect();
            let length = spans.iter().map(|span| span.rows.len()).sum();
            let modulation_row = streams[0].modulation_rows[spans[0].rows.start] as usize;
            tokens.push(length, spans[spans.len() - 1].last_repeats, modulation_row);
        }
        Ok(tokens)
    }

    /// Takes the hidden states back from `joined`, a [concatenation](Self::concat) that starts with
    /// `self`.
    pub(super) fn split_from(&mut self, ctx: ForwardContext, joined: &Self) -> Result<()> {
        let take = |(span, rows): (&Span, Tensor)| rows.narrow(0, 0, span.rows.len());
        let parts = self.spans.iter().zip(joined.per_sample(ctx)?).map(take);
        self.set_hidden(ctx.kernels.concat(&parts.collect::<Result<Vec<_>>>()?, 0)?);
        Ok(())
    }

    /// The context for layers that these tokens go through.
    pub(super) fn context<'a>(&'a self, ctx: ForwardContext<'a>) -> ForwardContext<'a> {
        ctx.with_spans(&self.spans)
    }

    /// One of the modulation vectors, with a row for each distinct prompt and timestep.
    pub(super) fn modulation(&self, vector: usize) -> Result<Tensor> {
        let dim = self.residual.dim(1)?;
        self.modulation.narrow(1, vector * dim, dim)
    }

    /// Indexes a result of [`Self::modulation`] by token.
    fn per_token<'a>(&'a self, vectors: &'a Tensor) -> Rows<'a> {
        Rows::indexed(vectors, &self.modulation_rows)
    }
}
