//! A server's limits on the size of a diffusion request.

use super::draft::Draft;
use crate::error::Result;
use crate::memory::{Limits, within_limit};
use crate::request::tensor_names::IMAGES;

/// This comes first, so that nothing is built for a request that is too large.
pub fn check(draft: &Draft, output_pixels: usize, limits: Limits) -> Result<()> {
    let Draft { fields, tensors, pipeline, .. } = draft;
    let frames = fields.frames.unwrap_or(pipeline.defaults.frames);
    let steps = fields.asked_steps().unwrap_or(pipeline.defaults.steps);
    let samples = fields.num_prompts(tensors).saturating_mul(fields.group_size());
    let check = |field: &str, what: &str, amount: usize, option: &str, limit: usize| {
        within_limit(what, amount as f64, option, limit as f64)
            .map_err(|error| error.for_field(field))
    };
    let texts = [
        ("prompts", fields.prompts.as_deref().unwrap_or_default()),
        ("negative_prompts", fields.negative_prompts.as_deref().unwrap_or_default()),
        ("id", fields.id.as_slice()),
    ];
    for (field, texts) in texts {
        let longest = texts.iter().map(String::len).max().unwrap_or(0);
        let what = "bytes in one prompt or id";
        check(field, what, longest, "max_prompt_bytes", limits.prompt_bytes)?;
    }
    check("width", "pixels in a frame", output_pixels, "max_pixels", limits.pixels)?;
    for name in IMAGES.map(|names| names.pixels) {
        let Some(size) = tensors.get(name).and_then(|image| image.shape().get(1..3)) else {
            continue;
        };
        let resolution = fields.reference_resolution.or(pipeline.defaults.reference_resolution);
        let resized = resolution.unwrap_or(0).saturating_pow(2);
        for (field, what, pixels) in [
            (name, "pixels in an image", size[0].saturating_mul(size[1])),
            ("reference_resolution", "pixels in a resized reference", resized),
        ] {
            check(field, what, pixels, "max_pixels", limits.pixels)?;
        }
    }
    check("frames", "frames", frames, "max_frames", limits.frames)?;
    check("steps", "steps", steps, "max_steps", limits.steps)?;
    check("samples_per_prompt", "samples", samples, "max_rows", limits.rows)
}
