//! A request that has been checked against a model, with nothing left to choose.

use candle_core::DType;

use super::budget::Batching;
use super::resolve::{self, Turn};
use super::tensors;
use crate::error::{Result, require};
use crate::memory::{self, Limits};
use crate::pipelines::{ImageInput, Pipeline};
use crate::rollout::Arrays;
use crate::rollout::request::{Fields, Output, PICTURES, Side, has_raw_picture};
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
    pub turns: Vec<Turn>,
    pub rescale_patch_size: Option<usize>,
    pub skip_guidance: Option<SkipGuidance>,
    /// The names of a prompt's conditions.
    pub conditions: Vec<&'static str>,
    /// The encoders that will run, if any prompt needs them.
    pub text_encoders: Vec<String>,
    /// How many pictures each group has, of those that are needed.
    pub pictures: usize,
    pub starts_from_picture: bool,
    /// The most tokens of text that an evaluation can have, and those of reference pictures.
    pub text_tokens: usize,
    pub picture_tokens: usize,
    /// Left for [`budget::plan`](super::budget::plan).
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
        pipeline: &Pipeline,
        limits: Limits,
        fields: &Fields,
        tensors: &Arrays,
        purpose: Purpose,
    ) -> Result<Self> {
        check_limits(fields, pipeline, tensors, limits)?;
        let is_replay = purpose == Purpose::Replay;
        let mut request = fields.clone();
        let (latent_shape, pixel_shape) = resolve::size(&mut request, pipeline, tensors)?;
        let (sigmas, timesteps) = resolve::schedule(&mut request, pipeline, &latent_shape)?;
        let pictures = tensors::count_pictures(&mut request, pipeline, tensors)?;
        let transitions = resolve::transitions(&mut request, &sigmas)?;
        let turns = resolve::turns(&mut request, pipeline, tensors, &timesteps)?;
        let skip_guidance = resolve::skip_guidance(&mut request, pipeline, timesteps.len())?;
        resolve::teacache(&request, pipeline)?;
        resolve::outputs(&mut request, timesteps.len())?;
        let rows = count_rows(&mut request, tensors)?;
        resolve::seeds(&mut request, rows)?;
        let picture_use = pipeline.defaults.image;
        let pictures = if is_replay && !picture_use.is_condition() { 0 } else { pictures };
        if request.wants(Output::Pixels) || (pictures > 0 && has_raw_picture(tensors)) {
            pipeline.vae()?;
        }
        let allows_init_image =
            picture_use == ImageInput::InitImage || request.strength.is_some_and(|own| own < 1.0);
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
            turns,
            rescale_patch_size: pipeline.guidance.rescale_patch_size,
            skip_guidance,
            conditions: pipeline.conditions.iter().map(|(name, _)| *name).collect(),
            pictures,
            starts_from_picture: pictures > 0 && allows_init_image && !is_replay,
            text_tokens: 0,
            picture_tokens: 0,
            text_encoders: if encodes { pipeline.text_encoders()? } else { Vec::new() },
            batching: Batching::default(),
        };
        if !is_replay {
            tensors::check_request(&recipe, tensors)?;
        }
        recipe.settle_negatives(pipeline.guidance.default_negative_prompt, tensors)?;
        recipe.text_tokens = tensors::check_conditions(&recipe, pipeline, tensors)?;
        recipe.picture_tokens = tensors::check_pictures(&recipe, pipeline, tensors)?;
        Ok(recipe)
    }

    pub fn groups(&self) -> usize {
        self.rows / self.request.group_size()
    }

    /// The prompts that each group is denoised with.
    pub fn sides(&self) -> &'static [Side] {
        &[Side::Positive, Side::Negative][..self.request.branches()]
    }

    /// The steps that run. A replay needs only the stochastic ones.
    pub fn steps(&self) -> Vec<usize> {
        if self.is_replay {
            self.request.sde_steps().to_vec()
        } else {
            (self.request.first_step()..self.timesteps.len()).collect()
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

    fn settle_negatives(&mut self, blank: &str, tensors: &Arrays) -> Result<()> {
        let (groups, is_guided) = (self.groups(), self.request.branches() > 1);
        let negatives = &mut self.request.negative_prompts;
        let count = negatives.as_ref().map_or(groups, Vec::len);
        require!(count == groups, "negative_prompts has {count} entries for {groups} prompts");
        if is_guided && !Side::Negative.is_given(tensors) {
            negatives.get_or_insert_with(|| vec![blank.to_owned(); groups]);
        }
        Ok(())
    }
}

/// Comes first, so that nothing is built for a request that is too large.
fn check_limits(
    request: &Fields,
    pipeline: &Pipeline,
    tensors: &Arrays,
    limits: Limits,
) -> Result<()> {
    let (defaults, (width, height)) =
        (pipeline.defaults, resolve::sides(request, pipeline, tensors));
    let pictures = PICTURES.iter().filter_map(|[name, _]| tensors.get(*name)?.shape().get(1..3));
    let pixels = pictures
        .map(|sides| sides[0].saturating_mul(sides[1]))
        .fold(width.saturating_mul(height), usize::max);
    let listed = request.sigmas.as_ref().map(|sigmas| sigmas.len().saturating_sub(1));
    let steps = request.steps.or(listed).or(request.timesteps.as_ref().map(Vec::len));
    let rows = request.groups(tensors).saturating_mul(request.group_size());
    let longest_text = request.texts().map(str::len).max().unwrap_or(0);
    let amounts = [
        ("bytes in one prompt or id", longest_text, "max_prompt_bytes", limits.prompt_bytes),
        ("pixels in a frame", pixels, "max_pixels", limits.pixels),
        ("frames", request.frames.unwrap_or(defaults.frames), "max_frames", limits.frames),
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
