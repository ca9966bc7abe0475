//! FLUX.1 dev and schnell.

use super::text_encoder::{TextEncoder, on_host};
use super::{
    Components, Conditions, Defaults, Footprint, Geometry, Guidance, Pipeline, Prompter,
    TRANSFORMER, VAE, component, flux_key_map, published, require_equal,
};
use crate::error::{Computed, Result};
use crate::layers::ForwardContext;
use crate::models::denoisers::flux::{self, Flux, PATCH};
use crate::models::text::clip::{self, Clip};
use crate::models::text::t5::T5;
use crate::models::vae::kl::{self, AutoencoderKl};
use crate::samplers::schedule::Family;
use crate::weights::Plan;

pub fn build(components: &Components, plan: &mut Plan) -> Result<Pipeline> {
    let config: flux::Config = components.config(TRANSFORMER, &flux::CLASS)?;
    let vae: kl::Config = components.config(VAE, &kl::CLASS)?;
    require_equal([
        ("four times the VAE's latent_channels", vae.channels() * PATCH * PATCH),
        ("the transformer's in_channels", config.in_channels),
    ])?;
    let (width, pooled_width) = (config.joint_attention_dim, config.pooled_projection_dim);

    let clip = components
        .has("text_encoder")
        .then(|| TextEncoder::clip(components, "text_encoder", &clip::TEXT_MODEL, plan))
        .transpose()?;
    if let Some((_, clip)) = &clip {
        require_equal([
            ("text_encoder's hidden_size", clip.hidden_size),
            ("the transformer's pooled_projection_dim", pooled_width),
        ])?;
    }
    let t5 = components
        .has("text_encoder_2")
        .then(|| {
            TextEncoder::t5(
                components,
                "text_encoder_2",
                ("the transformer's joint_attention_dim", width),
                plan,
            )
        })
        .transpose()?;

    let side = 128 * vae.scale_factor_spatial();
    let is_dev =
        (config.guidance_embeds, config.num_layers, config.num_single_layers, config.hidden_size())
            == (true, 19, 38, 3072);
    Ok(Pipeline {
        architecture: components.class(),
        defaults: match config.guidance_embeds {
            true => Defaults { embedded_guidance: Some(3.5), ..Defaults::picture(side, 28, 1.0) },
            false => Defaults { max_sequence_length: 256, ..Defaults::picture(side, 4, 1.0) },
        },
        geometry: Geometry::still(vae.channels(), vae.scale_factor_spatial(), PATCH),
        guidance: Guidance { scale_is_embedded: true, ..Guidance::default() },
        schedule: components.schedule(Family::Flux)?,
        num_heads: config.num_attention_heads,
        footprint: Footprint::new(config.hidden_size(), 13),
        key_map: flux_key_map::KEY_MAP,
        conditions: vec![("embeds", vec![None, Some(width)]), ("pooled", vec![Some(pooled_width)])],
        experts: vec![Box::new(
            plan.component(component(TRANSFORMER, &flux::CLASS), |scope| Flux::new(scope, &config)),
        )],
        calibration: is_dev.then(|| {
            published(
                "FLUX.1-dev",
                0.4,
                [498.651651, -283.781631, 55.8554382, -3.82021401, 0.264230861],
            )
        }),
        prompter: match clip.zip(t5) {
            Some(((clip, config), t5)) => {
                let clip_tokens = clip.length(config.max_position_embeddings);
                Ok(Box::new(Encoders { clip, clip_tokens, t5 }))
            }
            None => Err("the text_encoder and text_encoder_2 components"),
        },
        vae: components.has(VAE).then(|| {
            Box::new(
                plan.component(component(VAE, &kl::CLASS), |scope| AutoencoderKl::new(scope, &vae)),
            ) as _
        }),
    })
}

struct Encoders {
    clip: TextEncoder<Clip>,
    clip_tokens: usize,
    t5: TextEncoder<T5>,
}

impl Prompter for Encoders {
    fn components(&self) -> Vec<&'static str> {
        vec![self.clip.name, self.t5.name]
    }

    fn encode(
        &self,
        pass: ForwardContext,
        prompt: &str,
        length: usize,
        warnings: &mut Vec<String>,
    ) -> Result<Conditions> {
        let clip = self.clip.tokenize(prompt, self.clip_tokens, warnings)?;
        let t5 = self.t5.tokenize(prompt, length, warnings)?;
        let encode = || {
            let pooled = on_host(pass, &self.clip.model.pooled(pass, &clip.ids)?)?;
            Ok([
                ("embeds", on_host(pass, &self.t5.model.forward(pass, &t5.ids)?)?),
                ("pooled", pooled.squeeze(0)?),
            ]
            .into())
        };
        encode().computed()
    }
}
