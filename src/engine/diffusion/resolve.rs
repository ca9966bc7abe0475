//! Checking a request's settings and filling in their defaults.
//!
//! Each function settles one group of fields in place and returns what the loop needs of them.

use super::recipe::SkipGuidance;
use crate::error::{Result, require};
use crate::pipelines::Pipeline;
use crate::rollout::Arrays;
use crate::rollout::request::{
    Every, Fields, Keep, Output, PICTURES, PixelType, Rng, Rule, Side, Solver,
};
use crate::samplers::noise::{self, SEED_LIMIT};
use crate::samplers::rules::{self, Transition};
use crate::samplers::schedule::{self, Schedule, TIMESTEP_SCALE};
use crate::weights::Precision;

const MOST_STEPS: usize = 10_000;

/// UniPC needs a finite ratio of signal to noise.
const BELOW_ONE: f64 = 1.0 - 1e-6;

/// The width and height: the request's, or else its picture's, or else the model's.
pub fn sides(request: &Fields, pipeline: &Pipeline, tensors: &Arrays) -> (usize, usize) {
    let picture =
        tensors.get(PICTURES[0][0]).map(|own| own.shape()).filter(|shape| shape.len() == 4);
    let (width, height) = picture
        .map_or((pipeline.defaults.width, pipeline.defaults.height), |shape| (shape[2], shape[1]));
    (request.width.unwrap_or(width), request.height.unwrap_or(height))
}

/// Returns the shapes of one sample's latent and pixels.
pub fn size(
    request: &mut Fields,
    pipeline: &Pipeline,
    tensors: &Arrays,
) -> Result<(Vec<usize>, Vec<usize>)> {
    request.check_kind(false)?;
    let (defaults, (width, height)) = (pipeline.defaults, sides(request, pipeline, tensors));
    (request.width, request.height) = (Some(width), Some(height));
    let frames = *request.frames.get_or_insert(defaults.frames);
    let tokens = *request.max_sequence_length.get_or_insert(defaults.max_sequence_length);
    let longest = defaults.sequence_length_limit;
    require!(
        (1..=longest).contains(&tokens),
        "max_sequence_length must be from 1 to {longest}, not {tokens}"
    );
    Ok((pipeline.geometry.latent_shape(width, height, frames)?, vec![frames, height, width, 3]))
}

/// Returns the sigmas and the timesteps.
pub fn schedule(
    request: &mut Fields,
    pipeline: &Pipeline,
    latent_shape: &[usize],
) -> Result<(Vec<f32>, Vec<f32>)> {
    let defaults = pipeline.defaults;
    let usual = if request.sde.is_some() { Solver::Euler } else { pipeline.schedule.solver() };
    let is_unipc = *request.solver.get_or_insert(usual) == Solver::Unipc;
    let lowered = |sigma: f64| if is_unipc { sigma.min(BELOW_ONE) } else { sigma };
    if let Some(first) = request.sigmas.iter_mut().flatten().next().filter(|first| **first == 1.0) {
        *first = lowered(1.0) as f32;
    }
    request.sigmas.as_deref().map_or(Ok(()), schedule::check)?;
    let implied = request.sigmas.as_ref().map(|sigmas| sigmas.len() - 1);
    let steps = *request.steps.get_or_insert(
        implied.or(request.timesteps.as_ref().map(Vec::len)).unwrap_or(defaults.steps),
    );
    require!(
        (1..=MOST_STEPS).contains(&steps),
        "steps must be from 1 to {MOST_STEPS}, not {steps}"
    );
    if let Some(implied) = implied {
        require!(
            implied == steps,
            "{steps} steps need {} sigmas, but the request has {}",
            steps + 1,
            implied + 1
        );
    }

    let schedule = &pipeline.schedule;
    let round = |exact: &[f64]| exact.iter().map(|&sigma| sigma as f32).collect::<Vec<_>>();
    let unrounded = match (&request.sigmas, request.shift) {
        (Some(sigmas), shift) => {
            if let Some(shift) = shift {
                request.shift = shift_beside(sigmas, shift, schedule)?;
            }
            sigmas.iter().copied().map(f64::from).collect()
        }
        (None, given) => {
            let shift =
                given.unwrap_or(schedule.shift(pipeline.geometry.num_tokens(latent_shape), steps));
            require!(shift > 0.0, "shift must be above 0, not {shift}");
            let mut exact = match given {
                Some(_) => schedule.given_sigmas(steps, shift),
                None => schedule.checkpoint_sigmas(steps, shift),
            };
            exact[0] = lowered(exact[0]);
            schedule::check(&round(&exact))
                .map_err(|error| error.within(format!("{steps} steps at shift {shift:?}")))?;
            // A shift is echoed only if sending it again gives these sigmas.
            request.shift = given.or(schedule.is_plain_shift().then_some(shift));
            exact
        }
    };
    let sigmas = request.sigmas.get_or_insert_with(|| round(&unrounded)).clone();
    let timestep = |&sigma: &f64| match is_unipc {
        true => (sigma * f64::from(TIMESTEP_SCALE)).trunc() as f32,
        false => sigma as f32 * TIMESTEP_SCALE,
    };
    let from_sigmas = || unrounded[..steps].iter().map(timestep).collect();
    let timesteps = request.timesteps.get_or_insert_with(from_sigmas).clone();
    require!(
        timesteps.len() == steps,
        "{steps} steps need {steps} timesteps, not {}",
        timesteps.len()
    );
    let in_range = timesteps.iter().all(|timestep| (0.0..=TIMESTEP_SCALE).contains(timestep));
    require!(in_range, "timesteps must lie between 0 and {TIMESTEP_SCALE}");
    Ok((sigmas, timesteps))
}

