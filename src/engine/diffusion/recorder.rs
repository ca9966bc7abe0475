//! The tensors of a result, filled in as the loop computes them.
//!
//! What a GPU computed is read one step late, when the next step is already queued, so that the GPU
//! never waits for the host.

use std::collections::VecDeque;

use rollflow_kernels::{Download, Kernels, Stepped, Tensor};

use crate::error::{Computed, Error, ErrorKind, Result};
use crate::pipelines::MASK;
use crate::request::{Array, Arrays, CfgBranch, DEBUG_TENSORS, DiffusionParams, ElementType};
use crate::request::{LATENT_MASK, Task, is_image, values};

/// Bounds on what is on its way from a GPU. Past them, the oldest download is waited for.
const MAX_PENDING: usize = 1024;
const MAX_PENDING_BYTES: usize = 64 << 20;

pub struct Recorder<'a> {
    params: &'a DiffusionParams,
    kernels: &'a Kernels,
    pending: VecDeque<Pending>,
    pending_bytes: usize,
    /// Counts denoising steps and decoded frames.
    clock: usize,
    /// Complete only after [`flush`](Self::flush).
    pub tensors: Arrays,
}

struct Pending {
    target: Target,
    rows: Vec<usize>,
    download: Download,
    bytes: usize,
    clock: usize,
}

/// For a log-probability, the download is the step's squared error.
enum Target {
    Column { tensor: &'static str, column: usize },
    LogProb { step: usize },
    Frame { index: usize },
}

pub struct TensorSpec {
    name: &'static str,
    pub element: ElementType,
    pub shape: Vec<usize>,
}

/// The tensors that have a row for each sample.
pub fn layout(params: &DiffusionParams) -> Vec<TensorSpec> {
    use ElementType::{F32, U8};
    let DiffusionParams { fields, shapes, schedule, outputs, .. } = params;
    let rows = shapes.num_samples;
    let latents = |count: usize| [&[rows, count], &shapes.latent[..]].concat();
    let steps = schedule.timesteps.len();
    let sde_steps = fields.num_sde_steps();
    let velocity_steps = outputs.velocity_steps.len();
    let has_latents = params.task == Task::Rollout;
    let tensors = [
        (has_latents, "latents", fields.latent_type(), latents(outputs.positions.len())),
        (fields.sde.is_some(), "log_probs", F32, vec![rows, sde_steps]),
        (params.teacache.is_some(), "skipped", U8, vec![rows, fields.cfg_branches().len(), steps]),
        (outputs.means, "means", F32, latents(sde_steps)),
        (velocity_steps > 0, "velocities", F32, latents(velocity_steps)),
        (outputs.pixels, "pixels", fields.pixel_type(), [&[rows], &shapes.pixels[..]].concat()),
    ];
    let debug = DEBUG_TENSORS.map(|name| (outputs.debug_tensors, name, F32, latents(steps)));
    let wanted = tensors.into_iter().chain(debug).filter(|(is_wanted, ..)| *is_wanted);
    wanted.map(|(_, name, element, shape)| TensorSpec { name, element, shape }).collect()
}

impl<'a> Recorder<'a> {
    pub fn new(params: &'a DiffusionParams, kernels: &'a Kernels) -> Self {
        let zeros =
            |spec: TensorSpec| (spec.name.to_owned(), Array::zeros(spec.element, &spec.shape));
        let mut tensors: Arrays = layout(params).into_iter().map(zeros).collect();
        let DiffusionParams { fields, schedule, outputs, .. } = params;
        if !outputs.velocity_steps.is_empty() {
            let steps = Array::indices(outputs.velocity_steps.iter().copied());
            tensors.insert("velocity_steps".to_owned(), steps);
        }
        if params.task == Task::Rollout {
            if fields.sde.is_some() {
                let stds = Array::floats(&schedule.step_stds(fields));
                tensors.insert("step_std".to_owned(), stds.reshaped(fields.sde_shape()));
            }
            // A replay has no other way to the conditions and images that came with the request.
            let is_input = |name: &str| CfgBranch::of(name).is_some() || is_image(name);
            tensors.extend(params.tensors.clone().into_iter().filter(|(name, _)| is_input(name)));
            let latent_masks = params.inpainting.as_ref().map(|masks| masks.latent_masks.clone());
            tensors.extend(latent_masks.map(|masks| (LATENT_MASK.to_owned(), masks)));
        }
        Self { params, kernels, pending: VecDeque::new(), pending_bytes: 0, clock: 0, tensors }
    }

    pub fn latent(&mut self, rows: &[usize], position: usize, latent: &Tensor) -> Result<()> {
        let column = self.params.outputs.positions.binary_search(&position).ok();
        self.column("latents", rows, column, latent)
    }

    pub fn step(&mut self, rows: &[usize], step: usize, stepped: &Stepped) -> Result<()> {
        self.download(Target::LogProb { step }, rows, &stepped.squared_error)?;
        self.column("means", rows, self.params.fields.sde_column(rows[0], step), &stepped.mean)?;
        self.latent(rows, step + 1, &stepped.next)
    }

    pub fn velocity(&mut self, rows: &[usize], step: usize, guided: &Tensor) -> Result<()> {
        let column = self.params.outputs.velocity_steps.binary_search(&step).ok();
        self.column("velocities", rows, column, guided)
    }

    /// Takes the [`DEBUG_TENSORS`] in their order. A step without noise leaves zeros.
    pub fn debug(
        &mut self,
        rows: &[usize],
        step: usize,
        tensors: [Option<&Tensor>; 3],
    ) -> Result<()> {
        for (name, tensor) in DEBUG_TENSORS.into_iter().zip(tensors) {
            tensor.map_or(Ok(()), |tensor| self.column(name, rows, Some(step), tensor))?;
        }
        Ok(())
    }

