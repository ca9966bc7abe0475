//! A request that has been checked against a model, with nothing left to choose.

use candle_core::DType;

use super::budget::{self, Batching};
use super::resolve;
use crate::error::{Error, Result, invalid, require};
use crate::memory::{self, Room};
use crate::pipelines::Pipeline;
use crate::rollout::Arrays;
use crate::rollout::request::{Fields, Output, Side};
use crate::samplers::rules::Transition;
use crate::weights::Precision;

/// More would overflow the 100 MB that a safetensors header may hold.
const MOST_ROWS: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Rollout { internals: bool, repeats_prompt: bool },
    Replay,
}

pub struct Recipe {
    /// The request as it is echoed.
    pub request: Fields,
    /// The samples are only being scored, not made.
    pub is_replay: bool,
    pub keeps_internals: bool,
    pub repeats_prompt: bool,
    pub rows: usize,
    pub latent_shape: Vec<usize>,
    pub pixel_shape: Vec<usize>,
    pub sigmas: Vec<f32>,
    pub timesteps: Vec<f32>,
    pub transitions: Vec<Transition>,
    pub cfg_scale: Option<f32>,
    pub skip_guidance: Option<SkipGuidance>,
    /// The names of a prompt's conditions.
    pub conditions: Vec<&'static str>,
    /// The encoders that will run, if any prompt needs them.
    pub text_encoders: Vec<String>,
    pub batching: Batching,
}

pub struct SkipGuidance {
    pub layers: Vec<usize>,
    pub weight: f32,
    pub steps: Vec<usize>,
}

impl Recipe {
    /// `tensors` are a request's, or for a replay the trajectory's.
    pub fn new(
        pipeline: &dyn Pipeline,
        room: Room,
        fields: &Fields,
        tensors: &Arrays,
        purpose: Purpose,
    ) -> Result<Self> {
        check_limits(fields, pipeline, tensors, room)?;
        let is_replay = purpose == Purpose::Replay;
        let mut request = fields.clone();
        let (latent_shape, pixel_shape) = resolve::size(&mut request, pipeline)?;
        let (sigmas, timesteps) = resolve::schedule(&mut request, pipeline)?;
        let transitions = resolve::transitions(&mut request, &sigmas)?;
        let (cfg_scale, skip_guidance) =
            resolve::guidance(&mut request, pipeline, timesteps.len())?;
        resolve::outputs(&mut request, timesteps.len())?;
        let rows = count_rows(&mut request, tensors)?;
        resolve::seeds(&mut request, rows)?;
        if request.wants(Output::Pixels) {
            pipeline.check_decoder()?;
        }
        let encodes = request.needs_text_encoders(tensors);
        let mut recipe = Self {
            request,
            is_replay,
            keeps_internals: matches!(purpose, Purpose::Rollout { internals: true, .. }),
            repeats_prompt: matches!(purpose, Purpose::Rollout { repeats_prompt: true, .. }),
            rows,
            latent_shape,
            pixel_shape,
            sigmas,
            timesteps,
            transitions,
            cfg_scale,
            skip_guidance,
            conditions: pipeline.condition_shapes().into_iter().map(|(name, _)| name).collect(),
            text_encoders: if encodes { pipeline.text_encoders()? } else { Vec::new() },
            batching: Batching::default(),
        };
        if !is_replay {
            recipe.check_request_tensors(tensors)?;
        }
        recipe.settle_negatives(tensors)?;
        let text_tokens = recipe.check_conditions(pipeline, tensors)?;
        recipe.batching = budget::plan(&recipe, pipeline, room, tensors, text_tokens)?;
        Ok(recipe)
    }

    pub fn groups(&self) -> usize {
        self.rows / self.request.group_size()
    }

