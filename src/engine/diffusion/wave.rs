//! Samples that are denoised together, one step at a time: choose, run, record.

use std::collections::HashMap;
use std::rc::Rc;

use candle_core::{DType, Tensor};
use rollflow_kernels::{Guided, Kernels, Outcome, Step};

use super::denoiser::{Context, Evaluation};
use super::inputs::{Inputs, classes};
use super::recipe::Recipe;
use super::recorder::Recorder;
use crate::error::{Computed, Result};
use crate::models::denoisers::Prompt;
use crate::weights::Stack;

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
    /// The last step's denoised latent, for a second-order solver or a preview.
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
    pub fn choose(&self, step: usize, stack: &Stack) -> Vec<Evaluation> {
        let skip = self.recipe.skip_guidance.as_ref().filter(|skip| skip.steps.contains(&step));
        let (mut contexts, mut chosen) = (HashMap::new(), Vec::new());
        for Branch { latent, cohort, .. } in &self.branches {
            let Cohort { positive, negative, .. } = &self.cohorts[*cohort];
            let whole = [Some(positive), negative.as_ref()]
                .into_iter()
                .flatten()
                .map(|own| (own, Vec::new()));
            for (prompt, skipped_layers) in
                whole.chain(skip.map(|skip| (positive, skip.layers.clone())))
            {
                let context = contexts.entry(Rc::as_ptr(prompt));
                let context = context
                    .or_insert_with(|| Context::new(prompt, self.recipe.timesteps[step], stack));
                chosen.push(Evaluation {
                    latent: latent.clone(),
                    context: context.clone(),
                    skipped_layers,
                });
            }
        }
        chosen
    }

    /// Takes every branch through `step`. Rows part here if their noise differs.
    pub fn record(
        &mut self,
        step: usize,
        velocities: &[Tensor],
        is_previewed: bool,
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
                    denoise_from: (next_needs_history || is_previewed)
                        .then_some(recipe.sigmas[step]),
                    outcome: match decider.as_ref().zip(transition.noise) {
                        Some((next, _)) if recipe.is_replay => Outcome::Given(next),
                        Some((drawn, noise)) => Outcome::Drawn(drawn, noise.std),
                        None => Outcome::Mean,
                    },
                    round_to: recipe.latent_dtype(),
                };
                let stepped = self.kernels.step(&branch.latent, op).computed()?;
                recorder.step(&rows, step, &stepped)?;
                if recipe.keeps_internals {
                    let guided = self.guided(&branch.latent, velocity)?;
                    recorder.internals(
                        &rows,
                        step,
                        [decider.as_ref(), Some(&stepped.mean), Some(&guided)],
                    )?;
                }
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

    /// The velocity after guidance, which is the mean of a step that takes nothing else.
    fn guided(&self, latent: &Tensor, velocity: Guided) -> Result<Tensor> {
        let op = Step {
            velocity,
            latent_weight: 0.0,
            velocity_weight: 1.0,
            history: None,
            denoise_from: None,
            outcome: Outcome::Mean,
            round_to: DType::F32,
        };
        Ok(self.kernels.step(latent, op).computed()?.mean)
    }

    /// Where the first row was heading at the last step, if that was previewed.
    pub fn first_estimate(&self) -> Option<&Tensor> {
        self.branches.iter().find(|branch| branch.rows.contains(&0))?.history.as_ref()
    }

    /// Each distinct latent, with the rows that are at it.
    pub fn latents(&self) -> impl Iterator<Item = (&[usize], &Tensor)> {
        self.branches.iter().map(|branch| (branch.rows.as_slice(), &branch.latent))
    }
}
