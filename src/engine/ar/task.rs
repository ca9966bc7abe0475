//! A request for text, or for the scores of text, that has been checked.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use rollflow_kernels::{Adjustment, Choice, Draw, Filter};

use super::footprint;
use super::resolve::{DEFAULT_LENGTH, biases, resolve};
use super::transcript::Transcript;
use crate::engine::{Order, Outcome};
use crate::error::{Result, require};
use crate::memory::{self, Limits};
use crate::pipelines::LanguageModel;
use crate::rollout::request::{Fields, Lora};
use crate::rollout::tokens::{self, Completion};
use crate::rollout::{FORMAT, Header, Provenance, Replay, Trajectory};
use crate::samplers::noise::token_uniform;

/// As in SGLang, a temperature below this takes the likeliest token, and scores at 1.
const GREEDY: f64 = 1e-6;

const MOST_REPORTED: usize = 1024;

/// A prompt whose caller reads the transcript itself. The caller has resolved its fields and
/// [checked](Reports::check) its reports.
#[derive(Clone)]
pub struct Writing {
    pub fields: Arc<Fields>,
    pub reports: Reports,
    pub transcript: Arc<Transcript>,
}

/// What a reply has beside the chosen tokens.
#[derive(Clone, Default)]
pub struct Reports {
    pub has_log_probs: bool,
    /// Whether each sample repeats the prompt, as text or as ids.
    pub returns_prompt: bool,
    /// The prompt's tokens after this one are scored.
    pub prompt_from: Option<usize>,
    /// Whether those are at the request's temperature, or else at 1.
    pub is_tempered: bool,
    pub top: usize,
    pub asked: Vec<u32>,
}

impl Reports {
    pub fn check(&self, language: &LanguageModel, fields: &Fields) -> Result<()> {
        let (most, prompt) = (
            MOST_REPORTED.min(language.vocab_size),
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
    pub fields: Arc<Fields>,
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
    /// Returns a task for each of the order's prompts, or one for a whole trajectory, and the memory
    /// that they take together.
    pub fn all(
        language: &LanguageModel,
        limits: Limits,
        order: Order<'a>,
    ) -> Result<(Vec<Rc<Self>>, f64)> {
        let resolved = |fields| resolve(language, limits, fields, DEFAULT_LENGTH);
        let unreported = |fields| Writing {
            fields: Arc::new(fields),
            reports: Reports::default(),
            transcript: Arc::default(),
        };
        let task = match order {
            Order::Write(prompts) => {
                let mut footprint = footprint::JsonFootprint::default();
                prompts.iter().for_each(|prompt| footprint.add(&prompt.fields, &prompt.reports));
                let tasks = prompts
                    .into_iter()
                    .map(|prompt| Self::new(language, prompt, Purpose::Transcript).map(Rc::new));
                return Ok((tasks.collect::<Result<_>>()?, footprint.bytes()));
            }
            Order::Rollout(request, _) => {
                require!(
                    request.tensors.is_empty(),
                    "a language model's request takes no tensors; give input_ids as JSON"
                );
                Self::new(
                    language,
                    unreported(resolved(request.into_owned().fields)?),
                    Purpose::Trajectory,
                )?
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
                    .map(|row| row.into_iter().map(|(token, _)| token).collect())
                    .collect();
                rows.iter().try_for_each(|row| language.check_ids("the trajectory", row))?;
                let mut fields = Fields {
                    lora: lora.or(Some(trajectory.loras())),
                    ..trajectory.header.request.clone()
                };
                // What the rollout did not suppress, its replay must not.
                fields.suppress_tokens.get_or_insert_default();
                fields.begin_suppress_tokens.get_or_insert_default();
                let task = Self::new(
                    language,
                    unreported(resolved(fields)?),
                    Purpose::Replay(trajectory.into()),
                )?;
                Self { given: Some(rows), ..task }
            }
        };
        let bytes = footprint::of_trajectory(&task.fields, task.given.is_some());
        limits.check_bytes(bytes)?;
        if limits.budget_bytes.is_infinite() {
            memory::require(bytes, "the request", "ask for fewer samples or tokens")?;
        }
        Ok((vec![Rc::new(task)], bytes))
    }

    fn new(language: &LanguageModel, writing: Writing, purpose: Purpose<'a>) -> Result<Self> {
        let Writing { fields, reports, transcript } = writing;
        let stops = language.eos_token_ids.iter().chain(fields.stop_token_ids.iter().flatten());
        let named_stops =
            fields.stop.iter().flatten().filter_map(|stop| language.tokenizer.special(stop));
        Ok(Self {
            biases: biases(language, &fields)?,
            stops: stops.copied().collect(),
            named_stops: named_stops.collect(),
            fields,
            reports,
            transcript,
            given: None,
            purpose,
        })
    }

    pub(super) fn rows(&self) -> usize {
        self.fields.seeds.as_ref().map_or(0, Vec::len)
    }

    /// A trajectory has one weight version, so it starts afresh. A transcript goes on where it was.
    pub fn resumes(&self) -> bool {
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
                    token_uniform(fields.seeds.as_deref().unwrap_or_default()[row], index),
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
            ids[if fields.penalize_prompt == Some(false) { prompt } else { 0 }..]
                .iter()
                .take_while(|_| penalty != 1.0)
                .map(|&token| (token, Adjustment { token, penalty, offset: 0.0 })),
        );
        for &token in ids[prompt..].iter().take_while(|_| frequency != 0.0 || presence != 0.0) {
            *counts.entry(token).or_default() += 1.0;
        }
        let repeats =
            counts.into_iter().map(|(token, count)| (token, -presence - frequency * count));
        let is_early = Some(ids.len() - prompt) < fields.min_new_tokens;
        let at_first = fields.begin_suppress_tokens.iter().filter(|_| ids.len() == prompt);
        let suppressed = fields.suppress_tokens.iter().chain(at_first).flatten();
        let banned = self.stops.iter().filter(|_| is_early).chain(suppressed);
        let banned = banned.map(|&token| (token, f32::NEG_INFINITY));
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
                    request: Fields { lora: Some(lora), ..Fields::clone(&self.fields) },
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
