//! A request for text, or for the scores of text, that has been checked.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use rollflow_kernels::{Adjustment, Choice, Draw, Drawn, Filter};

use super::resolve::{USUAL_NEW_TOKENS, biases, resolve};
use super::transcript::Transcript;
use crate::engine::{Order, Outcome};
use crate::error::{Result, require};
use crate::memory::{self, Limits};
use crate::pipelines::Language;
use crate::rollout::request::{Fields, Lora};
use crate::rollout::tokens::{self, Completion};
use crate::rollout::{FORMAT, Header, Provenance, Replay, Trajectory};
use crate::samplers::noise::token_share;

/// As in SGLang, a temperature below this takes the likeliest token, and scores at 1.
const GREEDY: f64 = 1e-6;

const MOST_REPORTED: usize = 1024;

/// What a log-probability takes as JSON that is being built.
const REPORTED_BYTES: f64 = 400.0;

/// An order whose caller reads the transcript itself, and has [checked](Reports::check) its reports.
pub struct Writing {
    pub fields: Fields,
    pub reports: Reports,
    pub transcript: Arc<Transcript>,
}

/// The log-probabilities that are wanted beside those of the chosen tokens.
#[derive(Clone, Default)]
pub struct Reports {
    /// The prompt's tokens after this one are scored.
    pub prompt_from: Option<usize>,
    /// Whether those are at the request's temperature, or else at 1.
    pub is_tempered: bool,
    pub top: usize,
    pub asked: Vec<u32>,
}

impl Reports {
    /// What the reply to a resolved request may take while it is built.
    pub fn bytes(&self, fields: &Fields) -> f64 {
        self.bytes_at(fields, REPORTED_BYTES * (1.0 + self.top as f64 + self.asked.len() as f64))
    }

    fn bytes_at(&self, fields: &Fields, each: f64) -> f64 {
        let prompt = fields.input_ids.iter().flatten().map(Vec::len).max().unwrap_or(0);
        let scored = fields.max_new_tokens.unwrap_or(0)
            + self.prompt_from.map_or(0, |from| prompt.saturating_sub(from));
        fields.seeds.as_ref().map_or(0, Vec::len) as f64
            * (scored as f64 * each + 4.0 * prompt as f64)
    }

    pub fn check(&self, language: &Language, fields: &Fields) -> Result<()> {
        let (most, prompt) = (
            MOST_REPORTED.min(language.vocabulary_size),
            fields.input_ids.iter().flatten().map(Vec::len).min(),
        );
        require!(self.prompt_from <= prompt, "logprob_start_len is past the end of the prompt");
        require!(self.top <= most, "top_logprobs_num must be at most {most}");
        require!(
            self.asked.len() <= MOST_REPORTED,
            "token_ids_logprob takes up to {MOST_REPORTED} tokens"
        );
        language.check_ids("token_ids_logprob", &self.asked)
    }
}

enum Purpose<'a> {
    Transcript,
    Trajectory,
    Replay(Box<Cow<'a, Trajectory>>),
}

pub struct Task<'a> {
    pub fields: Fields,
    /// What its result may come to.
    pub bytes: f64,
    pub(super) reports: Reports,
    pub(super) transcript: Arc<Transcript>,
    /// For a replay, each row's tokens.
    pub(super) given: Option<Vec<Vec<u32>>>,
    purpose: Purpose<'a>,
    biases: Vec<(u32, f32)>,
    /// The tokens that end a sample, unless `ignore_eos` is set.
    stops: Vec<u32>,
    /// Stop strings that are special tokens, which the text may not show.
    named_stops: Vec<u32>,
}

impl<'a> Task<'a> {
    pub fn new(language: &Language, limits: Limits, order: Order<'a>) -> Result<Self> {
        let (mut reports, mut transcript, mut given) = (Reports::default(), Arc::default(), None);
        let (fields, purpose) = match order {
            Order::Write(writing) => {
                (reports, transcript) = (writing.reports, writing.transcript);
                (writing.fields, Purpose::Transcript)
            }
            Order::Rollout(request, _) => {
                require!(
                    request.tensors.is_empty(),
                    "a language model's request takes no tensors; give input_ids as JSON"
                );
                (request.fields.clone(), Purpose::Trajectory)
            }
            Order::Replay { trajectory, means, lora } => {
                require!(
                    trajectory.header.is_text(),
                    "the trajectory is a diffusion model's, and this is a language model"
                );
                require!(!means, "means apply only to a diffusion model");
                let rows: Vec<Vec<u32>> = trajectory
                    .written()?
                    .into_iter()
                    .map(|row| row.into_iter().map(|own| own.0).collect())
                    .collect();
                rows.iter().try_for_each(|row| language.check_ids("the trajectory", row))?;
                given = Some(rows);
                (
                    Fields {
                        lora: lora.or(Some(trajectory.loras())),
                        ..trajectory.header.request.clone()
                    },
                    Purpose::Replay(trajectory.into()),
                )
            }
        };
        let fields = resolve(language, limits, fields, USUAL_NEW_TOKENS)?;

        let bytes = match purpose {
            Purpose::Transcript => reports.bytes(&fields),
            _ => reports.bytes_at(&fields, 2.0 * size_of::<Drawn>() as f64),
        };
        limits.check_bytes(bytes)?;
        if limits.budget_bytes.is_infinite() {
            memory::require(bytes, "the request", "ask for fewer samples or tokens")?;
        }
        let stops = language
            .end_tokens
            .iter()
            .chain(fields.stop_token_ids.iter().flatten())
            .copied()
            .collect();
        Ok(Self {
            biases: biases(language, &fields)?,
            stops,
            named_stops: fields
                .stop
                .iter()
                .flatten()
                .filter_map(|own| language.vocabulary.special(own))
                .collect(),
            fields,
            bytes,
            reports,
            transcript,
            given,
            purpose,
        })
    }

