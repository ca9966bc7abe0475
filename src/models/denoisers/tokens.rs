//! A batch's tokens, laid end to end with no padding.

use std::ops::Range;

use candle_core::Result;
use rollflow_kernels::Tensor;
use rollflow_kernels::{Rows, Span};

use super::Sample;
use crate::layers::{ForwardContext, Linear};

#[derive(Clone)]
pub struct Tokens {
    /// `[rows, width]`.
    pub hidden: Tensor,
    /// Each sample's rows.
    pub spans: Vec<Span>,
    /// Each row's rotary position.
    pub(super) turns: Option<Tensor>,
    /// How many of each sample's last rows no token attends to.
    pub(super) padding: Option<Tensor>,
    /// Each row's place in `steering`.
    pub(super) contexts: Vec<u32>,
    /// The modulations of each distinct pair of prompt and timestep in the batch.
    steering: Tensor,
}

/// The first sample with each distinct steering, and for every sample which of those is its own.
fn distinct<'a>(batch: &[Sample<'a>]) -> (Vec<Sample<'a>>, Vec<usize>) {
    let mut firsts: Vec<Sample> = Vec::new();
    let find_or_add = |sample: &Sample<'a>| {
        let same = |known: &Sample| known.modulation.id() == sample.modulation.id();
        firsts.iter().position(same).unwrap_or_else(|| {
            firsts.push(*sample);
            firsts.len() - 1
        })
    };
    let numbers = batch.iter().map(find_or_add).collect();
    (firsts, numbers)
}

/// Joins parts that are either all there or all absent.
fn joined<'a>(
    ctx: ForwardContext,
    parts: impl Iterator<Item = Option<&'a Tensor>>,
) -> Result<Option<Tensor>> {
    parts.collect::<Option<Vec<_>>>().map(|parts| ctx.kernels.concat(&parts, 0)).transpose()
}

impl Tokens {
    /// Tokens in which sample `i` has the rows of `parts[i]`.
    pub(super) fn of_images(
        ctx: ForwardContext,
        batch: &[Sample],
        parts: &[Tensor],
    ) -> Result<Self> {
        let (firsts, numbers) = distinct(batch);
        let steering = firsts.iter().map(|sample| sample.modulation).collect::<Vec<_>>();
        let mut tokens = Self {
            hidden: ctx.kernels.concat(parts, 0)?,
            spans: Vec::new(),
            turns: joined(ctx, batch.iter().map(|sample| sample.prompt.image_turns.as_ref()))?,
            padding: None,
            contexts: Vec::new(),
            steering: ctx.kernels.concat(&steering, 0)?,
        };
        for (part, number) in parts.iter().zip(numbers) {
            tokens.push(part.dim(0)?, 1, number * steering[0].dim(0)?);
        }
        Ok(tokens)
    }

    /// The text beside these images. Samples with one steering share rows until they meet them.
    pub(super) fn prompts(&self, ctx: ForwardContext, batch: &[Sample]) -> Result<Self> {
        let (firsts, numbers) = distinct(batch);
        let prompts = || firsts.iter().map(|sample| sample.prompt);
        let hidden = ctx.kernels.concat(&prompts().map(|own| &own.text).collect::<Vec<_>>(), 0)?;
        let mut tokens =
            self.emptied(hidden, joined(ctx, prompts().map(|own| own.text_turns.as_ref()))?);
        for (number, prompt) in prompts().enumerate() {
            tokens.push(prompt.text.dim(0)?, prompt.last_repeats, number);
        }
        tokens.padding =
            joined(ctx, batch.iter().map(|sample| sample.prompt.text_padding.as_ref()))?;
        tokens.spans = numbers.iter().map(|&number| tokens.spans[number].clone()).collect();
        Ok(tokens)
    }

    fn emptied(&self, hidden: Tensor, turns: Option<Tensor>) -> Self {
        Self {
            hidden,
            spans: Vec::new(),
            turns,
            padding: self.padding.clone(),
            contexts: Vec::new(),
            steering: self.steering.clone(),
        }
    }

    fn push(&mut self, length: usize, last_repeats: usize, context: usize) {
        let start = self.contexts.len();
        self.spans.push(Span { rows: start..start + length, last_repeats });
        self.contexts.resize(start + length, context as u32);
    }

