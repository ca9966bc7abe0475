//! What a request records beside its log-probabilities.

use candle_core::DType;

use super::draft::Draft;
use crate::error::{Result, require, require_field};
use crate::request::fields::{Every, Keep, Output, PixelType};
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
}

impl Outputs {
    pub(super) fn check(draft: &mut Draft, debug_tensors: bool) -> Result<Self> {
        let Draft { fields, pipeline, .. } = draft;
        fields.pixel_dtype.get_or_insert(PixelType::U8);
        let all = [Output::Pixels, Output::Conditions, Output::Means];
        let [pixels, conditions, means] = all.map(|output| fields.wants(output));
        fields.outputs = Some(all.into_iter().filter(|&output| fields.wants(output)).collect());
        require!(
            field = "outputs",
            fields.sde.is_some() || !means,
            "means are those of stochastic steps, so they need `sde`"
        );
        let first = fields.first_step();
        let steps = fields.steps.unwrap_or(0);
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
        }
        if pixels {
            pipeline.vae()?;
        }
        let latent_dtype = fields.latent_dtype.get_or_insert(Precision::F32).dtype();
        let positions = fields.positions();
        Ok(Self { pixels, conditions, means, debug_tensors, latent_dtype, positions })
    }
}