    /// A trajectory has one weight version, so it starts afresh. A transcript goes on where it was.
    pub(super) fn resumes(&self) -> bool {
        matches!(self.purpose, Purpose::Transcript)
    }

    pub(super) fn stops_at(&self, token: u32) -> bool {
        self.named_stops.contains(&token)
            || (self.fields.ignore_eos != Some(true) && self.stops.contains(&token))
    }

    fn temperature(&self) -> Option<f32> {
        self.fields.temperature.filter(|&own| own >= GREEDY).map(|own| own as f32)
    }

    /// How a row chooses the token at this place in its completion.
    pub(super) fn choice(&self, row: usize, index: usize) -> Choice {
        let fields = &self.fields;
        match self.temperature() {
            None => Choice::Likeliest,
            Some(_) => {
                let filter = Filter {
                    top_k: fields.top_k.and_then(|own| own.try_into().ok()).unwrap_or(usize::MAX),
                    top_p: fields.top_p.unwrap_or(1.0) as f32,
                    min_p: fields.min_p.unwrap_or(0.0) as f32,
                };
                Choice::At(
                    token_share(fields.seeds.as_deref().unwrap_or_default()[row], index),
                    filter,
                )
            }
        }
    }

    /// For the token after `ids`, of which the first `prompt` are the prompt.
    pub(super) fn draw(&self, ids: &[u32], prompt: usize, choice: Choice) -> Draw {
        let (Reports { top, asked, is_tempered, .. }, in_prompt) =
            (self.reports.clone(), ids.len() < prompt);
        let adjustments = if in_prompt { Vec::new() } else { self.adjustments(ids, prompt) }.into();
        let temperature = self.temperature().filter(|_| is_tempered || !in_prompt).unwrap_or(1.0);
        Draw { row: 0, adjustments, temperature, choice, asked, top }
    }

    fn adjustments(&self, ids: &[u32], prompt: usize) -> Vec<Adjustment> {
        let fields = &self.fields;
        let [penalty, frequency, presence] =
            [fields.repetition_penalty, fields.frequency_penalty, fields.presence_penalty]
                .map(|own| own.unwrap_or(0.0) as f32);
        let (mut all, mut counts) = (BTreeMap::new(), BTreeMap::<u32, f32>::new());
        all.extend(
            ids.iter()
                .take_while(|_| penalty != 1.0)
                .map(|&token| (token, Adjustment { token, penalty, offset: 0.0 })),
        );
        for &token in ids[prompt..].iter().take_while(|_| frequency != 0.0 || presence != 0.0) {
            *counts.entry(token).or_default() += 1.0;
        }
        let repeats =
            counts.into_iter().map(|(token, count)| (token, -presence - frequency * count));
        let is_early = Some(ids.len() - prompt) < fields.min_new_tokens;
        let banned =
            self.stops.iter().filter(|_| is_early).map(|&token| (token, f32::NEG_INFINITY));
        for (token, offset) in repeats.chain(self.biases.iter().copied()).chain(banned) {
            all.entry(token).or_insert(Adjustment { token, penalty: 1.0, offset: 0.0 }).offset +=
                offset;
        }
        all.into_values().collect()
    }

    pub(super) fn outcome(&self, provenance: Provenance, seconds: f64) -> Result<Outcome> {
        let samples = self.transcript.samples();
        let tensors = || {
            let rows: Vec<_> = samples
                .iter()
                .map(|own| own.drawn.iter().map(|own| (own.token, own.log_prob)).collect())
                .collect();
            tokens::padded(&rows, self.fields.max_new_tokens.unwrap_or(0))
        };
        Ok(match &self.purpose {
            Purpose::Transcript => Outcome::Written,
            Purpose::Replay(trajectory) => {
                Outcome::Replayed(Replay::new(trajectory, tensors()?, provenance, 0)?.into())
            }
            Purpose::Trajectory => {
                let lora = provenance
                    .adapters
                    .iter()
                    .map(|own| Lora { name: own.name.clone(), scale: own.scale })
                    .collect();
                let completions = samples.iter().map(|own| {
                    Some(Completion {
                        text: own.text().to_owned(),
                        finish_reason: own.finish.clone()?,
                    })
                });
                let header = Header {
                    format: FORMAT,
                    request: Fields { lora: Some(lora), ..self.fields.clone() },
                    provenance,
                    text_encoders: Vec::new(),
                    given: Vec::new(),
                    teacache_calibration: None,
                    completions: completions.collect(),
                    denoiser_evaluations: 0,
                    warnings: Vec::new(),
                    timings: [("generate".to_owned(), seconds)].into(),
                };
                Outcome::Rolled(Trajectory::assemble(header, tensors()?)?.into(), <_>::default())
            }
        })
    }
}