/// An echoed request has both sigmas and a shift, so they are refused only when they disagree.
/// Returns the shift to echo.
fn shift_beside(sigmas: &[f32], shift: f64, schedule: &Schedule) -> Result<Option<f64>> {
    require!(shift > 0.0, "shift must be above 0, not {shift}");
    let steps = sigmas.len() - 1;
    let agree = |built: Vec<f64>| {
        let is_near = |given: f32, built: f64| (given - built as f32).abs() <= 1e-6;
        let mut pairs = sigmas.iter().zip(built);
        pairs.all(|(&given, built)| is_near(given, built) || is_near(given, built.min(BELOW_ONE)))
    };
    if agree(schedule.given_sigmas(steps, shift)) {
        return Ok(Some(shift));
    }
    // Stored trajectories of Qwen-Image have its shift beside sigmas that were stretched as well.
    require!(
        agree(schedule.checkpoint_sigmas(steps, shift)),
        "sigmas are used as given and do not follow from shift {shift:?}; leave one of them out"
    );
    Ok(None)
}

pub fn transitions(request: &mut Fields, sigmas: &[f32]) -> Result<Vec<Transition>> {
    let (first, count) = (request.first_step(), sigmas.len() - 1);
    let solver = request.solver.unwrap_or(Solver::Euler);
    let deterministic = match solver {
        Solver::Euler => rules::euler,
        Solver::Dpm2 => rules::dpm2,
        Solver::Unipc => rules::unipc,
    };
    let mut transitions = vec![Transition::default(); first];
    transitions.extend((0..count - first).map(|step| deterministic(&sigmas[first..], step)));
    let Some(sde) = &mut request.sde else { return Ok(transitions) };

    let rule = *sde.rule.get_or_insert(Rule::Flow);
    let level = *sde.noise_level.get_or_insert(0.7);
    let constants = *sde.constants.get_or_insert(rule != Rule::Cps);
    let steps = sde.steps.get_or_insert_with(|| (first..count).collect());
    require!(
        steps.is_empty() || solver == Solver::Euler,
        "a rollout with stochastic steps needs the euler solver"
    );
    require!(level >= 0.0 && level.is_finite(), "sde.noise_level must be 0 or more, not {level}");
    require!(
        rule != Rule::Cps || level <= 1.0,
        "sde.noise_level must be at most 1 for cps, not {level}"
    );
    // `step_seeds` and `step_noise` have a column for each step, so reordering would misalign them.
    require!(
        steps.is_sorted_by(|a, b| a < b),
        "sde.steps must rise without repeats, unlike {steps:?}"
    );
    for &step in steps.iter() {
        require!(step < count, "sde.steps has {step}, but the {count} steps are numbered from 0");
        require!(
            step >= first,
            "sde.steps has {step}, but at this strength the first step is {first}"
        );
        let transition = rules::stochastic(sigmas, step, rule, level, constants);
        let weights = [transition.latent_weight, transition.velocity_weight];
        // A trainer divides by the variance in f32.
        let scorable =
            transition.noise.is_some_and(|noise| !constants || (noise.std * noise.std).is_normal());
        require!(
            scorable && weights.iter().all(|weight| weight.is_finite()),
            "step {step} has no finite log-probability at noise_level {level}, going from sigma {} to {}; \
             leave it out of sde.steps",
            sigmas[step],
            sigmas[step + 1]
        );
        transitions[step] = transition;
    }
    Ok(transitions)
}

