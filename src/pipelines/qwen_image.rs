//! Qwen-Image, which is also the example for adding a family, and Qwen-Image-Edit.

use super::index::{TEXT_ENCODER, TRANSFORMER, VAE, diffusers_model, require_equal};
use super::qwen_vl::{self, MAX_TEXT_TOKENS, TEMPLATE_TOKENS, Template};
use super::text_encoder::{self, DecoderSpec, TextEncoder, masked_conditions};
use super::{
    Components, Defaults, EncodedPrompt, Footprint, Geometry, Guidance, MASK, MAX_IMAGES, Pipeline,
    Prompt, PromptEncoder,
};
use crate::cache::Calibration;
use crate::checkpoint::TokenizerClass;
use crate::error::{Computed, Result, require};
use crate::layers::ForwardContext;
use crate::lora::KeyMap;
use crate::models::denoisers::qwen_image::{self, QwenImage};
use crate::models::text::decoder::{self, Decoder, Depth, classes::QWEN2_5_VL};
use crate::models::vae::causal::{self, CausalVae};
use crate::models::vision::qwen as tower;
use crate::samplers::schedule::ScheduleKind;
use crate::weights::Plan;

/// The system prompt that the model was trained with.
pub(super) const PREFIX: &str = "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, \
    quantity, text, spatial relationships of the objects and background:<|im_end|>\n<|im_start|>user\n";

/// The length of [`PREFIX`] in the published vocabulary. The denoiser does not see these tokens.
pub(super) const PREFIX_TOKENS: usize = 34;

const SEQUENCE_LENGTH_LIMIT: usize = 1024;

const TEACACHE_COEFFICIENTS: [f64; 5] = [-450.0, 280.0, -45.0, 3.2, -0.02];

pub(super) const EDIT: Template = Template {
    system: "Describe the key features of the input image (color, shape, size, texture, objects, background), \
        then explain how the user's text instruction should alter or modify the image. Generate a new image \
        that meets the user's requirements while maintaining consistency with the original input where appropriate.",
    label: |_| String::new(),
    dropped_tokens: Some(64),
    empty_prompt: "",
    vision_resolution: None,
    has_image_mask: false,
};

/// That of the 2509 and 2511 versions.
pub(super) const EDIT_PLUS: Template = Template {
    label: |number| format!("Picture {number}: "),
    vision_resolution: Some(384),
    ..EDIT
};

pub fn build(components: &Components, plan: &mut Plan) -> Result<Pipeline> {
    build_with(None, components, plan)
}

pub fn build_edit(components: &Components, plan: &mut Plan) -> Result<Pipeline> {
    build_with(Some(&EDIT), components, plan).map(|pipeline| for_editing(pipeline, 1))
}

pub fn build_edit_plus(components: &Components, plan: &mut Plan) -> Result<Pipeline> {
    build_with(Some(&EDIT_PLUS), components, plan).map(|pipeline| for_editing(pipeline, MAX_IMAGES))
}

fn for_editing(pipeline: Pipeline, max_images: usize) -> Pipeline {
    let defaults = Defaults {
        max_sequence_length: MAX_TEXT_TOKENS,
        extra_tokens: TEMPLATE_TOKENS,
        ..pipeline.defaults.with_references(1..=max_images)
    };
    Pipeline { defaults, calibrations: Vec::new(), ..pipeline }
}

