//! A rollout or a replay that has been checked, and can be started any number of times.

use super::batcher::Desk;
use super::inputs::Inputs;
use super::job::Job;
use super::recipe::{Purpose, Recipe};
use super::skipping::Observation;
use super::{budget, recorder, warnings};
use crate::engine::{Engine, Order, Outcome};
use crate::error::{Result, failed, require};
use crate::memory::{DeviceBudget, Limits};
use crate::pipelines::Pipeline;
use crate::progress::{Progress, Report};
use crate::rollout::request::{Fields, Lora, Output};
use crate::rollout::{Array, Arrays, FORMAT, Header, Provenance, Replay, Request, Trajectory};
use crate::weights::LoraStack;

/// What some routes want of a rollout beside its trajectory.
#[derive(Default)]
pub struct Extras {
    /// Every step's noise, mean and guided velocity.
    pub internals: bool,
    /// The reply repeats the prompt, and any conditions, for each sample.
    pub repeats_prompt: bool,
    pub reply_cost: budget::ReplyCost,
    /// What the route set aside of the request.
    pub warnings: Vec<String>,
    pub previews: Option<Previews>,
    /// Hears of the progress, in place of whoever runs the request.
    pub watcher: Option<Watcher>,
    /// What TeaCache sees, for a calibration.
    pub observes: bool,
}

pub type Watcher = Box<dyn Fn(Progress) + Send + Sync>;

/// What [`Extras`] asked for.
#[derive(Default)]
pub struct Asides {
    /// The [`recorder::INTERNALS`].
    pub internals: Arrays,
    pub observations: Vec<Observation>,
}

/// Pictures of where the first sample is heading, at evenly spaced steps.
pub struct Previews {
    pub count: usize,
    pub send: Box<dyn Fn(Preview) + Send>,
}

pub struct Preview {
    pub number: usize,
    /// How many steps have been taken, and how many there are.
    pub steps: (usize, usize),
    /// u8 `[frames, height, width, 3]`.
    pub pixels: Array,
}

pub struct Task<'a> {
    order: Order<'a>,
    pub(super) recipe: Recipe,
}

impl<'a> Task<'a> {
    pub fn new(pipeline: &Pipeline, room: DeviceBudget, order: Order<'a>) -> Result<Self> {
        let (mut recipe, tensors) = match &order {
            Order::Rollout(request, extras) => {
                let purpose = Purpose::Rollout {
                    internals: extras.internals,
                    repeats_prompt: extras.repeats_prompt,
                };
                (
                    Recipe::new(pipeline, room.limits, &request.fields, &request.tensors, purpose)?,
                    &request.tensors,
                )
            }
            Order::Replay { trajectory, means, lora } => (
                replay_recipe(pipeline, room.limits, trajectory, *means, lora.clone())?,
                &trajectory.tensors,
            ),
            Order::Write(_) => return Err(failed!("a diffusion model was asked for text")),
        };
        let reply_cost = match &order {
            Order::Rollout(_, extras) => extras.reply_cost,
            _ => budget::ReplyCost::default(),
        };
        recipe.batching = budget::plan(&recipe, pipeline, room, tensors, reply_cost)?;
        Ok(Self { order, recipe })
    }

    pub fn fields(&self) -> &Fields {
        &self.recipe.request
    }

    /// What it holds while it runs, beside the batch that all requests share.
    pub fn bytes(&self) -> f64 {
        self.recipe.batching.bytes
    }