/// Who takes a step, and how it is guided.
#[derive(Clone, Copy)]
pub struct Turn {
    pub expert: usize,
    /// Absent where classifier-free guidance is off.
    pub cfg_scale: Option<f32>,
}

/// Returns one for each step.
pub fn turns(
    request: &mut Fields,
    pipeline: &Pipeline,
    tensors: &Arrays,
    timesteps: &[f32],
) -> Result<Vec<Turn>> {
    let defaults = pipeline.defaults;
    let has_negative = request.negative_prompts.is_some() || Side::Negative.is_given(tensors);
    let usual = if pipeline.guidance.needs_negative_prompt && !has_negative {
        1.0
    } else {
        defaults.cfg_scale
    };
    let first = *request.cfg_scale.get_or_insert(usual);
    let optional = [
        (
            "embedded_guidance",
            &mut request.embedded_guidance,
            defaults.embedded_guidance,
            "FLUX.1-dev; use `cfg_scale`",
        ),
        (
            "boundary_ratio",
            &mut request.boundary_ratio,
            defaults.boundary_ratio,
            "a model with two experts",
        ),
        (
            "cfg_scale_2",
            &mut request.cfg_scale_2,
            defaults.boundary_ratio.map(|_| first),
            "a model with two experts",
        ),
    ];
    for (name, field, default, models) in optional {
        require!(field.is_none() || default.is_some(), "`{name}` applies only to {models}");
        *field = field.or(default);
    }
    let scales = [
        ("cfg_scale", Some(first)),
        ("cfg_scale_2", request.cfg_scale_2),
        ("embedded_guidance", request.embedded_guidance),
    ];
    for (name, scale) in scales.map(|(name, scale)| (name, scale.unwrap_or(0.0))) {
        require!(
            scale >= 0.0 && (scale as f32).is_finite(),
            "{name} must be a finite number, 0 or more, not {scale}"
        );
    }
    let ratio = request.boundary_ratio.unwrap_or(0.0);
    require!((0.0..=1.0).contains(&ratio), "boundary_ratio must be from 0 to 1, not {ratio}");
    let turn = |&timestep: &f32| {
        let expert = usize::from(timestep < (ratio * f64::from(TIMESTEP_SCALE)) as f32);
        let scale = [first, request.cfg_scale_2.unwrap_or(first)][expert];
        Turn { expert, cfg_scale: (scale > 1.0).then_some(scale as f32) }
    };
    Ok(timesteps.iter().map(turn).collect())
}

pub fn teacache(request: &Fields, pipeline: &Pipeline) -> Result<()> {
    let Some(threshold) = request.teacache else { return Ok(()) };
    require!(
        threshold >= 0.0 && threshold.is_finite(),
        "teacache must be a threshold of 0 or more, not {threshold}"
    );
    require!(
        request.sde_steps().len() < request.steps.unwrap_or(0) - request.first_step(),
        "teacache never skips a stochastic step, and all of these are; name some in sde.steps"
    );
    pipeline.calibration().map(drop)
}

