//! FLUX.2: Klein, base and distilled, and dev.

use super::index::{TEXT_ENCODER, TRANSFORMER, VAE, denoiser, diffusers_model, require_equal};
use super::text_encoder::{self, DecoderSpec, TextEncoder, name_in_first_layers, tokenizer_folder};
use super::{
    Components, Defaults, EncodedPrompt, Footprint, Geometry, Guidance, ImageInput, MAX_IMAGES,
    Pipeline, Prompt, PromptEncoder, flux_key_map,
};
use crate::checkpoint::{ChatTemplate, Tokenizer, TokenizerClass};
use crate::error::{Computed, Result, require};
use crate::layers::ForwardContext;
use crate::models::denoisers::flux2::{self, Flux2};
use crate::models::text::decoder::classes::{MISTRAL3, QWEN3};
use crate::models::text::decoder::{Decoder, Depth};
use crate::models::vae::kl::{self, AutoencoderKl};
use crate::samplers::schedule::ScheduleKind;
use crate::weights::{Component, Plan};

/// The text encoders' layers whose hidden states are concatenated for the denoiser. Later layers
/// are never loaded.
const KLEIN_LAYERS: [usize; 3] = [9, 18, 27];
const DEV_LAYERS: [usize; 3] = [10, 20, 30];

/// The system prompt that dev was trained with, with its line break.
const DEV_PREFIX: &str = "<s>[SYSTEM_PROMPT]You are an AI that reasons about image descriptions. You give structured \
    responses focusing on object relationships, object\nattribution and actions without speculation.\
    [/SYSTEM_PROMPT][INST]";

#[derive(Clone, Copy, PartialEq)]
enum Variant {
    Klein,
    Dev,
}

pub fn build_klein(components: &Components, plan: &mut Plan) -> Result<Pipeline> {
    let pipeline = build(Variant::Klein, components, plan)?;
    let has_none = pipeline.defaults.embedded_guidance.is_none();
    require!(has_none, "the transformer's guidance_embeds must be false for Klein");
    let is_distilled = components.setting("is_distilled")? == Some(true);
    let (steps, cfg_scale) = if is_distilled { (4, 1.0) } else { (50, 4.0) };
    Ok(Pipeline {
        defaults: Defaults { steps, cfg_scale, ..pipeline.defaults },
        guidance: Guidance { is_distilled, ..Guidance::default() },
        ..pipeline
    })
}

pub fn build_dev(components: &Components, plan: &mut Plan) -> Result<Pipeline> {
    build(Variant::Dev, components, plan)
}

fn build(variant: Variant, components: &Components, plan: &mut Plan) -> Result<Pipeline> {
    let config: flux2::Config = components.config(TRANSFORMER, &flux2::CLASS)?;
    let vae_config: kl::Config = components.config(VAE, &kl::FLUX2)?;
    require_equal([
        ("four times the VAE's latent_channels", vae_config.channels()),
        ("the transformer's in_channels", config.in_channels),
    ])?;
    let text_dim = config.joint_attention_dim;
    let is_triple = text_dim.is_multiple_of(3);
    require!(is_triple, "joint_attention_dim must be three times the text encoder's hidden_size");

    let encoder = components.if_selected(TEXT_ENCODER, || {
        let text_dim = ("a third of the transformer's joint_attention_dim", text_dim / 3);
        let new = if variant == Variant::Klein { Encoder::qwen } else { Encoder::mistral };
        Ok(Box::new(new(components, text_dim, plan)?) as _)
    })?;
    let denoiser = plan
        .component(denoiser(TRANSFORMER, &flux2::CLASS, flux_key_map::KEY_MAP), |scope| {
            Flux2::new(scope, &config)
        });
    let vae = Component { published_name: kl::published_name, ..diffusers_model(VAE, &kl::FLUX2) };
    let vae = components.vae(vae, plan, |scope| AutoencoderKl::new(scope, &vae_config));

    let vae_scale_factor = vae_config.scale_factor_spatial();
    Ok(Pipeline {
        architecture: components.class_name(),
        defaults: Defaults {
            embedded_guidance: config.guidance_embeds.then_some(4.0),
            ..Defaults::square_image(64 * vae_scale_factor, 50, 1.0)
                .with_images(ImageInput::Reference, 0..=MAX_IMAGES)
        },
        geometry: Geometry::image(vae_config.channels(), vae_scale_factor, 1),
        guidance: Guidance { scale_is_embedded: true, ..Guidance::default() },
        schedule: components.schedule(ScheduleKind::Flux2)?,
        num_heads: config.num_attention_heads,
        footprint: Footprint::new(config.hidden_size(), 16),
        key_map: flux_key_map::KEY_MAP,
        conditions: vec![("embeds", vec![None, Some(text_dim)])],
        experts: vec![Box::new(denoiser)],
        calibrations: Vec::new(),
        prompt_encoder: encoder.ok_or("the text_encoder component"),
        text_encoders: text_encoder::names(plan),
        vae,
    })
}

