//! A diffusion request that has been checked. Each submodule checks one part of it, fills in that
//! part's defaults, and returns what the denoising loop needs.

mod conditioning;
mod draft;
mod guidance;
mod images;
mod limits;
mod mask;
mod outputs;
mod schedule;
mod shapes;
mod stages;
mod teacache;

use std::collections::HashSet;

pub(super) use images::{paints_over_image, reference_resolution};
use mask::Inpainting;
pub use mask::repainted;
use rollflow_kernels::ComputeDtype;
pub use teacache::TeaCacheParams;

use super::array::{Array, Arrays};
use super::fields::{ModelKind, Output, RequestFields};
use super::raw::{RawRequest, ReplyCost};
use super::seeds::{self, MAX_SAMPLES};
use super::tensor_names::CfgBranch;
use super::trajectory::{ReplayOptions, Trajectory};
use crate::error::{Result, require};
use crate::memory::Limits;
use crate::pipelines::Pipeline;
use crate::samplers::noise::{Rng, row_seed};
use crate::samplers::schedule::TIMESTEP_SCALE;
use conditioning::Conditioning;
use draft::Draft;
pub use draft::Task;
use guidance::Guidance;
use outputs::Outputs;
use schedule::StepSchedule;
use shapes::Shapes;

/// Further than any rounding moves a timestep from its sigma.
const TIMESTEP_SLACK: f32 = 10.0;

pub struct DiffusionParams {
    /// The request with every default filled in.
    pub fields: RequestFields,
    /// The request's tensors, or for a replay the trajectory's.
    pub tensors: Arrays,
    pub task: Task,
    pub shapes: Shapes,
    pub schedule: StepSchedule,
    pub guidance: Guidance,
    pub conditioning: Conditioning,
    pub inpainting: Option<Inpainting>,
    pub outputs: Outputs,
    pub rng: Rng,
    pub teacache: Option<TeaCacheParams>,
    pub reply_cost: ReplyCost,
    /// False for the replay of a rollout that did not use cuDNN's attention.
    pub allows_cudnn: bool,
    /// For a replay, the rollout's compute dtype.
    pub replayed_dtype: Option<ComputeDtype>,
    route_warnings: Vec<String>,
}

impl DiffusionParams {
    pub fn check(pipeline: &Pipeline, limits: Limits, request: RawRequest) -> Result<Self> {
        Self::new(pipeline, limits, request, Task::Rollout)
    }

    pub fn check_encode(pipeline: &Pipeline, limits: Limits, request: RawRequest) -> Result<Self> {
        Self::new(pipeline, limits, stages::encoding(pipeline, request)?, Task::Encode)
    }

    pub fn check_decode(pipeline: &Pipeline, limits: Limits, request: RawRequest) -> Result<Self> {
        Self::new(pipeline, limits, stages::decoding(pipeline, request)?, Task::Decode)
    }

    fn new(pipeline: &Pipeline, limits: Limits, request: RawRequest, task: Task) -> Result<Self> {
        let RawRequest { fields, tensors, options } = request;
        let (width, height) = images::output_size(&fields, pipeline, &tensors)?;
        let mut draft = Draft { fields, tensors: &tensors, pipeline, task };
        limits::check(&draft, width.saturating_mul(height), limits)?;
        let fields = &mut draft.fields;
        fields.check_kind(ModelKind::Diffusion)?;
        fields.width = Some(width);
        fields.height = Some(height);
        let frames = *fields.frames.get_or_insert(pipeline.defaults.frames);
        let latent_shape = pipeline.geometry.latent_shape(width, height, frames)?;

        // Strength decides the first step, so the images come before the schedule.
        let num_images = images::count_images(&mut draft)?;
        let schedule = StepSchedule::check(&mut draft, &latent_shape)?;
        let guidance = Guidance::check(&mut draft, &schedule.timesteps)?;
        let teacache = TeaCacheParams::check(&mut draft.fields, pipeline)?;
        let outputs = Outputs::check(&mut draft, options.debug_tensors)?;

        let num_prompts = draft.fields.num_prompts(&tensors);
        let shapes = Shapes {
            num_prompts,
            num_samples: count_samples(&mut draft.fields, num_prompts)?,
            latent: latent_shape,
            pixels: vec![frames, height, width, pipeline.geometry.pixel_channels],
        };
        seeds::check(&mut draft.fields, shapes.num_samples)?;
        seeds::share_initial_noise(&mut draft.fields)?;
        let conditioning = Conditioning::check(&mut draft, &shapes, num_images)?;
        Ok(Self {
            inpainting: Inpainting::check(&draft, &shapes, num_images)?,
            rng: *draft.fields.rng.get_or_insert(Rng::Chacha),
            fields: draft.fields,
            tensors,
            task,
            shapes,
            schedule,
            guidance,
            conditioning,
            outputs,
            teacache,
            reply_cost: options.reply_cost,
            allows_cudnn: true,
            replayed_dtype: None,
            route_warnings: options.warnings,
        })
    }

