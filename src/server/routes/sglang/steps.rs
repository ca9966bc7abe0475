//! SGLang numbers only the steps that run, and may stop early. The engine numbers the whole schedule.

use crate::error::{Result, require_field};
use crate::request::{Keep, RequestFields, SdeSteps};
use crate::samplers::rules::Rule;

/// SGLang's default.
const DEFAULT_NOISE_LEVEL: f64 = 0.7;

/// Renumbers the request's steps, and ends its schedule after `stop`. `whole` is the request as it
/// is checked without a stop.
pub fn renumber(
    request: &mut RequestFields,
    whole: &RequestFields,
    stop: Option<usize>,
) -> Result<()> {
    let first = whole.first_step();
    let count = whole.steps.unwrap_or(0) - first;
    let last = stop.unwrap_or(count - 1);
    require_field!(
        "rollout_stop_step_index",
        last < count,
        "is {last}, but the {count} steps are numbered from 0"
    );
    // Indices that the stop cuts off are dropped. Those that never existed are refused later.
    let shift = |indices: &mut Vec<usize>, cut_off: std::ops::Range<usize>| {
        indices.retain(|index| !cut_off.contains(index));
        indices.iter_mut().for_each(|index| *index = index.saturating_add(first));
    };
    if let Some(SdeSteps::Shared(steps)) = request.sde.as_mut().and_then(|sde| sde.steps.as_mut()) {
        shift(steps, last + 1..count);
    }
    if let Some(Keep::Positions(positions)) = &mut request.keep {
        shift(positions, last + 2..count + 1);
    }
    if last + 1 < count {
        cut(request, whole, first + last + 1);
    }
    Ok(())
}

/// Keeps the first `steps` of the schedule, the last of which then ends at sigma 0.
fn cut(request: &mut RequestFields, whole: &RequestFields, steps: usize) {
    let sigmas = whole.sigmas.as_deref().unwrap_or_default();
    request.sigmas = Some([&sigmas[..steps], &[0.0]].concat());
    request.timesteps = whole.timesteps.as_ref().map(|timesteps| timesteps[..steps].to_vec());
    request.steps = Some(steps);
    request.shift = None;
    if whole.strength.is_some_and(|strength| strength < 1.0) {
        // A share of the steps, so it must change to leave out as many as before.
        request.strength = Some(1.0 - (whole.first_step() as f64 + 0.5) / steps as f64);
    }
    // At sigma 1 the flow rule divides by the root of 1 minus the second sigma. SGLang takes that
    // from the uncut schedule, and a single step no longer has it.
    if let Some(sde) = request.sde.as_mut().filter(|sde| steps == 1 && sde.rule == Some(Rule::Flow))
    {
        let level = sde.noise_level.unwrap_or(DEFAULT_NOISE_LEVEL);
        sde.noise_level = Some(level / (1.0 - f64::from(sigmas[1])).sqrt());
    }
}
