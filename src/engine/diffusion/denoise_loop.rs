//! One request's denoising loop: encode the prompts, take the steps, decode the latents.
//!
//! A request goes through in micro-batches, so that its working memory does not grow with its number
//! of samples. The loop never runs the denoiser's blocks itself. It leaves evaluations in its
//! [`ForwardQueue`] and awaits them, and the batcher runs them with those of other requests.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use rollflow_kernels::{Download, Tensor};

use super::encoder_cache::{EncoderCache, Encoders, InputImage};
use super::forward_queue::{ForwardQueue, Modulations};
use super::inputs::{ImageSource, PromptSource, group_by};
use super::memory::MemoryPlan;
use super::micro_batch::{MicroBatch, PromptGroup};
use super::recorder::{Recorder, denormalize};
use super::teacache::TeaCacheStep;
use crate::engine::policy::Policy;
use crate::error::{Computed, Result, failed};
use crate::executor::Executor;
use crate::layers::ForwardContext;
use crate::models::denoisers::PreparedPrompt;
use crate::pipelines::{Conditions, ImageFeatures, Pipeline};
use crate::progress::{Progress, Unit};
use crate::request::{Array, CfgBranch, DEBUG_TENSORS, DiffusionParams, ElementType, IMAGES};
use crate::request::{RequestOutput, Slice, Task, values};
use crate::runner::PromptBatch;
use crate::weights::LoraStack;

/// Qwen-Image's modulations take 4 MB a step.
const MAX_MODULATION_STEPS: usize = 16;

const REFUSED_BY_CUDNN: &str = "on this GPU some shapes of attention run without cuDNN, so a replay \
    is exact only where the same ones do; attention_backend rollflow has no such limit";

/// What a caller hears of a request while it runs.
#[derive(Default)]
pub struct Hooks {
    pub on_progress: Option<Box<dyn Fn(Progress<'static>) + Send + Sync>>,
    pub previews: Option<Previews>,
}

/// Images of where the first sample is heading, at evenly spaced steps.
pub struct Previews {
    pub count: usize,
    pub send: Box<dyn Fn(Preview) + Send + Sync>,
}

pub struct Preview {
    pub index: usize,
    pub steps_taken: usize,
    pub num_steps: usize,
    /// u8 `[1, height, width, channels]`.
    pub pixels: Array,
}

/// All that a denoising loop is built from.
pub struct Job {
    pub params: Arc<DiffusionParams>,
    pub hooks: Arc<Hooks>,
    pub plan: MemoryPlan,
    pub executor: Arc<Executor>,
    pub encoder_cache: Arc<EncoderCache>,
}

impl Job {
    pub async fn run(&self, mut policy: Policy, queue: &ForwardQueue) -> Result<RequestOutput> {
        let engine = &mut policy.provenance.engine;
        if engine.cudnn.is_some() && !self.params.allows_cudnn {
            engine.set_attention(None);
        }
        let denoise_loop = DenoiseLoop {
            job: self,
            params: &self.params,
            pipeline: self.executor.runner.model.pipeline()?,
            lora: &policy.lora,
            queue,
            recorder: Recorder::new(&self.params, self.executor.runner.kernels()),
            progress: 0,
            output: RequestOutput { provenance: policy.provenance, ..RequestOutput::default() },
        };
        denoise_loop.run().await
    }
}

struct DenoiseLoop<'a> {
    job: &'a Job,
    params: &'a DiffusionParams,
    pipeline: &'a Pipeline,
    lora: &'a LoraStack,
    queue: &'a ForwardQueue,
    recorder: Recorder<'a>,
    /// Steps and decodes that are done, each counted once for every sample that it served.
    progress: usize,
    output: RequestOutput,
}

/// Where a [`PromptGroup`] comes from.
struct GroupSource<'a> {
    /// One for each CFG branch.
    prompts: Vec<PromptSource<'a>>,
    images: Vec<ImageSource<'a>>,
    mask: Option<Slice<'a>>,
    rows: Vec<usize>,
    /// The request's prompts that it stands for. If their samples span several micro-batches, only
    /// the first lists them.
    prompt_indices: Vec<usize>,
}