struct Encoder {
    decoder: TextEncoder<Decoder>,
    layers: [usize; 3],
    /// Klein's.
    template: Option<ChatTemplate>,
}

impl Encoder {
    fn qwen(components: &Components, text_dim: (&str, usize), plan: &mut Plan) -> Result<Self> {
        const DEPTH: usize = KLEIN_LAYERS[2];
        let (depth, published_name) = (Depth::FirstLayers(DEPTH), name_in_first_layers::<DEPTH>);
        let spec = DecoderSpec { class: &QWEN3, text_dim, depth, published_name };
        let tokenizer = components.tokenizer(TEXT_ENCODER, TokenizerClass::Qwen2)?;
        let decoder = TextEncoder::decoder(components, spec, tokenizer, plan)?;
        let folder = components.checkpoint.folder(&tokenizer_folder(TEXT_ENCODER));
        let encoder = Self {
            decoder: decoder.require_right_padding()?,
            layers: KLEIN_LAYERS,
            template: Some(ChatTemplate::open(&folder)?),
        };
        encoder.chat("").map_err(|error| error.within(folder.place("chat_template.jinja")))?;
        Ok(encoder)
    }

    fn mistral(components: &Components, text_dim: (&str, usize), plan: &mut Plan) -> Result<Self> {
        const DEPTH: usize = DEV_LAYERS[2];
        let (depth, published_name) = (Depth::FirstLayers(DEPTH), name_in_first_layers::<DEPTH>);
        let spec = DecoderSpec { class: &MISTRAL3, text_dim, depth, published_name };
        let folder = components.checkpoint.folder(&tokenizer_folder(TEXT_ENCODER));
        let decoder =
            TextEncoder::decoder(components, spec, Tokenizer::of_processor(&folder)?, plan)?;
        Ok(Self { decoder, layers: DEV_LAYERS, template: None })
    }

    /// The prompt as a user's turn, for Klein with thinking turned off.
    fn chat(&self, prompt: &str) -> Result<String> {
        let Some(template) = &self.template else { return Ok(dev_chat(prompt)) };
        text_encoder::user_turn(template, prompt, false)
    }
}

pub(super) fn dev_chat(prompt: &str) -> String {
    format!("{DEV_PREFIX}{}[/INST]", prompt.replace("[IMG]", ""))
}

impl PromptEncoder for Encoder {
    /// The denoiser attends to the padding too, so its hidden states are computed.
    fn encode(&self, ctx: ForwardContext, prompt: Prompt) -> Result<EncodedPrompt> {
        let mut warnings = Vec::new();
        let tokens =
            self.decoder.tokenize(&self.chat(prompt.text)?, prompt.length, &mut warnings)?;
        require!(!tokens.unpadded.is_empty(), "the chat_template makes no token of this prompt");
        let model = &self.decoder.model;
        let embeds = model
            .hidden_states(ctx, &tokens.ids, tokens.unpadded, &self.layers)
            .and_then(|hidden| ctx.to_host(&ctx.kernels.concat(&hidden, 1)?));
        Ok(EncodedPrompt { conditions: [("embeds", embeds.computed()?)].into(), warnings })
    }
}