    pub(super) async fn run(
        &self,
        engine: &Engine,
        policy: Result<(LoraStack, Provenance)>,
        desk: &Desk,
        report: Report<'_>,
    ) -> Result<Outcome> {
        let recipe = &self.recipe;
        let (stack, provenance) = policy?;
        match &self.order {
            Order::Write(_) => Err(failed!("a diffusion model was asked for text")),
            Order::Replay { trajectory, .. } => {
                let inputs = Inputs::for_replay(recipe, trajectory)?;
                let done =
                    Job::new(engine, recipe, &inputs, &stack, desk, &Extras::default(), report)
                        .run()
                        .await?;
                let replay = Replay::new(trajectory, done.tensors, provenance, done.evaluations)?;
                Ok(Outcome::Replayed(replay.into()))
            }
            Order::Rollout(request, extras) => {
                let inputs = Inputs::for_rollout(recipe, &request.tensors);
                let report: Report = match &extras.watcher {
                    Some(watcher) => watcher,
                    None => report,
                };
                let job = Job::new(engine, recipe, &inputs, &stack, desk, extras, report);
                let mut done = job.run().await?;
                let internals =
                    recorder::INTERNALS.iter().filter_map(|name| done.tensors.remove_entry(*name));
                let asides =
                    Asides { internals: internals.collect(), observations: done.observations };
                let doubts = warnings::collect(recipe, &request.tensors, &done.tensors);
                let used = provenance.adapters.iter();
                let lora =
                    used.map(|own| Lora { name: own.name.clone(), scale: own.scale }).collect();
                let header = Header {
                    format: FORMAT,
                    request: Fields { lora: Some(lora), ..recipe.request.clone() },
                    provenance,
                    text_encoders: recipe.text_encoders.clone(),
                    given: request.tensors.keys().cloned().collect(),
                    teacache_calibration: recipe
                        .request
                        .teacache
                        .map(|_| serde_json::json!(engine.pipeline().calibration)),
                    completions: None,
                    denoiser_evaluations: done.evaluations,
                    warnings: [extras.warnings.clone(), doubts, done.warnings].concat(),
                    timings: done.timings,
                };
                Ok(Outcome::Rolled(Trajectory::assemble(header, done.tensors)?.into(), asides))
            }
        }
    }
}

/// The request with its defaults filled in, or what is wrong with it. Memory is not considered.
pub fn resolved(pipeline: &Pipeline, limits: Limits, request: &Request) -> Result<Fields> {
    let purpose = Purpose::Rollout { internals: false, repeats_prompt: false };
    Ok(Recipe::new(pipeline, limits, &request.fields, &request.tensors, purpose)?.request)
}

/// [`resolved`], and also refused if the limits on memory could never hold it.
pub fn within_budget(
    pipeline: &Pipeline,
    limits: Limits,
    request: &Request,
    is_on_gpu: bool,
    reply_cost: budget::ReplyCost,
) -> Result<Fields> {
    let purpose = Purpose::Rollout { internals: false, repeats_prompt: false };
    let recipe = Recipe::new(pipeline, limits, &request.fields, &request.tensors, purpose)?;
    budget::Estimate::new(&recipe, pipeline, limits, is_on_gpu, &request.tensors, reply_cost)?;
    Ok(recipe.request)
}

fn replay_recipe(
    pipeline: &Pipeline,
    limits: Limits,
    trajectory: &Trajectory,
    means: bool,
    lora: Option<Vec<Lora>>,
) -> Result<Recipe> {
    let header = &trajectory.header;
    require!(
        !header.is_text(),
        "the trajectory is a language model's, and this is a diffusion model"
    );
    require!(
        !header.request.sde_steps().is_empty(),
        "the trajectory has no stochastic steps to score; roll out with `sde`"
    );
    let lora = lora.or(Some(trajectory.loras()));
    let outputs = Some(if means { vec![Output::Means] } else { Vec::new() });
    let fields = Fields { outputs, lora, shift: None, teacache: None, ..header.request.clone() };
    let recipe = Recipe::new(pipeline, limits, &fields, &trajectory.tensors, Purpose::Replay)?;

    let (stored, needed) = (&trajectory.required("latents")?.shape()[2..], &recipe.latent_shape);
    require!(
        stored == needed,
        "the trajectory's latents are {stored:?}, but this model's are {needed:?}"
    );
    let mut stds = trajectory.required("step_std")?.to_f32().into_iter().zip(recipe.step_stds());
    require!(
        stds.all(|(stored, own)| (stored - own).abs() <= 1e-5 * own),
        "tensor step_std disagrees with the request"
    );
    let (then, now) = (header.text_encoders.join(", "), recipe.text_encoders.join(", "));
    require!(
        now.is_empty() || now == then,
        "the trajectory's prompts were encoded by [{then}], but [{now}] are loaded"
    );
    Ok(recipe)
}