    pub(super) fn through(mut self, ctx: ForwardContext, layer: &Linear) -> Result<Self> {
        self.hidden = layer.forward(self.ctx(ctx), &self.hidden)?;
        Ok(self)
    }

    /// The tokens that `choose` picks of each sample, given how many that has.
    pub fn shard(
        &self,
        ctx: ForwardContext,
        choose: impl Fn(usize) -> Range<usize>,
    ) -> Result<Self> {
        let chosen = self.spans.iter().map(|Span { rows, .. }| {
            let own = choose(rows.len());
            rows.start + own.start..rows.start + own.end
        });
        let take = |x: &Tensor| {
            let parts = chosen.clone().map(|rows| x.narrow(0, rows.start, rows.len()));
            ctx.kernels.concat(&parts.collect::<Result<Vec<_>>>()?, 0)
        };
        let mut part =
            self.emptied(take(&self.hidden)?, self.turns.as_ref().map(take).transpose()?);
        for rows in chosen {
            part.spans.push(Span::from(part.contexts.len()..part.contexts.len() + rows.len()));
            part.contexts.extend(&self.contexts[rows]);
        }
        Ok(part)
    }

    /// Each sample's values.
    pub fn per_sample(&self) -> Result<Vec<Tensor>> {
        self.spans.iter().map(|own| self.hidden.narrow(0, own.rows.start, own.rows.len())).collect()
    }

    /// Gives every sample rows of its own.
    pub(super) fn unshare(&mut self, ctx: ForwardContext) -> Result<()> {
        if !self.spans.iter().flat_map(|span| span.rows.clone()).eq(0..self.contexts.len()) {
            *self = Self::join(ctx, &[self])?;
        }
        Ok(())
    }

    /// One stream, in which each sample has its rows of all `streams` in turn.
    pub(super) fn join(ctx: ForwardContext, streams: &[&Self]) -> Result<Self> {
        let samples = 0..streams[0].spans.len();
        let gather = |field: fn(&Self) -> Option<&Tensor>| {
            let mut parts = Vec::new();
            for (sample, stream) in
                samples.clone().flat_map(|at| streams.iter().map(move |own| (at, own)))
            {
                let rows = &stream.spans[sample].rows;
                parts.push(
                    field(stream).map(|all| all.narrow(0, rows.start, rows.len())).transpose()?,
                );
            }
            joined(ctx, parts.iter().map(Option::as_ref))
        };
        let hidden = gather(|own| Some(&own.hidden))?.unwrap_or_else(|| streams[0].hidden.clone());
        let mut tokens = streams[0].emptied(hidden, gather(|own| own.turns.as_ref())?);
        for sample in samples {
            let spans: Vec<&Span> = streams.iter().map(|stream| &stream.spans[sample]).collect();
            let (length, last) =
                (spans.iter().map(|span| span.rows.len()).sum(), spans[spans.len() - 1]);
            tokens.push(
                length,
                last.last_repeats,
                streams[0].contexts[spans[0].rows.start] as usize,
            );
        }
        Ok(tokens)
    }

    /// Takes its values back from a stream that it was [joined](Self::join) into first.
    pub(super) fn leave(&mut self, ctx: ForwardContext, joined: &Self) -> Result<()> {
        let own = |(own, whole): (&Span, &Span)| {
            joined.hidden.narrow(0, whole.rows.start, own.rows.len())
        };
        let parts = self.spans.iter().zip(&joined.spans).map(own).collect::<Result<Vec<_>>>()?;
        self.hidden = ctx.kernels.concat(&parts, 0)?;
        Ok(())
    }

    /// The pass for layers that these tokens go through.
    pub(super) fn ctx<'a>(&'a self, ctx: ForwardContext<'a>) -> ForwardContext<'a> {
        ctx.with_spans(&self.spans)
    }

    /// One of the modulation vectors, with a row for each context.
    pub(super) fn steering(&self, vector: usize) -> Result<Tensor> {
        let width = self.hidden.dim(1)?;
        self.steering.narrow(1, vector * width, width)
    }

    /// Deals a table with one row for each context out to the tokens.
    pub(super) fn by_context<'a>(&'a self, table: &'a Tensor) -> Rows<'a> {
        Rows::indexed(table, &self.contexts)
    }
}
