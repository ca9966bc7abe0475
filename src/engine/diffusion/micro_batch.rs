//! The samples of one request that are denoised together, one step at a time.

use std::collections::HashMap;
use std::iter::zip;
use std::rc::Rc;

use candle_core::DType;
use rollflow_kernels::{ComputeDtype, Guided, Kept, Kernels, Outcome, Rescaled, Step, Tensor};

use super::forward_queue::{Evaluation, Modulations, StepCondition};
use super::inputs::group_by;
use super::recorder::Recorder;
use super::teacache::CacheSlot;
use crate::cache::TeaCache;
use crate::error::{Computed, Result};
use crate::models::denoisers::PreparedPrompt;
use crate::request::{DiffusionParams, Task};
use crate::weights::LoraStack;

/// Samples that have the same prompt, negative prompt, images, mask and SDE window.
pub struct PromptGroup {
    /// The samples' rows in the result.
    pub rows: Vec<usize>,
    /// The images' latents, on the host.
    pub images: Vec<Tensor>,
    /// One for each CFG branch, as the current expert has prepared it.
    pub prompts: Vec<Rc<PreparedPrompt>>,
    inpainting: Option<MaskTensors>,
}

/// On the device, with the latent's shape.
struct MaskTensors {
    mask: Tensor,
    /// A replay needs none, since it is given each next latent.
    image: Option<Tensor>,
}

impl PromptGroup {
    /// Its prompts are not prepared yet.
    pub fn new(
        params: &DiffusionParams,
        kernels: &Kernels,
        rows: Vec<usize>,
        images: Vec<Tensor>,
    ) -> Result<Self> {
        let mut inpainting = None;
        if let Some(masks) = params.inpainting.as_ref().map(|masks| &masks.latent_masks) {
            let mask = masks.at(&[rows[0] / params.fields.group_size()]).tensor()?;
            let mask = mask
                .broadcast_as(params.shapes.latent.as_slice())
                .and_then(|mask| mask.contiguous());
            let image = images.first().filter(|_| params.task == Task::Rollout);
            inpainting = Some(MaskTensors {
                mask: mask.and_then(|mask| kernels.upload_unrounded(&mask)).computed()?,
                image: image.map(|image| kernels.upload_unrounded(image)).transpose().computed()?,
            });
        }
        Ok(Self { rows, images, prompts: Vec::new(), inpainting })
    }
}

/// One latent, and the samples that are at it. They are identical so far, and so are computed once.
pub struct SharedLatent {
    pub rows: Vec<usize>,
    pub group: usize,
    pub latent: Tensor,
    /// The last step's estimate of the clean latent, for a second-order solver or a preview.
    pub denoised: Option<Tensor>,
    /// What UniPC's corrector carries from step to step.
    carried: Option<Tensor>,
    /// One for each CFG branch.
    teacache: [TeaCache; 2],
}

pub struct MicroBatch<'a> {
    pub params: &'a DiffusionParams,
    pub kernels: &'a Kernels,
    pub uses_cudnn: bool,
    pub compute_dtype: ComputeDtype,
    pub groups: Vec<PromptGroup>,
    pub latents: Vec<SharedLatent>,
    /// Those of the next few steps, for prompts with no pooled embedding.
    pub modulations: Rc<Modulations>,
    /// How many steps that is.
    pub modulation_steps: usize,
}