impl<'a> DenoiseLoop<'a> {
    async fn run(mut self) -> Result<RequestOutput> {
        self.report_progress(0);
        for sources in self.micro_batches() {
            let mut clock = Instant::now();
            let (groups, conditions) = self.encode(&sources).await?;
            self.add_time("encode", &mut clock);
            let kernels = self.context().kernels;
            let uses_cudnn = self.output.provenance.engine.cudnn.is_some();
            let mut batch = MicroBatch {
                params: self.params,
                kernels,
                uses_cudnn,
                compute_dtype: self.output.provenance.engine.compute_dtype(),
                groups,
                latents: Vec::new(),
                modulations: Modulations::new(<_>::default()),
                // A large pass shows that there is memory to spare.
                modulation_steps: self.job.plan.pass_size.min(MAX_MODULATION_STEPS),
            };
            match self.params.task {
                Task::Rollout | Task::Replay => {
                    self.denoise(&mut batch, &sources, &conditions).await?;
                    self.add_time("denoise", &mut clock);
                }
                Task::Decode => batch.load_latents(0, &mut self.recorder)?,
                Task::Encode => {}
            }
            if self.params.outputs.pixels {
                self.decode(&batch).await?;
                self.add_time("decode", &mut clock);
            }
        }
        let uses_cudnn = self.output.provenance.engine.cudnn.is_some();
        if uses_cudnn && self.context().kernels.cudnn_has_refused_shape() {
            self.output.warnings.push(REFUSED_BY_CUDNN.to_owned());
        }
        let mut tensors = self.recorder.tensors;
        let debug = DEBUG_TENSORS.iter().filter_map(|name| tensors.remove_entry(*name));
        Ok(RequestOutput { debug_tensors: debug.collect(), tensors, ..self.output })
    }

    async fn denoise(
        &mut self,
        batch: &mut MicroBatch<'_>,
        sources: &[GroupSource<'a>],
        conditions: &[Vec<Conditions>],
    ) -> Result<()> {
        let params = self.params;
        let mut current_expert = None;
        for &step in &params.schedule.steps_to_run {
            // A replay starts every step from the trajectory.
            if current_expert.is_none() || params.task == Task::Replay {
                batch.load_latents(step, &mut self.recorder)?;
            }
            if batch.latents.is_empty() {
                continue;
            }
            let expert = params.guidance.steps[step].expert;
            if current_expert.replace(expert) != Some(expert) {
                let prompts = self.prepare_prompts(expert, batch, sources, conditions).await?;
                batch.switch_expert(prompts);
            }
            let (evaluations, cache_slots) = batch.evaluations(step, self.lora);
            let num_evaluations = evaluations.len();
            let (velocities, num_computed) = match &params.teacache {
                None => (self.queue.evaluate(evaluations).await, num_evaluations),
                Some(teacache) => {
                    let cached = TeaCacheStep {
                        executor: &self.job.executor,
                        queue: self.queue,
                        params,
                        teacache,
                        recorder: &mut self.recorder,
                        observations: &mut self.output.teacache_observations,
                    };
                    cached.run(step, evaluations, cache_slots).await?
                }
            };
            self.output.denoiser_evaluations += num_computed as u64;
            let previews = self.previews_due(step);
            batch.step(step, &velocities, !previews.is_empty(), &mut self.recorder)?;
            self.recorder.advance()?;
            self.send_previews(batch, step, &previews)?;
            self.report_progress(batch.groups.iter().map(|group| group.rows.len()).sum());
        }
        self.recorder.flush()
    }

    /// Groups the samples that have equal prompts, images, masks and SDE windows, and packs the groups into micro-batches.
    fn micro_batches(&self) -> Vec<Vec<GroupSource<'a>>> {
        let params @ DiffusionParams { fields, shapes, .. } = self.params;
        let sources = |prompt| {
            let images = (params.image_sources(prompt), params.mask_source(prompt));
            (params.prompt_sources(prompt), images, fields.sde_steps(prompt))
        };
        let MemoryPlan { micro_batch_prompts, micro_batch_samples, .. } = self.job.plan;
        let size = fields.group_size();
        let mut batches: Vec<Vec<GroupSource>> = Vec::new();
        let mut num_samples = 0;
        for ((prompts, (images, mask), _), mut prompt_indices) in
            group_by(0..shapes.num_prompts, sources)
        {
            let rows = prompt_indices.iter().flat_map(|prompt| prompt * size..(prompt + 1) * size);
            for rows in rows.collect::<Vec<_>>().chunks(micro_batch_samples) {
                let source = GroupSource {
                    prompts: prompts.clone(),
                    images: images.clone(),
                    mask,
                    rows: rows.to_vec(),
                    prompt_indices: std::mem::take(&mut prompt_indices),
                };
                num_samples += rows.len();
                let has_room =
                    |groups| num_samples <= micro_batch_samples && groups < micro_batch_prompts;
                match batches.last_mut() {
                    Some(batch) if has_room(batch.len()) => batch.push(source),
                    _ => {
                        batches.push(vec![source]);
                        num_samples = rows.len();
                    }
                }
            }
        }
        batches
    }

