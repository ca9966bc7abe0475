//! A batch's tokens, laid end to end with no padding.

use candle_core::{Result, Tensor};
use rollflow_kernels::{Rows, Span};

use super::Sample;
use crate::layers::Pass;

/// The distinct pairs of prompt and timestep in a batch.
pub struct Contexts<'a> {
    distinct: Vec<Sample<'a>>,
    of_sample: Vec<usize>,
    /// The modulations, with a row for each.
    steering: Tensor,
}

impl<'a> Contexts<'a> {
    pub fn new(pass: Pass, batch: &[Sample<'a>]) -> Result<Self> {
        let mut distinct: Vec<Sample> = Vec::new();
        let find_or_add = |sample: &Sample<'a>| {
            let same = |known: &Sample| known.steering.id() == sample.steering.id();
            distinct.iter().position(same).unwrap_or_else(|| {
                distinct.push(*sample);
                distinct.len() - 1
            })
        };
        let of_sample = batch.iter().map(find_or_add).collect();
        let rows: Vec<&Tensor> = distinct.iter().map(|context| context.steering).collect();
        Ok(Self { steering: pass.kernels.concat(&rows, 0)?, distinct, of_sample })
    }
}

pub struct Tokens {
    /// `[rows, width]`.
    pub values: Tensor,
    /// Each sample's rows.
    pub spans: Vec<Span>,
    /// Each row's context.
    contexts: Vec<u32>,
    steering: Tensor,
}

impl Tokens {
    fn unassigned(values: Tensor, contexts: &Contexts) -> Self {
        Self {
            values,
            spans: Vec::new(),
            contexts: Vec::new(),
            steering: contexts.steering.clone(),
        }
    }

    /// Tokens in which sample `i` has the next `lengths[i]` rows.
    pub fn per_sample(
        values: Tensor,
        lengths: impl Iterator<Item = usize>,
        contexts: &Contexts,
    ) -> Self {
        let mut tokens = Self::unassigned(values, contexts);
        for (length, &context) in lengths.zip(&contexts.of_sample) {
            tokens.push(length, 1, context as u32);
        }
        tokens
    }

    /// The prompts' tokens. Samples with one context share rows until they meet their images.
    pub fn of_prompts(pass: Pass, contexts: &Contexts) -> Result<Self> {
        let texts: Vec<&Tensor> = contexts.distinct.iter().map(|context| context.text).collect();
        let mut tokens = Self::unassigned(pass.kernels.concat(&texts, 0)?, contexts);
        for (index, context) in contexts.distinct.iter().enumerate() {
            tokens.push(context.text.dim(0)?, context.last_repeats, index as u32);
        }
        tokens.spans =
            contexts.of_sample.iter().map(|&context| tokens.spans[context].clone()).collect();
        Ok(tokens)
    }

    fn push(&mut self, length: usize, last_repeats: usize, context: u32) {
        let start = self.contexts.len();
        self.spans.push(Span { rows: start..start + length, last_repeats });
        self.contexts.resize(start + length, context);
    }

    /// Gives every sample rows of its own.
    pub fn unshare(&mut self, pass: Pass) -> Result<()> {
        if self.spans.iter().flat_map(|span| span.rows.clone()).eq(0..self.contexts.len()) {
            return Ok(());
        }
        let own = |span: &Span| self.values.narrow(0, span.rows.start, span.rows.len());
        let parts = self.spans.iter().map(own).collect::<Result<Vec<_>>>()?;
        self.values = pass.kernels.concat(&parts, 0)?;
        let contexts = std::mem::take(&mut self.contexts);
        for span in std::mem::take(&mut self.spans) {
            self.push(span.rows.len(), span.last_repeats, contexts[span.rows.start]);
        }
        Ok(())
    }

    /// The pass for layers that these tokens go through.
    pub fn pass<'a>(&'a self, pass: Pass<'a>) -> Pass<'a> {
        pass.over(&self.spans)
    }

    /// One of the modulation vectors, with a row for each context.
    pub fn steering(&self, vector: usize) -> Result<Tensor> {
        let width = self.values.dim(1)?;
        self.steering.narrow(1, vector * width, width)
    }

    /// Deals a table with one row for each context out to the tokens.
    pub fn by_context<'a>(&'a self, table: &'a Tensor) -> Rows<'a> {
        Rows::indexed(table, &self.contexts)
    }
}
