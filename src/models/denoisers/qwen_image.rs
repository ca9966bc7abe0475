//! Qwen-Image's transformer (Wu et al., 2025): joint blocks only, with the picture centred on the
//! origin and the text running along the diagonal beyond its corner.

use candle_core::Result;
use rollflow_kernels::Tensor;
use serde::Deserialize;

use super::joint::{Block, Mlp, Shape};
use super::patches::{self, Order};
use super::steering::{EPS, Embedder, Modulations, Steering, TIME_FEATURES, for_moments};
use super::{
    Conditions, Denoiser, PreparedPrompt, Sample, TimestepCondition, Tokens, check_axes,
    text_bucket,
};
use crate::checkpoint::{self, Class, MAX_FEATURES, MAX_LAYERS, check_sizes};
use crate::error::require;
use crate::layers::{ForwardContext, Linear, Norm, Rotary, sinusoids};
use crate::weights::Scope;

pub const CLASS: Class = Class {
    name: "QwenImageTransformer2DModel",
    base: Some(&Class::DIFFUSERS_MODEL),
    shapes: r#"{
        "in_channels": 64, "out_channels": 16, "num_layers": 60, "attention_head_dim": 128,
        "num_attention_heads": 24, "joint_attention_dim": 3584
    }"#,
    settings: r#"{"patch_size": 2, "axes_dims_rope": [16, 56, 56]}"#,
    only: r#"{
        "patch_size": 2, "guidance_embeds": false, "zero_cond_t": false,
        "use_additional_t_cond": false, "use_layer3d_rope": false
    }"#,
    ..Class::EMPTY
};

#[derive(Clone, Deserialize)]
pub struct Config {
    pub out_channels: usize,
    pub patch_size: usize,
    pub num_layers: usize,
    pub joint_attention_dim: usize,
    in_channels: usize,
    attention_head_dim: usize,
    pub num_attention_heads: usize,
    axes_dims_rope: [usize; 3],
}

impl Config {
    pub fn hidden_size(&self) -> usize {
        self.num_attention_heads * self.attention_head_dim
    }
}

impl checkpoint::Config for Config {
    fn check(&self) -> crate::Result<()> {
        let counts = [
            ("out_channels", self.out_channels),
            ("num_layers", self.num_layers),
            ("attention_head_dim", self.attention_head_dim),
            ("num_attention_heads", self.num_attention_heads),
        ];
        check_sizes(MAX_LAYERS, &counts)?;
        check_sizes(MAX_FEATURES, &[("joint_attention_dim", self.joint_attention_dim)])?;
        require!(
            self.in_channels == self.out_channels * self.patch_size.pow(2),
            "in_channels must be a patch of out_channels"
        );
        check_axes(&self.axes_dims_rope, self.attention_head_dim)
    }
}

pub struct QwenImage {
    patch: usize,
    patches: Linear,
    rotary: Rotary,
    time: Embedder,
    text_norm: Norm,
    text: Linear,
    blocks: Vec<Block>,
    modulations: Modulations,
    head_steering: Steering,
    head: Linear,
}

impl QwenImage {
    pub fn new(scope: &Scope, config: &Config) -> Self {
        let (heads, head_width, width) =
            (config.num_attention_heads, config.attention_head_dim, config.hidden_size());
        let shape = Shape { heads, head_width, has_bias: true, has_qk_norm: true };
        let mut modulations = Modulations::new(width, true);
        let block = |index| {
            let scope = scope.at("transformer_blocks").at(index);
            let [image, text] =
                [("img_mod.1", "img_mlp"), ("txt_mod.1", "txt_mlp")].map(|(steering, mlp)| {
                    (
                        modulations.gated(scope.at(steering), 2),
                        Mlp::gelu(&scope.at(mlp), width, 4 * width),
                    )
                });
            let mut block = Block::new(&scope, shape, image, (text.0, Some(text.1)));
            // The last block has weights for its text too, but nothing reads what they give.
            block.text_out_and_mlp.take_if(|_| index + 1 == config.num_layers);
            block
        };
        Self {
            patch: config.patch_size,
            patches: Linear::new(scope.at("img_in"), config.in_channels, width),
            rotary: Rotary::in_single_precision(&config.axes_dims_rope, 10_000.0),
            time: Embedder::new(
                &scope.at("time_text_embed.timestep_embedder"),
                TIME_FEATURES,
                width,
            ),
            text_norm: Norm::rms(scope.at("txt_norm"), config.joint_attention_dim, EPS),
            text: Linear::new(scope.at("txt_in"), config.joint_attention_dim, width),
            blocks: (0..config.num_layers).map(block).collect(),
            head_steering: modulations.closing(scope.at("norm_out.linear")),
            modulations,
            head: Linear::new(scope.at("proj_out"), width, config.in_channels),
        }
    }
}