    pub(super) fn check_replay(
        pipeline: &Pipeline,
        limits: Limits,
        trajectory: &Trajectory,
        options: ReplayOptions,
    ) -> Result<Self> {
        let header = &trajectory.header;
        let is_text = header.is_text();
        require!(!is_text, "the trajectory is a language model's, and this is a diffusion model");
        let fields = RequestFields {
            outputs: Some(options.outputs),
            lora: Some(options.lora.unwrap_or_else(|| header.provenance.loras())),
            shift: None,
            teacache: None,
            teacache_warmup: None,
            teacache_order: None,
            use_ret_steps: None,
            ..header.request.clone()
        };
        let has_steps = fields.num_sde_steps() > 0 || fields.wants(Output::Velocities);
        require!(has_steps, "the trajectory has no stochastic steps to score; roll out with `sde`");
        let request = RawRequest { tensors: trajectory.tensors.clone(), ..fields.into() };
        let allows_cudnn = header.provenance.engine.cudnn.is_some();
        let replayed_dtype = Some(header.provenance.engine.compute_dtype());
        let params = Self {
            allows_cudnn,
            replayed_dtype,
            ..Self::new(pipeline, limits, request, Task::Replay)?
        };

        let stored = &trajectory.required("latents")?.shape()[2..];
        let needed = &params.shapes.latent;
        require!(
            stored == needed,
            "the trajectory's latents are {stored:?}, but this model's are {needed:?}"
        );
        let stored_stds = trajectory.tensor("step_std").map_or(Vec::new(), Array::to_f32);
        let mut stds = stored_stds.into_iter().zip(params.schedule.step_stds(&params.fields));
        let agrees = stds.all(|(stored, expected)| (stored - expected).abs() <= 1e-5 * expected);
        require!(agrees, "tensor step_std disagrees with the request");
        let used = header.text_encoders.join(", ");
        let loaded = params.conditioning.text_encoders.join(", ");
        require!(
            loaded.is_empty() || loaded == used,
            "the trajectory's prompts were encoded by [{used}], but [{loaded}] are loaded"
        );
        Ok(params)
    }

    /// What is allowed but is probably not what the sender meant. `result` is the engine's tensors.
    pub(super) fn warnings(&self, result: &Arrays) -> Vec<String> {
        let Self { fields, schedule, guidance, conditioning, .. } = self;
        let mut warnings = self.route_warnings.clone();
        let mut warn = |text: &str| warnings.push(text.to_owned());
        let has_negatives = CfgBranch::Negative.is_given(&self.tensors)
            || fields.negative_prompts.iter().flatten().any(|text| !text.trim().is_empty());
        if has_negatives && fields.cfg_branches().len() == 1 {
            warn("the negative prompts have no effect unless cfg_scale is above 1");
        }
        if guidance.skip_layers.as_ref().is_some_and(|skip| skip.steps.is_empty()) {
            warn("skip_layer_guidance has no effect: no step lies between start and stop");
        }
        let mut seeds = fields.sample_seeds().iter().enumerate();
        if fields.seed.is_some_and(|first| seeds.any(|(row, &seed)| seed != row_seed(first, row))) {
            warn("seed has no effect, because seeds are given");
        }
        let mut steps = schedule.timesteps.iter().zip(&schedule.sigmas);
        if steps.any(|(timestep, sigma)| (timestep - sigma * TIMESTEP_SCALE).abs() > TIMESTEP_SLACK)
        {
            warn("timesteps are far from 1000 times their sigmas");
        }
        let only_starts_from_image = conditioning.has_init_image
            && conditioning.images.iter().all(|image| image.tokens == 0)
            && self.inpainting.is_none();
        if only_starts_from_image && schedule.sigmas[fields.first_step()] == 1.0 {
            warn("the image has no effect, because no step is left out; lower the strength");
        }
        let one_expert = guidance.steps.iter().all(|step| step.expert == guidance.steps[0].expert);
        if fields.boundary_ratio.is_some() && one_expert {
            warn(
                "every step lies on one side of boundary_ratio, so the other expert's guidance and adapters have no effect",
            );
        }
        if fields.teacache > Some(0.0)
            && let Some(skipped) = result.get("skipped")
            && (0..self.shapes.num_samples).any(|row| !skipped.at(&[row]).bytes.contains(&1))
        {
            warn(
                "teacache skipped no step of some samples; it needs more steps or a higher threshold",
            );
        }
        // Samples of a rollout that stops early may still part later.
        let is_finished = fields.step_range().end == schedule.timesteps.len();
        if is_finished && self.has_identical_samples(result) {
            warn("some samples of a group had the same noise throughout, and are identical");
        }
        warnings
    }

    /// Identical samples have no advantage over each other, which cancels a trainer's gradient.
    fn has_identical_samples(&self, result: &Arrays) -> bool {
        let latents = &result["latents"];
        let ending =
            |row| (row / self.fields.group_size(), latents.at(&[row, latents.shape()[1] - 1]));
        let distinct: HashSet<_> = (0..self.shapes.num_samples).map(ending).collect();
        distinct.len() < self.shapes.num_samples
    }
}

fn count_samples(fields: &mut RequestFields, num_prompts: usize) -> Result<usize> {
    let is_empty = num_prompts == 0;
    require!(field = "prompts", !is_empty, "the request needs at least one prompt, or conditions");
    let size = seeds::check_group_size(fields)?;
    let num_samples = num_prompts.saturating_mul(size);
    require!(
        field = "samples_per_prompt",
        num_samples <= MAX_SAMPLES,
        "{num_prompts} prompts with {size} samples each pass the limit of {MAX_SAMPLES} samples"
    );
    Ok(num_samples)
}
