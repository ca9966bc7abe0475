//! The ways that a decoder stretches its rotary positions over a longer context.

use std::f64::consts::TAU;

use serde::Deserialize;
use serde_json::{Map, Value};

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
    #[serde(default = "yes")]
    truncate: Option<bool>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
    partial_rotary_factor: Option<f64>,
}

/// An absent key is on, and `null` is off.
fn yes() -> Option<bool> {
    Some(true)
}

/// `positions` is the configuration's `max_position_embeddings`. Also returns the context's length.
pub fn build(
    settings: Map<String, Value>,
    width: usize,
    positions: usize,
) -> Result<(Rotary, usize)> {
    if let Some((layer_type, _)) = settings.iter().find(|(_, value)| value.is_object()) {
        return Err(invalid!("settings for one type of layer, {layer_type:?}, are not supported"));
    }
    let own: Settings = from_json(settings.into())?;
    let kind = own.rope_type.as_deref().or(own.r#type.as_deref()).unwrap_or("default");
    let original = own.original_max_position_embeddings.unwrap_or(positions as f64);
    let factor = match (kind, own.factor) {
        ("default" | "mrope", _) => 1.0,
        (_, Some(factor)) => factor,
        ("yarn", None) => positions as f64 / original,
        ("linear" | "dynamic" | "llama3", None) => return Err(invalid!("factor is missing")),
        (_, None) => 1.0,
    };
    let theta = own.rope_theta;
    require!(theta > 1.0 && factor >= 1.0, "rope_theta must be above 1, and its factor at least 1");
    require!(
        original >= 1.0,
        "max_position_embeddings and original_max_position_embeddings must be at least 1"
    );
    require!(
        own.partial_rotary_factor.is_none_or(|own| own == 1.0),
        "partial_rotary_factor is not supported"
    );
    // Rounded where transformers rounds them, which shows at distant positions.
    let usual = (0..width / 2)
        .map(|pair| (libm::pow(theta, f64::from(2.0 * pair as f32 / width as f32)) as f32).recip());
    let ramp = |x: f64, from: f64, to: f64| {
        ((x - from) / if to == from { 1e-3 } else { to - from }).clamp(0.0, 1.0)
    };

    // `slowed` is how much of the factor applies to a pair, given its number and its frequency.
    let rotary = |amplitude: f64, slowed: &dyn Fn(f64, f64) -> f64| {
        let scale = |(pair, frequency): (usize, f32)| {
            let share = slowed(pair as f64, frequency.into()) as f32;
            share * frequency / factor as f32 + (1.0 - share) * frequency
        };
        Rotary::of_frequencies(usual.clone().enumerate().map(scale), amplitude)
    };
    Ok(match kind {
        // For plain text, multimodal positions are the ordinary ones. So are dynamic ones, within
        // `positions`; beyond, a token's keys would depend on how long its sequence becomes.
        "default" | "mrope" | "dynamic" => (rotary(1.0, &|_, _| 0.0), positions),
        "linear" => (rotary(1.0, &|_, _| 1.0), (positions as f64 * factor) as usize),
        "llama3" => {
            let (low, high) =
                (own.low_freq_factor.unwrap_or(1.0), own.high_freq_factor.unwrap_or(4.0));
            require!(
                0.0 < low && low <= high,
                "low_freq_factor must be above 0, and at most high_freq_factor"
            );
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
            // transformers takes a zero for an absent value.
            let given = |value: Option<f64>| value.filter(|&value| value != 0.0);
            let turns = [given(own.beta_fast).unwrap_or(32.0), given(own.beta_slow).unwrap_or(1.0)];
            require!(
                turns.iter().all(|&turns| turns > 0.0),
                "beta_fast and beta_slow must be above 0"
            );
            let [mut low, mut high] = turns.map(pair);
            if own.truncate == Some(true) {
                (low, high) = (low.floor(), high.ceil());
            }
            let growth = |weight: f64| 0.1 * weight * libm::log(factor) + 1.0;
            let weights = given(own.mscale).zip(given(own.mscale_all_dim));
            let usual = weights.map_or(growth(1.0), |(rotary, all)| growth(rotary) / growth(all));
            let amplitude = own.attention_factor.unwrap_or(usual);
            let slowed = |pair, _| ramp(pair, low.max(0.0), high.min(width as f64 - 1.0));
            (rotary(amplitude, &slowed), positions.max((original * factor) as usize))
        }
        other => return Err(invalid!("rope_type `{other}` is not supported")),
    })
}