fn build_with(
    edit_template: Option<&'static Template>,
    components: &Components,
    plan: &mut Plan,
) -> Result<Pipeline> {
    let config: qwen_image::Config = components.config(TRANSFORMER, &qwen_image::CLASS)?;
    let vae_config: causal::Config = components.config(VAE, &causal::QWEN_IMAGE)?;
    require_equal([
        ("the VAE's z_dim", vae_config.z_dim),
        ("the transformer's out_channels", config.out_channels),
    ])?;

    // A user may leave out the text encoder and the VAE, but never the denoiser.
    let text_dim = config.joint_attention_dim;
    let encoder = components.if_selected(TEXT_ENCODER, || {
        let spec = DecoderSpec {
            class: &QWEN2_5_VL,
            text_dim: ("the transformer's joint_attention_dim", text_dim),
            depth: Depth::Whole,
            published_name: decoder::published_name,
        };
        if let Some(template) = edit_template {
            let spec = DecoderSpec { published_name: tower::published_name, ..spec };
            return Ok(Box::new(qwen_vl::Encoder::new(
                components,
                spec,
                &tower::QWEN2_5,
                template,
                plan,
            )?) as Box<dyn PromptEncoder>);
        }
        let tokenizer = components.tokenizer(TEXT_ENCODER, TokenizerClass::Qwen2)?;
        Ok(Box::new(Encoder { qwen: TextEncoder::decoder(components, spec, tokenizer, plan)? }))
    })?;
    let mut denoiser = diffusers_model(TRANSFORMER, &qwen_image::CLASS);
    if config.zero_cond_t {
        denoiser.published_name = qwen_image::name_without_marker;
    }
    let denoiser = plan.component(denoiser, |scope| QwenImage::new(scope, &config));
    let vae = diffusers_model(VAE, &causal::QWEN_IMAGE);
    let vae = components.vae(vae, plan, |scope| CausalVae::new(scope, &vae_config, false));

    let vae_scale_factor = vae_config.scale_factor_spatial();
    let is_full_size = config.num_layers == 60 && config.hidden_size() == 3072;
    Ok(Pipeline {
        architecture: components.class_name(),
        defaults: Defaults {
            sequence_length_limit: SEQUENCE_LENGTH_LIMIT,
            ..Defaults::square_image(128 * vae_scale_factor, 50, 4.0)
        },
        geometry: Geometry::image(vae_config.z_dim, vae_scale_factor, config.patch_size),
        guidance: Guidance {
            default_negative_prompt: " ",
            needs_negative_prompt: true,
            rescale_patch_size: Some(config.patch_size),
            ..Guidance::default()
        },
        schedule: components.schedule(ScheduleKind::QwenImage)?,
        num_heads: config.num_attention_heads,
        // Within a block, a token holds about nine hidden states.
        footprint: Footprint::new(config.hidden_size(), 9),
        key_map: KeyMap::NONE,
        conditions: vec![("embeds", vec![None, Some(text_dim)]), (MASK, vec![None])],
        experts: vec![Box::new(denoiser)],
        calibrations: Vec::from_iter(
            is_full_size.then(|| Calibration::published("Qwen-Image", 0.2, TEACACHE_COEFFICIENTS)),
        ),
        prompt_encoder: encoder.ok_or("the text_encoder component"),
        text_encoders: text_encoder::names(plan),
        vae,
    })
}

struct Encoder {
    qwen: TextEncoder<Decoder>,
}

impl PromptEncoder for Encoder {
    fn encode(&self, ctx: ForwardContext, prompt: Prompt) -> Result<EncodedPrompt> {
        let Prompt { text: prompt, length, .. } = prompt;
        let mut warnings = Vec::new();
        let chat = format!("{PREFIX}{prompt}<|im_end|>\n<|im_start|>assistant\n");
        let limit = PREFIX_TOKENS + SEQUENCE_LENGTH_LIMIT;
        let ids = self.qwen.first_ids(&chat, limit, PREFIX_TOKENS + length, &mut warnings)?;
        let is_qwens = ids.len() > PREFIX_TOKENS;
        require!(is_qwens, "the tokenizer is not Qwen's: it makes too few tokens of the template");
        let model = &self.qwen.model;
        let encode = || {
            let hidden = model.hidden_states(ctx, &ids, 0..ids.len(), &[model.num_layers()])?;
            masked_conditions(&ctx.to_host(&hidden[0])?, PREFIX_TOKENS..ids.len(), length)
        };
        Ok(EncodedPrompt { conditions: encode().computed()?, warnings })
    }
}
