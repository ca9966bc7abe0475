//! Turning image files of any size into a request's tensors.

use image::{DynamicImage, GrayImage};

use super::array::{Array, ElementType};
use super::diffusion::{paints_over_image, reference_resolution};
use super::raw::RawRequest;
use super::tensor_names::{IMAGES, INPAINTING_MASK};
use crate::error::{Result, invalid, require};
use crate::media::{Filter, over_white, resize};
use crate::memory;
use crate::pipelines::{ImageInput, Pipeline, Size};

/// diffusers' default for image to image.
const DEFAULT_STRENGTH: f64 = 0.6;

/// Decoded files.
#[derive(Default)]
pub struct InputFiles {
    pub images: Vec<DynamicImage>,
    /// White where the first image is repainted.
    pub mask: Option<GrayImage>,
}

fn size_of(image: &DynamicImage) -> Size {
    (image.width() as usize, image.height() as usize)
}

/// Gives every prompt these images. A request without a size takes one from them.
pub fn attach_images(
    request: &mut RawRequest,
    pipeline: &Pipeline,
    files: InputFiles,
) -> Result<()> {
    let InputFiles { images, mask } = files;
    let mask = mask.map(DynamicImage::from);
    require!(field = "mask", mask.is_none() || !images.is_empty(), "a mask needs an image");
    let Some(first) = images.first().map(size_of) else { return Ok(()) };
    pipeline.check_image_count(images.len())?;
    if let Some((width, height)) = mask.as_ref().map(size_of).filter(|&size| size != first) {
        let (image_width, image_height) = first;
        return Err(invalid!(
            field = "mask",
            "the mask is {width}x{height}, but its image is {image_width}x{image_height}; they must have one size"
        ));
    }
    let fields = &mut request.fields;
    if pipeline.defaults.image == ImageInput::InitImage && mask.is_none() {
        fields.strength.get_or_insert(DEFAULT_STRENGTH);
    }
    let resolution = reference_resolution(fields, pipeline)?;
    let default_area = (pipeline.defaults.width * pipeline.defaults.height) as f64;
    let max_area = if fields.reference_resolution == Some(0) { f64::MAX } else { default_area };
    let mut output_size = None;
    if paints_over_image(fields, pipeline, mask.is_some()) {
        let natural = match resolution {
            Some(resolution) => pipeline.reference_size(first, resolution),
            None => natural_size(pipeline, first, max_area),
        };
        let size =
            (*fields.width.get_or_insert(natural.0), *fields.height.get_or_insert(natural.1));
        pipeline.geometry.latent_shape(size.0, size.1, 1)?;
        output_size = Some(size);
    }

    let num_prompts = fields.num_prompts(&request.tensors);
    let mut attach = |name: &str, image: DynamicImage, size: Size| {
        let bytes = (size.0 * size.1) as f64 * (12.0 + 4.0 * num_prompts as f64);
        memory::require(bytes, "the image", "ask for a smaller size")?;
        let mut shape = vec![num_prompts, size.1, size.0];
        shape.extend(
            (name != INPAINTING_MASK).then_some(usize::from(image.color().channel_count())),
        );
        let is_painted = |mask: &[u8]| mask.iter().any(|&value| value >= 128);
        let was_painted = name == INPAINTING_MASK && is_painted(image.as_bytes());
        let pixels = center_crop(image, size, pipeline.geometry.size_multiple).into_bytes();
        let (width, height) = size;
        require!(
            field = "mask",
            !was_painted || is_painted(&pixels),
            "the mask is empty once it is scaled and cropped to {width}x{height}"
        );
        let array = Array::new(ElementType::U8, &shape, pixels.repeat(num_prompts))?;
        request.tensors.insert(name.to_owned(), array);
        Result::Ok(())
    };
    for (index, mut image) in images.into_iter().enumerate() {
        if pipeline.geometry.pixel_channels == 3 {
            image = over_white(image).into();
        }
        // A reference that the engine resizes goes in whole, since a vision encoder may take another size.
        let size = match (output_size.filter(|_| index == 0), resolution) {
            (Some(size), _) => size,
            (None, Some(_)) => size_of(&image),
            (None, None) => natural_size(pipeline, size_of(&image), max_area),
        };
        attach(IMAGES[index].pixels, image, size)?;
    }
    mask.zip(output_size).map_or(Ok(()), |(mask, size)| attach(INPAINTING_MASK, mask, size))
}

/// The image's size, shrunk to `max_area` and rounded down to a size that the model can make.
fn natural_size(pipeline: &Pipeline, (width, height): Size, max_area: f64) -> Size {
    let scale = (max_area / (width * height) as f64).sqrt().min(1.0);
    let multiple = pipeline.geometry.size_multiple;
    let side = |length: usize| {
        pipeline
            .geometry
            .nearest_side((length as f64 * scale + 1e-6) as usize / multiple * multiple)
    };
    (side(width), side(height))
}

/// Scales the image to fill the size. One that is less than `slack` larger is only cropped.
fn center_crop(image: DynamicImage, (width, height): Size, slack: usize) -> DynamicImage {
    let (image_width, image_height) = size_of(&image);
    if (image_width, image_height) == (width, height) {
        return image;
    }
    let is_near = (width..width + slack).contains(&image_width)
        && (height..height + slack).contains(&image_height);
    let ratio = |from: usize, to: usize| from as f64 / to as f64;
    let scale =
        if is_near { 1.0 } else { ratio(image_width, width).min(ratio(image_height, height)) };
    let kept = |side: usize, whole: u32| ((side as f64 * scale).round() as u32).clamp(1, whole);
    let crop_width = kept(width, image.width());
    let crop_height = kept(height, image.height());
    let left = (image.width() - crop_width) / 2;
    let top = (image.height() - crop_height) / 2;
    resize(image.crop_imm(left, top, crop_width, crop_height), (width, height), Filter::Lanczos)
}
