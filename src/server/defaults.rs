//! The settings that the image and video routes fill in where a request gives none. Rollouts use the
//! model's own, so that a trainer gets the same samples from any server.

use serde_json::{Value, json};

use crate::error::{Result, invalid, require};
use crate::memory::within_limit;
use crate::options::ServerOptions;
use crate::options::value::parse_size;
use crate::pipelines::{Model, Pipeline, Size};
use crate::request::{Lora, RequestFields};

/// The server's default size, or else the model's.
fn size(options: &ServerOptions, pipeline: &Pipeline) -> Size {
    let given = options.default_size.as_deref().and_then(|size| parse_size(size).ok());
    given.unwrap_or((pipeline.defaults.width, pipeline.defaults.height))
}

/// Refuses defaults with which every request would fail, or that would have no effect.
pub fn check(options: &ServerOptions, model: &Model) -> Result<()> {
    let Ok(pipeline) = model.pipeline() else {
        let given = [
            ("default_num_inference_steps", options.default_num_inference_steps.is_some()),
            ("default_size", options.default_size.is_some()),
            ("default_guidance_scale", options.default_guidance_scale.is_some()),
            ("default_flow_shift", options.default_flow_shift.is_some()),
            ("default_negative_prompt", options.default_negative_prompt.is_some()),
        ];
        let Some((name, _)) = given.iter().find(|(_, is_given)| *is_given) else { return Ok(()) };
        return Err(invalid!("{name} applies only to a diffusion model"));
    };
    if options.default_size.is_some() {
        let (width, height) = size(options, pipeline);
        let shape = pipeline.geometry.latent_shape(width, height, 1);
        shape.map_err(|error| error.within("default_size"))?;
        let pixels = (width * height) as f64;
        within_limit("pixels in a frame", pixels, "max_pixels", options.max_pixels as f64)
            .map_err(|error| error.within("default_size"))?;
    }
    let steps = options.default_num_inference_steps.unwrap_or(0);
    require!(steps <= options.max_steps, "default_num_inference_steps is above max_steps");
    let negative_bytes = options.default_negative_prompt.as_ref().map_or(0, String::len);
    require!(
        negative_bytes <= options.max_prompt_bytes,
        "default_negative_prompt is longer than max_prompt_bytes"
    );
    require!(options.default_flow_shift != Some(0.0), "default_flow_shift must be above 0");
    require!(
        options.default_guidance_scale.is_none() || !ignores_guidance_scale(pipeline),
        "default_guidance_scale would have no effect, because this model is distilled"
    );
    Ok(())
}

fn ignores_guidance_scale(pipeline: &Pipeline) -> bool {
    let Pipeline { guidance, defaults, .. } = pipeline;
    guidance.is_distilled || (guidance.scale_is_embedded && defaults.embedded_guidance.is_none())
}

/// The fields that stand for the default `guidance_scale`, whose meaning depends on the family.
fn guidance(options: &ServerOptions, pipeline: &Pipeline) -> RequestFields {
    let scale = options.default_guidance_scale;
    if pipeline.guidance.scale_is_embedded {
        return RequestFields { embedded_guidance: scale, ..RequestFields::default() };
    }
    let offset = f64::from(pipeline.guidance.scale_counts_from_zero);
    RequestFields { cfg_scale: scale.map(|scale| scale + offset), ..RequestFields::default() }
}

/// An input image's size wins over the default, as it does over the model's.
pub fn fill_in(
    fields: &mut RequestFields,
    has_image: bool,
    options: &ServerOptions,
    pipeline: &Pipeline,
) {
    let guidance = guidance(options, pipeline);
    fields.cfg_scale = fields.cfg_scale.or(guidance.cfg_scale);
    fields.embedded_guidance = fields.embedded_guidance.or(guidance.embedded_guidance);
    fields.steps = fields.steps.or(options.default_num_inference_steps);
    fields.shift = fields.shift.or(options.default_flow_shift);
    if fields.negative_prompts.is_none() {
        fields.negative_prompts = options.default_negative_prompt.clone().map(|text| vec![text]);
    }
    if !has_image {
        let (width, height) = size(options, pipeline);
        fields.width.get_or_insert(width);
        fields.height.get_or_insert(height);
    }
}

/// What a request with only a prompt runs with, for `/model_info`.
pub fn describe(options: &ServerOptions, pipeline: &Pipeline, active: &[Lora]) -> Result<Value> {
    let mut fields = RequestFields::default();
    fill_in(&mut fields, false, options, pipeline);
    let mut defaults = pipeline.defaults;
    (defaults.width, defaults.height) = size(options, pipeline);
    defaults.steps = fields.steps.unwrap_or(defaults.steps);
    let has_negative_prompt = fields.negative_prompts.is_some();
    defaults.cfg_scale =
        fields.cfg_scale.unwrap_or(pipeline.default_cfg_scale(has_negative_prompt));
    defaults.embedded_guidance = fields.embedded_guidance.or(defaults.embedded_guidance);
    let latent =
        pipeline.geometry.latent_shape(defaults.width, defaults.height, defaults.frames)?;
    let shift = pipeline.schedule.shift(pipeline.geometry.num_tokens(&latent), defaults.steps);
    defaults.shift = fields.shift.or(pipeline.schedule.is_plain_shift().then_some(shift));

    let mut described = json!(defaults);
    if !ignores_guidance_scale(pipeline) {
        let cfg_scale = defaults.cfg_scale - f64::from(pipeline.guidance.scale_counts_from_zero);
        let scale = options.default_guidance_scale.or(defaults.embedded_guidance);
        described["guidance_scale"] = scale.unwrap_or(cfg_scale).into();
    }
    if let Some(text) = &options.default_negative_prompt {
        described["negative_prompt"] = text.as_str().into();
    }
    described["lora"] = json!(active);
    Ok(described)
}
