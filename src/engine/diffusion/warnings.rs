//! What is allowed in a request but is probably not what its sender meant.

use super::inputs::classes;
use super::recipe::Recipe;
use crate::rollout::Arrays;
use crate::rollout::request::Side;
use crate::samplers::noise::row_seed;
use crate::samplers::schedule::TIMESTEP_SCALE;

/// Further than any rounding moves a timestep from its sigma.
const TIMESTEP_SLACK: f32 = 10.0;

/// `given` are the request's tensors, and `made` the result's.
pub fn collect(recipe: &Recipe, given: &Arrays, made: &Arrays) -> Vec<String> {
    let request = &recipe.request;
    let has_negatives = Side::Negative.is_given(given)
        || request.negative_prompts.iter().flatten().any(|text| !text.trim().is_empty());
    let mut seeds = request.seeds.iter().flatten().enumerate();
    let mut steps = recipe.timesteps.iter().zip(&recipe.sigmas);
    let doubts = [
        (
            has_negatives && request.branches() == 1,
            "the negative prompts have no effect unless cfg_scale is above 1",
        ),
        (
            recipe.skip_guidance.as_ref().is_some_and(|skip| skip.steps.is_empty()),
            "skip_layer_guidance has no effect: no step lies between start and stop",
        ),
        (
            request.seed.is_some_and(|seed| seeds.any(|(row, &own)| own != row_seed(seed, row))),
            "seed has no effect, because seeds are given",
        ),
        (
            steps.any(|(timestep, sigma)| {
                (timestep - sigma * TIMESTEP_SCALE).abs() > TIMESTEP_SLACK
            }),
            "timesteps are far from 1000 times their sigmas",
        ),
        (
            recipe.starts_from_picture
                && recipe.picture_tokens == 0
                && recipe.sigmas[request.first_step()] == 1.0,
            "the image has no effect, because no step is left out; lower the strength",
        ),
        (
            request.boundary_ratio.is_some()
                && recipe.turns.iter().all(|turn| turn.expert == recipe.turns[0].expert),
            "every step lies on one side of boundary_ratio, so the other expert's guidance and adapters have no effect",
        ),
        (
            request.teacache.is_some_and(|threshold| threshold > 0.0)
                && made.get("skipped").is_some_and(|skipped| {
                    (0..recipe.rows).any(|row| !skipped.at(&[row]).bytes.contains(&1))
                }),
            "teacache skipped no step of some samples; it needs more steps or a higher threshold",
        ),
        (
            has_clones(recipe, made),
            "some siblings had the same noise throughout, and are identical",
        ),
    ];
    doubts
        .into_iter()
        .filter(|(applies, _)| *applies)
        .map(|(_, warning)| warning.to_owned())
        .collect()
}

/// Identical siblings have no advantage over each other, which cancels a trainer's gradient.
fn has_clones(recipe: &Recipe, made: &Arrays) -> bool {
    let latents = &made["latents"];
    let ending =
        |row| (row / recipe.request.group_size(), latents.at(&[row, latents.shape()[1] - 1]));
    classes(0..recipe.rows, ending).len() < recipe.rows
}
