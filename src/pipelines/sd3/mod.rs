//! Stable Diffusion 3 and 3.5.

mod key_map;

use candle_core::DType;
use rollflow_kernels::Tensor;

use super::text_encoder::{TextEncoder, on_host};
use super::{
    Components, Conditions, Defaults, Footprint, Geometry, Guidance, Pipeline, Prompter,
    TRANSFORMER, VAE, component, require_equal,
};
use crate::error::{Computed, Result, require};
use crate::layers::ForwardContext;
use crate::models::denoisers::mmdit::{self, Mmdit};
use crate::models::text::clip::{self, Clip};
use crate::models::text::t5::T5;
use crate::models::vae::kl::{self, AutoencoderKl};
use crate::samplers::schedule::Family;
use crate::weights::Plan;

pub fn build(components: &Components, plan: &mut Plan) -> Result<Pipeline> {
    let config: mmdit::Config = components.config(TRANSFORMER, &mmdit::CLASS)?;
    let vae: kl::Config = components.config(VAE, &kl::CLASS)?;
    require_equal([
        ("the VAE's latent_channels", vae.channels()),
        ("the transformer's in_channels", config.in_channels),
    ])?;
    let (width, pooled_width) = (config.joint_attention_dim, config.pooled_projection_dim);

    let names = ["text_encoder", "text_encoder_2"].into_iter().filter(|name| components.has(name));
    let clips = names
        .map(|name| TextEncoder::clip(components, name, &clip::WITH_PROJECTION, plan))
        .collect::<Result<Vec<_>>>()?;
    if let [(_, first), (_, second)] = &clips[..] {
        require!(
            first.hidden_size + second.hidden_size <= width,
            "the two CLIPs' hidden_size together must be at most the transformer's joint_attention_dim"
        );
        require_equal([
            (
                "the two CLIPs' projection_dim together",
                first.projection_dim + second.projection_dim,
            ),
            ("the transformer's pooled_projection_dim", pooled_width),
        ])?;
    }
    // The first tokenizer's length holds for both.
    let positions = clips.iter().map(|(_, config)| config.max_position_embeddings).min();
    let clip_tokens = clips.first().map_or(0, |(clip, _)| clip.length(positions.unwrap_or(0)));
    let t5 = components
        .has("text_encoder_3")
        .then(|| {
            TextEncoder::t5(
                components,
                "text_encoder_3",
                ("the transformer's joint_attention_dim", width),
                plan,
            )
        })
        .transpose()?;
    let clips = <[_; 2]>::try_from(clips.into_iter().map(|(clip, ..)| clip).collect::<Vec<_>>());

    let steps = components.checkpoint.default_steps().unwrap_or(28);
    Ok(Pipeline {
        architecture: components.class(),
        defaults: Defaults {
            max_sequence_length: 256,
            extra_tokens: clip_tokens,
            ..Defaults::picture(config.sample_size * vae.scale_factor_spatial(), steps, 7.0)
        },
        geometry: Geometry {
            max_tokens_per_axis: config.pos_embed_max_size,
            ..Geometry::still(vae.channels(), vae.scale_factor_spatial(), config.patch_size)
        },
        guidance: Guidance { skippable_layers: config.num_layers, ..Guidance::default() },
        schedule: components.schedule(Family::Sd3)?,
        num_heads: config.num_attention_heads,
        footprint: Footprint::new(config.hidden_size(), 9),
        key_map: key_map::KEY_MAP,
        conditions: vec![("embeds", vec![None, Some(width)]), ("pooled", vec![Some(pooled_width)])],
        experts: vec![Box::new(
            plan.component(component(TRANSFORMER, &mmdit::CLASS), |scope| {
                Mmdit::new(scope, &config)
            }),
        )],
        calibration: None,
        prompter: match clips {
            Ok(clips) => Ok(Box::new(Encoders { clips, clip_tokens, t5, width })),
            Err(_) => Err("the text_encoder and text_encoder_2 components"),
        },
        vae: components.has(VAE).then(|| {
            Box::new(
                plan.component(component(VAE, &kl::CLASS), |scope| AutoencoderKl::new(scope, &vae)),
            ) as _
        }),
    })
}

struct Encoders {
    clips: [TextEncoder<Clip>; 2],
    clip_tokens: usize,
    t5: Option<TextEncoder<T5>>,
    width: usize,
}

impl Prompter for Encoders {
    fn components(&self) -> Vec<&'static str> {
        self.clips.iter().map(|clip| clip.name).chain(self.t5.as_ref().map(|t5| t5.name)).collect()
    }

    /// Both CLIPs side by side and padded to T5's width, then T5's rows, or zeros without it.
    fn encode(
        &self,
        pass: ForwardContext,
        prompt: &str,
        length: usize,
        warnings: &mut Vec<String>,
    ) -> Result<Conditions> {
        let clips = self.clips.iter().map(|clip| {
            clip.model
                .forward(pass, &clip.tokenize(prompt, self.clip_tokens, warnings)?.ids)
                .computed()
        });
        let clips = clips.collect::<Result<Vec<_>>>()?;
        let t5 = self
            .t5
            .as_ref()
            .map(|t5| {
                t5.model.forward(pass, &t5.tokenize(prompt, length, warnings)?.ids).computed()
            })
            .transpose()?;
        let join = || {
            let both = |[one, other]: [&Tensor; 2]| {
                Tensor::cat(&[on_host(pass, one)?, on_host(pass, other)?], 1)
            };
            let clip = both([&clips[0].penultimate, &clips[1].penultimate])?;
            let clip = clip.pad_with_zeros(1, 0, self.width - clip.dim(1)?)?;
            let t5 = match t5 {
                Some(t5) => on_host(pass, &t5)?,
                None => Tensor::zeros((length, self.width), DType::F32)?,
            };
            let pooled = both([&clips[0].pooled, &clips[1].pooled])?.squeeze(0)?;
            Ok([
                ("embeds", Tensor::cat(&[clip, t5], 0)?.contiguous()?),
                ("pooled", pooled.contiguous()?),
            ]
            .into())
        };
        join().computed()
    }
}
