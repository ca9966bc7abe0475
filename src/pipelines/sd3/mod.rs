//! Stable Diffusion 3 and 3.5.

mod dialects;

use candle_core::{DType, Device, Tensor};

use super::{Components, Conditions, Cost, Defaults, Encoded, Pipeline, check_size};
use crate::checkpoint::{Checkpoint, DIFFUSERS_STEM, TRANSFORMERS_STEM, Tokenizer};
use crate::error::{Computed, Result, invalid, require};
use crate::layers::Pass;
use crate::lora::Dialects;
use crate::models::denoisers::mmdit::{self, Mmdit};
use crate::models::denoisers::{Moment, Prompt, Sample};
use crate::models::text::clip::{self, Clip};
use crate::models::text::t5::{self, T5};
use crate::models::vae::kl;
use crate::samplers::schedule::{self, Scheduler};
use crate::weights::{Component, Plan};

pub const CLASS: &str = "StableDiffusion3Pipeline";

const TRANSFORMER: Component = Component {
    name: "transformer",
    stem: DIFFUSERS_STEM,
    published_name: |name| Some(name.to_owned()),
};
const VAE: Component =
    Component { name: "vae", stem: DIFFUSERS_STEM, published_name: kl::published_name };
const CLIP_L: Component = Component {
    name: "text_encoder",
    stem: TRANSFORMERS_STEM,
    published_name: clip::published_name,
};
const CLIP_G: Component = Component { name: "text_encoder_2", ..CLIP_L };
const T5_XXL: Component = Component {
    name: "text_encoder_3",
    stem: TRANSFORMERS_STEM,
    published_name: t5::published_name,
};

struct Sd3 {
    config: mmdit::Config,
    vae_config: kl::Config,
    defaults: Defaults,
    denoiser: Mmdit,
    decoder: Option<kl::Decoder>,
    clips: Vec<TextEncoder<Clip>>,
    t5: Option<TextEncoder<T5>>,
}

struct TextEncoder<M> {
    name: &'static str,
    tokenizer: Tokenizer,
    vocabulary: usize,
    model: M,
}

pub fn build(
    checkpoint: &Checkpoint,
    components: &Components,
    plan: &mut Plan,
) -> Result<Box<dyn Pipeline>> {
    let config: mmdit::Config = checkpoint.config("transformer/config.json")?;
    let vae_config: kl::Config = checkpoint.config("vae/config.json")?;
    let scheduler: Scheduler = checkpoint.config("scheduler/scheduler_config.json")?;
    require!(
        vae_config.latent_channels == config.in_channels,
        "the VAE's and the transformer's latent channels differ"
    );

    let (mut clips, mut clip_tokens, mut text_width, mut pooled_width) = (Vec::new(), None, 0, 0);
    for (component, folder) in [(CLIP_L, "tokenizer"), (CLIP_G, "tokenizer_2")] {
        if components.has(component.name) {
            let config: clip::Config =
                checkpoint.config(&format!("{}/config.json", component.name))?;
            let tokenizer = Tokenizer::clip(checkpoint, folder)?;
            let longest = clip_tokens.or(tokenizer.longest()).unwrap_or(usize::MAX);
            clip_tokens = Some(longest.min(config.max_position_embeddings));
            text_width += config.hidden_size;
            pooled_width += config.projection_dim;
            let model = plan.component(component, |scope| Clip::new(scope, &config));
            clips.push(TextEncoder {
                name: component.name,
                tokenizer,
                vocabulary: config.vocab_size,
                model,
            });
        }
    }
    let clips_fit =
        text_width <= config.joint_attention_dim && pooled_width == config.pooled_projection_dim;
    require!(
        clips.len() < 2 || clips_fit,
        "the CLIP encoders' widths do not fit the transformer's"
    );

    let mut t5 = None;
    if components.has(T5_XXL.name) {
        let t5_config: t5::Config = checkpoint.config("text_encoder_3/config.json")?;
        require!(
            t5_config.d_model == config.joint_attention_dim,
            "T5's width does not fit the transformer's"
        );
        let tokenizer = Tokenizer::t5(checkpoint, "tokenizer_3")?;
        let model = plan.component(T5_XXL, |scope| T5::new(scope, &t5_config));
        t5 = Some(TextEncoder {
            name: T5_XXL.name,
            tokenizer,
            vocabulary: t5_config.vocab_size,
            model,
        });
    }

    let side = config.sample_size * vae_config.upscale();
    let defaults = Defaults {
        width: side,
        height: side,
        steps: checkpoint.default_steps().unwrap_or(28),
        cfg_scale: 7.0,
        shift: scheduler.shift,
        max_sequence_length: 256,
        longest_sequence: 512,
        extra_tokens: clip_tokens.unwrap_or(0),
        layers: config.num_layers,
    };
    let denoiser = plan.component(TRANSFORMER, |scope| Mmdit::new(scope, &config));
    let decoder = components
        .has(VAE.name)
        .then(|| plan.component(VAE, |scope| kl::Decoder::new(scope, &vae_config)));
    Ok(Box::new(Sd3 { config, vae_config, defaults, denoiser, decoder, clips, t5 }))
}