impl MicroBatch<'_> {
    /// Another expert takes over, with each group's prompts as it has prepared them.
    pub fn switch_expert(&mut self, prompts: Vec<Vec<Rc<PreparedPrompt>>>) {
        self.groups.iter_mut().zip(prompts).for_each(|(group, prompts)| group.prompts = prompts);
        self.latents.iter_mut().for_each(|shared| shared.teacache = Default::default());
    }

    /// Puts every sample at the start of `step`, from the request's inputs.
    pub fn load_latents(&mut self, step: usize, recorder: &mut Recorder) -> Result<()> {
        let Self { params, kernels, .. } = *self;
        self.latents.clear();
        for (group, PromptGroup { rows, images, .. }) in self.groups.iter().enumerate() {
            let start = |row| params.start_source(row, step);
            let rows = rows.iter().copied().filter(|&row| params.takes_step(row, step));
            for (source, rows) in group_by(rows, start) {
                let mut latent = params.read_latent(kernels, source)?;
                if params.conditioning.has_init_image {
                    let image = kernels.upload_unrounded(&images[0]).computed()?;
                    let sigma = params.schedule.sigmas[step];
                    latent = kernels.mix(&[(&latent, sigma), (&image, 1.0 - sigma)]).computed()?;
                }
                let latent = kernels.floats(&latent, params.outputs.latent_dtype).computed()?;
                recorder.latent(&rows, step, &latent)?;
                self.latents.push(SharedLatent {
                    rows,
                    group,
                    latent,
                    denoised: None,
                    carried: None,
                    teacache: Default::default(),
                });
            }
        }
        Ok(())
    }

    /// For each latent in turn: its prompt, then its negative prompt if guidance is on, then its
    /// prompt with layers skipped on the steps that call for it. Each comes with its TeaCache slot.
    pub fn evaluations(
        &mut self,
        step: usize,
        lora: &LoraStack,
    ) -> (Vec<Evaluation>, Vec<Option<CacheSlot<'_>>>) {
        let DiffusionParams { guidance, schedule, .. } = self.params;
        let num_branches = 1 + usize::from(guidance.steps[step].cfg_scale.is_some());
        let skip = guidance.skip_layers.as_ref().filter(|skip| skip.steps.contains(&step));
        let mut conditions = HashMap::new();
        let expert = guidance.steps[step].expert;
        let modulations_of = |count: usize| {
            let position = schedule.steps_to_run.partition_point(|&other| other < step);
            let ahead = schedule.steps_to_run[position..].iter().copied();
            let steps = ahead.take_while(|&other| guidance.steps[other].expert == expert);
            Modulations::new(
                steps.take(count).map(|step| (step, schedule.timesteps[step])).collect(),
            )
        };
        if !self.modulations.covers(step) {
            self.modulations = modulations_of(self.modulation_steps);
        }
        let mut evaluation = |latent: &Tensor, prompt: &Rc<PreparedPrompt>, skipped_layers| {
            let condition = conditions.entry(Rc::as_ptr(prompt)).or_insert_with(|| {
                Rc::new(StepCondition {
                    prompt: prompt.clone(),
                    expert,
                    uses_cudnn: self.uses_cudnn,
                    compute_dtype: self.compute_dtype,
                    step,
                    embedded_guidance: guidance.embedded,
                    lora: lora.clone(),
                    modulations: match prompt.pooled {
                        Some(_) => modulations_of(1),
                        None => self.modulations.clone(),
                    },
                })
            });
            let condition = condition.clone();
            Evaluation { latent: latent.clone(), condition, skipped_layers, returns_hidden: false }
        };
        let mut evaluations = Vec::new();
        let mut slots = Vec::new();
        for SharedLatent { rows, latent, group, teacache, .. } in &mut self.latents {
            let prompts = &self.groups[*group].prompts;
            for (cfg_branch, cache) in teacache[..num_branches].iter_mut().enumerate() {
                evaluations.push(evaluation(latent, &prompts[cfg_branch], Vec::new()));
                slots.push(Some(CacheSlot { cache, rows, cfg_branch }));
            }
            if let Some(skip) = skip {
                evaluations.push(evaluation(latent, &prompts[0], skip.layers.clone()));
                slots.push(None);
            }
        }
        (evaluations, slots)
    }

    /// Takes every latent through `step`, given the velocities of its [`evaluations`](Self::evaluations).
    /// Samples that share a latent part here if their noise differs.
    pub fn step(
        &mut self,
        step: usize,
        velocities: &[Tensor],
        is_previewed: bool,
        recorder: &mut Recorder,
    ) -> Result<()> {
        let Self { params, kernels, .. } = *self;
        let DiffusionParams { guidance, schedule, outputs, .. } = params;
        let has_velocity = outputs.velocity_steps.binary_search(&step).is_ok();
        let cfg_scale = guidance.steps[step].cfg_scale;
        let next_transition = schedule.transitions.get(step + 1);
        let keeps_denoised =
            is_previewed || next_transition.is_some_and(|next| next.history_weight.is_some());
        let skip_scale = guidance.skip_layers.as_ref().map(|skip| skip.scale);
        let per_latent = velocities.chunks(velocities.len() / self.latents.len());
        for (shared, velocities) in std::mem::take(&mut self.latents).into_iter().zip(per_latent) {
            let rescale = |(weight, patch)| {
                let [conditional, unconditional] = [&velocities[0], &velocities[1]];
                kernels.rescaled_guidance(Rescaled { conditional, unconditional, weight, patch })
            };
            let rescaled =
                cfg_scale.zip(guidance.rescale_patch_size).map(rescale).transpose().computed()?;
            let velocity = Guided {
                conditional: rescaled.as_ref().unwrap_or(&velocities[0]),
                unconditional: velocities.get(1).zip(cfg_scale).filter(|_| rescaled.is_none()),
                skipped: velocities.get(2).zip(skip_scale),
            };
            let guided = (has_velocity || outputs.debug_tensors)
                .then(|| guided_velocity(kernels, &shared.latent, velocity))
                .transpose()?;
            if let Some(guided) = &guided {
                recorder.velocity(&shared.rows, step, guided)?;
            }
            let is_stochastic = params.fields.sde_column(shared.rows[0], step).is_some();
            let stochastic = schedule.sde_transitions[step].filter(|_| is_stochastic);
            let transition = stochastic.unwrap_or(schedule.transitions[step]);
            let previous = shared.denoised.as_ref();
            let carried = shared.carried.as_ref();
            let terms =
                [previous.zip(transition.history_weight), carried.zip(transition.carried_weight)];
            let terms: Vec<_> = terms.into_iter().flatten().collect();
            let history =
                (!terms.is_empty()).then(|| kernels.mix(&terms)).transpose().computed()?;

            // Outside its mask the latent lies on the line from the image to the initial noise. It moves
            // along that line, so a rollout that resumes needs nothing but the latent.
            let inpainting = self.groups[shared.group].inpainting.as_ref();
            let ratio = schedule.sigmas[step + 1] / schedule.sigmas[step];
            let image = inpainting.and_then(|inpainting| inpainting.image.as_ref());
            let kept =
                image.map(|image| kernels.mix(&[(&shared.latent, ratio), (image, 1.0 - ratio)]));
            let kept = kept.transpose().computed()?;

            for (source, rows) in group_by(shared.rows, |row| params.step_outcome(row, step)) {
                let drawn = source.map(|source| params.read_latent(kernels, source)).transpose()?;
                let operation = Step {
                    velocity,
                    latent_weight: transition.latent_weight,
                    velocity_weight: transition.velocity_weight,
                    history: history.as_ref().map(|history| (history, 1.0)),
                    denoise_from: keeps_denoised.then_some(schedule.sigmas[step]),
                    outcome: match drawn.as_ref().zip(transition.noise) {
                        Some((next, _)) if params.task == Task::Replay => Outcome::Given(next),
                        Some((drawn, noise)) => Outcome::Drawn(drawn, noise.std),
                        None => Outcome::Mean,
                    },
                    kept: inpainting
                        .zip(kept.as_ref().or(drawn.as_ref()))
                        .map(|(MaskTensors { mask, .. }, values)| Kept { mask, values }),
                    round_to: outputs.latent_dtype,
                };
                let stepped = kernels.step(&shared.latent, operation).computed()?;
                recorder.step(&rows, step, &stepped)?;
                if outputs.debug_tensors {
                    let tensors = [drawn.as_ref(), Some(&stepped.mean), guided.as_ref()];
                    recorder.debug(&rows, step, tensors)?;
                }
                let carry = |weights: [f32; 4]| {
                    let tensors =
                        [Some(&shared.latent), stepped.denoised.as_ref(), previous, carried];
                    let terms = zip(tensors, weights).filter_map(|(x, weight)| Some((x?, weight)));
                    kernels.mix(&terms.collect::<Vec<_>>())
                };
                self.latents.push(SharedLatent {
                    rows,
                    group: shared.group,
                    carried: transition.carry.map(carry).transpose().computed()?,
                    teacache: shared.teacache.clone(),
                    latent: stepped.next,
                    denoised: stepped.denoised,
                });
            }
        }
        Ok(())
    }
}

/// The velocity after guidance, which is the mean of a step that adds nothing else.
fn guided_velocity(kernels: &Kernels, latent: &Tensor, velocity: Guided) -> Result<Tensor> {
    let operation = Step {
        velocity,
        latent_weight: 0.0,
        velocity_weight: 1.0,
        history: None,
        denoise_from: None,
        outcome: Outcome::Mean,
        kept: None,
        round_to: DType::F32,
    };
    Ok(kernels.step(latent, operation).computed()?.mean)
}
