//! A decoder's RoPE scaling: linear, dynamic, Llama 3's and YaRN.

use std::f64::consts::TAU;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::error::{Result, from_json, invalid, require};
use crate::layers::Rope;

#[derive(Deserialize)]
struct RopeParameters {
    rope_theta: f64,
    rope_type: Option<String>,
    r#type: Option<String>,
    factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    attention_factor: Option<f64>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    #[serde(default = "yes")]
    truncate: Option<bool>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
    partial_rotary_factor: Option<f64>,
    /// What each frequency is divided by, which is how a GGUF keeps Llama 3's scaling.
    rope_freqs: Option<Vec<f32>>,
}

/// An absent key is on, and `null` is off.
fn yes() -> Option<bool> {
    Some(true)
}

/// Also returns the context length.
pub fn build(
    settings: Map<String, Value>,
    head_dim: usize,
    max_positions: usize,
) -> Result<(Rope, usize)> {
    if let Some((layer_type, _)) = settings.iter().find(|(_, value)| value.is_object()) {
        return Err(invalid!("settings for one type of layer, {layer_type:?}, are not supported"));
    }
    let params: RopeParameters = from_json(settings.into())?;
    let kind = params.rope_type.as_deref().or(params.r#type.as_deref()).unwrap_or("default");
    let original = params.original_max_position_embeddings.unwrap_or(max_positions as f64);
    let factor = match (kind, params.factor) {
        ("default" | "mrope", _) => 1.0,
        (_, Some(factor)) => factor,
        ("yarn", None) => max_positions as f64 / original,
        ("linear" | "dynamic" | "llama3", None) => return Err(invalid!("factor is missing")),
        (_, None) => 1.0,
    };
    let theta = params.rope_theta;
    require!(theta > 1.0 && factor >= 1.0, "rope_theta must be above 1, and its factor at least 1");
    require!(
        original >= 1.0,
        "max_position_embeddings and original_max_position_embeddings must be at least 1"
    );
    let is_full = params.partial_rotary_factor.is_none_or(|factor| factor == 1.0);
    require!(is_full, "partial_rotary_factor is not supported");
    // Rounded where transformers rounds them, which shows at distant positions.
    let inv_freq = (0..head_dim / 2).map(|pair| {
        (libm::pow(theta, f64::from(2.0 * pair as f32 / head_dim as f32)) as f32).recip()
    });
    let ramp = |x: f64, from: f64, to: f64| {
        ((x - from) / if to == from { 1e-3 } else { to - from }).clamp(0.0, 1.0)
    };

    // `interpolation` is how much of the factor applies to a pair, given its index and its frequency.
    let rope = |attention_factor: f64, interpolation: &dyn Fn(f64, f64) -> f64| {
        let scale = |(pair, frequency): (usize, f32)| {
            let share = interpolation(pair as f64, frequency.into()) as f32;
            share * frequency / factor as f32 + (1.0 - share) * frequency
        };
        Rope::from_inv_freq(inv_freq.clone().enumerate().map(scale), attention_factor)
    };
    Ok(match kind {
        // For plain text, multimodal positions are the ordinary ones. So are dynamic ones, within
        // `max_positions`; beyond, a token's keys would depend on how long its sequence becomes.
        "default" | "mrope" | "dynamic" => (rope(1.0, &|_, _| 0.0), max_positions),
        "linear" => (rope(1.0, &|_, _| 1.0), (max_positions as f64 * factor) as usize),
        "divided" => {
            let divisors = params.rope_freqs.unwrap_or_default();
            let fits =
                divisors.len() == head_dim / 2 && divisors.iter().all(|&divisor| divisor > 0.0);
            require!(fits, "rope_freqs must have a positive number for each pair of a head");
            let divided =
                inv_freq.clone().zip(divisors).map(|(frequency, divisor)| frequency / divisor);
            (Rope::from_inv_freq(divided, 1.0), max_positions)
        }
        "llama3" => {
            let low = params.low_freq_factor.unwrap_or(1.0);
            let high = params.high_freq_factor.unwrap_or(4.0);
            let is_ordered = 0.0 < low && low <= high;
            require!(is_ordered, "low_freq_factor must be above 0, and at most high_freq_factor");
            let interpolation =
                |_, frequency: f64| 1.0 - ramp(original * frequency / TAU, low, high);
            (rope(1.0, &interpolation), max_positions)
        }
        "yarn" => {
            // The index of the pair that makes this many rotations over the original context.
            let pair = |rotations: f64| {
                head_dim as f64 * libm::log(original / (rotations * TAU)) / (2.0 * libm::log(theta))
            };
            // transformers takes a zero for an absent value.
            let given = |value: Option<f64>| value.filter(|&value| value != 0.0);
            let betas =
                [given(params.beta_fast).unwrap_or(32.0), given(params.beta_slow).unwrap_or(1.0)];
            let are_positive = betas.iter().all(|&beta| beta > 0.0);
            require!(are_positive, "beta_fast and beta_slow must be above 0");
            let [mut low, mut high] = betas.map(pair);
            if params.truncate == Some(true) {
                (low, high) = (low.floor(), high.ceil());
            }
            let mscale = |weight: f64| 0.1 * weight * libm::log(factor) + 1.0;
            let weights = given(params.mscale).zip(given(params.mscale_all_dim));
            let default = weights.map_or(mscale(1.0), |(one, all)| mscale(one) / mscale(all));
            let attention_factor = params.attention_factor.unwrap_or(default);
            let interpolation = |pair, _| ramp(pair, low.max(0.0), high.min(head_dim as f64 - 1.0));
            let context = max_positions.max((original * factor) as usize);
            (rope(attention_factor, &interpolation), context)
        }
        other => return Err(invalid!("rope_type `{other}` is not supported")),
    })
}
