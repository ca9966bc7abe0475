//! FLUX.1 dev and schnell.

use super::text::{TextEncoder, on_host};
use super::{
    Components, Conditions, Defaults, Footprint, Geometry, Guidance, Pipeline, Prompter,
    TRANSFORMER, VAE, flux_dialects, published,
};
use crate::checkpoint::Checkpoint;
use crate::error::{Computed, Result, require};
use crate::layers::Pass;
use crate::models::denoisers::flux::{self, Flux, PATCH};
use crate::models::text::clip::Clip;
use crate::models::text::t5::T5;
use crate::models::vae::kl::{self, Kl};
use crate::samplers::schedule::{Grid, Schedule};
use crate::weights::Plan;

pub fn build(
    checkpoint: &Checkpoint,
    components: &Components,
    plan: &mut Plan,
) -> Result<Pipeline> {
    let config: flux::Config = checkpoint.config("transformer/config.json")?;
    let vae: kl::Config = checkpoint.config("vae/config.json")?;
    require!(
        vae.channels() * PATCH * PATCH == config.in_channels,
        "the VAE's and the transformer's latent channels differ"
    );
    let (width, pooled_width) = (config.joint_attention_dim, config.pooled_projection_dim);

    let clip = components
        .has("text_encoder")
        .then(|| TextEncoder::clip(checkpoint, "text_encoder", Clip::new, plan))
        .transpose()?;
    require!(
        clip.as_ref().is_none_or(|(_, own, _)| own.hidden_size == pooled_width),
        "CLIP's width does not fit the transformer's"
    );
    let t5 = components
        .has("text_encoder_2")
        .then(|| TextEncoder::t5(checkpoint, "text_encoder_2", width, plan))
        .transpose()?;

    let side = 128 * vae.upscale();
    let is_dev =
        (config.guidance_embeds, config.num_layers, config.num_single_layers, config.width())
            == (true, 19, 38, 3072);
    Ok(Pipeline {
        architecture: components.class(),
        defaults: match config.guidance_embeds {
            true => Defaults { embedded_guidance: Some(3.5), ..Defaults::picture(side, 28, 1.0) },
            false => Defaults { max_sequence_length: 256, ..Defaults::picture(side, 4, 1.0) },
        },
        geometry: Geometry::still(vae.channels(), vae.upscale(), PATCH),
        guidance: Guidance { is_usually_embedded: true, ..Guidance::default() },
        schedule: Schedule::new(Grid::Flux, checkpoint.config("scheduler/scheduler_config.json")?)?,
        heads: config.num_attention_heads,
        footprint: Footprint::new(config.width(), 13),
        dialects: flux_dialects::DIALECTS,
        conditions: vec![("embeds", vec![None, Some(width)]), ("pooled", vec![Some(pooled_width)])],
        experts: vec![Box::new(plan.component(TRANSFORMER, |scope| Flux::new(scope, &config)))],
        calibration: is_dev.then(|| {
            published(
                "FLUX.1-dev",
                0.4,
                [498.651651, -283.781631, 55.8554382, -3.82021401, 0.264230861],
            )
        }),
        prompter: match clip.zip(t5) {
            Some(((clip, _, clip_tokens), t5)) => Ok(Box::new(Encoders { clip, clip_tokens, t5 })),
            None => Err("the text_encoder and text_encoder_2 components"),
        },
        vae: components
            .has(VAE.name)
            .then(|| Box::new(plan.component(VAE, |scope| Kl::new(scope, &vae))) as _),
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
        pass: Pass,
        prompt: &str,
        length: usize,
        warnings: &mut Vec<String>,
    ) -> Result<Conditions> {
        let clip = self.clip.tokenize(prompt, self.clip_tokens, warnings)?;
        let t5 = self.t5.tokenize(prompt, length, warnings)?;
        let encode = || {
            // CLIP is causal, so what follows the end token cannot reach it.
            let pooled =
                on_host(pass, &self.clip.model.forward(pass, &clip.ids[..clip.real])?.pooled)?;
            Ok([
                ("embeds", on_host(pass, &self.t5.model.forward(pass, &t5.ids)?)?),
                ("pooled", pooled.squeeze(0)?),
            ]
            .into())
        };
        encode().computed()
    }
}
