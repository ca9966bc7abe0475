//! A request's prompts, images and tensors, checked against its other fields and its model.

use super::draft::{Draft, Task};
use super::images::{ImageSizes, paints_over_image};
use super::shapes::{Shapes, check_shape};
use crate::error::{Error, Result, invalid, require, require_field};
use crate::pipelines::{IMAGE_MASK, MASK, TOKENS_PER_IMAGE_ROW};
use crate::request::fields::in_range;
use crate::request::tensor_names::{
    CfgBranch, IMAGES, INPAINTING_MASK, check_values, has_unencoded_image, is_image,
};

pub struct Conditioning {
    /// The names of the tensors that make up an encoded prompt, such as `embeds`.
    pub names: Vec<&'static str>,
    /// Empty if every prompt comes already encoded.
    pub text_encoders: Vec<String>,
    pub max_sequence_length: usize,
    /// Each prompt's input images.
    pub images: Vec<ImageSizes>,
    /// Whether denoising starts from the first image with noise added, as in image to image.
    pub has_init_image: bool,
    /// The most text tokens in a forward pass.
    pub text_tokens: usize,
}

impl Conditioning {
    pub(super) fn check(draft: &mut Draft, shapes: &Shapes, num_images: usize) -> Result<Self> {
        let Draft { ref mut fields, tensors, pipeline, task } = *draft;
        let is_replay = task == Task::Replay;
        let defaults = pipeline.defaults;
        let max_sequence_length =
            *fields.max_sequence_length.get_or_insert(defaults.max_sequence_length);
        in_range("max_sequence_length", max_sequence_length, 1..=defaults.sequence_length_limit)?;
        // A replay starts from stored latents, so it needs only the images that the denoiser sees.
        let num_images = if is_replay && !defaults.image.is_condition() { 0 } else { num_images };
        if num_images > 0 && has_unencoded_image(tensors) {
            pipeline.vae()?;
        }
        let adds_noise_to_image = defaults.image.allows_init_image()
            && paints_over_image(fields, pipeline, tensors.contains_key(INPAINTING_MASK));
        // Latents at a `start_step` have the image in them already.
        let starts_from_latents =
            is_replay || (fields.start_step.is_some() && tensors.contains_key("initial_latents"));
        let needs_encoders = task != Task::Decode && fields.needs_text_encoders(tensors);
        let mut conditioning = Self {
            names: pipeline.conditions.iter().map(|(name, _)| *name).collect(),
            text_encoders: if needs_encoders { pipeline.text_encoders()? } else { Vec::new() },
            max_sequence_length,
            images: Vec::new(),
            has_init_image: num_images > 0 && adds_noise_to_image && !starts_from_latents,
            text_tokens: defaults.extra_tokens + max_sequence_length,
        };
        if !is_replay {
            conditioning.check_rollout_tensors(draft, shapes)?;
        }
        fill_negative_prompts(draft, shapes.num_prompts)?;
        for index in 0..num_images {
            conditioning.images.push(ImageSizes::check(draft, shapes, index)?);
        }
        if needs_encoders {
            conditioning.check_vision_inputs(draft)?;
        }
        conditioning.check_conditions(draft, shapes)?;
        Ok(conditioning)
    }

    fn unknown_tensor(&self, name: &str) -> Error {
        let conditions = self.names.join(",");
        invalid!(
            field = name,
            "unknown tensor {name}; this model takes initial_latents, step_noise, image, image_2 to image_6, mask and {{conditions,negative}}.{{{conditions}}}"
        )
    }

    /// A trajectory's tensors have been checked when it was read.
    fn check_rollout_tensors(&self, draft: &Draft, shapes: &Shapes) -> Result<()> {
        let Draft { fields, tensors, .. } = draft;
        let Shapes { num_prompts, num_samples, .. } = *shapes;
        let latents = |leading: &[usize]| [leading, &shapes.latent].concat();
        for (name, array) in *tensors {
            let shape = array.shape();
            let allowed = match name.as_str() {
                "initial_latents" => vec![latents(&[num_samples]), latents(&[num_prompts])],
                "step_noise" => {
                    let widths = [fields.sde_window(0).len(), fields.num_sde_steps()];
                    widths.map(|steps| latents(&[num_samples, steps])).into()
                }
                _ if CfgBranch::of(name).is_some() || is_image(name) => vec![shape.to_vec()],
                _ => return Err(self.unknown_tensor(name)),
            };
            require!(
                field = name,
                allowed.iter().any(|allowed| allowed == shape),
                "tensor {name} has shape {shape:?}, but the request needs {:?}",
                allowed[0]
            );
            check_values(name, array)?;
        }
        if let Some(latents) = tensors.get("initial_latents")
            && latents.shape()[0] == num_samples
            && fields.shared_noise == Some(true)
            && !fields.resumes()
        {
            let group_start = |row: usize| row - row % fields.group_size();
            require_field!(
                "shared_noise",
                (0..num_samples).all(|row| latents.at(&[row]) == latents.at(&[group_start(row)])),
                "is set, but initial_latents differ within a group"
            );
        }
        Ok(())
    }

