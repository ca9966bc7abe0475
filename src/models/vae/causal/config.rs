//! The causal VAE's `config.json`.

use serde::{Deserialize, Deserializer};

use crate::checkpoint::{self, Class, MAX_FEATURES, MAX_LAYERS, check_sizes};
use crate::error::require;

const COMMON: Class = Class {
    base: Some(&Class::DIFFUSERS_MODEL),
    shapes: r#"{
        "base_dim": 96, "z_dim": 16, "dim_mult": [1, 2, 4, 4], "num_res_blocks": 2,
        "temperal_downsample": [false, true, true]
    }"#,
    settings: r#"{
        "latents_mean": [
            -0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508,
            0.4134, -0.0715, 0.5517, -0.3632, -0.1922, -0.9497, 0.2503, -0.2921
        ],
        "latents_std": [
            2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743,
            3.2687, 2.1526, 2.8652, 1.5579, 1.6382, 1.1253, 2.8251, 1.916
        ]
    }"#,
    only: r#"{"attn_scales": []}"#,
    ..Class::EMPTY
};

pub const QWEN_IMAGE: Class = Class {
    name: "AutoencoderKLQwenImage",
    base: Some(&COMMON),
    only: r#"{"input_channels": 3}"#,
    ..Class::EMPTY
};

pub const WAN: Class = Class {
    name: "AutoencoderKLWan",
    base: Some(&COMMON),
    shapes: r#"{"decoder_base_dim": null, "is_residual": false, "patch_size": null}"#,
    settings: r#"{
        "in_channels": 3, "out_channels": 3, "scale_factor_spatial": 8, "scale_factor_temporal": 4
    }"#,
    ..Class::EMPTY
};

#[derive(Clone, Deserialize)]
pub struct Config {
    pub z_dim: usize,
    pub(super) base_dim: usize,
    decoder_base_dim: Option<usize>,
    pub(super) dim_mult: Vec<usize>,
    pub(super) num_res_blocks: usize,
    /// So spelled in the published files.
    pub(super) temperal_downsample: Vec<bool>,
    pub(super) latents_mean: Vec<f32>,
    pub(super) latents_std: Vec<f32>,
    /// WAN 2.2's: each block also has a shortcut without weights.
    #[serde(default)]
    pub(super) is_residual: bool,
    patch_size: Option<usize>,
    /// WAN's config has these four keys, which must agree with what the other keys imply.
    #[serde(default, deserialize_with = "not_null")]
    in_channels: Option<usize>,
    #[serde(default, deserialize_with = "not_null")]
    out_channels: Option<usize>,
    #[serde(default, deserialize_with = "not_null")]
    scale_factor_spatial: Option<usize>,
    #[serde(default, deserialize_with = "not_null")]
    scale_factor_temporal: Option<usize>,
}

fn not_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<usize>, D::Error> {
    usize::deserialize(deserializer).map(Some)
}

impl Config {
    /// Pixels along the side of one latent position.
    pub fn scale_factor_spatial(&self) -> usize {
        self.patch() << (self.dim_mult.len() - 1)
    }

    /// Frames in each latent frame but the first, which has one.
    pub fn scale_factor_temporal(&self) -> usize {
        1 << self.temperal_downsample.iter().filter(|&&halves| halves).count()
    }

    pub(super) fn patch(&self) -> usize {
        self.patch_size.unwrap_or(1)
    }

    pub(super) fn decoder_base(&self) -> usize {
        self.decoder_base_dim.unwrap_or(self.base_dim)
    }
}

impl checkpoint::Config for Config {
    fn check(&self) -> crate::Result<()> {
        check_sizes(8, &[("the length of dim_mult", self.dim_mult.len())])?;
        check_sizes(8, &[("patch_size", self.patch())])?;
        check_fields!(self, MAX_LAYERS: z_dim, num_res_blocks);
        check_fields!(self, MAX_FEATURES: base_dim);
        check_sizes(MAX_FEATURES, &[("decoder_base_dim", self.decoder_base())])?;
        self.dim_mult
            .iter()
            .try_for_each(|&mult| check_sizes(MAX_LAYERS, &[("dim_mult", mult)]))?;
        let doubles_or_stays = |pair: &[usize]| pair[1] == pair[0] || pair[1] == 2 * pair[0];
        let mults = [&[1], self.dim_mult.as_slice()].concat();
        let is_valid = mults.windows(2).all(doubles_or_stays) && self.dim_mult[0] == 1;
        require!(is_valid, "dim_mult must start at 1, and then double or stay");
        let is_even = self.decoder_base().is_multiple_of(2);
        require!(is_even, "decoder_base_dim, or else base_dim, must be even");
        let has_one_fewer = self.temperal_downsample.len() + 1 == self.dim_mult.len();
        require!(has_one_fewer, "temperal_downsample must be one shorter than dim_mult");
        let patch_channels = 3 * self.patch().pow(2);
        let spatial = self.scale_factor_spatial();
        let temporal = self.scale_factor_temporal();
        for (key, given, implied, source) in [
            ("in_channels", self.in_channels, patch_channels, "patch_size"),
            ("out_channels", self.out_channels, patch_channels, "patch_size"),
            ("scale_factor_spatial", self.scale_factor_spatial, spatial, "dim_mult and patch_size"),
            ("scale_factor_temporal", self.scale_factor_temporal, temporal, "temperal_downsample"),
        ] {
            let agrees = given.is_none_or(|given| given == implied);
            require!(agrees, "{key} must be {implied}, by {source}");
        }
        let are_whole =
            self.latents_mean.len() == self.z_dim && self.latents_std.len() == self.z_dim;
        require!(
            are_whole && self.latents_std.iter().all(|&std| std > 0.0),
            "latents_mean and latents_std must have z_dim values, the latter above 0"
        );
        Ok(())
    }
}
