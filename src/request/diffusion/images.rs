//! A request's input images: how many there are, and the size at which each is encoded.

use super::draft::{Draft, Task};
use super::shapes::{Shapes, check_shape};
use crate::error::{Error, Result, invalid, require, require_field};
use crate::pipelines::{ImageInput, Pipeline, Size};
use crate::request::array::{Array, Arrays};
use crate::request::fields::RequestFields;
use crate::request::tensor_names::{IMAGES, INPAINTING_MASK, ImageNames};

const MAX_REFERENCE_RESOLUTION: usize = 1 << 13;

/// Resizing takes memory by the length of a side, however thin the image is.
const MAX_SOURCE_SIDE: usize = 1 << 16;

/// The resolution that references are resized to, if they are.
pub fn reference_resolution(fields: &RequestFields, pipeline: &Pipeline) -> Result<Option<usize>> {
    let default = pipeline.defaults.reference_resolution;
    let Some(given) = fields.reference_resolution else { return Ok(default) };
    let why = "applies only to Qwen-Image-Edit, Qwen-Image-2.1 and FLUX.1 Kontext";
    require_field!("reference_resolution", default.is_some(), "{why}");
    require_field!(
        "reference_resolution",
        given == 0 || (32..=MAX_REFERENCE_RESOLUTION).contains(&given),
        "must be 0, or from 32 to {MAX_REFERENCE_RESOLUTION}, not {given}"
    );
    Ok(Some(given).filter(|&given| given > 0))
}

/// Whether the first image lies under the output, and so must have its size.
pub fn paints_over_image(fields: &RequestFields, pipeline: &Pipeline, has_mask: bool) -> bool {
    pipeline.defaults.image != ImageInput::Reference
        || has_mask
        || fields.strength.is_some_and(|strength| strength < 1.0)
}

fn size_of(pixels: &Array) -> Option<Size> {
    let &[_, height, width, 3 | 4] = pixels.shape() else { return None };
    (width > 0 && height > 0).then_some((width, height))
}

/// The width and height: the request's, or else its image's, or else the model's. A model that
/// resizes its references goes by the last one.
pub fn output_size(fields: &RequestFields, pipeline: &Pipeline, tensors: &Arrays) -> Result<Size> {
    let mut sizes = IMAGES.iter().map_while(|names| size_of(tensors.get(names.pixels)?));
    let is_painted_over =
        paints_over_image(fields, pipeline, tensors.contains_key(INPAINTING_MASK));
    let size = match reference_resolution(fields, pipeline)? {
        _ if is_painted_over || pipeline.defaults.reference_resolution.is_none() => sizes.next(),
        Some(resolution) => sizes.last().map(|size| pipeline.reference_size(size, resolution)),
        None => sizes.last(),
    };
    let (width, height) = size.unwrap_or((pipeline.defaults.width, pipeline.defaults.height));
    Ok((fields.width.unwrap_or(width), fields.height.unwrap_or(height)))
}

/// Returns how many images each prompt has, and fills in the fields that concern them.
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
    // Only the denoiser and a vision encoder can need an image.
    let is_seen = *task == Task::Encode && pipeline.vision_encoder().is_some();
    if count > 0 || is_seen || matches!(task, Task::Rollout | Task::Replay) {
        pipeline.check_image_count(count)?;
    }
    if count > 0 {
        fields.reference_resolution =
            fields.reference_resolution.or(pipeline.defaults.reference_resolution);
    }
    let allows_init_image = pipeline.defaults.image.allows_init_image();
    if count > 0 && allows_init_image {
        let strength = *fields.strength.get_or_insert(1.0);
        let is_valid = strength > 0.0 && strength <= 1.0;
        require_field!("strength", is_valid, "must be above 0 and at most 1, not {strength}");
    } else if fields.strength.take().is_some_and(|strength| strength != 1.0) {
        let why = match pipeline.defaults.image {
            _ if allows_init_image => "needs an image",
            ImageInput::MaskedImage => "does not apply to this model, which starts from noise",
            _ => "applies only to image models",
        };
        return Err(invalid!(field = "strength", "`strength` {why}"));
    }
    Ok(count)
}

/// One of each prompt's input images.
#[derive(Clone, Copy)]
pub struct ImageSizes {
    /// Absent for an image that comes only as its latent.
    pub source: Option<Size>,
    /// As the VAE encodes it.
    pub encoded: Size,
    /// What it adds to the latent's tokens.
    pub tokens: usize,
}

impl ImageSizes {
    pub(super) fn check(draft: &Draft, shapes: &Shapes, index: usize) -> Result<Self> {
        let Draft { fields, tensors, pipeline, .. } = draft;
        let ImageNames { pixels, latent } = IMAGES[index];
        let geometry = pipeline.geometry;
        let has_mask = tensors.contains_key(INPAINTING_MASK);
        let has_output_size = index == 0 && paints_over_image(fields, pipeline, has_mask);
        let mut sizes = Self { source: None, encoded: (0, 0), tokens: 0 };
        if let Some(array) = tensors.get(pixels) {
            let [height, width] =
                [1, 2].map(|axis| Some(shapes.pixels[axis]).filter(|_| has_output_size));
            // A model with an alpha channel takes opaque images too.
            let has_alpha = array.shape().last() == Some(&4);
            let channels = if has_alpha { geometry.pixel_channels } else { 3 };
            check_shape(
                pixels,
                array,
                shapes.num_prompts,
                &[height, width, Some(channels)],
                "any",
            )?;
            let source = (array.shape()[2], array.shape()[1]);
            let resolution = reference_resolution(fields, pipeline)?.filter(|_| !has_output_size);
            require!(
                field = pixels,
                source.0.max(source.1) <= MAX_SOURCE_SIDE,
                "{pixels} has a side of more than {MAX_SOURCE_SIDE} pixels"
            );
            let encoded = resolution.map_or(source, |side| pipeline.reference_size(source, side));
            let named = |error: Error| error.within(format!("tensor {pixels}")).for_field(pixels);
            let shape = geometry.latent_shape(encoded.0, encoded.1, 1).map_err(named)?;
            sizes = Self { source: Some(source), encoded, tokens: geometry.num_tokens(&shape) };
        }
        let is_reference = pipeline.defaults.image == ImageInput::Reference;
        if let Some(array) = tensors.get(latent) {
            let axes = match is_reference && has_output_size {
                true => shapes.latent.iter().copied().map(Some).collect(),
                false => pipeline.image_latent_shape(&shapes.latent),
            };
            check_shape(latent, array, shapes.num_prompts, &axes, "any")?;
            let mut sides = array.shape().iter().rev().take(2);
            let multiple = geometry.size_multiple / geometry.vae_scale_factor;
            require!(
                field = latent,
                sides.all(|side| side.is_multiple_of(multiple)),
                "tensor {latent} has shape {:?}, but its sides must be multiples of {multiple}",
                array.shape()
            );
            sizes.tokens = geometry.num_tokens(&array.shape()[1..]);
        }
        Ok(Self { tokens: if is_reference { sizes.tokens } else { 0 }, ..sizes })
    }
}
