//! A request's prompts, images and tensors, checked against its other fields and its model.

use super::draft::{Draft, Task};
use crate::error::{Error, Result, invalid, require, require_field};
use crate::pipelines::{ImageInput, MASK, Pipeline};
use crate::request::array::{Array, Arrays};
use crate::request::fields::{RequestFields, in_range};
use crate::request::tensor_names::{
    CfgBranch, IMAGES, ImageNames, check_values, has_unencoded_image, is_image,
};

pub struct Shapes {
    pub num_prompts: usize,
    /// Over all prompts. A result has a row for each.
    pub num_samples: usize,
    /// Of one sample.
    pub latent: Vec<usize>,
    /// `[frames, height, width, 3]`.
    pub pixels: Vec<usize>,
}

pub struct Conditioning {
    /// The names of the tensors that make up an encoded prompt, such as `embeds`.
    pub names: Vec<&'static str>,
    /// Empty if every prompt comes already encoded.
    pub text_encoders: Vec<String>,
    pub max_sequence_length: usize,
    /// How many input images each prompt has.
    pub num_images: usize,
    /// Whether denoising starts from the first image with noise added, as in image to image.
    pub has_init_image: bool,
    /// The most text tokens in a forward pass.
    pub text_tokens: usize,
    /// The tokens that reference images add to the latent's.
    pub image_tokens: usize,
}

/// The width and height: the request's, or else its image's, or else the model's.
pub fn image_size(fields: &RequestFields, pipeline: &Pipeline, tensors: &Arrays) -> (usize, usize) {
    let (width, height) = match tensors.get(IMAGES[0].pixels).map(Array::shape) {
        Some(&[_, height, width, _]) => (width, height),
        _ => (pipeline.defaults.width, pipeline.defaults.height),
    };
    (fields.width.unwrap_or(width), fields.height.unwrap_or(height))
}

