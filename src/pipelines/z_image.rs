//! Z-Image and Z-Image Turbo.

use super::index::{TEXT_ENCODER, TRANSFORMER, VAE, denoiser, diffusers_model, require_equal};
use super::text_encoder::{self, DecoderSpec, TextEncoder, masked_conditions, tokenizer_folder};
use super::{
    Components, Defaults, EncodedPrompt, Footprint, Geometry, Guidance, MASK, Pipeline, Prompt,
    PromptEncoder,
};
use crate::checkpoint::{ChatTemplate, TokenizerClass};
use crate::error::{Computed, Result, require};
use crate::layers::ForwardContext;
use crate::lora::KeyMap;
use crate::models::denoisers::z_image::{self, PATCH, ZImage};
use crate::models::text::decoder::classes::{QWEN3, QWEN3_MODEL};
use crate::models::text::decoder::{self, Decoder, Depth};
use crate::models::vae::kl::{self, AutoencoderKl};
use crate::samplers::schedule::ScheduleKind;
use crate::weights::{Alias, Component, Module, Part, Plan};

/// Nothing but the scheduler's shift tells Turbo's files from the base model's.
const TURBO_SHIFT: f64 = 3.0;

const KEY_MAP: KeyMap = KeyMap { original, ..KeyMap::NONE };

const OUTSIDE_BLOCKS: [(&str, &str, Part); 3] = [
    ("all_x_embedder.2-1", "x_embedder", Part::Whole),
    ("all_final_layer.2-1.linear", "final_layer.linear", Part::Whole),
    ("all_final_layer.2-1.adaLN_modulation.1", "final_layer.adaLN_modulation.1", Part::Whole),
];

const IN_BLOCKS: [(&str, &str, Part); 6] = [
    ("attention.to_q", "attention.qkv", Part::qkv(0)),
    ("attention.to_k", "attention.qkv", Part::qkv(1)),
    ("attention.to_v", "attention.qkv", Part::qkv(2)),
    ("attention.to_out.0", "attention.out", Part::Whole),
    ("attention.norm_q", "attention.q_norm", Part::Whole),
    ("attention.norm_k", "attention.k_norm", Part::Whole),
];

/// What ComfyUI calls a layer.
fn original(module: Module) -> Option<Alias> {
    let in_block = |list| Alias::in_block([list; 2], &IN_BLOCKS, module.name);
    let lists = ["layers", "noise_refiner", "context_refiner"];
    Alias::find(&OUTSIDE_BLOCKS, module.name).or_else(|| lists.into_iter().find_map(in_block))
}

pub fn build(components: &Components, plan: &mut Plan) -> Result<Pipeline> {
    let config: z_image::Config = components.config(TRANSFORMER, &z_image::CLASS)?;
    let vae_config: kl::Config = components.config(VAE, &kl::CLASS)?;
    require_equal([
        ("the VAE's latent_channels", vae_config.channels()),
        ("the transformer's in_channels", config.in_channels),
    ])?;

    let text_dim = config.cap_feat_dim;
    let encoder = components.if_selected(TEXT_ENCODER, || {
        Ok(Box::new(Encoder::new(components, text_dim, plan)?) as _)
    })?;
    let denoiser = Component {
        published_name: z_image::published_name,
        ..denoiser(TRANSFORMER, &z_image::CLASS, KEY_MAP)
    };
    let denoiser = plan.component(denoiser, |scope| ZImage::new(scope, &config));
    let vae = diffusers_model(VAE, &kl::CLASS);
    let vae = components.vae(vae, plan, |scope| AutoencoderKl::new(scope, &vae_config));

    let schedule = components.schedule(ScheduleKind::QwenImage)?;
    let is_turbo = schedule.shift(1, 1) == TURBO_SHIFT;
    let (steps, cfg_scale) = if is_turbo { (8, 1.0) } else { (50, 6.0) };
    let vae_scale_factor = vae_config.scale_factor_spatial();
    Ok(Pipeline {
        architecture: components.class_name(),
        defaults: Defaults::square_image(128 * vae_scale_factor, steps, cfg_scale),
        geometry: Geometry {
            max_tokens_per_axis: config.axes_lens[1].min(config.axes_lens[2]),
            ..Geometry::image(vae_config.channels(), vae_scale_factor, PATCH)
        },
        guidance: Guidance { scale_counts_from_zero: true, ..Guidance::default() },
        schedule,
        num_heads: config.n_heads,
        footprint: Footprint::new(config.dim, 10),
        key_map: KEY_MAP,
        conditions: vec![("embeds", vec![None, Some(text_dim)]), (MASK, vec![None])],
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
    fn new(components: &Components, text_dim: usize, plan: &mut Plan) -> Result<Self> {
        let spec = DecoderSpec {
            class: components.class_of(TEXT_ENCODER, &[&QWEN3_MODEL, &QWEN3])?,
            text_dim: ("the transformer's cap_feat_dim", text_dim),
            depth: Depth::Whole,
            published_name: decoder::published_name,
        };
        let tokenizer = components.tokenizer(TEXT_ENCODER, TokenizerClass::Qwen2)?;
        let qwen = TextEncoder::decoder(components, spec, tokenizer, plan)?;
        require!(
            qwen.model.num_layers() > 1,
            "text_encoder's num_hidden_layers is too few for this family"
        );
        let folder = components.checkpoint.folder(&tokenizer_folder(TEXT_ENCODER));
        let template = ChatTemplate::open(&folder)?;
        chat(&template, "").map_err(|error| error.within(folder.place("chat_template.jinja")))?;
        Ok(Self { qwen, template })
    }
}

/// With thinking on, the template writes no thinking block.
pub(super) fn chat(template: &ChatTemplate, prompt: &str) -> Result<String> {
    text_encoder::user_turn(template, prompt, true)
}

impl PromptEncoder for Encoder {
    /// The denoiser reads the second last layer's hidden states.
    fn encode(&self, ctx: ForwardContext, prompt: Prompt) -> Result<EncodedPrompt> {
        let Prompt { text, length, .. } = prompt;
        let mut warnings = Vec::new();
        let ids =
            self.qwen.first_ids(&chat(&self.template, text)?, length, length, &mut warnings)?;
        require!(!ids.is_empty(), "the chat_template makes no token of this prompt");
        let model = &self.qwen.model;
        let encode = || {
            let hidden = model.hidden_states(ctx, &ids, 0..ids.len(), &[model.num_layers() - 1])?;
            masked_conditions(&ctx.to_host(&hidden[0])?, 0..ids.len(), length)
        };
        Ok(EncodedPrompt { conditions: encode().computed()?, warnings })
    }
}
