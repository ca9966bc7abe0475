//! A request's mask, which says where its first image is repainted.

use super::draft::{Draft, Task};
use super::shapes::Shapes;
use crate::error::{Result, require};
use crate::pipelines::ImageInput;
use crate::request::array::{Array, ElementType, Slice};
use crate::request::tensor_names::{IMAGES, INPAINTING_MASK, has_unencoded_image};

/// After each step, the latent outside the mask becomes the image's at that step's noise level.
pub struct Inpainting {
    /// u8 `[prompts, height, width]` on the latent's grid: 1 where it is sampled.
    pub latent_masks: Array,
    /// For each prompt, the share of the latent that is sampled.
    pub sampled_shares: Vec<f64>,
}

/// One prompt's mask as 0 and 1. As in diffusers, a half or more is repainted.
pub fn repainted(mask: Slice) -> Vec<f32> {
    let half = if mask.element == ElementType::U8 { 127.5 } else { 0.5 };
    mask.values().into_iter().map(|value| f32::from(value >= half)).collect()
}

/// Fill's image latent ends with a channel for each pixel of a cell.
fn holds_mask(latent: Slice, mask: &[f32], cell: usize) -> bool {
    let (values, area, columns) = (latent.values(), mask.len() / cell.pow(2), latent.shape[2]);
    let stored = &values[values.len() - mask.len()..];
    mask.iter().enumerate().all(|(index, &flag)| {
        let (y, x) = (index / (columns * cell), index % (columns * cell));
        stored[(y % cell * cell + x % cell) * area + y / cell * columns + x / cell] == flag
    })
}

impl Inpainting {
    /// `None` without a mask, and for a model that is given the mask and samples the whole latent.
    pub(super) fn check(draft: &Draft, shapes: &Shapes, num_images: usize) -> Result<Option<Self>> {
        let Draft { tensors, pipeline, .. } = draft;
        let image_input = pipeline.defaults.image;
        let is_given_mask = image_input == ImageInput::MaskedImage;
        let Some(masks) = tensors.get(INPAINTING_MASK) else {
            let is_needed =
                is_given_mask && draft.task != Task::Decode && has_unencoded_image(tensors);
            require!(field = "mask", !is_needed, "this model needs a mask of the part to fill");
            return Ok(None);
        };
        let takes_mask = is_given_mask || image_input.allows_init_image();
        require!(field = "mask", takes_mask, "a mask applies only to image models");
        require!(field = "mask", num_images > 0, "a mask needs an image");
        let [height, width] = [shapes.pixels[1], shapes.pixels[2]];
        let needed = [shapes.num_prompts, height, width];
        require!(
            field = "mask",
            masks.shape() == needed,
            "tensor mask has shape {:?}, but the request needs {needed:?}: a mask has its image's size",
            masks.shape()
        );

        let cell = pipeline.geometry.vae_scale_factor;
        let mut latent_masks = Vec::new();
        let mut sampled_shares = Vec::new();
        for prompt in 0..shapes.num_prompts {
            let mask = repainted(masks.at(&[prompt]));
            require!(
                field = "mask",
                mask.contains(&1.0),
                "the mask of prompt {prompt} is empty: no pixel is at least half as bright as white"
            );
            if is_given_mask {
                let latent = tensors.get(IMAGES[0].latent).map(|latents| latents.at(&[prompt]));
                require!(
                    field = "mask",
                    latent.is_none_or(|latent| holds_mask(latent, &mask, cell)),
                    "conditions.image_latent was made with another mask; leave one of them out"
                );
                continue;
            }
            // Each latent position takes its cell's top left pixel, as in diffusers.
            let corners = mask.chunks(width).step_by(cell).flat_map(|row| row.iter().step_by(cell));
            let corners = Vec::from_iter(corners.map(|&flag| flag as u8));
            let sampled = corners.iter().filter(|&&flag| flag == 1).count();
            require!(
                field = "mask",
                sampled > 0,
                "the mask of prompt {prompt} is empty on the latent's grid; paint at least {cell}x{cell} pixels"
            );
            sampled_shares.push(sampled as f64 / corners.len() as f64);
            latent_masks.extend(corners);
        }
        if is_given_mask {
            return Ok(None);
        }
        let shape = [shapes.num_prompts, height / cell, width / cell];
        let latent_masks = Array::new(ElementType::U8, &shape, latent_masks)?;
        Ok(Some(Self { latent_masks, sampled_shares }))
    }
}