/// Returns how many images each prompt has, and fills in the strength.
pub fn count_images(draft: &mut Draft) -> Result<usize> {
    let Draft { fields, tensors, pipeline, task } = draft;
    let is_given = |names: &&ImageNames| {
        tensors.contains_key(names.pixels) || tensors.contains_key(names.latent)
    };
    let count = IMAGES.iter().take_while(is_given).count();
    if let Some(ImageNames { pixels: stray, .. }) = IMAGES[count..].iter().find(is_given) {
        let missing = IMAGES[count].pixels;
        return Err(invalid!(field = stray, "tensor {stray} is given without {missing}"));
    }
    // Only the denoiser can need an image.
    if count > 0 || matches!(task, Task::Rollout | Task::Replay) {
        pipeline.check_image_count(count)?;
    }
    let allows_init_image = pipeline.defaults.image.allows_init_image();
    if count > 0 && allows_init_image {
        let strength = *fields.strength.get_or_insert(1.0);
        let is_valid = strength > 0.0 && strength <= 1.0;
        require_field!("strength", is_valid, "must be above 0 and at most 1, not {strength}");
    } else if fields.strength.take().is_some_and(|strength| strength != 1.0) {
        let why = if allows_init_image { "needs an image" } else { "applies only to image models" };
        return Err(invalid!(field = "strength", "`strength` {why}"));
    }
    Ok(count)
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
        let adds_noise_to_image = defaults.image == ImageInput::InitImage
            || fields.strength.is_some_and(|strength| strength < 1.0);
        // Latents at a `start_step` have the image in them already.
        let starts_from_latents =
            is_replay || (fields.start_step.is_some() && tensors.contains_key("initial_latents"));
        let needs_encoders = task != Task::Decode && fields.needs_text_encoders(tensors);
        let mut conditioning = Self {
            names: pipeline.conditions.iter().map(|(name, _)| *name).collect(),
            text_encoders: if needs_encoders { pipeline.text_encoders()? } else { Vec::new() },
            max_sequence_length,
            num_images,
            has_init_image: num_images > 0 && adds_noise_to_image && !starts_from_latents,
            text_tokens: defaults.extra_tokens + max_sequence_length,
            image_tokens: 0,
        };
        if !is_replay {
            conditioning.check_rollout_tensors(draft, shapes)?;
        }
        fill_negative_prompts(draft, shapes.num_prompts)?;
        conditioning.check_conditions(draft, shapes)?;
        conditioning.check_images(draft, shapes)?;
        Ok(conditioning)
    }

    fn unknown_tensor(&self, name: &str) -> Error {
        let conditions = self.names.join(",");
        invalid!(
            field = name,
            "unknown tensor {name}; this model takes initial_latents, step_noise, image and {{conditions,negative}}.{{{conditions}}}"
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
                let needed: Vec<_> = axes.iter().map(|axis| axis.or(tokens)).collect();
                check_shape(name, array, shapes.num_prompts, &needed, "tokens")?;
                let token_axis = axes.iter().position(Option::is_none);
                tokens = tokens.or(token_axis.map(|axis| array.shape()[axis + 1]));
                let is_blank = |prompt: usize| !array.at(&[prompt]).values().contains(&1.0);
                let is_hidden = *condition == MASK && (0..shapes.num_prompts).any(is_blank);
                require!(field = name, !is_hidden, "tensor {name} hides all of a prompt");
            }
            self.text_tokens = self.text_tokens.max(tokens.unwrap_or(0));
        }
        Ok(())
    }

    fn check_images(&mut self, draft: &Draft, shapes: &Shapes) -> Result<()> {
        let Draft { tensors, pipeline, .. } = draft;
        let geometry = pipeline.geometry;
        let is_reference = pipeline.defaults.image == ImageInput::Reference;
        for (index, names) in IMAGES[..self.num_images].iter().enumerate() {
            let ImageNames { pixels, latent } = *names;
            let has_any_size = is_reference && !(index == 0 && self.has_init_image);
            let mut tokens = 0;
            if let Some(array) = tensors.get(pixels) {
                let [height, width] =
                    [1, 2].map(|axis| Some(shapes.pixels[axis]).filter(|_| !has_any_size));
                let axes = [height, width, Some(3)];
                check_shape(pixels, array, shapes.num_prompts, &axes, "any")?;
                let named =
                    |error: Error| error.within(format!("tensor {pixels}")).for_field(pixels);
                let shape = geometry.latent_shape(array.shape()[2], array.shape()[1], 1);
                tokens = geometry.num_tokens(&shape.map_err(named)?);
            }
            if let Some(array) = tensors.get(latent) {
                let axes = match is_reference && !has_any_size {
                    true => shapes.latent.iter().copied().map(Some).collect(),
                    false => pipeline.image_latent_shape(&shapes.latent),
                };
                check_shape(latent, array, shapes.num_prompts, &axes, "any")?;
                tokens = geometry.num_tokens(&array.shape()[1..]);
            }
            self.image_tokens += if is_reference { tokens } else { 0 };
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

/// `axes` are one prompt's. An axis that is `None` may have any length, and the error calls it `free`.
fn check_shape(
    name: &str,
    array: &Array,
    num_prompts: usize,
    axes: &[Option<usize>],
    free: &str,
) -> Result<()> {
    let needed = [&[Some(num_prompts)], axes].concat();
    let shape = array.shape();
    let fits = |(&size, needed): (&usize, &Option<usize>)| {
        needed.map_or(size > 0, |needed| needed == size)
    };
    let described: Vec<String> =
        needed.iter().map(|axis| axis.map_or(free.to_owned(), |size| size.to_string())).collect();
    require!(
        field = name,
        shape.len() == needed.len() && shape.iter().zip(&needed).all(fits),
        "tensor {name} has shape {shape:?}, but the request needs [{}]",
        described.join(", ")
    );
    Ok(())
}
