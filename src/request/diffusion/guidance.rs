//! Which expert takes each step of a request, and how the step is guided.

use crate::error::{Result, require, require_field};
use crate::pipelines::Pipeline;
use crate::request::array::Arrays;
use crate::request::fields::RequestFields;
use crate::request::tensor_names::CfgBranch;
use crate::samplers::schedule::TIMESTEP_SCALE;

pub struct Guidance {
    /// One for each step of the whole schedule.
    pub steps: Vec<StepGuidance>,
    /// FLUX.1-dev's distilled guidance.
    pub embedded: Option<f32>,
    /// Qwen-Image rescales the guided velocity of each patch of this size.
    pub rescale_patch_size: Option<usize>,
    pub skip_layers: Option<SkipLayers>,
}

#[derive(Clone, Copy)]
pub struct StepGuidance {
    /// Which denoiser runs. WAN 2.2 has one for high noise and one for low.
    pub expert: usize,
    /// Absent where classifier-free guidance is off.
    pub cfg_scale: Option<f32>,
}

/// SD3's skip-layer guidance.
pub struct SkipLayers {
    pub layers: Vec<usize>,
    pub scale: f32,
    pub steps: Vec<usize>,
}

impl Guidance {
    pub(super) fn check(
        fields: &mut RequestFields,
        pipeline: &Pipeline,
        tensors: &Arrays,
        timesteps: &[f32],
    ) -> Result<Self> {
        let defaults = pipeline.defaults;
        let has_negative =
            fields.negative_prompts.is_some() || CfgBranch::Negative.is_given(tensors);
        let is_off = pipeline.guidance.needs_negative_prompt && !has_negative;
        let cfg_scale =
            *fields.cfg_scale.get_or_insert(if is_off { 1.0 } else { defaults.cfg_scale });

        // A model that has no default for one of these does not take it.
        let fill = |name: &str, field: &mut Option<f64>, default: Option<f64>, models: &str| {
            require!(
                field = name,
                field.is_none() || default.is_some(),
                "`{name}` applies only to {models}"
            );
            *field = field.or(default);
            Ok(*field)
        };
        let flux = "FLUX.1-dev; use `cfg_scale`";
        let two_experts = "a model with two experts";
        let embedded = fill(
            "embedded_guidance",
            &mut fields.embedded_guidance,
            defaults.embedded_guidance,
            flux,
        )?;
        let ratio = fill(
            "boundary_ratio",
            &mut fields.boundary_ratio,
            defaults.boundary_ratio,
            two_experts,
        )?;
        let cfg_scale_2 =
            fill("cfg_scale_2", &mut fields.cfg_scale_2, ratio.map(|_| cfg_scale), two_experts)?;
        check_scale("cfg_scale", Some(cfg_scale))?;
        check_scale("cfg_scale_2", cfg_scale_2)?;
        check_scale("embedded_guidance", embedded)?;
        let ratio = ratio.unwrap_or(0.0);
        require_field!(
            "boundary_ratio",
            (0.0..=1.0).contains(&ratio),
            "must be from 0 to 1, not {ratio}"
        );

        let step = |&timestep: &f32| {
            let expert = usize::from(timestep < (ratio * f64::from(TIMESTEP_SCALE)) as f32);
            let scale = [cfg_scale, cfg_scale_2.unwrap_or(cfg_scale)][expert];
            StepGuidance { expert, cfg_scale: (scale > 1.0).then_some(scale as f32) }
        };
        Ok(Self {
            steps: timesteps.iter().map(step).collect(),
            embedded: embedded.map(|scale| scale as f32),
            rescale_patch_size: pipeline.guidance.rescale_patch_size,
            skip_layers: check_skip_layers(fields, pipeline, timesteps.len())
                .map_err(|error| error.for_field("skip_layer_guidance"))?,
        })
    }
}

fn check_scale(name: &str, scale: Option<f64>) -> Result<()> {
    let scale = scale.unwrap_or(0.0);
    require_field!(
        name,
        scale >= 0.0 && (scale as f32).is_finite(),
        "must be a finite number, 0 or more, not {scale}"
    );
    Ok(())
}

fn check_skip_layers(
    fields: &mut RequestFields,
    pipeline: &Pipeline,
    steps: usize,
) -> Result<Option<SkipLayers>> {
    let is_guided = fields.cfg_branches().len() > 1;
    let Some(skip) = &mut fields.skip_layer_guidance else { return Ok(None) };
    let num_layers = pipeline.guidance.skippable_layers;
    require!(num_layers > 0, "skip_layer_guidance applies only to SD3");
    require!(is_guided, "skip_layer_guidance needs a cfg_scale above 1");
    let layers = skip.layers.get_or_insert_with(|| vec![7, 8, 9]).clone();
    require!(
        !layers.is_empty() && layers.iter().all(|&layer| layer < num_layers),
        "skip_layer_guidance.layers is {layers:?}, but this model's are 0 to {}",
        num_layers - 1
    );
    let scale = *skip.scale.get_or_insert(2.8) as f32;
    let start = *skip.start.get_or_insert(0.01);
    let stop = *skip.stop.get_or_insert(0.2);
    require!(scale.is_finite(), "skip_layer_guidance.scale must be finite");
    require!(
        0.0 <= start && start <= stop && stop <= 1.0,
        "skip_layer_guidance needs 0 ≤ start ≤ stop ≤ 1"
    );
    let is_within =
        |step: &usize| steps as f64 * start < *step as f64 && (*step as f64) < steps as f64 * stop;
    Ok(Some(SkipLayers { layers, scale, steps: (0..steps).filter(is_within).collect() }))
}
