//! Samples that are denoised together, one step at a time: choose, run, record.

use std::collections::HashMap;
use std::rc::Rc;

use candle_core::DType;
use rollflow_kernels::Tensor;
use rollflow_kernels::{Guided, Kernels, Outcome, Rescaled, Step};

use super::denoiser::{Context, Evaluation};
use super::inputs::{Inputs, classes};
use super::recipe::Recipe;
use super::recorder::Recorder;
use super::skipping::Owner;
use crate::cache::TeaCache;
use crate::error::{Computed, Result};
use crate::models::denoisers::PreparedPrompt;
use crate::weights::LoraStack;

/// Rows that have the same prompt, negative prompt and pictures.
pub struct Cohort {
    pub rows: Vec<usize>,
    /// Their latents, on the host.
    pub pictures: Vec<Tensor>,
    /// One for each side, for the expert whose turn it is.
    pub prompts: Vec<Rc<PreparedPrompt>>,
}

/// Rows that are identical so far, and so are computed once.
struct Branch {
    rows: Vec<usize>,
    cohort: usize,
    latent: Tensor,
    /// The last step's denoised latent, for a second-order solver or a preview.
    history: Option<Tensor>,
    carried: Option<Tensor>,
    /// One for each side.
    caches: [TeaCache; 2],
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

    /// Another expert takes over, with each cohort's prompts as it has prepared them.
    pub fn hand_over(&mut self, prompts: Vec<Vec<Rc<PreparedPrompt>>>) {
        self.cohorts.iter_mut().zip(prompts).for_each(|(cohort, own)| cohort.prompts = own);
        self.branches.iter_mut().for_each(|branch| branch.caches = <_>::default());
    }

    pub fn pictures(&self, cohort: usize) -> &[Tensor] {
        &self.cohorts[cohort].pictures
    }

    /// Puts every row at the start of `step`, from its inputs.
    pub fn seat(&mut self, step: usize, recorder: &mut Recorder) -> Result<()> {
        self.branches.clear();
        for (cohort, Cohort { rows, pictures, .. }) in self.cohorts.iter().enumerate() {
            for (source, rows) in classes(rows.iter().copied(), |row| self.inputs.start(row, step))
            {
                let mut latent = self.inputs.read(self.kernels, source)?;
                if self.recipe.starts_from_picture {
                    let (picture, sigma) = (
                        self.kernels.upload_unrounded(&pictures[0]).computed()?,
                        self.recipe.sigmas[step],
                    );
                    latent = self
                        .kernels
                        .mix(&[(&latent, sigma), (&picture, 1.0 - sigma)])
                        .computed()?;
                }
                let latent = self.kernels.floats(&latent, self.recipe.latent_dtype()).computed()?;
                recorder.latent(&rows, step, &latent)?;
                self.branches.push(Branch {
                    rows,
                    cohort,
                    latent,
                    history: None,
                    carried: None,
                    caches: <_>::default(),
                });
            }
        }
        Ok(())
    }

    /// For each branch in turn: its prompt, then its negative prompt if guidance is on, then its
    /// prompt with layers skipped on the steps that call for it.
    pub fn choose(
        &mut self,
        step: usize,
        stack: &LoraStack,
    ) -> (Vec<Evaluation>, Vec<Option<Owner<'_>>>) {
        let (recipe, turn) = (self.recipe, self.recipe.turns[step]);
        let skip = recipe.skip_guidance.as_ref().filter(|skip| skip.steps.contains(&step));
        let (mut contexts, mut chosen, mut owners) = (HashMap::new(), Vec::new(), Vec::new());
        for Branch { rows, latent, cohort, caches, .. } in &mut self.branches {
            let prompts =
                &self.cohorts[*cohort].prompts[..1 + usize::from(turn.cfg_scale.is_some())];
            let whole = prompts.iter().map(|own| (own, Vec::new()));
            for (prompt, skipped_layers) in
                whole.chain(skip.map(|skip| (&prompts[0], skip.layers.clone())))
            {
                let context = contexts.entry(Rc::as_ptr(prompt)).or_insert_with(|| {
                    Rc::new(Context {
                        prompt: prompt.clone(),
                        expert: turn.expert,
                        timestep: recipe.timesteps[step],
                        embedded_guidance: recipe.request.embedded_guidance.map(|own| own as f32),
                        stack: stack.clone(),
                        steering: <_>::default(),
                    })
                });
                chosen.push(Evaluation {
                    latent: latent.clone(),
                    context: context.clone(),
                    skipped_layers,
                    stops_at_head: false,
                });
            }
            let rows = rows.as_slice();
            owners.extend(
                caches
                    .iter_mut()
                    .take(prompts.len())
                    .enumerate()
                    .map(|(side, cache)| Some(Owner { rows, side, cache })),
            );
            owners.extend(skip.map(|_| None));
        }
        (chosen, owners)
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
            let (cfg_scale, skip_weight) = (
                recipe.turns[step].cfg_scale,
                recipe.skip_guidance.as_ref().map(|skip| skip.weight),
            );
            let rescale = |(weight, patch)| {
                self.kernels.rescaled_guidance(Rescaled {
                    conditional: &own[0],
                    unconditional: &own[1],
                    weight,
                    patch,
                })
            };
            let rescaled =
                cfg_scale.zip(recipe.rescale_patch_size).map(rescale).transpose().computed()?;
            let velocity = Guided {
                conditional: rescaled.as_ref().unwrap_or(&own[0]),
                unconditional: own.get(1).zip(cfg_scale).filter(|_| rescaled.is_none()),
                skipped: own.get(2).zip(skip_weight),
            };
            let (history, carried) = (branch.history.as_ref(), branch.carried.as_ref());
            let terms = history
                .zip(transition.history_weight)
                .into_iter()
                .chain(carried.zip(transition.carried_weight));
            let terms: Vec<_> = terms.collect();
            let past =
                (!terms.is_empty()).then(|| self.kernels.mix(&terms)).transpose().computed()?;
            for (source, rows) in classes(branch.rows, |row| self.inputs.outcome(row, step)) {
                let decider =
                    source.map(|source| self.inputs.read(self.kernels, source)).transpose()?;
                let op = Step {
                    velocity,
                    latent_weight: transition.latent_weight,
                    velocity_weight: transition.velocity_weight,
                    history: past.as_ref().map(|past| (past, 1.0)),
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
                let carry = |weights: [f32; 4]| {
                    let tensors =
                        [Some(&branch.latent), stepped.denoised.as_ref(), history, carried];
                    self.kernels.mix(
                        &tensors
                            .into_iter()
                            .zip(weights)
                            .filter_map(|(x, weight)| Some((x?, weight)))
                            .collect::<Vec<_>>(),
                    )
                };
                self.branches.push(Branch {
                    rows,
                    cohort: branch.cohort,
                    carried: transition.carry.map(carry).transpose().computed()?,
                    caches: branch.caches.clone(),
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
    pub fn first_estimate(&self) -> Option<(&Tensor, &[Tensor])> {
        let branch = self.branches.iter().find(|branch| branch.rows.contains(&0))?;
        Some((branch.history.as_ref()?, self.pictures(branch.cohort)))
    }

    /// Each distinct latent, with the rows that are at it and their pictures.
    pub fn latents(&self) -> impl Iterator<Item = (&[usize], &Tensor, &[Tensor])> {
        self.branches
            .iter()
            .map(|branch| (branch.rows.as_slice(), &branch.latent, self.pictures(branch.cohort)))
    }
}