impl<M> TextEncoder<M> {
    fn tokenize(
        &self,
        prompt: &str,
        length: usize,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<u32>> {
        let (name, tokens) = (self.name, self.tokenizer.encode(prompt, length)?);
        if let Some(id) = tokens.ids.iter().find(|&&id| id as usize >= self.vocabulary) {
            return Err(invalid!(
                "{name} has no embedding for token {id}; its tokenizer does not match it"
            ));
        }
        if tokens.dropped > 0 {
            warnings.push(format!("{} tokens past the {length} that {name} reads", tokens.dropped));
        }
        Ok(tokens.ids)
    }
}

impl Sd3 {
    fn decoder(&self) -> Result<&kl::Decoder> {
        self.decoder
            .as_ref()
            .ok_or_else(|| invalid!("pixels need the vae component, which is not loaded"))
    }

    /// Both CLIPs side by side and padded to T5's width, then T5's rows, or zeros without it.
    fn join(
        &self,
        pass: Pass,
        clips: &[clip::Encoded],
        t5: Option<Tensor>,
        t5_tokens: usize,
    ) -> candle_core::Result<Conditions> {
        let width = self.config.joint_attention_dim;
        let fetch = |x: &Tensor| pass.kernels.download(x)?.wait();
        let both = |[one, other]: [&Tensor; 2]| Tensor::cat(&[fetch(one)?, fetch(other)?], 1);
        let clip = both([&clips[0].penultimate, &clips[1].penultimate])?;
        let clip = clip.pad_with_zeros(1, 0, width - clip.dim(1)?)?;
        let t5 = match t5 {
            Some(t5) => fetch(&t5)?,
            None => Tensor::zeros((t5_tokens, width), DType::F32, &Device::Cpu)?,
        };
        let pooled = both([&clips[0].pooled, &clips[1].pooled])?.squeeze(0)?;
        Ok([
            ("embeds", Tensor::cat(&[clip, t5], 0)?.contiguous()?),
            ("pooled", pooled.contiguous()?),
        ]
        .into())
    }
}

impl Pipeline for Sd3 {
    fn architecture(&self) -> &'static str {
        CLASS
    }

    fn defaults(&self) -> Defaults {
        self.defaults
    }

    fn dialects(&self) -> Dialects {
        dialects::DIALECTS
    }

    fn latent_shape(&self, width: usize, height: usize, frames: usize) -> Result<Vec<usize>> {
        require!(frames == 1, "this model makes still pictures, so frames must be 1, not {frames}");
        let upscale = self.vae_config.upscale();
        let multiple = upscale * self.config.patch_size;
        check_size(width, height, multiple, multiple * self.config.pos_embed_max_size)?;
        Ok(vec![self.config.in_channels, height / upscale, width / upscale])
    }

    fn sigmas(&self, steps: usize, shift: f64) -> Vec<f32> {
        schedule::sd3(steps, shift)
    }

    fn condition_shapes(&self) -> Vec<(&'static str, Vec<Option<usize>>)> {
        let (text, pooled) = (self.config.joint_attention_dim, self.config.pooled_projection_dim);
        vec![("embeds", vec![None, Some(text)]), ("pooled", vec![Some(pooled)])]
    }

    fn text_encoders(&self) -> Result<Vec<String>> {
        require!(
            self.clips.len() == 2,
            "prompts need the text_encoder and text_encoder_2 components, which are not both loaded"
        );
        let names =
            self.clips.iter().map(|clip| clip.name).chain(self.t5.as_ref().map(|t5| t5.name));
        Ok(names.map(str::to_owned).collect())
    }

