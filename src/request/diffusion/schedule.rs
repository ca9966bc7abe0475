//! A request's sigmas and timesteps, and the rule of each step.

use std::ops::Range;

use super::draft::{Draft, Task};
use crate::error::{Result, require, require_field};
use crate::request::fields::{RequestFields, SdeSteps, in_range};
use crate::request::steps::sorted_set;
use crate::samplers::rules::{self, Rule, Transition};
use crate::samplers::schedule::{self, Schedule, Solver, TIMESTEP_SCALE};

const MAX_STEPS: usize = 10_000;

/// UniPC needs a finite ratio of signal to noise.
const BELOW_ONE: f64 = 1.0 - 1e-6;

/// Steps are numbered within the whole schedule, whichever of them run.
pub struct StepSchedule {
    pub sigmas: Vec<f32>,
    pub timesteps: Vec<f32>,
    /// Each step's rule where it is deterministic.
    pub transitions: Vec<Transition>,
    /// Each step's rule where it is stochastic, if it is for any prompt.
    pub sde_transitions: Vec<Option<Transition>>,
    /// A replay runs only the steps that it returns something of.
    pub steps_to_run: Vec<usize>,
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
        let transitions = deterministic_transitions(&sigmas, fields.first_step(), solver);
        check_step_range(draft, solver)?;
        let sde_transitions = check_sde(draft, &sigmas, solver)?;
        let fields = &draft.fields;
        let steps_to_run = match draft.task {
            Task::Rollout => fields.step_range().collect(),
            Task::Replay => {
                sorted_set(fields.all_sde_steps().flatten().copied().chain(fields.velocity_steps()))
            }
            Task::Encode | Task::Decode => Vec::new(),
        };
        Ok(Self { sigmas, timesteps, transitions, sde_transitions, steps_to_run })
    }

    /// The standard deviation of each stochastic step that runs, window after window.
    pub fn step_stds(&self, fields: &RequestFields) -> Vec<f32> {
        let steps = fields.all_sde_steps().flatten();
        steps.filter_map(|&step| Some(self.sde_transitions[step]?.noise?.std)).collect()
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

fn deterministic_transitions(sigmas: &[f32], first: usize, solver: Solver) -> Vec<Transition> {
    let rule = match solver {
        Solver::Euler => rules::euler,
        Solver::Dpm2 => rules::dpm2,
        Solver::Unipc => rules::unipc,
    };
    let mut transitions = vec![Transition::default(); first];
    transitions.extend((0..sigmas.len() - 1 - first).map(|step| rule(&sigmas[first..], step)));
    transitions
}

fn check_step_range(draft: &Draft, solver: Solver) -> Result<()> {
    let Draft { fields, tensors, task, .. } = draft;
    let first = fields.first_step();
    let count = fields.steps.unwrap_or(0);
    let Range { start, end } = fields.step_range();
    in_range("start_step", start, first..=count - 1)?;
    in_range("stop_step", end, start + 1..=count)?;
    if !fields.resumes() || *task == Task::Replay {
        return Ok(());
    }
    let has_latents = tensors.contains_key("initial_latents");
    require_field!(
        "start_step",
        has_latents,
        "{start} needs the latents there, as initial_latents"
    );
    require!(
        field = "solver",
        solver == Solver::Euler,
        "start_step needs the euler solver in every part of the rollout, because the others carry \
         state from step to step"
    );
    Ok(())
}

/// Each prompt has a row of `log_probs`, so all must have as many stochastic steps.
fn check_windows(draft: &Draft) -> Result<()> {
    let fields = &draft.fields;
    let Some(windows) = fields.per_prompt_windows() else { return Ok(()) };
    let count = windows.len();
    let num_prompts = fields.num_prompts(draft.tensors);
    require_field!(
        "sde.steps",
        count == num_prompts,
        "has {count} lists for {num_prompts} prompts"
    );
    for (prompt, window) in windows.iter().enumerate() {
        let lengths = [windows[0].len(), window.len()];
        require_field!(
            "sde.steps",
            lengths[0] == lengths[1],
            "must have lists of one length, but those of prompts 0 and {prompt} have {lengths:?}"
        );
        require_field!(
            "sde.steps",
            fields.sde_steps(prompt).len() == fields.num_sde_steps(),
            "must give prompts 0 and {prompt} as many steps between start_step and stop_step"
        );
    }
    Ok(())
}

fn check_sde(draft: &mut Draft, sigmas: &[f32], solver: Solver) -> Result<Vec<Option<Transition>>> {
    let first = draft.fields.first_step();
    let count = sigmas.len() - 1;
    let mut transitions = vec![None; count];
    let Some(sde) = &mut draft.fields.sde else { return Ok(transitions) };

    let rule = *sde.rule.get_or_insert(Rule::Flow);
    let level = *sde.noise_level.get_or_insert(0.7);
    let constants = *sde.constants.get_or_insert(rule != Rule::Cps);
    let windows =
        sde.steps.get_or_insert_with(|| SdeSteps::Shared((first..count).collect())).windows();
    let steps = sorted_set(windows.iter().flatten().copied());
    let fits = steps.is_empty() || solver == Solver::Euler;
    require!(field = "solver", fits, "a rollout with stochastic steps needs the euler solver");
    let is_valid = level >= 0.0 && level.is_finite();
    require_field!("sde.noise_level", is_valid, "must be 0 or more, not {level}");
    let suits_rule = rule != Rule::Cps || level <= 1.0;
    require_field!("sde.noise_level", suits_rule, "must be at most 1 for cps, not {level}");
    for window in windows {
        // `step_seeds` and `step_noise` have a column for each step, so sorting would misalign them.
        let is_rising = window.is_sorted_by(|a, b| a < b);
        require_field!("sde.steps", is_rising, "must rise without repeats, unlike {window:?}");
    }
    for step in steps {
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
        transitions[step] = Some(transition);
    }
    check_windows(draft).map(|()| transitions)
}
