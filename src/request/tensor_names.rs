//! The names of the tensors that hold a request's conditions and images.

use super::array::{Array, Arrays, ElementType};
use crate::error::{Result, require};
use crate::pipelines::{MASK, MAX_IMAGES};

/// An input image may come as pixels or as its latent. The latent wins if both are given.
#[derive(Clone, Copy)]
pub struct ImageNames {
    pub pixels: &'static str,
    pub latent: &'static str,
}

pub const IMAGES: [ImageNames; MAX_IMAGES] = [
    ImageNames { pixels: "image", latent: "conditions.image_latent" },
    ImageNames { pixels: "image_2", latent: "conditions.image_latent_2" },
    ImageNames { pixels: "image_3", latent: "conditions.image_latent_3" },
    ImageNames { pixels: "image_4", latent: "conditions.image_latent_4" },
    ImageNames { pixels: "image_5", latent: "conditions.image_latent_5" },
    ImageNames { pixels: "image_6", latent: "conditions.image_latent_6" },
];

/// Where the first image is repainted.
pub const INPAINTING_MASK: &str = "mask";

/// In a trajectory, the latent positions that inpainting sampled.
pub const LATENT_MASK: &str = "latent_mask";

/// Whether it is an input image, in either form, or its mask.
pub fn is_image(tensor: &str) -> bool {
    tensor == INPAINTING_MASK
        || IMAGES.iter().any(|names| names.pixels == tensor || names.latent == tensor)
}

/// Whether the VAE's encoder has to run.
pub fn has_unencoded_image(tensors: &Arrays) -> bool {
    let is_given = |name: &str| tensors.contains_key(name);
    IMAGES.iter().any(|names| is_given(names.pixels) && !is_given(names.latent))
}

/// Only masks and images may hold whole numbers.
pub fn check_values(name: &str, array: &Array) -> Result<()> {
    let is_mask = name == LATENT_MASK
        || CfgBranch::of(name).is_some_and(|(_, condition)| condition.ends_with(MASK));
    let is_pixels = name == INPAINTING_MASK || IMAGES.iter().any(|names| names.pixels == name);
    if is_mask {
        let is_binary = array.to_f32().iter().all(|flag| [0.0, 1.0].contains(flag));
        require!(field = name, is_binary, "tensor {name} must hold only 0 and 1");
    } else if !(is_pixels && array.element_type() == ElementType::U8) {
        array.check_finite(name)?;
        let fits = !is_pixels || array.to_f32().iter().all(|value| (0.0..=1.0).contains(value));
        require!(field = name, fits, "tensor {name} must be u8, or lie between 0 and 1");
    }
    Ok(())
}

/// The two branches of classifier-free guidance.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CfgBranch {
    Positive,
    Negative,
}

impl CfgBranch {
    pub const BOTH: [Self; 2] = [Self::Positive, Self::Negative];

    /// The name of the tensor that holds this branch's `condition`.
    pub fn tensor(self, condition: &str) -> String {
        match self {
            Self::Positive => format!("conditions.{condition}"),
            Self::Negative => format!("negative.{condition}"),
        }
    }

    /// The branch and condition that a tensor holds, if it is part of an encoded prompt.
    pub fn of(tensor: &str) -> Option<(Self, &str)> {
        let strip = |branch: Self| Some((branch, tensor.strip_prefix(&branch.tensor(""))?));
        Self::BOTH.into_iter().find_map(strip).filter(|_| !is_image(tensor))
    }

    /// Whether this branch's prompts come already encoded.
    pub fn is_given(self, tensors: &Arrays) -> bool {
        tensors.keys().any(|name| self.owns(name))
    }

    pub(super) fn owns(self, tensor: &str) -> bool {
        Self::of(tensor).is_some_and(|(branch, _)| branch == self)
    }
}
