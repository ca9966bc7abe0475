//! The causal VAE's `config.json`.

use serde::{Deserialize, Deserializer};

use super::blocks::Filters;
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

pub const QWEN_IMAGE_21: Class = Class {
    name: "AutoencoderKLQwenImage21",
    base: Some(&COMMON),
    shapes: r#"{
        "decoder_base_dim": 144, "z_dim": 64, "dim_mult": [1, 2, 4, 8, 8], "is_residual": true,
        "temperal_downsample": [false, true, true, true]
    }"#,
    settings: r#"{
        "latents_mean": [
            0.5126, 0.7721, -0.0631, 1.3506, -0.7855, -2.1025, -0.3458, 1.3722, 1.8873, -1.7177,
            -0.651, 0.2732, 0.7562, -0.6163, -1.0277, 3.8363, 2.021, 0.0472, 0.932, 2.0087, 2.4954,
            -0.1391, -1.4249, 1.8464, -0.5236, 1.2826, 3.7046, -1.3035, 2.7286, -1.4518, -1.9036,
            -1.9955, -0.0342, -1.0265, -0.7636, 3.0555, 0.0746, -3.0751, -0.1076, 1.7376, -1.0914,
            -1.9435, -0.2784, -1.368, 0.4809, -0.4433, 0.3764, 0.5729, -2.0595, 1.096, -1.326,
            -2.0211, -5.0179, 0.5275, 4.0162, 1.8505, 0.3026, 1.9373, 1.4937, 0.2632, 0.5547,
            -1.7121, -0.1562, 0.0304
        ],
        "latents_std": [
            3.2001, 3.2936, 3.4321, 3.0091, 3.1061, 4.0379, 4.0705, 3.791, 3.0785, 3.65, 3.9308,
            3.0904, 2.8778, 3.7675, 3.732, 5.0756, 3.2864, 4.0397, 3.1317, 4.0443, 2.9249, 3.9454,
            3.0988, 4.2489, 3.4896, 3.8513, 3.9323, 3.4719, 3.7498, 4.283, 3.5694, 4.2467, 3.9037,
            3.2947, 5.077, 3.5075, 3.27, 3.4767, 2.8063, 5.1125, 3.5327, 4.7833, 3.1286, 4.1819,
            3.8527, 3.8312, 3.5605, 4.3875, 3.9624, 4.0168, 3.5643, 4.055, 5.5614, 4.2963, 4.408,
            3.4959, 3.8747, 3.7608, 3.5735, 3.149, 3.7662, 3.6746, 3.4563, 3.8161
        ]
    }"#,
    only: r#"{"in_channels": 4, "out_channels": 4, "patch_size": null}"#,
    ..Class::EMPTY
};

#[derive(Clone, Deserialize)]
pub struct Config {
    #[serde(rename = "_class_name")]
    class: String,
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

    /// Qwen-Image-2.1's takes and gives RGBA.
    pub fn pixel_channels(&self) -> usize {
        if self.class == QWEN_IMAGE_21.name { 4 } else { 3 }
    }

    pub(super) fn filters(&self) -> Filters {
        if self.class == QWEN_IMAGE_21.name { Filters::Planar } else { Filters::Causal }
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
        // The last block's shortcut has no cell of pixels to make more channels from.
        let widens_last = matches!(self.dim_mult[..], [.., before, last] if last > before);
        require!(
            !(self.is_residual && widens_last),
            "with is_residual, dim_mult must end with two equal values"
        );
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
