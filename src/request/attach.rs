//! Turning image files of any size into a request's tensors.

use image::imageops::{FilterType, crop_imm};
use image::{DynamicImage, RgbImage};

use super::array::{Array, ElementType};
use super::raw::RawRequest;
use super::tensor_names::IMAGES;
use crate::error::Result;
use crate::memory;
use crate::pipelines::{ImageInput, Pipeline};

/// diffusers' default for image to image.
const DEFAULT_STRENGTH: f64 = 0.6;

/// Gives every prompt these images. A request without a size takes the first image's.
pub fn attach_images(
    request: &mut RawRequest,
    pipeline: &Pipeline,
    images: Vec<RgbImage>,
) -> Result<()> {
    let Some(first) = images.first() else { return Ok(()) };
    pipeline.check_image_count(images.len())?;
    let fields = &mut request.fields;
    let (natural_width, natural_height) = natural_size(pipeline, first);
    let width = *fields.width.get_or_insert(natural_width as usize);
    let height = *fields.height.get_or_insert(natural_height as usize);
    pipeline.geometry.latent_shape(width, height, 1)?;
    let num_prompts = fields.num_prompts(&request.tensors);
    let bytes = 16.0 * (width * height) as f64 * num_prompts as f64;
    memory::require(bytes, "the image", "ask for a smaller size")?;
    if pipeline.defaults.image == ImageInput::InitImage {
        fields.strength.get_or_insert(DEFAULT_STRENGTH);
    }
    let first_has_output_size = pipeline.defaults.image != ImageInput::Reference
        || fields.strength.is_some_and(|strength| strength < 1.0);
    for (index, image) in images.into_iter().enumerate() {
        let (width, height) = match index == 0 && first_has_output_size {
            true => (width as u32, height as u32),
            false => natural_size(pipeline, &image),
        };
        let pixels = center_crop(image, width, height, pipeline.geometry.size_multiple() as u32);
        let shape = [num_prompts, height as usize, width as usize, 3];
        let array = Array::new(ElementType::U8, &shape, pixels.repeat(num_prompts))?;
        request.tensors.insert(IMAGES[index].pixels.to_owned(), array);
    }
    Ok(())
}

/// The image's size, shrunk to the model's default area and rounded down to a size that it can make.
fn natural_size(pipeline: &Pipeline, image: &RgbImage) -> (u32, u32) {
    let [width, height] = [image.width(), image.height()].map(f64::from);
    let default_area = (pipeline.defaults.width * pipeline.defaults.height) as f64;
    let scale = (default_area / (width * height)).sqrt().min(1.0);
    let multiple = pipeline.geometry.size_multiple();
    let side = |length: f64| {
        let rounded_down = (length * scale + 1e-6) as usize / multiple * multiple;
        pipeline.geometry.nearest_side(rounded_down) as u32
    };
    (side(width), side(height))
}

/// Scales the image to fill the size. One that is less than `slack` larger is only cropped.
fn center_crop(image: RgbImage, width: u32, height: u32, slack: u32) -> Vec<u8> {
    let (image_width, image_height) = image.dimensions();
    let is_near = (width..width + slack).contains(&image_width)
        && (height..height + slack).contains(&image_height);
    let ratio = |from: u32, to: u32| f64::from(from) / f64::from(to);
    let scale =
        if is_near { 1.0 } else { ratio(image_width, width).min(ratio(image_height, height)) };
    let kept = |side: u32, whole: u32| ((f64::from(side) * scale).round() as u32).clamp(1, whole);
    let crop_width = kept(width, image_width);
    let crop_height = kept(height, image_height);
    let left = (image_width - crop_width) / 2;
    let top = (image_height - crop_height) / 2;
    let cropped = crop_imm(&image, left, top, crop_width, crop_height).to_image();
    DynamicImage::from(cropped).resize_exact(width, height, FilterType::Lanczos3).into_bytes()
}
