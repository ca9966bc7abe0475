//! Choosing tokens from logits, and their log-probabilities.

use std::sync::Arc;

use candle_core::{Result, bail};

use crate::{Kernels, Tensor, cpu};

/// Logits travel as f32, and so do tokens.
const MAX_TOKENS: usize = 1 << 24;

/// One token to sample from, or score against, a row of logits. Its log-probabilities are those
/// after the mask, the adjustments and the temperature, and before any filter.
#[derive(Clone)]
pub struct SampleRequest {
    pub row: usize,
    /// The logits of all other tokens become −∞.
    pub allowed: Option<TokenMask>,
    /// At most one for a token.
    pub adjustments: Arc<[Adjustment]>,
    /// Above 0.
    pub temperature: f32,
    pub choice: Choice,
    /// Other tokens whose log-probabilities are wanted.
    pub asked: Vec<u32>,
    /// How many top log-probabilities are wanted.
    pub top: usize,
}

/// A set of tokens. Token `t` is bit `t % 32` of word `t / 32`.
#[derive(Clone)]
pub struct TokenMask(pub Arc<[u32]>);

impl TokenMask {
    pub fn allows(&self, token: usize) -> bool {
        self.0.get(token / 32).is_some_and(|word| word >> (token % 32) & 1 == 1)
    }
}

/// A positive logit is divided by `penalty` and a negative one multiplied, and then `offset` is added.
#[derive(Clone, Copy)]
pub struct Adjustment {
    pub token: u32,
    pub penalty: f32,
    pub offset: f32,
}

#[derive(Clone, Copy)]
pub enum Choice {
    Given(u32),
    /// The argmax, with ties to the lowest id.
    Greedy,
    /// Inverts the CDF of the filtered tokens, in order of id, at this uniform number.
    Random(f64, Filter),
}

/// A token is kept if fewer than `top_k` are likelier, those hold at most `top_p` of the whole
/// probability, and it has at least `min_p` of the likeliest's.
#[derive(Clone, Copy)]
pub struct Filter {
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SampledToken {
    pub token: u32,
    /// NaN if a logit was NaN or too large.
    pub log_prob: f32,
    pub asked: Vec<f32>,
    /// The likeliest first, and of equal ones the lowest id.
    pub top: Vec<(u32, f32)>,
}

impl Adjustment {
    pub(crate) fn apply(self, logit: f32) -> f32 {
        self.offset + if logit > 0.0 { logit / self.penalty } else { logit * self.penalty }
    }
}

impl Kernels {
    /// `logits` is f32 `[rows, vocabulary]`. Only the results leave the device.
    pub fn sample(&self, logits: &Tensor, requests: &[SampleRequest]) -> Result<Vec<SampledToken>> {
        let (rows, vocabulary) = logits.dims2()?;
        let fits = |request: &SampleRequest| {
            let given = if let Choice::Given(token) = request.choice { token } else { 0 };
            let adjusted = request.adjustments.iter().map(|adjustment| adjustment.token);
            let mut named = adjusted.chain(request.asked.iter().copied()).chain([given]);
            request.row < rows
                && request.top <= vocabulary
                && request
                    .allowed
                    .as_ref()
                    .is_none_or(|mask| mask.0.len() == vocabulary.div_ceil(32))
                && named.all(|token| (token as usize) < vocabulary)
        };
        if vocabulary > MAX_TOKENS || !requests.iter().all(fits) {
            bail!("a sampling request does not fit {rows}×{vocabulary} logits");
        }
        match self {
            Self::Fast(isa) => cpu::sampling::run(*isa, logits, requests),
            Self::Reference => requests
                .iter()
                .map(|request| Ok(reference(logits.get(request.row)?.to_vec1()?, request)))
                .collect(),
            Self::Cuda(gpu) => crate::cuda::sampling::run(gpu, logits, requests),
        }
    }
}

/// By sorting, in f64.
fn reference(mut logits: Vec<f32>, request: &SampleRequest) -> SampledToken {
    for (token, logit) in logits.iter_mut().enumerate() {
        if request.allowed.as_ref().is_some_and(|mask| !mask.allows(token)) {
            *logit = f32::NEG_INFINITY;
        }
    }
    for adjustment in request.adjustments.iter() {
        logits[adjustment.token as usize] = adjustment.apply(logits[adjustment.token as usize]);
    }
    let mut order: Vec<usize> = (0..logits.len()).collect();
    order.sort_by(|&one, &other| logits[other].total_cmp(&logits[one]));
    let scaled = |token: usize| {
        (f64::from(logits[token]) - f64::from(logits[order[0]])) / f64::from(request.temperature)
    };
    let total: f64 = order.iter().map(|&token| scaled(token).exp()).sum();
    let token = match request.choice {
        Choice::Given(token) => token as usize,
        Choice::Greedy => order[0],
        Choice::Random(uniform, Filter { top_k, top_p, min_p }) => {
            let mut kept = Vec::new();
            let mut mass = 0.0;
            for equals in order.chunk_by(|&one, &other| logits[one] == logits[other]) {
                let weight = scaled(equals[0]).exp();
                if kept.len() >= top_k
                    || (top_p < 1.0 && mass > f64::from(top_p) * total)
                    || weight < min_p.into()
                {
                    break;
                }
                kept.extend_from_slice(equals);
                mass += weight * equals.len() as f64;
            }
            kept.sort_unstable();
            let mut left = uniform * mass;
            let passes = |&token: &usize| {
                left -= scaled(token).exp();
                left < 0.0
            };
            kept.into_iter().find(passes).unwrap_or(order[0])
        }
    };
    let log_prob = |token: usize| (scaled(token) - total.ln()) as f32;
    SampledToken {
        token: token as u32,
        log_prob: log_prob(token),
        asked: request.asked.iter().map(|&token| log_prob(token as usize)).collect(),
        top: order[..request.top].iter().map(|&token| (token as u32, log_prob(token))).collect(),
    }
}
