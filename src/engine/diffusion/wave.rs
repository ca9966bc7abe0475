//! Samples that are denoised together, one step at a time: choose, run, record.

use std::rc::Rc;

use candle_core::{DType, Tensor};
use rollflow_kernels::{Guided, Kernels, Outcome, Step};

use super::inputs::{Inputs, classes};
use super::recipe::Recipe;
use super::recorder::Recorder;
use crate::error::{Computed, Result, failed};
use crate::models::denoisers::{Evaluation, Prompt};
use crate::weights::Precision;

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
    cohorts: Vec<Cohort>,
    branches: Vec<Branch>,
}

/// What a step needs from the denoiser.
pub struct Chosen<'a> {
    /// Each branch with its prompt, then with its negative prompt if guidance is on.
    pub whole: Vec<Evaluation<'a>>,
    /// Each branch with its prompt and `skipped_layers` left out, on the steps that call for it.
    pub skipping: Vec<Evaluation<'a>>,
    pub skipped_layers: &'a [usize],
}

/// The denoiser's answers, in the order of [`Chosen`].
pub struct Velocities {
    pub whole: Vec<Tensor>,
    pub skipping: Vec<Tensor>,
}

impl<'a> Wave<'a> {
    pub fn new(recipe: &'a Recipe, inputs: &'a Inputs<'a>, cohorts: Vec<Cohort>) -> Self {
        Self { recipe, inputs, cohorts, branches: Vec::new() }
    }

    fn latent_dtype(&self) -> DType {
        self.recipe.request.latent_dtype.unwrap_or(Precision::F32).dtype()
    }

    /// Puts every row at the start of `step`, from its inputs.
    pub fn seat(&mut self, step: usize, recorder: &mut Recorder) -> Result<()> {
        self.branches.clear();
        for (cohort, Cohort { rows, .. }) in self.cohorts.iter().enumerate() {
            for (source, rows) in classes(rows.iter().copied(), |row| self.inputs.start(row, step))
            {
                let rounded = self.inputs.read(source)?.to_dtype(self.latent_dtype());
                let latent = rounded.and_then(|latent| latent.to_dtype(DType::F32)).computed()?;
                recorder.latent(&rows, step, &latent)?;
                self.branches.push(Branch { rows, cohort, latent, history: None });
            }
        }
        Ok(())
    }

    pub fn choose(&self, step: usize) -> Chosen<'_> {
        let skip = self.recipe.skip_guidance.as_ref().filter(|skip| skip.steps.contains(&step));
        let skipped_layers = skip.map(|skip| skip.layers.as_slice()).unwrap_or_default();
        let mut chosen = Chosen { whole: Vec::new(), skipping: Vec::new(), skipped_layers };
        for Branch { latent, cohort, .. } in &self.branches {
            let Cohort { positive, negative, .. } = &self.cohorts[*cohort];
            let evaluation =
                Evaluation { latent, prompt: positive, timestep: self.recipe.timesteps[step] };
            chosen.whole.push(evaluation);
            chosen
                .whole
                .extend(negative.as_deref().map(|prompt| Evaluation { prompt, ..evaluation }));
            chosen.skipping.extend(skip.map(|_| evaluation));
        }
        chosen
    }

    /// Takes every branch through `step`. Rows part here if their noise differs.
    pub fn record(
        &mut self,
        step: usize,
        velocities: &Velocities,
        kernels: Kernels,
        recorder: &mut Recorder,
    ) -> Result<()> {
        let recipe = self.recipe;
        let transition = recipe.transitions[step];
        let next_needs_history =
            recipe.transitions.get(step + 1).is_some_and(|next| next.history_weight.is_some());
        let predictions = velocities.whole.chunks(recipe.sides().len());
        for (index, (branch, whole)) in
            std::mem::take(&mut self.branches).into_iter().zip(predictions).enumerate()
        {
            let velocity = Guided {
                conditional: &whole[0],
                unconditional: whole.get(1).zip(recipe.cfg_scale),
                skipped: velocities
                    .skipping
                    .get(index)
                    .zip(recipe.skip_guidance.as_ref().map(|skip| skip.weight)),
            };
            for (source, rows) in classes(branch.rows, |row| self.inputs.outcome(row, step)) {
                let decider = source.map(|source| self.inputs.read(source)).transpose()?;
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
                    round_to: self.latent_dtype(),
                };
                let stepped = kernels.step(&branch.latent, op).computed()?;
                let log_prob = transition.noise.map(|noise| noise.log_prob(stepped.squared_error));
                if !stepped.squared_error.is_finite()
                    || log_prob.is_some_and(|value| !value.is_finite())
                {
                    return Err(failed!(
                        "step {step} of sample {} gave NaN or infinity: the weights, guidance or noise \
                         overflowed the denoiser or the {} latent",
                        rows[0],
                        self.latent_dtype().as_str()
                    ));
                }
                if let Some((column, log_prob)) = recipe.column(step).zip(log_prob) {
                    recorder.score(&rows, column, log_prob, &stepped.mean)?;
                }
                recorder.latent(&rows, step + 1, &stepped.next)?;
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
