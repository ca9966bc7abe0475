//! FLUX.1 dev and schnell, Kontext and Fill.

use super::index::{TEXT_ENCODER, TRANSFORMER, VAE, denoiser, diffusers_model, require_equal};
use super::text_encoder::{self, TextEncoder};
use super::{
    Components, Defaults, EncodedPrompt, Footprint, Geometry, Guidance, ImageInput, Pipeline,
    Prompt, PromptEncoder, flux_key_map,
};
use crate::cache::Calibration;
use crate::error::{Computed, Result};
use crate::layers::ForwardContext;
use crate::models::denoisers::flux::{self, Flux, PATCH};
use crate::models::text::clip::{self, Clip};
use crate::models::text::t5::T5;
use crate::models::vae::kl::{self, AutoencoderKl};
use crate::samplers::schedule::ScheduleKind;
use crate::weights::Plan;

const TEACACHE_COEFFICIENTS: [f64; 5] =
    [498.651651, -283.781631, 55.8554382, -3.82021401, 0.264230861];

pub fn build(components: &Components, plan: &mut Plan) -> Result<Pipeline> {
    build_for(ImageInput::InitImage, components, plan)
}

pub fn build_kontext(components: &Components, plan: &mut Plan) -> Result<Pipeline> {
    let pipeline = build_for(ImageInput::Reference, components, plan)?;
    let defaults = Defaults { has_size_buckets: true, ..pipeline.defaults.with_references(0..=1) };
    Ok(Pipeline { defaults, ..pipeline })
}

pub fn build_fill(components: &Components, plan: &mut Plan) -> Result<Pipeline> {
    let pipeline = build_for(ImageInput::MaskedImage, components, plan)?;
    let defaults = Defaults {
        steps: 50,
        embedded_guidance: pipeline.defaults.embedded_guidance.and(Some(30.0)),
        ..pipeline.defaults.with_images(ImageInput::MaskedImage, 1..=1)
    };
    Ok(Pipeline { defaults, ..pipeline })
}

fn build_for(image: ImageInput, components: &Components, plan: &mut Plan) -> Result<Pipeline> {
    let config: flux::Config = components.config(TRANSFORMER, &flux::CLASS)?;
    let vae_config: kl::Config = components.config(VAE, &kl::CLASS)?;
    let vae_scale_factor = vae_config.scale_factor_spatial();
    let patch = vae_config.channels() * PATCH * PATCH;
    let inputs = match image {
        ImageInput::MaskedImage => (
            "a patch of two latents and of the mask",
            2 * patch + (vae_scale_factor * PATCH).pow(2),
        ),
        _ => ("four times the VAE's latent_channels", patch),
    };
    require_equal([inputs, ("the transformer's in_channels", config.in_channels)])?;
    require_equal([
        ("four times the VAE's latent_channels", patch),
        ("the transformer's out_channels", config.out_channels()),
    ])?;

    let clip = components.if_selected(TEXT_ENCODER, || {
        let (clip, clip_config) =
            TextEncoder::clip(components, TEXT_ENCODER, &clip::TEXT_MODEL, plan)?;
        require_equal([
            ("text_encoder's hidden_size", clip_config.hidden_size),
            ("the transformer's pooled_projection_dim", config.pooled_projection_dim),
        ])?;
        Ok((clip.max_length(clip_config.max_position_embeddings), clip))
    })?;
    let text_dim = ("the transformer's joint_attention_dim", config.joint_attention_dim);
    let t5 = components.if_selected("text_encoder_2", || {
        TextEncoder::t5(components, "text_encoder_2", text_dim, plan)
    })?;
    let denoiser = plan
        .component(denoiser(TRANSFORMER, &flux::CLASS, flux_key_map::KEY_MAP), |scope| {
            Flux::new(scope, &config)
        });
    let vae = diffusers_model(VAE, &kl::CLASS);
    let vae = components.vae(vae, plan, |scope| AutoencoderKl::new(scope, &vae_config));

    let side = 128 * vae_scale_factor;
    let is_dev = config.guidance_embeds
        && image == ImageInput::InitImage
        && [config.num_layers, config.num_single_layers, config.hidden_size()] == [19, 38, 3072];
    Ok(Pipeline {
        architecture: components.class_name(),
        defaults: if config.guidance_embeds {
            Defaults { embedded_guidance: Some(3.5), ..Defaults::square_image(side, 28, 1.0) }
        } else {
            Defaults { max_sequence_length: 256, ..Defaults::square_image(side, 4, 1.0) }
        },
        geometry: Geometry::image(vae_config.channels(), vae_scale_factor, PATCH),
        guidance: Guidance { scale_is_embedded: true, ..Guidance::default() },
        schedule: components.schedule(ScheduleKind::Flux)?,
        num_heads: config.num_attention_heads,
        footprint: Footprint::new(config.hidden_size(), 13),
        key_map: flux_key_map::KEY_MAP,
        conditions: vec![
            ("embeds", vec![None, Some(config.joint_attention_dim)]),
            ("pooled", vec![Some(config.pooled_projection_dim)]),
        ],
        experts: vec![Box::new(denoiser)],
        calibrations: Vec::from_iter(
            is_dev.then(|| Calibration::published("FLUX.1-dev", 0.4, TEACACHE_COEFFICIENTS)),
        ),
        prompt_encoder: match clip.zip(t5) {
            Some(((clip_tokens, clip), t5)) => Ok(Box::new(Encoder { clip, clip_tokens, t5 })),
            None => Err("the text_encoder and text_encoder_2 components"),
        },
        text_encoders: text_encoder::names(plan),
        vae,
    })
}

struct Encoder {
    clip: TextEncoder<Clip>,
    clip_tokens: usize,
    t5: TextEncoder<T5>,
}

impl PromptEncoder for Encoder {
    fn encode(&self, ctx: ForwardContext, prompt: Prompt) -> Result<EncodedPrompt> {
        let Prompt { text: prompt, length, .. } = prompt;
        let mut warnings = Vec::new();
        let clip_tokens = self.clip.tokenize(prompt, self.clip_tokens, &mut warnings)?;
        let t5_tokens = self.t5.tokenize(prompt, length, &mut warnings)?;
        let encode = || {
            let pooled = ctx.to_host(&self.clip.model.pooled(ctx, &clip_tokens.ids)?)?;
            let embeds = ctx.to_host(&self.t5.model.forward(ctx, &t5_tokens.ids)?)?;
            Ok([("embeds", embeds), ("pooled", pooled.squeeze(0)?)].into())
        };
        Ok(EncodedPrompt { conditions: encode().computed()?, warnings })
    }
}