    fn context(&self) -> ForwardContext<'a> {
        self.job.executor.runner.local_context(self.lora)
    }

    /// Returns groups whose prompts are not prepared yet, and each group's conditions by CFG branch.
    async fn encode(
        &mut self,
        sources: &[GroupSource<'a>],
    ) -> Result<(Vec<PromptGroup>, Vec<Vec<Conditions>>)> {
        let mut groups = Vec::new();
        let mut conditions = Vec::new();
        for source in sources {
            let sizes = &self.params.conditioning.images;
            let pixels = source.images.iter().zip(sizes);
            let pixels = Vec::from_iter(
                pixels.map(|(image, sizes)| Some(InputImage::new(image.pixels?, sizes.encoded))),
            );
            let seen = Vec::from_iter(pixels.iter().flatten().copied());
            let (mut branches, mut features) = (Vec::new(), Vec::new());
            for (prompt, &branch) in source.prompts.iter().zip(self.params.fields.cfg_branches()) {
                let indices = &source.prompt_indices;
                branches.push(self.encode_prompt(prompt, &seen, &mut features, branch, indices)?);
                self.queue.yield_if_due().await;
            }
            let mut images = Vec::new();
            for (index, pixels) in pixels.into_iter().enumerate() {
                images.push(self.encode_image(source, index, pixels)?);
                self.queue.yield_if_due().await;
            }
            conditions.push(branches);
            let rows = source.rows.clone();
            groups.push(PromptGroup::new(self.params, self.context().kernels, rows, images)?);
        }
        Ok((groups, conditions))
    }

    fn encoders(&self) -> Encoders<'a> {
        Encoders {
            cache: &self.job.encoder_cache,
            runner: &self.job.executor.runner,
            lora: self.lora,
            compute_dtype: self.output.provenance.engine.compute_dtype(),
        }
    }

    fn encode_prompt(
        &mut self,
        source: &PromptSource,
        images: &[InputImage],
        features: &mut Vec<ImageFeatures>,
        branch: CfgBranch,
        prompt_indices: &[usize],
    ) -> Result<Conditions> {
        let text = match source {
            PromptSource::Text(text) => text,
            PromptSource::Encoded(slices) => {
                return slices.iter().map(|(name, slice)| Ok((*name, slice.tensor()?))).collect();
            }
        };
        let length = self.params.conditioning.max_sequence_length;
        let encoded = self.encoders().prompt(text, length, images, features)?;
        if !encoded.warnings.is_empty() {
            let kind = if branch == CfgBranch::Positive { "prompt" } else { "negative prompt" };
            let details = encoded.warnings.join("; ");
            let warning = |index| format!("{kind} {index} was truncated: {details}");
            self.output.warnings.extend(prompt_indices.iter().map(warning));
        }
        for (name, tensor) in &encoded.conditions {
            self.recorder.condition(prompt_indices, branch.tensor(name), tensor)?;
        }
        Ok(encoded.conditions)
    }

    fn encode_image(
        &mut self,
        source: &GroupSource,
        index: usize,
        pixels: Option<InputImage>,
    ) -> Result<Tensor> {
        if let Some(latent) = source.images[index].latent {
            return latent.tensor();
        }
        let pixels = pixels.ok_or_else(|| failed!("an image has neither pixels nor a latent"))?;
        let latent = self.encoders().latent(
            pixels,
            self.encoded_mask(source),
            self.params.shapes.pixels[0],
        )?;
        self.recorder.condition(
            &source.prompt_indices,
            IMAGES[index].latent.to_owned(),
            &latent,
        )?;
        Ok(latent)
    }

    /// A mask either goes into the image's latent, or says what inpainting samples.
    fn encoded_mask<'s>(&self, source: &GroupSource<'s>) -> Option<Slice<'s>> {
        source.mask.filter(|_| self.params.inpainting.is_none())
    }

    /// Each group's prompts, as this expert needs them. Equal prompts are prepared once.
    async fn prepare_prompts(
        &self,
        expert: usize,
        batch: &MicroBatch<'_>,
        sources: &[GroupSource<'a>],
        conditions: &[Vec<Conditions>],
    ) -> Result<Vec<Vec<Rc<PreparedPrompt>>>> {
        let sees_images = self.pipeline.defaults.image.is_condition();
        let num_images = if sees_images { self.params.conditioning.images.len() } else { 0 };
        let mut prepared = HashMap::new();
        let mut by_group = Vec::new();
        for ((source, conditions), group) in sources.iter().zip(conditions).zip(&batch.groups) {
            let mut branches = Vec::new();
            for (prompt, conditions) in source.prompts.iter().zip(conditions) {
                let key = (prompt, &source.images[..num_images], self.encoded_mask(source));
                if let Entry::Vacant(vacant) = prepared.entry(key) {
                    let named = conditions.iter().map(|(name, x)| (name.to_string(), x.clone()));
                    vacant.insert(Rc::new(self.job.executor.prepare_prompt(&PromptBatch {
                        expert,
                        conditions: named.collect(),
                        images: group.images[..num_images].to_vec(),
                        latent_shape: self.params.shapes.latent.clone(),
                        compute_dtype: batch.compute_dtype,
                        lora: self.lora.clone(),
                    })?));
                    self.queue.yield_if_due().await;
                }
                branches.push(Rc::clone(&prepared[&key]));
            }
            by_group.push(branches);
        }
        Ok(by_group)
    }

    async fn decode(&mut self, batch: &MicroBatch<'_>) -> Result<()> {
        for shared in &batch.latents {
            self.queue.yield_if_due().await;
            let images = &batch.groups[shared.group].images;
            let frames = self.pipeline.decode(self.context(), &shared.latent, images)?;
            for (index, frame) in frames.enumerate() {
                self.recorder.frame(&shared.rows, index, &frame.computed()?)?;
                self.recorder.advance()?;
                self.queue.yield_if_due().await;
            }
            self.report_progress(shared.rows.len());
        }
        self.recorder.flush()
    }

    /// The indices of the previews that follow this step.
    fn previews_due(&self, step: usize) -> Vec<usize> {
        let steps = &self.params.schedule.steps_to_run;
        let previews = self.job.hooks.previews.as_ref();
        let count = previews.map_or(0, |previews| previews.count.min(steps.len()));
        (0..count).filter(|index| steps[(index + 1) * steps.len() / (count + 1)] == step).collect()
    }

    fn send_previews(&self, batch: &MicroBatch, step: usize, indices: &[usize]) -> Result<()> {
        if let Some(previews) = self.job.hooks.previews.as_ref().filter(|_| !indices.is_empty())
            && let Some(first) = batch.latents.iter().find(|shared| shared.rows.contains(&0))
            && let Some(denoised) = &first.denoised
            && let images = &batch.groups[first.group].images
            && let Some(frame) = self.pipeline.decode(self.context(), denoised, images)?.next()
        {
            let download = frame.and_then(|frame| self.context().kernels.download(&frame));
            let decoded = download.and_then(Download::wait).computed()?;
            let mut pixels = Array::zeros(ElementType::U8, &[&[1], decoded.dims()].concat());
            pixels.set(&[], &denormalize(values(&decoded)?, 255.0));
            let steps = &self.params.schedule.steps_to_run;
            let steps_taken = step + 1 - steps[0];
            let num_steps = steps.len();
            for &index in indices {
                (previews.send)(Preview { index, steps_taken, num_steps, pixels: pixels.clone() });
            }
        }
        Ok(())
    }

    fn add_time(&mut self, stage: &str, clock: &mut Instant) {
        let seconds = std::mem::replace(clock, Instant::now()).elapsed().as_secs_f64();
        *self.output.timings.entry(stage.to_owned()).or_default() += seconds;
    }

    fn report_progress(&mut self, samples: usize) {
        self.progress += samples;
        let Some(on_progress) = &self.job.hooks.on_progress else { return };
        let DiffusionParams { schedule, outputs, shapes, task, .. } = self.params;
        let stages = schedule.steps_to_run.len() + usize::from(outputs.pixels);
        on_progress(Progress {
            task: if *task == Task::Replay { "replaying" } else { "sampling" },
            done: self.progress as u64,
            total: (stages * shapes.num_samples) as u64,
            unit: Unit::Items,
        });
    }
}
