//! A request's sigmas and timesteps, and the rule of each step.

use super::draft::Draft;
use crate::error::{Result, require, require_field};
use crate::request::fields::{RequestFields, in_range};
use crate::samplers::rules::{self, Rule, Transition};
use crate::samplers::schedule::{self, Schedule, Solver, TIMESTEP_SCALE};

const MAX_STEPS: usize = 10_000;

/// UniPC needs a finite ratio of signal to noise.
const BELOW_ONE: f64 = 1.0 - 1e-6;

/// Steps are numbered within the whole schedule, whichever of them run.
pub struct StepSchedule {
    pub sigmas: Vec<f32>,
    pub timesteps: Vec<f32>,
    pub transitions: Vec<Transition>,
    /// The steps that run. A replay needs only the stochastic ones.
    pub steps_to_run: Vec<usize>,
    pub sde_steps: Vec<usize>,
}

impl StepSchedule {
    pub(super) fn check(draft: &mut Draft, latent_shape: &[usize]) -> Result<Self> {
        let Draft { fields, pipeline, .. } = draft;
        let default = if fields.sde.is_some() { Solver::Euler } else { pipeline.schedule.solver() };
        let solver = *fields.solver.get_or_insert(default);
        let unrounded = check_sigmas(draft, latent_shape, solver)?;
        let fields = &mut draft.fields;
        let sigmas = fields.sigmas.get_or_insert_with(|| rounded(&unrounded)).clone();
        let timesteps = check_timesteps(fields, &unrounded, solver)?;
        let transitions = check_transitions(fields, &sigmas, solver)?;
        let sde_steps = fields.sde_steps().to_vec();
        let steps_to_run = match draft.is_replay {
            true => sde_steps.clone(),
            false => (fields.first_step()..timesteps.len()).collect(),
        };
        Ok(Self { sigmas, timesteps, transitions, steps_to_run, sde_steps })
    }

    /// The standard deviation of each stochastic step.
    pub fn step_stds(&self) -> Vec<f32> {
        self.transitions.iter().filter_map(|step| Some(step.noise?.std)).collect()
    }

    /// A stochastic step's column in `log_probs`, `means` and `step_noise`.
    pub fn sde_column(&self, step: usize) -> Option<usize> {
        self.sde_steps.binary_search(&step).ok()
    }
}

fn rounded(sigmas: &[f64]) -> Vec<f32> {
    sigmas.iter().map(|&sigma| sigma as f32).collect()
}

/// Fills in `steps` and `shift`, and returns the sigmas before they are rounded to f32.
fn check_sigmas(draft: &mut Draft, latent_shape: &[usize], solver: Solver) -> Result<Vec<f64>> {
    let Draft { fields, pipeline, .. } = draft;
    let lowered = |sigma: f64| if solver == Solver::Unipc { sigma.min(BELOW_ONE) } else { sigma };
    if let Some(sigmas) = &mut fields.sigmas {
        if sigmas.first() == Some(&1.0) {
            sigmas[0] = lowered(1.0) as f32;
        }
        schedule::check(sigmas).map_err(|error| error.for_field("sigmas"))?;
    }
    let steps = fields.asked_steps().unwrap_or(pipeline.defaults.steps);
    fields.steps = Some(steps);
    in_range("steps", steps, 1..=MAX_STEPS)?;
    let given_shift = fields.shift;
    if let Some(shift) = given_shift {
        require_field!("shift", shift > 0.0, "must be above 0, not {shift}");
    }

    let schedule = &pipeline.schedule;
    if let Some(sigmas) = &fields.sigmas {
        let count = sigmas.len();
        require!(
            field = "steps",
            count == steps + 1,
            "{steps} steps need {} sigmas, but the request has {count}",
            steps + 1
        );
        if let Some(shift) = given_shift {
            fields.shift = check_shift_beside(sigmas, shift, schedule)?;
        }
        return Ok(sigmas.iter().copied().map(f64::from).collect());
    }
    let shift =
        given_shift.unwrap_or(schedule.shift(pipeline.geometry.num_tokens(latent_shape), steps));
    require_field!("shift", shift > 0.0, "must be above 0, not {shift}");
    let mut sigmas = match given_shift {
        Some(_) => schedule.given_sigmas(steps, shift),
        None => schedule.checkpoint_sigmas(steps, shift),
    };
    sigmas[0] = lowered(sigmas[0]);
    schedule::check(&rounded(&sigmas)).map_err(|error| {
        let field = if given_shift.is_some() { "shift" } else { "steps" };
        error.within(format!("{steps} steps at shift {shift:?}")).for_field(field)
    })?;
    // A shift is recorded only if sending it again gives these sigmas.
    fields.shift = given_shift.or(schedule.is_plain_shift().then_some(shift));
    Ok(sigmas)
}

