//! Samples that are denoised together, one step at a time: choose, run, record.

use std::rc::Rc;

use candle_core::Tensor;
use rollflow_kernels::{Guided, Kernels, Outcome, Step};

use super::denoiser::Evaluation;
use super::inputs::{Inputs, classes};
use super::recipe::Recipe;
use super::recorder::Recorder;
use crate::error::{Computed, Result};
use crate::models::denoisers::Prompt;

/// Rows that have the same prompt and the same negative prompt.
pub struct Cohort {
    pub rows: Vec<usize>,
    pub positive: Rc<Prompt>,
    pub negative: Option<Rc<Prompt>>,
}

/// Rows that are identical so far, and so are computed once.
struct Branch {
    rows: Vec<usize>,
    cohort: usize,
    latent: Tensor,
    /// The last step's denoised latent, for a second-order solver.
    history: Option<Tensor>,
}

pub struct Wave<'a> {
    recipe: &'a Recipe,
    inputs: &'a Inputs<'a>,
    kernels: &'a Kernels,
    cohorts: Vec<Cohort>,
    branches: Vec<Branch>,
}

impl<'a> Wave<'a> {
    pub fn new(
        recipe: &'a Recipe,
        inputs: &'a Inputs<'a>,
        kernels: &'a Kernels,
        cohorts: Vec<Cohort>,
    ) -> Self {
        Self { recipe, inputs, kernels, cohorts, branches: Vec::new() }
    }

    /// Puts every row at the start of `step`, from its inputs.
    pub fn seat(&mut self, step: usize, recorder: &mut Recorder) -> Result<()> {
        self.branches.clear();
        for (cohort, Cohort { rows, .. }) in self.cohorts.iter().enumerate() {
            for (source, rows) in classes(rows.iter().copied(), |row| self.inputs.start(row, step))
            {
                let latent = self.inputs.read(self.kernels, source)?;
                let latent = self.kernels.floats(&latent, self.recipe.latent_dtype()).computed()?;
                recorder.latent(&rows, step, &latent)?;
                self.branches.push(Branch { rows, cohort, latent, history: None });
            }
        }
        Ok(())
    }

    /// For each branch in turn: its prompt, then its negative prompt if guidance is on, then its
    /// prompt with layers skipped on the steps that call for it.
    pub fn choose(&self, step: usize) -> Vec<Evaluation<'_>> {
        let skip = self.recipe.skip_guidance.as_ref().filter(|skip| skip.steps.contains(&step));
        let timestep = self.recipe.timesteps[step];
        let mut chosen = Vec::new();
        for Branch { latent, cohort, .. } in &self.branches {
            let Cohort { positive, negative, .. } = &self.cohorts[*cohort];
            let whole = Evaluation { latent, prompt: positive, timestep, skipped_layers: &[] };
            chosen.push(whole);
            chosen.extend(negative.as_deref().map(|prompt| Evaluation { prompt, ..whole }));
            chosen.extend(skip.map(|skip| Evaluation { skipped_layers: &skip.layers, ..whole }));
        }
        chosen
    }

    /// Takes every branch through `step`. Rows part here if their noise differs.
    pub fn record(
        &mut self,
        step: usize,
        velocities: &[Tensor],
        recorder: &mut Recorder,
    ) -> Result<()> {
        let recipe = self.recipe;
        let transition = recipe.transitions[step];
        let next_needs_history =
            recipe.transitions.get(step + 1).is_some_and(|next| next.history_weight.is_some());
        let predictions = velocities.chunks(velocities.len() / self.branches.len());
        for (branch, own) in std::mem::take(&mut self.branches).into_iter().zip(predictions) {
            let skip_weight = recipe.skip_guidance.as_ref().map(|skip| skip.weight);
            let velocity = Guided {
                conditional: &own[0],
                unconditional: own.get(1).zip(recipe.cfg_scale),
                skipped: own.get(recipe.sides().len()).zip(skip_weight),
            };
            for (source, rows) in classes(branch.rows, |row| self.inputs.outcome(row, step)) {
                let decider =
                    source.map(|source| self.inputs.read(self.kernels, source)).transpose()?;
                let op = Step {
                    velocity,
                    latent_weight: transition.latent_weight,
                    velocity_weight: transition.velocity_weight,
                    history: branch.history.as_ref().zip(transition.history_weight),
                    denoise_from: next_needs_history.then_some(recipe.sigmas[step]),
                    outcome: match decider.as_ref().zip(transition.noise) {
                        Some((next, _)) if recipe.is_replay => Outcome::Given(next),
                        Some((drawn, noise)) => Outcome::Drawn(drawn, noise.std),
                        None => Outcome::Mean,
                    },
                    round_to: recipe.latent_dtype(),
                };
                let stepped = self.kernels.step(&branch.latent, op).computed()?;
                recorder.step(&rows, step, &stepped)?;
                self.branches.push(Branch {
                    rows,
                    cohort: branch.cohort,
                    latent: stepped.next,
                    history: stepped.denoised,
                });
            }
        }
        Ok(())
    }

    /// Each distinct latent, with the rows that are at it.
    pub fn latents(&self) -> impl Iterator<Item = (&[usize], &Tensor)> {
        self.branches.iter().map(|branch| (branch.rows.as_slice(), &branch.latent))
    }
}