impl Denoiser for QwenImage {
    /// Masked rows are left out here. Copies of the last row fill a bucket, and no token sees them.
    fn prepare(
        &self,
        ctx: ForwardContext,
        conditions: &Conditions,
        _: &[Tensor],
        latent_shape: &[usize],
    ) -> Result<PreparedPrompt> {
        let mask = conditions["mask"].to_vec1::<f32>()?;
        let mut kept: Vec<u32> =
            (0..).zip(mask).filter(|(_, flag)| *flag != 0.0).map(|(row, _)| row).collect();
        let (bucket, tokens) = (text_bucket(ctx), kept.len());
        kept.resize(tokens.next_multiple_of(bucket), kept.last().copied().unwrap_or(0));
        let padding = Tensor::from_vec(vec![(kept.len() - tokens) as u32], (1, 1))?;
        let text =
            self.text_norm.forward(ctx, &ctx.kernels.gather(&conditions["embeds"], &kept)?)?;

        let (down, across) = patches::grid(latent_shape, self.patch);
        let [top, left] = [down, across].map(|length| length.div_ceil(2) as isize);
        let image = patches::places((down, across)).map(|(y, x)| [0, y - top, x - left]);
        let corner = (down.max(across) / 2) as isize;
        Ok(PreparedPrompt {
            text_turns: Some(
                self.rotary.turns(ctx, kept.iter().map(|&row| [corner + row as isize; 3]))?,
            ),
            image_turns: Some(self.rotary.turns(ctx, image)?),
            text_padding: (bucket > 1)
                .then(|| ctx.kernels.upload_unrounded(&padding))
                .transpose()?,
            ..PreparedPrompt::new(self.text.forward(ctx, &text)?)
        })
    }

    fn timestep_features(&self, timestep: f32, _: Option<f32>) -> Result<Tensor> {
        sinusoids(timestep / 1000.0, 1000.0, TIME_FEATURES)
    }

    fn modulation(
        &self,
        ctx: ForwardContext,
        moments: &[TimestepCondition],
    ) -> Result<Vec<Tensor>> {
        for_moments(ctx, moments, |ctx, moment| {
            self.modulations.forward(ctx, &self.time.forward(ctx, moment.time)?, None)
        })
    }

    fn embed(&self, ctx: ForwardContext, batch: &[Sample]) -> Result<Tokens> {
        let parts = batch.iter().map(|sample| patches::cut(ctx, sample.latent, self.patch));
        Tokens::of_images(ctx, batch, &parts.collect::<Result<Vec<_>>>()?)?
            .through(ctx, &self.patches)
    }

    fn blocks(
        &self,
        ctx: ForwardContext,
        batch: &[Sample],
        image: &mut Tokens,
        _: &[usize],
    ) -> Result<()> {
        let mut text = image.prompts(ctx, batch)?;
        self.blocks.iter().try_for_each(|block| block.forward(ctx, image, &mut text))
    }

    fn head(&self, ctx: ForwardContext, batch: &[Sample], image: &Tokens) -> Result<Vec<Tensor>> {
        let rows = self.head.forward(image.ctx(ctx), &self.head_steering.norm(ctx, image)?)?;
        patches::join(ctx, &rows, batch, image, self.patch, Order::ChannelsFirst)
    }

    fn teacache_input(&self, ctx: ForwardContext, sample: Sample) -> Result<Tensor> {
        self.blocks[0].image_steering[0].norm(ctx, &self.embed(ctx, &[sample])?)
    }
}