/// A trajectory's request has both sigmas and a shift, so the two are refused only when they
/// disagree. Returns the shift to record.
fn check_shift_beside(sigmas: &[f32], shift: f64, schedule: &Schedule) -> Result<Option<f64>> {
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
    require_field!(
        "sigmas",
        agree(schedule.checkpoint_sigmas(steps, shift)),
        "are used as given and do not follow from shift {shift:?}; leave one of them out"
    );
    Ok(None)
}

fn check_timesteps(fields: &mut RequestFields, sigmas: &[f64], solver: Solver) -> Result<Vec<f32>> {
    let steps = sigmas.len() - 1;
    let timestep = |&sigma: &f64| match solver {
        Solver::Unipc => (sigma * f64::from(TIMESTEP_SCALE)).trunc() as f32,
        _ => sigma as f32 * TIMESTEP_SCALE,
    };
    let timesteps =
        fields.timesteps.get_or_insert_with(|| sigmas[..steps].iter().map(timestep).collect());
    let count = timesteps.len();
    let fits = count == steps;
    require!(field = "timesteps", fits, "{steps} steps need {steps} timesteps, not {count}");
    let is_in_range = timesteps.iter().all(|timestep| (0.0..=TIMESTEP_SCALE).contains(timestep));
    require_field!("timesteps", is_in_range, "must lie between 0 and {TIMESTEP_SCALE}");
    Ok(timesteps.clone())
}

fn check_transitions(
    fields: &mut RequestFields,
    sigmas: &[f32],
    solver: Solver,
) -> Result<Vec<Transition>> {
    let first = fields.first_step();
    let count = sigmas.len() - 1;
    let deterministic = match solver {
        Solver::Euler => rules::euler,
        Solver::Dpm2 => rules::dpm2,
        Solver::Unipc => rules::unipc,
    };
    let mut transitions = vec![Transition::default(); first];
    transitions.extend((0..count - first).map(|step| deterministic(&sigmas[first..], step)));
    let Some(sde) = &mut fields.sde else { return Ok(transitions) };

    let rule = *sde.rule.get_or_insert(Rule::Flow);
    let level = *sde.noise_level.get_or_insert(0.7);
    let constants = *sde.constants.get_or_insert(rule != Rule::Cps);
    let steps = sde.steps.get_or_insert_with(|| (first..count).collect());
    let fits = steps.is_empty() || solver == Solver::Euler;
    require!(field = "solver", fits, "a rollout with stochastic steps needs the euler solver");
    let is_valid = level >= 0.0 && level.is_finite();
    require_field!("sde.noise_level", is_valid, "must be 0 or more, not {level}");
    let suits_rule = rule != Rule::Cps || level <= 1.0;
    require_field!("sde.noise_level", suits_rule, "must be at most 1 for cps, not {level}");
    // `step_seeds` and `step_noise` have a column for each step, so sorting would misalign them.
    let is_rising = steps.is_sorted_by(|a, b| a < b);
    require_field!("sde.steps", is_rising, "must rise without repeats, unlike {steps:?}");
    for &step in steps.iter() {
        require_field!(
            "sde.steps",
            step < count,
            "has {step}, but the {count} steps are numbered from 0"
        );
        require_field!(
            "sde.steps",
            step >= first,
            "has {step}, but at this strength the first step is {first}"
        );
        let transition = rules::stochastic(sigmas, step, rule, level, constants);
        // A trainer divides by the variance in f32.
        let is_scorable =
            transition.noise.is_some_and(|noise| !constants || (noise.std * noise.std).is_normal());
        let weights = [transition.latent_weight, transition.velocity_weight];
        require!(
            field = "sde.noise_level",
            is_scorable && weights.into_iter().all(f32::is_finite),
            "step {step} has no finite log-probability at noise_level {level}, going from sigma {} to {}; \
             leave it out of sde.steps",
            sigmas[step],
            sigmas[step + 1]
        );
        transitions[step] = transition;
    }
    Ok(transitions)
}
