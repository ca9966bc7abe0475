//! The `vision_config` of Qwen2.5-VL and Qwen3-VL.

use serde::Deserialize;

use crate::checkpoint::{self, Class, MAX_FEATURES, MAX_LAYERS};
use crate::error::require;
use crate::models::text::activation::HiddenAct;

const COMMON: Class = Class {
    shapes: r#"{
        "num_heads": 16, "spatial_merge_size": 2, "temporal_patch_size": 2, "out_hidden_size": 3584
    }"#,
    settings: r#"{"rope_parameters": null}"#,
    only: r#"{"in_channels": 3}"#,
    aliases: &[("num_attention_heads", "num_heads"), ("num_hidden_layers", "depth")],
    nested_in: Some("vision_config"),
    ..Class::EMPTY
};

pub const QWEN2_5: Class = Class {
    name: "Qwen2_5_VLVisionConfig",
    base: Some(&COMMON),
    shapes: r#"{"depth": 32, "hidden_size": 3584, "intermediate_size": 3420, "patch_size": 14}"#,
    settings: r#"{"hidden_act": "silu", "window_size": 112, "fullatt_block_indexes": [7, 15, 23, 31]}"#,
    ..COMMON
};

pub const QWEN3: Class = Class {
    name: "Qwen3VLVisionConfig",
    base: Some(&COMMON),
    shapes: r#"{
        "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16,
        "num_position_embeddings": 2304, "deepstack_visual_indexes": [8, 16, 24]
    }"#,
    settings: r#"{"hidden_act": "gelu_pytorch_tanh"}"#,
    ..COMMON
};

#[derive(Clone, Deserialize)]
pub struct Config {
    #[serde(rename = "_class_name")]
    class: String,
    pub patch_size: usize,
    pub spatial_merge_size: usize,
    pub temporal_patch_size: usize,
    pub out_hidden_size: usize,
    pub(super) depth: usize,
    pub(super) hidden_size: usize,
    pub(super) intermediate_size: usize,
    pub(super) num_heads: usize,
    pub(super) hidden_act: HiddenAct,
    rope_parameters: Option<RopeParameters>,
    /// Qwen2.5-VL's two.
    window_size: Option<usize>,
    #[serde(default)]
    pub(super) fullatt_block_indexes: Vec<usize>,
    /// Qwen3-VL's two.
    pub(super) num_position_embeddings: Option<usize>,
    #[serde(default)]
    pub(super) deepstack_visual_indexes: Vec<usize>,
}

#[derive(Clone, Deserialize)]
struct RopeParameters {
    rope_theta: Option<f64>,
    rope_type: Option<String>,
}

impl Config {
    pub(super) fn is_qwen3(&self) -> bool {
        self.class == QWEN3.name
    }

    pub(super) fn head_dim(&self) -> usize {
        self.hidden_size / self.num_heads
    }

    pub(super) fn rope_theta(&self) -> f64 {
        self.rope_parameters.as_ref().and_then(|rope| rope.rope_theta).unwrap_or(10_000.0)
    }

    /// Pixels along the side of an output token.
    pub fn token_side(&self) -> usize {
        self.patch_size * self.spatial_merge_size
    }

    /// Output tokens along the side of an attention window.
    pub(super) fn window_side(&self) -> Option<usize> {
        self.window_size.map(|pixels| pixels / self.token_side())
    }
}

impl checkpoint::Config for Config {
    fn check(&self) -> crate::Result<()> {
        check_fields!(self, MAX_LAYERS: depth, num_heads, patch_size, spatial_merge_size,
            temporal_patch_size);
        check_fields!(self, MAX_FEATURES: hidden_size, intermediate_size, out_hidden_size);
        let is_even = self.hidden_size.is_multiple_of(4 * self.num_heads);
        require!(is_even, "hidden_size / num_heads must be a multiple of 4");
        let rope_type = self.rope_parameters.as_ref().and_then(|rope| rope.rope_type.as_deref());
        require!(
            self.rope_theta() > 1.0 && matches!(rope_type, None | Some("axial" | "default")),
            "rope_parameters must have the rope_type axial, and a rope_theta above 1"
        );
        if self.is_qwen3() {
            let count = self.num_position_embeddings.unwrap_or(0);
            checkpoint::check_sizes(MAX_FEATURES, &[("num_position_embeddings", count)])?;
            let is_rising = self.deepstack_visual_indexes.is_sorted_by(|a, b| a < b);
            require!(is_rising, "deepstack_visual_indexes must rise");
        } else {
            require!(self.window_side() > Some(0), "window_size is less than a token's side");
        }
        Ok(())
    }
}
