//! Qwen-Image-2.1, which both draws and edits, in RGBA.

use super::index::{TEXT_ENCODER, TRANSFORMER, VAE, denoiser, diffusers_model, require_equal};
use super::qwen_vl::{self, MAX_TEXT_TOKENS, TEMPLATE_TOKENS, Template};
use super::text_encoder::{self, DecoderSpec};
use super::{
    Components, Defaults, Footprint, Geometry, Guidance, IMAGE_MASK, MASK, MAX_IMAGES, Pipeline,
};
use crate::error::{Result, require};
use crate::lora::KeyMap;
use crate::models::denoisers::qwen_image21::{self, QwenImage21};
use crate::models::text::decoder::{Depth, classes::QWEN3_VL};
use crate::models::vae::causal::{self, CausalVae};
use crate::models::vision::qwen as tower;
use crate::samplers::schedule::ScheduleKind;
use crate::weights::{Alias, Component, Part, Plan};

pub(super) const TEMPLATE: Template = Template {
    system: "Comprehend and analyze the provided prompt.",
    label: |number| format!("{}<image{number}>", if number > 1 { " " } else { "" }),
    dropped_tokens: None,
    empty_prompt: " ",
    vision_resolution: None,
    has_image_mask: true,
};

/// ComfyUI fuses the MLP's first two layers.
const IN_BLOCKS: [(&str, &str, Part); 2] = [
    ("img_mlp.gate_layer", "img_mlp.gate_up", Part::Fused { index: 0, of: 2 }),
    ("img_mlp.proj", "img_mlp.gate_up", Part::Fused { index: 1, of: 2 }),
];

const KEY_MAP: KeyMap = KeyMap {
    original: |module| Alias::in_block(["transformer_blocks"; 2], &IN_BLOCKS, module.name),
    ..KeyMap::NONE
};

/// diffusers' table has 1024 positions on either side of an image's centre.
const MAX_TOKENS_PER_AXIS: usize = 2048;

fn encoder_name(stored: &str) -> Option<String> {
    tower::published_name(stored).filter(|name| name != "model.norm.weight")
}

pub fn build(components: &Components, plan: &mut Plan) -> Result<Pipeline> {
    let config: qwen_image21::Config = components.config(TRANSFORMER, &qwen_image21::CLASS)?;
    let vae_config: causal::Config = components.config(VAE, &causal::QWEN_IMAGE_21)?;
    require_equal([
        ("the VAE's z_dim", vae_config.z_dim),
        ("the transformer's in_channels", config.in_channels),
    ])?;

    let text_dim = config.context_in_dim;
    let encoder = components.if_selected(TEXT_ENCODER, || {
        let spec = DecoderSpec {
            class: &QWEN3_VL,
            text_dim: ("the transformer's context_in_dim", text_dim),
            depth: Depth::WithoutFinalNorm,
            published_name: encoder_name,
        };
        Ok(Box::new(qwen_vl::Encoder::new(components, spec, &tower::QWEN3, &TEMPLATE, plan)?) as _)
    })?;
    let denoiser = denoiser(TRANSFORMER, &qwen_image21::CLASS, KEY_MAP);
    let denoiser = plan.component(denoiser, |scope| QwenImage21::new(scope, &config));
    let vae = diffusers_model(VAE, &causal::QWEN_IMAGE_21);
    let vae = Component { published_name: causal::planar_name, ..vae };
    let vae = components.vae(vae, plan, |scope| CausalVae::new(scope, &vae_config, false));

    let sample_sigmas: Option<Vec<f64>> = components.setting("sample_sigmas")?;
    let steps = sample_sigmas.as_ref().map_or(40, Vec::len);
    require!(steps > 0, "model_index.json's sample_sigmas is empty");
    let schedule = components.schedule(ScheduleKind::QwenImage)?;
    let vae_scale_factor = vae_config.scale_factor_spatial();
    let hidden_size = config.hidden_size();
    Ok(Pipeline {
        architecture: components.class_name(),
        defaults: Defaults {
            max_sequence_length: MAX_TEXT_TOKENS,
            sequence_length_limit: MAX_TEXT_TOKENS,
            extra_tokens: TEMPLATE_TOKENS,
            ..Defaults::square_image(64 * vae_scale_factor, steps, 1.0)
                .with_references(0..=MAX_IMAGES)
        },
        geometry: Geometry {
            // One of the text encoder's tokens stands for two by two of the denoiser's.
            size_multiple: 2 * vae_scale_factor,
            max_tokens_per_axis: MAX_TOKENS_PER_AXIS,
            pixel_channels: vae_config.pixel_channels(),
            ..Geometry::image(vae_config.z_dim, vae_scale_factor, 1)
        },
        guidance: Guidance::default(),
        schedule: schedule.with_sample_sigmas(sample_sigmas.unwrap_or_default())?,
        num_heads: config.num_attention_heads,
        footprint: Footprint {
            per_prompt_token: 2 * config.num_layers * hidden_size,
            caches_references: true,
            ..Footprint::new(hidden_size, 3 + 2 * config.mlp_ratio)
        },
        key_map: KEY_MAP,
        conditions: vec![
            ("embeds", vec![None, Some(text_dim)]),
            (MASK, vec![None]),
            (IMAGE_MASK, vec![None]),
        ],
        experts: vec![Box::new(denoiser)],
        calibrations: Vec::new(),
        prompt_encoder: encoder.ok_or("the text_encoder component"),
        text_encoders: text_encoder::names(plan),
        vae,
    })
}