    /// The prompts that each group is denoised with.
    pub fn sides(&self) -> &'static [Side] {
        if self.cfg_scale.is_some() { &[Side::Positive, Side::Negative] } else { &[Side::Positive] }
    }

    /// The steps that run. A replay needs only the stochastic ones.
    pub fn steps(&self) -> Vec<usize> {
        if self.is_replay {
            self.request.sde_steps().to_vec()
        } else {
            (0..self.timesteps.len()).collect()
        }
    }

    pub fn latent_dtype(&self) -> DType {
        self.request.latent_dtype.map_or(DType::F32, Precision::dtype)
    }

    pub fn step_stds(&self) -> Vec<f32> {
        self.transitions.iter().filter_map(|step| Some(step.noise?.std)).collect()
    }

    /// A stochastic step's column in `log_probs` and its kin.
    pub fn column(&self, step: usize) -> Option<usize> {
        self.request.sde_steps().binary_search(&step).ok()
    }

    fn settle_negatives(&mut self, tensors: &Arrays) -> Result<()> {
        let groups = self.groups();
        let negatives = &mut self.request.negative_prompts;
        let count = negatives.as_ref().map_or(groups, Vec::len);
        require!(count == groups, "negative_prompts has {count} entries for {groups} prompts");
        if self.cfg_scale.is_some() && !Side::Negative.is_given(tensors) {
            negatives.get_or_insert_with(|| vec![String::new(); groups]);
        }
        Ok(())
    }

    fn unknown(&self, tensor: &str) -> Error {
        let conditions = self.conditions.join(",");
        invalid!(
            "unknown tensor {tensor}; this model takes initial_latents, step_noise and {{conditions,negative}}.{{{conditions}}}"
        )
    }

    fn check_request_tensors(&self, tensors: &Arrays) -> Result<()> {
        let latent = |leading: &[usize]| [leading, &self.latent_shape].concat();
        for (name, array) in tensors {
            let shapes = match name.as_str() {
                "initial_latents" => vec![latent(&[self.rows]), latent(&[self.groups()])],
                "step_noise" => vec![latent(&[self.rows, self.request.sde_steps().len()])],
                _ if Side::of(name).is_some() => vec![array.shape().to_vec()],
                _ => return Err(self.unknown(name)),
            };
            let fits = shapes.iter().any(|shape| shape == array.shape());
            require!(
                fits,
                "tensor {name} has shape {:?}, but the request needs {:?}",
                array.shape(),
                shapes[0]
            );
            array.check_finite(name)?;
        }
        if let Some(latents) =
            tensors.get("initial_latents").filter(|latents| latents.shape()[0] == self.rows)
        {
            let first_sibling = |row: usize| row - row % self.request.group_size();
            let shared = || {
                (0..self.rows).all(|row| latents.at(&[row]) == latents.at(&[first_sibling(row)]))
            };
            require!(
                self.request.shared_noise != Some(true) || shared(),
                "shared_noise is set, but initial_latents differ between siblings"
            );
        }
        Ok(())
    }

    /// Returns the most text tokens that an evaluation can have.
    fn check_conditions(&self, pipeline: &dyn Pipeline, tensors: &Arrays) -> Result<usize> {
        let is_unknown = |name: &&String| {
            Side::of(name).is_some_and(|(_, condition)| !self.conditions.contains(&condition))
        };
        tensors.keys().find(is_unknown).map_or(Ok(()), |name| Err(self.unknown(name)))?;
        let mut text_tokens =
            pipeline.defaults().extra_tokens + self.request.max_sequence_length.unwrap_or(0);
        for side in
            [Side::Positive, Side::Negative].into_iter().filter(|side| side.is_given(tensors))
        {
            for (condition, axes) in pipeline.condition_shapes() {
                let name = side.tensor(condition);
                let array = tensors.get(&name).ok_or_else(|| {
                    invalid!("tensor {name} is missing beside the other conditions")
                })?;
                let needed: Vec<Option<usize>> =
                    [Some(self.groups())].into_iter().chain(axes).collect();
                let pairs = || array.shape().iter().zip(&needed);
                let fits = array.shape().len() == needed.len()
                    && pairs()
                        .all(|(&size, needed)| needed.map_or(size > 0, |needed| needed == size));
                let described = needed
                    .iter()
                    .map(|axis| axis.map_or("tokens".to_owned(), |size| size.to_string()));
                let described = described.collect::<Vec<_>>().join(", ");
                require!(
                    fits,
                    "tensor {name} has shape {:?}, but the request needs [{described}]",
                    array.shape()
                );
                text_tokens = pairs()
                    .filter(|(_, needed)| needed.is_none())
                    .fold(text_tokens, |most, (&size, _)| most.max(size));
            }
        }
        Ok(text_tokens)
    }
}

/// Comes first, so that nothing is built for a request that is too large.
fn check_limits(
    request: &Fields,
    pipeline: &dyn Pipeline,
    tensors: &Arrays,
    room: Room,
) -> Result<()> {
    let (defaults, limits) = (pipeline.defaults(), room.limits);
    let pixels = request
        .width
        .unwrap_or(defaults.width)
        .saturating_mul(request.height.unwrap_or(defaults.height));
    let listed = request.sigmas.as_ref().map(|sigmas| sigmas.len().saturating_sub(1));
    let steps = request.steps.or(listed).or(request.timesteps.as_ref().map(Vec::len));
    let rows = request.groups(tensors).saturating_mul(request.group_size());
    let longest_text = request.texts().map(str::len).max().unwrap_or(0);
    let amounts = [
        ("bytes in one prompt or id", longest_text, "max_prompt_bytes", limits.prompt_bytes),
        ("pixels in a frame", pixels, "max_pixels", limits.pixels),
        ("frames", request.frames.unwrap_or(1), "max_frames", limits.frames),
        ("steps", steps.unwrap_or(defaults.steps), "max_steps", limits.steps),
        ("samples", rows, "max_rows", limits.rows),
    ];
    amounts.into_iter().try_for_each(|(what, amount, option, limit)| {
        memory::within_limit(what, amount as f64, option, limit as f64)
    })
}

fn count_rows(request: &mut Fields, tensors: &Arrays) -> Result<usize> {
    let groups = request.groups(tensors);
    require!(groups > 0, "the request needs at least one prompt, or conditions");
    let group = *request.samples_per_prompt.get_or_insert(1);
    require!(group > 0, "samples_per_prompt must be at least 1");
    let rows = groups.saturating_mul(group);
    require!(
        rows <= MOST_ROWS,
        "{groups} prompts with {group} samples each pass the limit of {MOST_ROWS} samples"
    );
    Ok(rows)
}
