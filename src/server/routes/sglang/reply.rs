//! A trajectory as SGLang's msgpack array, with a map for each sample.

use rmpv::Value as Packed;
use safetensors::{Dtype, tensor::TensorView};

use super::{RolloutRequest, VideoDtype};
use crate::error::{Result, failed};
use crate::pipelines::{IMAGE_MASK, MASK};
use crate::request::IMAGES;
use crate::request::{Arrays, CfgBranch, DEBUG_TENSORS, Slice, Trajectory, sorted_set};

fn map(entries: impl IntoIterator<Item = (&'static str, Packed)>) -> Packed {
    Packed::Map(entries.into_iter().map(|(key, value)| (key.into(), value)).collect())
}

fn tensor(dtype: Dtype, shape: &[usize], bytes: &[u8]) -> Result<Packed> {
    let name = match dtype {
        Dtype::I64 => "torch.int64",
        Dtype::U8 => "torch.uint8",
        _ => "torch.float32",
    };
    let view = TensorView::new(dtype, shape.to_vec(), bytes);
    let data = view.and_then(|view| safetensors::serialize([("t", view)], None));
    Ok(map([
        ("__tensor__", true.into()),
        ("data", data.map_err(|error| failed!("cannot write a tensor: {error}"))?.into()),
        ("shape", shape.iter().copied().map(Packed::from).collect()),
        ("dtype", name.into()),
    ]))
}

fn floats(shape: &[usize], values: &[f32]) -> Result<Packed> {
    tensor(Dtype::F32, shape, bytemuck::cast_slice(values))
}

/// Takes `[channels, height, width]` to a row for each patch, ordered by channel and then position.
fn patch_rows(latent: Slice, patch: usize) -> Vec<f32> {
    let values = latent.values();
    let &[channels, height, width] = latent.shape else { return values };
    let mut rows = Vec::with_capacity(values.len());
    for top in (0..height).step_by(patch) {
        for left in (0..width).step_by(patch) {
            for channel in 0..channels {
                for y in top..top + patch {
                    let start = (channel * height + y) * width + left;
                    rows.extend_from_slice(&values[start..][..patch]);
                }
            }
        }
    }
    rows
}

pub struct RolloutReply {
    pub body: RolloutRequest,
    pub trajectory: Trajectory,
    pub debug_tensors: Arrays,
}

impl RolloutReply {
    pub fn pieces(&self) -> Result<Vec<Vec<u8>>> {
        // msgpack's mark for an array with a 32-bit length.
        let mut pieces =
            vec![[&[0xdd], &(self.trajectory.rows() as u32).to_be_bytes()[..]].concat()];
        for row in 0..self.trajectory.rows() {
            let mut piece = Vec::new();
            rmpv::encode::write_value(&mut piece, &self.sample(row)?)
                .map_err(|error| failed!("cannot write the reply: {error}"))?;
            piece.shrink_to_fit();
            pieces.push(piece);
        }
        Ok(pieces)
    }

    fn sample(&self, row: usize) -> Result<Packed> {
        let Self { body, trajectory: Trajectory { header, .. }, .. } = self;
        let part = |is_wanted: bool, make: fn(&Self, usize) -> Result<Packed>| {
            if is_wanted { make(self, row) } else { Ok(Packed::Nil) }
        };
        let has_latents = body.wants(body.rollout_return_dit_trajectory);
        let conditions = body.wants(body.rollout_return_denoising_env).then(|| self.conditions());
        let warnings = header.warnings.iter().map(|warning| Packed::from(warning.as_str()));
        Ok(map([
            ("request_id", header.request.id.as_deref().unwrap_or_default().into()),
            ("prompt", body.prompt.as_str().into()),
            ("seed", header.request.sample_seeds()[row].into()),
            ("generated_output", self.output(row)?),
            ("rollout_log_probs", part(body.is_rollout(), Self::log_probs)?),
            ("rollout_debug_tensors", part(!self.debug_tensors.is_empty(), Self::debug_tensors)?),
            ("denoising_env", conditions.unwrap_or(Ok(Packed::Nil))?),
            ("dit_trajectory", part(has_latents, Self::latents)?),
            ("inference_time_s", header.timings.values().sum::<f64>().into()),
            ("peak_memory_mb", Packed::Nil),
            ("weight_version", header.provenance.weight_version.as_str().into()),
            ("warnings", warnings.collect()),
        ]))
    }

    /// Channels first, and for a video then frames.
    fn output(&self, row: usize) -> Result<Packed> {
        let Some(pixels) = self.trajectory.tensor("pixels") else { return Ok(Packed::Nil) };
        let frames = pixels.at(&[row]);
        let values = frames.values();
        let channels = frames.shape[3];
        let plane = |channel: usize| values[channel..].iter().step_by(channels).copied();
        let planes: Vec<f32> = (0..channels).flat_map(plane).collect();
        let is_video = self.trajectory.required("latents")?.shape().len() > 5;
        let shape = [&[channels], &frames.shape[usize::from(!is_video)..3]].concat();
        if self.body.rollout_video_dtype != Some(VideoDtype::Uint8) {
            return floats(&shape, &planes);
        }
        // SGLang rounds down here.
        let bytes: Vec<u8> = planes.iter().map(|value| (value * 255.0) as u8).collect();
        tensor(Dtype::U8, &shape, &bytes)
    }

    /// SGLang counts only the steps that run, and an image's strength skips the steps before this one.
    fn first_step(&self) -> usize {
        self.trajectory.header.request.first_step()
    }

    /// Stacks latents, or tensors of their shape, as the model's denoiser takes them.
    fn stacked<'a>(&self, latents: impl ExactSizeIterator<Item = Slice<'a>>) -> Result<Packed> {
        let count = latents.len();
        let shape = &self.trajectory.required("latents")?.shape()[2..];
        let Some(patch) = self.body.patch else {
            let bytes = latents.map(|latent| latent.bytes).collect::<Vec<_>>().concat();
            return tensor(Dtype::F32, &[&[count], shape].concat(), &bytes);
        };
        let values: Vec<f32> = latents.flat_map(|latent| patch_rows(latent, patch)).collect();
        let area = patch * patch;
        floats(&[count, shape[1] * shape[2] / area, shape[0] * area], &values)
    }

    /// A value for each stochastic step, spread over all steps with zeros between.
    fn by_step(&self, name: &str, indices: &[usize]) -> Vec<f32> {
        let request = &self.trajectory.header.request;
        let mut values = vec![0.0; request.steps.unwrap_or(0)];
        let scored =
            self.trajectory.tensor(name).map_or(Vec::new(), |array| array.at(indices).values());
        request.sde_steps(0).iter().zip(scored).for_each(|(&step, value)| values[step] = value);
        values.split_off(self.first_step())
    }

    fn log_probs(&self, row: usize) -> Result<Packed> {
        let values = self.by_step("log_probs", &[row]);
        floats(&[values.len()], &values)
    }

    fn debug_tensors(&self, row: usize) -> Result<Packed> {
        let [noises, means, velocities] = DEBUG_TENSORS.map(|name| {
            let by_step = &self.debug_tensors[name];
            let steps = self.first_step()..by_step.shape()[1];
            self.stacked(steps.map(|step| by_step.at(&[row, step])))
        });
        let deviations = self.by_step("step_std", &[]);
        Ok(map([
            ("rollout_variance_noises", noises?),
            ("rollout_prev_sample_means", means?),
            ("rollout_noise_std_devs", floats(&[deviations.len(), 1], &deviations)?),
            ("rollout_model_outputs", velocities?),
        ]))
    }

    /// The denoiser's keywords for one guidance branch.
    fn arguments(&self, branch: CfgBranch) -> Result<Packed> {
        let condition =
            |name| self.trajectory.tensor(&branch.tensor(name)).map(|rows| rows.at(&[0]));
        let Some(embeds) = condition("embeds") else { return Ok(Packed::Nil) };
        let mask = condition(MASK).map(|mask| mask.values());
        // A trainer makes its own mask from the length, so no padding is sent.
        let unpadded = |mask: &[f32]| mask.iter().take_while(|&&shown| shown != 0.0).count();
        let length = mask.as_deref().map_or(embeds.shape[0], unpadded);
        let width = embeds.shape[1];
        let hidden_states = floats(&[length, width], &embeds.values()[..length * width])?;
        let mut arguments = vec![("encoder_hidden_states", hidden_states)];
        if let Some(pooled) = condition("pooled") {
            arguments.push(("pooled_projections", floats(pooled.shape, &pooled.values())?));
        }
        if let Some(image) = condition("image_embeds") {
            arguments.push(("encoder_hidden_states_image", floats(image.shape, &image.values())?));
        }
        if let Some(marks) = condition(IMAGE_MASK) {
            arguments.push(("img_mask", floats(&[length], &marks.values()[..length])?));
        }
        // Of the packed families only Qwen's have a mask, and they work out positions from these sizes.
        if let Some((mask, patch)) = mask.zip(self.body.patch) {
            let latent = &self.trajectory.required("latents")?.shape()[2..];
            let mut shapes = Vec::from_iter(self.image_latents().map(|image| image.shape));
            // Qwen-Image-2.1's latent comes after its references.
            shapes.insert(if condition(IMAGE_MASK).is_some() { shapes.len() } else { 0 }, latent);
            let grid = |shape: &[usize]| {
                Packed::Array([1, shape[1] / patch, shape[2] / patch].map(Packed::from).to_vec())
            };
            let only = |item: Packed| Packed::Array(vec![item]);
            arguments.extend([
                ("encoder_hidden_states_mask", floats(&[length], &mask[..length])?),
                ("txt_seq_lens", only(length.into())),
                ("img_shapes", only(shapes.into_iter().map(grid).collect())),
            ]);
        }
        Ok(map(arguments))
    }

    /// The latents of the input images that the denoiser sees.
    fn image_latents(&self) -> impl Iterator<Item = Slice<'_>> {
        let names = IMAGES.iter().filter(|_| self.body.sees_images);
        names.map_while(|names| Some(self.trajectory.tensor(names.latent)?.at(&[0])))
    }

    /// Packed like the latents, and one after another.
    fn image_arguments(&self) -> Result<Packed> {
        let Some(first) = self.image_latents().next() else { return Ok(map([])) };
        let latent = match self.body.patch {
            Some(patch) => {
                let values =
                    Vec::from_iter(self.image_latents().flat_map(|image| patch_rows(image, patch)));
                let width = first.shape[0] * patch * patch;
                floats(&[values.len() / width, width], &values)?
            }
            None => floats(first.shape, &first.values())?,
        };
        Ok(map([("image_latent", latent)]))
    }

    fn conditions(&self) -> Result<Packed> {
        let guidance = self.trajectory.header.request.embedded_guidance;
        Ok(map([
            ("image_kwargs", self.image_arguments()?),
            ("pos_cond_kwargs", self.arguments(CfgBranch::Positive)?),
            ("neg_cond_kwargs", self.arguments(CfgBranch::Negative)?),
            ("guidance", guidance.map_or(Ok(Packed::Nil), |scale| floats(&[1], &[scale as f32]))?),
        ]))
    }

    fn latents(&self, row: usize) -> Result<Packed> {
        let first = self.first_step();
        let latents = self.trajectory.required("latents")?;
        // Both ends of each stochastic step are kept, whether they were asked for or not.
        let asked = self.body.rollout_return_step_indices.clone().map(sorted_set);
        let is_asked =
            |index| asked.as_ref().is_none_or(|asked| asked.binary_search(&index).is_ok());
        let kept = self.trajectory.header.request.positions().into_iter().enumerate();
        let (columns, indices): (Vec<usize>, Vec<i64>) = kept
            .filter(|(_, position)| is_asked(position - first))
            .map(|(column, position)| (column, (position - first) as i64))
            .unzip();
        let from_first = |name| {
            self.trajectory.required(name).map(|array| array.at(&[]).values().split_off(first))
        };
        let sigmas = from_first("sigmas")?;
        let mut timesteps = from_first("timesteps")?;
        // The final latent has one too.
        timesteps.push(0.0);
        let indices = tensor(Dtype::I64, &[indices.len()], bytemuck::cast_slice(&indices))?;
        Ok(map([
            ("latents", self.stacked(columns.iter().map(|&column| latents.at(&[row, column])))?),
            ("latent_step_indices", indices),
            ("timesteps", floats(&[timesteps.len()], &timesteps)?),
            ("sigmas", floats(&[sigmas.len()], &sigmas)?),
        ]))
    }
}
