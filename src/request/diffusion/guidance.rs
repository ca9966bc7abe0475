//! Which expert takes each step of a request, and how the step is guided.

use super::draft::Draft;
use crate::error::{Result, require, require_field};
use crate::request::fields::in_range;
use crate::request::tensor_names::CfgBranch;
use crate::samplers::schedule::TIMESTEP_SCALE;

pub struct Guidance {
    /// One for each step of the whole schedule.
    pub steps: Vec<StepGuidance>,
    /// The distilled guidance of FLUX's dev models.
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
    pub(super) fn check(draft: &mut Draft, timesteps: &[f32]) -> Result<Self> {
        let Draft { fields, tensors, pipeline, .. } = draft;
        let defaults = pipeline.defaults;
        let has_negative =
            fields.negative_prompts.is_some() || CfgBranch::Negative.is_given(tensors);
        let cfg_scale = *fields.cfg_scale.get_or_insert(pipeline.default_cfg_scale(has_negative));

        require!(
            field = "embedded_guidance",
            fields.embedded_guidance.is_none() || defaults.embedded_guidance.is_some(),
            "`embedded_guidance` applies only to FLUX.1-dev, Kontext, Fill and FLUX.2-dev; use `cfg_scale`"
        );
        let given =
            [("boundary_ratio", fields.boundary_ratio), ("cfg_scale_2", fields.cfg_scale_2)];
        for (name, value) in given {
            let applies = value.is_none() || defaults.boundary_ratio.is_some();
            require!(field = name, applies, "`{name}` applies only to a model with two experts");
        }
        fields.embedded_guidance = fields.embedded_guidance.or(defaults.embedded_guidance);
        fields.boundary_ratio = fields.boundary_ratio.or(defaults.boundary_ratio);
        fields.cfg_scale_2 = fields.cfg_scale_2.or(defaults.boundary_ratio.map(|_| cfg_scale));
        check_scale("cfg_scale", Some(cfg_scale))?;
        check_scale("cfg_scale_2", fields.cfg_scale_2)?;
        check_scale("embedded_guidance", fields.embedded_guidance)?;
        let ratio = in_range("boundary_ratio", fields.boundary_ratio.unwrap_or(0.0), 0.0..=1.0)?;

        let step = |&timestep: &f32| {
            let expert = usize::from(timestep < (ratio * f64::from(TIMESTEP_SCALE)) as f32);
            let scale = [cfg_scale, fields.cfg_scale_2.unwrap_or(cfg_scale)][expert];
            StepGuidance { expert, cfg_scale: (scale > 1.0).then_some(scale as f32) }
        };
        Ok(Self {
            steps: timesteps.iter().map(step).collect(),
            embedded: fields.embedded_guidance.map(|scale| scale as f32),
            rescale_patch_size: pipeline.guidance.rescale_patch_size,
            skip_layers: check_skip_layers(draft, timesteps.len())
                .map_err(|error| error.for_field("skip_layer_guidance"))?,
        })
    }
}

fn check_scale(name: &str, scale: Option<f64>) -> Result<()> {
    let scale = scale.unwrap_or(0.0);
    let is_valid = scale >= 0.0 && (scale as f32).is_finite();
    require_field!(name, is_valid, "must be a finite number, 0 or more, not {scale}");
    Ok(())
}

fn check_skip_layers(draft: &mut Draft, steps: usize) -> Result<Option<SkipLayers>> {
    let Draft { fields, pipeline, .. } = draft;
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
    let is_ordered = 0.0 <= start && start <= stop && stop <= 1.0;
    require!(is_ordered, "skip_layer_guidance needs 0 ≤ start ≤ stop ≤ 1");
    let is_within =
        |step: &usize| steps as f64 * start < *step as f64 && (*step as f64) < steps as f64 * stop;
    Ok(Some(SkipLayers { layers, scale, steps: (0..steps).filter(is_within).collect() }))
}
