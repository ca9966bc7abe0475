//! Stable Diffusion 3 and 3.5.

mod key_map;

use candle_core::DType;
use rollflow_kernels::Tensor;

use super::index::{TEXT_ENCODER, TRANSFORMER, VAE, denoiser, diffusers_model, require_equal};
use super::text_encoder::{self, TextEncoder};
use super::{
    Components, Defaults, EncodedPrompt, Footprint, Geometry, Guidance, Pipeline, Prompt,
    PromptEncoder,
};
use crate::error::{Computed, Result, require};
use crate::layers::ForwardContext;
use crate::models::denoisers::mmdit::{self, Mmdit};
use crate::models::text::clip::{self, Clip};
use crate::models::text::t5::T5;
use crate::models::vae::kl::{self, AutoencoderKl};
use crate::samplers::schedule::ScheduleKind;
use crate::weights::Plan;

pub fn build(components: &Components, plan: &mut Plan) -> Result<Pipeline> {
    let config: mmdit::Config = components.config(TRANSFORMER, &mmdit::CLASS)?;
    let vae_config: kl::Config = components.config(VAE, &kl::CLASS)?;
    require_equal([
        ("the VAE's latent_channels", vae_config.channels()),
        ("the transformer's in_channels", config.in_channels),
    ])?;
    let text_dim = config.joint_attention_dim;

    let (clips, clip_configs): (Vec<_>, Vec<_>) = [TEXT_ENCODER, "text_encoder_2"]
        .into_iter()
        .filter(|name| components.has(name))
        .map(|name| TextEncoder::clip(components, name, &clip::WITH_PROJECTION, plan))
        .collect::<Result<_>>()?;
    if let [clip_l, clip_g] = &clip_configs[..] {
        require!(
            clip_l.hidden_size + clip_g.hidden_size <= text_dim,
            "the two CLIPs' hidden_size together must be at most the transformer's joint_attention_dim"
        );
        let pooled_dim = clip_l.projection_dim + clip_g.projection_dim;
        require_equal([
            ("the two CLIPs' projection_dim together", pooled_dim),
            ("the transformer's pooled_projection_dim", config.pooled_projection_dim),
        ])?;
    }
    // As in diffusers, the first tokenizer's length applies to both CLIPs.
    let positions = clip_configs.iter().map(|config| config.max_position_embeddings).min();
    let clip_tokens = clips.first().map_or(0, |clip| clip.max_length(positions.unwrap_or(0)));
    let t5 = components.if_selected("text_encoder_3", || {
        let text_dim = ("the transformer's joint_attention_dim", text_dim);
        TextEncoder::t5(components, "text_encoder_3", text_dim, plan)
    })?;
    let denoiser = plan
        .component(denoiser(TRANSFORMER, &mmdit::CLASS, key_map::KEY_MAP), |scope| {
            Mmdit::new(scope, &config)
        });
    let vae = diffusers_model(VAE, &kl::CLASS);
    let vae = components.vae(vae, plan, |scope| AutoencoderKl::new(scope, &vae_config));

    let vae_scale_factor = vae_config.scale_factor_spatial();
    let steps = components.checkpoint.default_steps().unwrap_or(28);
    Ok(Pipeline {
        architecture: components.class_name(),
        defaults: Defaults {
            max_sequence_length: 256,
            extra_tokens: clip_tokens,
            ..Defaults::square_image(config.sample_size * vae_scale_factor, steps, 7.0)
        },
        geometry: Geometry {
            max_tokens_per_axis: config.pos_embed_max_size,
            ..Geometry::image(vae_config.channels(), vae_scale_factor, config.patch_size)
        },
        guidance: Guidance { skippable_layers: config.num_layers, ..Guidance::default() },
        schedule: components.schedule(ScheduleKind::Sd3)?,
        num_heads: config.num_attention_heads,
        footprint: Footprint::new(config.hidden_size(), 9),
        key_map: key_map::KEY_MAP,
        conditions: vec![
            ("embeds", vec![None, Some(text_dim)]),
            ("pooled", vec![Some(config.pooled_projection_dim)]),
        ],
        experts: vec![Box::new(denoiser)],
        calibrations: Vec::new(),
        prompt_encoder: match clips.try_into() {
            Ok(clips) => Ok(Box::new(Encoder { clips, clip_tokens, t5, text_dim })),
            Err(_) => Err("the text_encoder and text_encoder_2 components"),
        },
        text_encoders: text_encoder::names(plan),
        vae,
    })
}

struct Encoder {
    clips: [TextEncoder<Clip>; 2],
    clip_tokens: usize,
    t5: Option<TextEncoder<T5>>,
    text_dim: usize,
}

impl PromptEncoder for Encoder {
    /// The two CLIPs' features are concatenated and padded to T5's `d_model`. T5's tokens follow
    /// theirs, and are zeros if T5 is not loaded.
    fn encode(&self, ctx: ForwardContext, prompt: Prompt) -> Result<EncodedPrompt> {
        let Prompt { text: prompt, length, .. } = prompt;
        let mut warnings = Vec::new();
        let mut clips = Vec::new();
        for clip in &self.clips {
            let tokens = clip.tokenize(prompt, self.clip_tokens, &mut warnings)?;
            clips.push(clip.model.forward(ctx, &tokens.ids).computed()?);
        }
        let t5 = match &self.t5 {
            Some(t5) => {
                let tokens = t5.tokenize(prompt, length, &mut warnings)?;
                t5.model.forward(ctx, &tokens.ids).and_then(|hidden| ctx.to_host(&hidden))
            }
            None => Tensor::zeros((length, self.text_dim), DType::F32),
        };
        let concat = |left, right| Tensor::cat(&[ctx.to_host(left)?, ctx.to_host(right)?], 1);
        let join = || {
            let clip = concat(&clips[0].penultimate, &clips[1].penultimate)?;
            let clip = clip.pad_with_zeros(1, 0, self.text_dim - clip.dim(1)?)?;
            let embeds = Tensor::cat(&[clip, t5?], 0)?.contiguous()?;
            let pooled = concat(&clips[0].pooled, &clips[1].pooled)?.squeeze(0)?.contiguous()?;
            Ok([("embeds", embeds), ("pooled", pooled)].into())
        };
        Ok(EncodedPrompt { conditions: join().computed()?, warnings })
    }
}