    fn check_decoder(&self) -> Result<()> {
        self.decoder().map(drop)
    }

    fn cost(&self, latent_shape: &[usize], text_tokens: usize, on_gpu: bool) -> Cost {
        // A token's state, its normed copy, its attention output and an MLP four times as wide.
        const WIDTHS_PER_TOKEN: f64 = 9.0;
        let positions = (latent_shape[1] * latent_shape[2]) as f64;
        let tokens = positions / self.config.patch_size.pow(2) as f64 + text_tokens as f64;
        Cost {
            latent: 4.0 * 5.0 * latent_shape[0] as f64 * positions,
            evaluation: if on_gpu { 2.0 } else { 4.0 }
                * WIDTHS_PER_TOKEN
                * tokens
                * self.config.width() as f64,
            decode: self
                .vae_config
                .working_bytes(positions * self.vae_config.upscale().pow(2) as f64, on_gpu),
        }
    }

    fn encode(&self, pass: Pass, prompt: &str, max_sequence_length: usize) -> Result<Encoded> {
        self.text_encoders()?;
        let mut warnings = Vec::new();
        let clips = self.clips.iter().map(|clip| {
            let ids = clip.tokenize(prompt, self.defaults.extra_tokens, &mut warnings)?;
            clip.model.forward(pass, &ids).computed()
        });
        let clips = clips.collect::<Result<Vec<_>>>()?;
        let t5 = self.t5.as_ref().map(|t5| {
            t5.model
                .forward(pass, &t5.tokenize(prompt, max_sequence_length, &mut warnings)?)
                .computed()
        });
        let conditions =
            self.join(pass, &clips, t5.transpose()?, max_sequence_length).computed()?;
        Ok(Encoded { conditions, warnings })
    }

    fn prepare(&self, pass: Pass, conditions: &Conditions) -> Result<Prompt> {
        self.denoiser.prepare(pass, &conditions["embeds"], &conditions["pooled"]).computed()
    }

    fn time_features(&self, timestep: f32) -> candle_core::Result<Tensor> {
        Mmdit::time_features(timestep)
    }

    fn steer(&self, pass: Pass, moments: &[Moment]) -> candle_core::Result<Vec<Tensor>> {
        self.denoiser.steer(pass, moments)
    }

    fn predict(
        &self,
        pass: Pass,
        batch: &[Sample],
        skipped_layers: &[usize],
    ) -> candle_core::Result<Vec<Tensor>> {
        self.denoiser.forward(pass, batch, skipped_layers)
    }

    fn decode(&self, pass: Pass, latent: &Tensor) -> Result<Tensor> {
        self.decoder()?.forward(pass, latent).and_then(|picture| picture.unsqueeze(0)).computed()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::progress::SILENT;
    use crate::testing;

    #[test]
    fn full_size_names_and_shapes_are_those_of_the_reference_models() {
        for model in ["sd3-medium", "sd3.5-medium", "sd3.5-large"] {
            let folder = testing::record(&format!("published/{model}"));
            let checkpoint = Checkpoint::open(folder.to_str().unwrap(), None, SILENT).unwrap();
            let file = |component: Component| format!("{}.json", component.name);
            let mut plan = Plan::default();
            for clip in [CLIP_L, CLIP_G] {
                plan.component(clip, |scope| {
                    Clip::new(scope, &checkpoint.config(&file(clip)).unwrap())
                });
            }
            plan.component(T5_XXL, |scope| {
                T5::new(scope, &checkpoint.config(&file(T5_XXL)).unwrap())
            });
            plan.component(TRANSFORMER, |scope| {
                Mmdit::new(scope, &checkpoint.config(&file(TRANSFORMER)).unwrap())
            });
            plan.component(VAE, |scope| {
                kl::Decoder::new(scope, &checkpoint.config(&file(VAE)).unwrap())
            });

            for (component, parameters) in plan.components {
                let stored = testing::published_shapes(model, component.name).into_iter();
                let expected: BTreeMap<_, _> = stored
                    .filter_map(|(name, shape)| Some(((component.published_name)(&name)?, shape)))
                    .collect();
                let asked: BTreeMap<_, _> =
                    parameters.into_iter().map(|tensor| (tensor.name, tensor.shape)).collect();
                assert_eq!(asked, expected, "{model}: {}", component.name);
            }
        }
    }
}
