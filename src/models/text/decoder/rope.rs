//! The ways that a decoder stretches its rotary positions over a longer context.

use std::f64::consts::TAU;

use serde::Deserialize;
use serde_json::Value;

use crate::error::{Result, from_json, invalid, require};
use crate::layers::Rotary;

#[derive(Deserialize)]
struct Settings {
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
    truncate: Option<bool>,
    mscale: Option<f64>,
    partial_rotary_factor: Option<f64>,
}

/// `positions` is the configuration's `max_position_embeddings`. Also returns the context's length.
pub fn build(settings: Value, width: usize, positions: usize) -> Result<(Rotary, usize)> {
    let own: Settings = from_json(settings)?;
    let (theta, factor) = (own.rope_theta, own.factor.unwrap_or(1.0));
    require!(theta > 1.0 && factor >= 1.0, "rope_theta must be above 1, and its factor at least 1");
    require!(
        own.partial_rotary_factor.is_none_or(|own| own == 1.0),
        "partial_rotary_factor is not supported"
    );
    require!(own.mscale.is_none(), "mscale is not supported");
    let original = own.original_max_position_embeddings.unwrap_or(positions as f64);
    // Rounded where transformers rounds them, which shows at distant positions.
    let usual = (0..width / 2)
        .map(|pair| (libm::pow(theta, f64::from(2.0 * pair as f32 / width as f32)) as f32).recip());
    let ramp = |x: f64, from: f64, to: f64| ((x - from) / (to - from).max(1e-3)).clamp(0.0, 1.0);

    // `slowed` is how much of the factor applies to a pair, given its number and its frequency.
    let rotary = |amplitude: f64, slowed: &dyn Fn(f64, f64) -> f64| {
        let scale = |(pair, frequency): (usize, f32)| {
            let share = slowed(pair as f64, frequency.into()) as f32;
            share * frequency / factor as f32 + (1.0 - share) * frequency
        };
        Rotary::of_frequencies(usual.clone().enumerate().map(scale), amplitude)
    };
    Ok(match own.rope_type.or(own.r#type).as_deref().unwrap_or("default") {
        // For plain text, multimodal positions are the ordinary ones. So are dynamic ones, within
        // `positions`; beyond, a token's keys would depend on how long its sequence becomes.
        "default" | "mrope" | "dynamic" => (rotary(1.0, &|_, _| 0.0), positions),
        "linear" => (rotary(1.0, &|_, _| 1.0), (positions as f64 * factor) as usize),
        "llama3" => {
            let (low, high) =
                (own.low_freq_factor.unwrap_or(1.0), own.high_freq_factor.unwrap_or(4.0));
            (
                rotary(1.0, &|_, frequency| 1.0 - ramp(original * frequency / TAU, low, high)),
                positions,
            )
        }
        "yarn" => {
            // The pair that turns this often over the original context.
            let pair = |turns: f64| {
                width as f64 * libm::log(original / (turns * TAU)) / (2.0 * libm::log(theta))
            };
            let (mut low, mut high) =
                (pair(own.beta_fast.unwrap_or(32.0)), pair(own.beta_slow.unwrap_or(1.0)));
            if own.truncate != Some(false) {
                (low, high) = (low.floor(), high.ceil());
            }
            let amplitude = own.attention_factor.unwrap_or(0.1 * libm::log(factor) + 1.0);
            let slowed = |pair, _| ramp(pair, low.max(0.0), high.min(width as f64 - 1.0));
            (rotary(amplitude, &slowed), positions.max((original * factor) as usize))
        }
        other => return Err(invalid!("rope_type `{other}` is not supported")),
    })
}