    pub fn frame(&mut self, rows: &[usize], index: usize, decoded: &Tensor) -> Result<()> {
        self.download(Target::Frame { index }, rows, decoded)
    }

    pub fn skipped(&mut self, rows: &[usize], branch: usize, step: usize) {
        if let Some(array) = self.tensors.get_mut("skipped") {
            rows.iter().for_each(|&row| array.set(&[row, branch, step], &[1.0]));
        }
    }

    /// Stores a condition that the engine encoded for these prompts, if conditions were asked for.
    pub fn condition(&mut self, prompts: &[usize], name: String, tensor: &Tensor) -> Result<()> {
        if self.params.outputs.conditions {
            let element = if name.ends_with(MASK) { ElementType::U8 } else { ElementType::F32 };
            let shape = [&[self.params.shapes.num_prompts], tensor.dims()].concat();
            let array = self.tensors.entry(name).or_insert_with(|| Array::zeros(element, &shape));
            let values = values(tensor)?;
            prompts.iter().for_each(|&prompt| array.set(&[prompt], &values));
        }
        Ok(())
    }

    /// Ends a step or a frame, and stores what the one before it made.
    pub fn advance(&mut self) -> Result<()> {
        self.store_while(|recorder| recorder.pending[0].clock < recorder.clock)?;
        self.clock += 1;
        Ok(())
    }

    /// Stores all that is still on its way.
    pub fn flush(&mut self) -> Result<()> {
        self.store_while(|_| true)
    }

    /// Does nothing unless the result has that tensor and that column.
    fn column(
        &mut self,
        name: &'static str,
        rows: &[usize],
        column: Option<usize>,
        tensor: &Tensor,
    ) -> Result<()> {
        match column.filter(|_| self.tensors.contains_key(name)) {
            Some(column) => self.download(Target::Column { tensor: name, column }, rows, tensor),
            None => Ok(()),
        }
    }

    fn download(&mut self, target: Target, rows: &[usize], tensor: &Tensor) -> Result<()> {
        let download = self.kernels.download(tensor).computed()?;
        let bytes = tensor.byte_count();
        let rows = rows.to_vec();
        self.pending.push_back(Pending { target, rows, download, bytes, clock: self.clock });
        self.pending_bytes += bytes;
        self.store_while(|recorder| {
            !recorder.kernels.is_gpu()
                || recorder.pending.len() > MAX_PENDING
                || recorder.pending_bytes > MAX_PENDING_BYTES
        })
    }

    fn store_while(&mut self, is_due: impl Fn(&Self) -> bool) -> Result<()> {
        while !self.pending.is_empty()
            && is_due(self)
            && let Some(Pending { target, rows, download, bytes, .. }) = self.pending.pop_front()
        {
            self.pending_bytes -= bytes;
            let downloaded = download.wait().computed()?;
            match target {
                Target::Column { tensor, column } => {
                    self.store(tensor, &rows, column, &values(&downloaded)?)
                }
                Target::LogProb { step } => self.store_log_prob(&rows, step, &downloaded)?,
                Target::Frame { index } => self.store_frame(&rows, index, values(&downloaded)?)?,
            }
        }
        Ok(())
    }

    fn store(&mut self, name: &str, rows: &[usize], column: usize, values: &[f32]) {
        if let Some(array) = self.tensors.get_mut(name) {
            rows.iter().for_each(|&row| array.set(&[row, column], values));
        }
    }

    fn store_log_prob(&mut self, rows: &[usize], step: usize, partial_sums: &Tensor) -> Result<()> {
        let column = self.params.fields.sde_column(rows[0], step);
        let noise = column.and_then(|_| self.params.schedule.sde_transitions[step]?.noise);
        let squared_error: f64 = partial_sums.to_vec1::<f64>().computed()?.iter().sum();
        // The error is a mean over the whole latent, and a log-probability only over what was sampled.
        let prompt = rows[0] / self.params.fields.group_size();
        let share =
            self.params.inpainting.as_ref().map_or(1.0, |masks| masks.sampled_shares[prompt]);
        let log_prob = noise.map(|noise| noise.log_prob(squared_error / share));
        if !squared_error.is_finite() || log_prob.is_some_and(|value| !value.is_finite()) {
            let message = format!(
                "step {step} of sample {} gave NaN or infinity: the weights, guidance or noise \
                 overflowed the denoiser or the {} latent",
                rows[0],
                self.params.outputs.latent_dtype.as_str()
            );
            return Err(Error::new(ErrorKind::Overflow, message));
        }
        if let Some((column, log_prob)) = column.zip(log_prob) {
            self.store("log_probs", rows, column, &[log_prob]);
        }
        Ok(())
    }

    fn store_frame(&mut self, rows: &[usize], index: usize, decoded: Vec<f32>) -> Result<()> {
        if !decoded.iter().all(|value| value.is_finite()) {
            let message = format!("decoding sample {} gave NaN or infinity", rows[0]);
            return Err(Error::new(ErrorKind::Overflow, message));
        }
        let white = if self.params.fields.pixel_type() == ElementType::U8 { 255.0 } else { 1.0 };
        self.store("pixels", rows, index, &denormalize(decoded, white));
        Ok(())
    }
}

/// Takes the VAE's output from ±1 to between 0 and `white`.
pub fn denormalize(mut decoded: Vec<f32>, white: f32) -> Vec<f32> {
    decoded.iter_mut().for_each(|value| *value = (0.5 * *value + 0.5).clamp(0.0, 1.0) * white);
    decoded
}
