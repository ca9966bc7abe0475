//! FLUX.2 Klein, base and distilled.

use super::text::{TextEncoder, on_host};
use super::{
    Components, Conditions, Defaults, Footprint, Geometry, Guidance, PictureUse, Pipeline,
    Prompter, TRANSFORMER, VAE, flux_dialects,
};
use crate::checkpoint::Checkpoint;
use crate::error::{Computed, Result, require};
use crate::layers::Pass;
use crate::models::denoisers::flux2::{self, Flux2};
use crate::models::text::decoder::{self, Decoder};
use crate::models::vae::kl::{self, Kl};
use crate::samplers::schedule::{Grid, Schedule};
use crate::weights::{Component, Plan};

/// The denoiser reads these layers' states, side by side. Later layers are never loaded.
const TAPPED: [usize; 3] = [9, 18, 27];

fn published_name(stored: &str) -> Option<String> {
    decoder::published_name(stored).filter(|name| {
        let layer = name
            .strip_prefix("model.layers.")
            .and_then(|rest| rest.split('.').next()?.parse().ok());
        name != "model.norm.weight" && layer < Some(TAPPED[2])
    })
}

pub fn build(
    checkpoint: &Checkpoint,
    components: &Components,
    plan: &mut Plan,
) -> Result<Pipeline> {
    let config: flux2::Config = checkpoint.config("transformer/config.json")?;
    let vae: kl::Config = checkpoint.config("vae/config.json")?;
    require!(
        vae.channels() == config.in_channels,
        "the VAE's and the transformer's latent channels differ"
    );
    let width = config.joint_attention_dim;
    require!(
        width.is_multiple_of(TAPPED.len()),
        "joint_attention_dim must be three times the text encoder's width"
    );
    let encoder = components
        .has(TextEncoder::NAME)
        .then(|| {
            TextEncoder::qwen(
                checkpoint,
                width / TAPPED.len(),
                Some(TAPPED[2]),
                published_name,
                plan,
            )
        })
        .transpose()?;

    let is_distilled = components.setting("is_distilled") == true;
    let (steps, cfg_scale) = if is_distilled { (4, 1.0) } else { (50, 4.0) };
    let autoencoder = Component { published_name: kl::published_name, ..VAE };
    Ok(Pipeline {
        architecture: components.class(),
        defaults: Defaults {
            image: PictureUse::Reference,
            ..Defaults::picture(64 * vae.upscale(), steps, cfg_scale)
        },
        geometry: Geometry::still(vae.channels(), vae.upscale(), 1),
        guidance: Guidance { is_distilled, ..Guidance::default() },
        schedule: Schedule::new(
            Grid::Flux2,
            checkpoint.config("scheduler/scheduler_config.json")?,
        )?,
        heads: config.num_attention_heads,
        footprint: Footprint::new(config.width(), 16),
        dialects: flux_dialects::DIALECTS,
        conditions: vec![("embeds", vec![None, Some(width)])],
        experts: vec![Box::new(plan.component(TRANSFORMER, |scope| Flux2::new(scope, &config)))],
        calibration: None,
        prompter: encoder
            .map(|own| Box::new(Encoder(own)) as _)
            .ok_or("the text_encoder component"),
        vae: components
            .has(VAE.name)
            .then(|| Box::new(plan.component(autoencoder, |scope| Kl::new(scope, &vae))) as _),
    })
}

struct Encoder(TextEncoder<Decoder>);

impl Prompter for Encoder {
    fn components(&self) -> Vec<&'static str> {
        vec![self.0.name]
    }

    /// The padding's rows reach the denoiser too, so they are computed.
    fn encode(
        &self,
        pass: Pass,
        prompt: &str,
        length: usize,
        warnings: &mut Vec<String>,
    ) -> Result<Conditions> {
        let chat = format!(
            "<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
        );
        let tokens = self.0.tokenize(&chat, length, warnings)?;
        let states = self.0.model.states(pass, &tokens.ids, tokens.real, &TAPPED);
        Ok([(
            "embeds",
            states
                .and_then(|states| on_host(pass, &pass.kernels.concat(&states, 1)?))
                .computed()?,
        )]
        .into())
    }
}
