//! What a request records beside its log-probabilities.

use candle_core::DType;

use super::draft::Draft;
use crate::error::{Result, require, require_field};
use crate::request::fields::{Every, Keep, Output, PixelType};
use crate::request::steps::sorted_set;
use crate::weights::Precision;

pub struct Outputs {
    pub pixels: bool,
    pub conditions: bool,
    pub means: bool,
    pub debug_tensors: bool,
    /// Latents are rounded to this after every step.
    pub latent_dtype: DType,
    /// The positions of the latents that are kept, in order.
    pub positions: Vec<usize>,
    /// The steps whose velocities are kept, in order.
    pub velocity_steps: Vec<usize>,
}

impl Outputs {
    pub(super) fn check(draft: &mut Draft, debug_tensors: bool) -> Result<Self> {
        let Draft { fields, pipeline, .. } = draft;
        fields.pixel_dtype.get_or_insert(PixelType::U8);
        let all = [Output::Pixels, Output::Conditions, Output::Means, Output::Velocities];
        let [pixels, conditions, means, velocities] = all.map(|output| fields.wants(output));
        fields.outputs = Some(all.into_iter().filter(|&output| fields.wants(output)).collect());
        require!(
            field = "outputs",
            fields.sde.is_some() || !means,
            "means are those of stochastic steps, so they need `sde`"
        );
        let first = fields.first_step();
        let steps = fields.steps.unwrap_or(0);
        let windows = fields.per_prompt_windows().into_iter().flatten().flatten();
        let window_ends = sorted_set(windows.flat_map(|&step| [step, step + 1]));
        if let Keep::Positions(positions) = fields.keep.get_or_insert(Keep::Every(Every::All)) {
            let last = positions.iter().max().unwrap_or(&0);
            require_field!(
                "keep",
                *last <= steps,
                "has {last}, but {steps} steps have positions 0 to {steps}"
            );
            require_field!(
                "keep",
                positions.iter().all(|&position| position >= first),
                "has a position before {first}, where this strength starts"
            );
            // Every sample has the same positions, and keeps them in a slice that lacks some windows.
            if !window_ends.is_empty() {
                *positions = sorted_set(positions.iter().copied().chain(window_ends));
            }
        }
        if pixels {
            pipeline.vae()?;
        }
        let latent_dtype = fields.latent_dtype.get_or_insert(Precision::F32).dtype();
        let positions = fields.positions();
        let velocity_steps = fields.velocity_steps();
        require!(
            field = "outputs",
            !velocities || !velocity_steps.is_empty(),
            "velocities are those of steps with both ends in `keep`, and there is no such step"
        );
        Ok(Self {
            pixels,
            conditions,
            means,
            debug_tensors,
            latent_dtype,
            positions,
            velocity_steps,
        })
    }
}