pub fn skip_guidance(
    request: &mut Fields,
    pipeline: &Pipeline,
    steps: usize,
) -> Result<Option<SkipGuidance>> {
    let (is_guided, depth) = (request.branches() > 1, pipeline.guidance.skippable_layers);
    let Some(skip) = &mut request.skip_layer_guidance else { return Ok(None) };
    require!(depth > 0, "skip_layer_guidance applies only to SD3");
    require!(is_guided, "skip_layer_guidance needs a cfg_scale above 1");
    let layers = skip.layers.get_or_insert_with(|| vec![7, 8, 9]).clone();
    let known = !layers.is_empty() && layers.iter().all(|&layer| layer < depth);
    require!(
        known,
        "skip_layer_guidance.layers is {layers:?}, but this model's are 0 to {}",
        depth - 1
    );
    let weight = *skip.scale.get_or_insert(2.8) as f32;
    let (start, stop) = (*skip.start.get_or_insert(0.01), *skip.stop.get_or_insert(0.2));
    require!(weight.is_finite(), "skip_layer_guidance.scale must be finite");
    require!(
        0.0 <= start && start <= stop && stop <= 1.0,
        "skip_layer_guidance needs 0 ≤ start ≤ stop ≤ 1"
    );
    let within =
        |step: &usize| steps as f64 * start < *step as f64 && (*step as f64) < steps as f64 * stop;
    Ok(Some(SkipGuidance { layers, weight, steps: (0..steps).filter(within).collect() }))
}

pub fn outputs(request: &mut Fields, steps: usize) -> Result<()> {
    request.latent_dtype.get_or_insert(Precision::F32);
    request.pixel_dtype.get_or_insert(PixelType::U8);
    let wanted = [Output::Pixels, Output::Conditions, Output::Means]
        .into_iter()
        .filter(|&output| request.wants(output));
    request.outputs = Some(wanted.collect());
    require!(
        request.sde.is_some() || !request.wants(Output::Means),
        "means are those of stochastic steps, so they need `sde`"
    );
    let first = request.first_step();
    if let Keep::Positions(positions) = request.keep.get_or_insert(Keep::Every(Every::All)) {
        let last = positions.iter().max().unwrap_or(&0);
        require!(*last <= steps, "keep has {last}, but {steps} steps have positions 0 to {steps}");
        require!(
            positions.iter().all(|&own| own >= first),
            "keep has a position before {first}, where this strength starts"
        );
    }
    Ok(())
}

pub fn seeds(request: &mut Fields, rows: usize) -> Result<()> {
    request.rng.get_or_insert(Rng::Chacha);
    noise::fill_id_and_seeds(request, rows)?;
    let (group, scored) = (request.group_size(), request.sde_steps().len());
    let lists = [("seeds", &request.seeds), ("initial_seeds", &request.initial_seeds)];
    for (name, seeds) in lists.iter().filter_map(|(name, seeds)| Some((name, seeds.as_ref()?))) {
        require!(seeds.len() == rows, "{name} has {} entries for {rows} samples", seeds.len());
    }
    if let Some(seeds) = &request.step_seeds {
        let fits = seeds.len() == rows && seeds.iter().all(|row| row.len() == scored);
        require!(
            fits,
            "step_seeds must be {rows} lists of {scored}: one for each sample and stochastic step"
        );
    }
    let per_row = lists
        .iter()
        .filter_map(|(_, seeds)| seeds.as_ref())
        .chain(request.step_seeds.iter().flatten());
    let largest = per_row.flatten().chain(&request.seed).max().unwrap_or(&0);
    require!(*largest < SEED_LIMIT, "seeds must be below 2^63, unlike {largest}");

    if *request.shared_noise.get_or_insert(false) {
        let seeds = request.seeds.as_deref().unwrap_or_default();
        let initial = request
            .initial_seeds
            .get_or_insert_with(|| (0..rows).map(|row| seeds[row - row % group]).collect());
        let shared =
            initial.chunks(group).all(|siblings| siblings.iter().all(|seed| *seed == siblings[0]));
        require!(shared, "shared_noise is set, but initial_seeds differ between siblings");
    }
    Ok(())
}