    /// Prompts that come already encoded may be longer than `max_sequence_length`.
    fn check_conditions(&mut self, draft: &Draft, shapes: &Shapes) -> Result<()> {
        let Draft { tensors, pipeline, .. } = draft;
        let is_unknown = |name: &&String| {
            CfgBranch::of(name).is_some_and(|(_, condition)| !self.names.contains(&condition))
        };
        if let Some(name) = tensors.keys().find(is_unknown) {
            return Err(self.unknown_tensor(name));
        }
        for branch in CfgBranch::BOTH.into_iter().filter(|branch| branch.is_given(tensors)) {
            let mut tokens = None;
            for (condition, axes) in &pipeline.conditions {
                let name = &branch.tensor(condition);
                let array = tensors.get(name).ok_or_else(|| {
                    invalid!(field = name, "tensor {name} is missing beside the other conditions")
                })?;
                // Masks have the length of `embeds`. WAN's `image_embeds` have a length of their own.
                let shared = tokens.filter(|_| condition.ends_with(MASK));
                let needed: Vec<_> = axes.iter().map(|axis| axis.or(shared)).collect();
                check_shape(name, array, shapes.num_prompts, &needed, "tokens")?;
                let token_axis = axes.iter().position(Option::is_none);
                tokens = tokens.or(token_axis.map(|axis| array.shape()[axis + 1]));
                let is_blank = |prompt: usize| !array.at(&[prompt]).values().contains(&1.0);
                let is_hidden = *condition == MASK && (0..shapes.num_prompts).any(is_blank);
                require!(field = name, !is_hidden, "tensor {name} hides all of a prompt");
            }
            self.text_tokens = self.text_tokens.max(tokens.unwrap_or(0));
            if self.names.contains(&IMAGE_MASK) {
                self.check_image_mask(draft, branch)?;
            }
        }
        Ok(())
    }

    /// Each image must have a run of marks of its length.
    fn check_image_mask(&self, draft: &Draft, branch: CfgBranch) -> Result<()> {
        let name = &branch.tensor(IMAGE_MASK);
        let [marks, masks] = [name, &branch.tensor(MASK)].map(|name| &draft.tensors[name]);
        let needed =
            Vec::from_iter(self.images.iter().map(|image| image.tokens / TOKENS_PER_IMAGE_ROW));
        for prompt in 0..marks.shape()[0] {
            let rows = marks.at(&[prompt]).values().into_iter().zip(masks.at(&[prompt]).values());
            let shown = Vec::from_iter(rows.filter(|(_, mask)| *mask == 1.0).map(|(mark, _)| mark));
            let runs = shown.split(|&mark| mark == 0.0).map(<[f32]>::len).filter(|&run| run > 0);
            let runs = Vec::from_iter(runs);
            require!(
                field = name,
                runs == needed,
                "tensor {name} marks runs of {runs:?} tokens, but the images need {needed:?}"
            );
        }
        Ok(())
    }

    /// A vision encoder reads pixels, and its tokens lengthen the prompt.
    fn check_vision_inputs(&mut self, draft: &Draft) -> Result<()> {
        let Some(vision) = draft.pipeline.vision_encoder() else { return Ok(()) };
        for (sizes, names) in self.images.iter().zip(IMAGES) {
            let name = names.pixels;
            let source = sizes.source.ok_or_else(|| {
                invalid!(field = name, "this model's prompts see the image, so they need tensor {name} and not only its latent")
            })?;
            let tokens = vision.num_tokens(source, sizes.encoded);
            let (width, height) = sizes.encoded;
            require!(
                field = name,
                !self.names.contains(&IMAGE_MASK) || tokens * TOKENS_PER_IMAGE_ROW == sizes.tokens,
                "{name} would be encoded at {width}x{height}, which is outside the range of the model's image processor"
            );
            self.text_tokens += tokens;
        }
        Ok(())
    }
}

fn fill_negative_prompts(draft: &mut Draft, num_prompts: usize) -> Result<()> {
    let Draft { fields, tensors, pipeline, .. } = draft;
    let count = fields.negative_prompts.as_ref().map_or(num_prompts, Vec::len);
    let fits = count == num_prompts;
    require_field!("negative_prompts", fits, "has {count} entries for {num_prompts} prompts");
    if fields.cfg_branches().len() > 1 && !CfgBranch::Negative.is_given(tensors) {
        let default = pipeline.guidance.default_negative_prompt;
        fields.negative_prompts.get_or_insert_with(|| vec![default.to_owned(); num_prompts]);
    }
    Ok(())
}
