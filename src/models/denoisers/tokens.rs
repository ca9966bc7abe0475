//! A batch's tokens, laid end to end with no padding.

use candle_core::{Result, Tensor};
use rollflow_kernels::{Modulation, Rows, Span};

use super::Evaluation;

/// The distinct pairs of prompt and timestep in a batch. What depends on those alone, such as
/// the modulations, is computed once for each.
pub struct Contexts<'a> {
    pub distinct: Vec<Evaluation<'a>>,
    pub of_sample: Vec<usize>,
}

impl<'a> Contexts<'a> {
    pub fn new(batch: &[Evaluation<'a>]) -> Self {
        let mut distinct: Vec<Evaluation> = Vec::new();
        let find_or_add = |sample: &Evaluation<'a>| {
            let same = |known: &Evaluation| {
                std::ptr::eq(known.prompt, sample.prompt) && known.timestep == sample.timestep
            };
            distinct.iter().position(same).unwrap_or_else(|| {
                distinct.push(*sample);
                distinct.len() - 1
            })
        };
        let of_sample = batch.iter().map(find_or_add).collect();
        Self { distinct, of_sample }
    }
}

pub struct Tokens {
    /// `[rows, width]`.
    pub values: Tensor,
    /// Each sample's rows.
    pub spans: Vec<Span>,
    /// Each row's context.
    contexts: Vec<u32>,
}

impl Tokens {
    /// Tokens in which sample `i` has the next `lengths[i]` rows.
    pub fn per_sample(
        values: Tensor,
        lengths: impl Iterator<Item = usize>,
        contexts: &Contexts,
    ) -> Self {
        let mut tokens = Self { values, spans: Vec::new(), contexts: Vec::new() };
        for (length, &context) in lengths.zip(&contexts.of_sample) {
            tokens.push(length, 1, context as u32);
        }
        tokens
    }

    /// The prompts' tokens. Samples with one context share rows until they meet their images.
    pub fn of_prompts(contexts: &Contexts) -> Result<Self> {
        let texts: Vec<&Tensor> =
            contexts.distinct.iter().map(|context| &context.prompt.text).collect();
        let mut tokens =
            Self { values: Tensor::cat(&texts, 0)?, spans: Vec::new(), contexts: Vec::new() };
        for (index, context) in contexts.distinct.iter().enumerate() {
            tokens.push(context.prompt.text.dim(0)?, context.prompt.last_repeats, index as u32);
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
    pub fn unshare(&mut self) -> Result<()> {
        let rows = self.spans.iter().flat_map(|span| span.rows.clone());
        if rows.clone().eq(0..self.contexts.len()) {
            return Ok(());
        }
        let rows = Tensor::from_iter(rows.map(|row| row as u32), self.values.device())?;
        self.values = self.values.index_select(&rows, 0)?;
        let contexts = std::mem::take(&mut self.contexts);
        for span in std::mem::take(&mut self.spans) {
            self.push(span.rows.len(), span.last_repeats, contexts[span.rows.start]);
        }
        Ok(())
    }

    /// Deals a table with one row for each context out to the tokens.
    pub fn by_context<'a>(&'a self, table: &'a Tensor) -> Rows<'a> {
        Rows::indexed(table, &self.contexts)
    }

    pub fn modulation<'a>(&'a self, shift: &'a Tensor, scale: &'a Tensor) -> Modulation<'a> {
        Modulation { shift: self.by_context(shift), scale: self.by_context(scale) }
    }
}
