//! FLUX.2 Klein, base and distilled.

use serde_json::{Map, json};

use super::index::{TEXT_ENCODER, TRANSFORMER, VAE, denoiser, diffusers_model, require_equal};
use super::text_encoder::{self, TextEncoder, to_host, tokenizer_folder};
use super::{
    Components, Defaults, EncodedPrompt, Footprint, Geometry, Guidance, ImageInput, Pipeline,
    PromptEncoder, flux_key_map,
};
use crate::checkpoint::ChatTemplate;
use crate::error::{Computed, Result, require};
use crate::layers::ForwardContext;
use crate::models::denoisers::flux2::{self, Flux2};
use crate::models::text::decoder::{self, Decoder, classes::QWEN3};
use crate::models::vae::kl::{self, AutoencoderKl};
use crate::samplers::schedule::Family;
use crate::weights::{Component, Plan};

/// The text encoder's layers whose hidden states are concatenated for the denoiser.
const OUTPUT_LAYERS: [usize; 3] = [9, 18, 27];
/// Later layers are never loaded.
const NUM_LAYERS: usize = OUTPUT_LAYERS[2];

fn published_name(stored: &str) -> Option<String> {
    decoder::published_name(stored).filter(|name| {
        let rest = name.strip_prefix("model.layers.");
        let layer = rest.and_then(|rest| rest.split('.').next()?.parse().ok());
        name != "model.norm.weight" && layer < Some(NUM_LAYERS)
    })
}

pub fn build(components: &Components, plan: &mut Plan) -> Result<Pipeline> {
    let config: flux2::Config = components.config(TRANSFORMER, &flux2::CLASS)?;
    let vae_config: kl::Config = components.config(VAE, &kl::FLUX2)?;
    require_equal([
        ("four times the VAE's latent_channels", vae_config.channels()),
        ("the transformer's in_channels", config.in_channels),
    ])?;
    let text_dim = config.joint_attention_dim;
    let is_triple = text_dim.is_multiple_of(OUTPUT_LAYERS.len());
    require!(is_triple, "joint_attention_dim must be three times the text encoder's hidden_size");

    let encoder = components.if_selected(TEXT_ENCODER, || {
        Ok(Box::new(Encoder::new(components, text_dim / OUTPUT_LAYERS.len(), plan)?) as _)
    })?;
    let denoiser = plan
        .component(denoiser(TRANSFORMER, &flux2::CLASS, flux_key_map::KEY_MAP), |scope| {
            Flux2::new(scope, &config)
        });
    let vae = Component { published_name: kl::published_name, ..diffusers_model(VAE, &kl::FLUX2) };
    let vae = components.vae(vae, plan, |scope| AutoencoderKl::new(scope, &vae_config));

    let vae_scale_factor = vae_config.scale_factor_spatial();
    let is_distilled = components.setting("is_distilled")? == Some(true);
    let (steps, cfg_scale) = if is_distilled { (4, 1.0) } else { (50, 4.0) };
    Ok(Pipeline {
        architecture: components.class_name(),
        defaults: Defaults {
            image: ImageInput::Reference,
            ..Defaults::square_image(64 * vae_scale_factor, steps, cfg_scale)
        },
        geometry: Geometry::image(vae_config.channels(), vae_scale_factor, 1),
        guidance: Guidance { is_distilled, ..Guidance::default() },
        schedule: components.schedule(Family::Flux2)?,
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
    qwen: TextEncoder<Decoder>,
    template: ChatTemplate,
}

impl Encoder {
    fn new(components: &Components, hidden_size: usize, plan: &mut Plan) -> Result<Self> {
        let text_dim = ("a third of the transformer's joint_attention_dim", hidden_size);
        let layers = Some(NUM_LAYERS);
        let qwen = TextEncoder::qwen(components, &QWEN3, text_dim, layers, published_name, plan)?;
        let qwen = qwen.require_right_padding()?;
        let folder = components.checkpoint.folder(&tokenizer_folder(qwen.name));
        let encoder = Self { qwen, template: ChatTemplate::open(&folder)? };
        encoder.chat("").map_err(|error| error.within(folder.place("chat_template.jinja")))?;
        Ok(encoder)
    }

    /// The prompt as a user's turn, with thinking turned off.
    fn chat(&self, prompt: &str) -> Result<String> {
        let variables = Map::from_iter([("enable_thinking".to_owned(), false.into())]);
        self.template.render(&[json!({"role": "user", "content": prompt})], &variables)
    }
}

impl PromptEncoder for Encoder {
    /// The denoiser attends to the padding too, so its hidden states are computed.
    fn encode(&self, ctx: ForwardContext, prompt: &str, length: usize) -> Result<EncodedPrompt> {
        let mut warnings = Vec::new();
        let tokens = self.qwen.tokenize(&self.chat(prompt)?, length, &mut warnings)?;
        require!(!tokens.unpadded.is_empty(), "the chat_template makes no token of this prompt");
        let model = &self.qwen.model;
        let embeds = model
            .hidden_states(ctx, &tokens.ids, tokens.unpadded.end, &OUTPUT_LAYERS)
            .and_then(|hidden| to_host(ctx, &ctx.kernels.concat(&hidden, 1)?));
        Ok(EncodedPrompt { conditions: [("embeds", embeds.computed()?)].into(), warnings })
    }
}
