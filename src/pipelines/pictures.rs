//! Pictures that go into a model, and the frames that come out.

use candle_core::{DType, Device, Tensor};
use serde::Serialize;

use super::Pipeline;
use crate::error::{Computed, Result};
use crate::layers::Pass;
use crate::models::vae::Frames;
use crate::rollout::request::PICTURES;

/// What a model takes a request's picture for.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum PictureUse {
    Unused,
    /// Noise is added to it, by the request's strength, and denoising starts there.
    Start,
    /// The denoiser sees it, and any others, beside the latent. It may be a start as well.
    Reference,
    /// It stands in for the latent's first frame.
    FirstFrame,
    /// The clip that it opens is encoded, and is more channels of the denoiser's input. It is needed.
    OpeningClip,
}

impl PictureUse {
    pub fn most(self) -> usize {
        match self {
            Self::Unused => 0,
            Self::Reference => PICTURES.len(),
            _ => 1,
        }
    }

    pub fn can_start(self) -> bool {
        matches!(self, Self::Start | Self::Reference)
    }

    /// Whether the denoiser sees it.
    pub fn is_shown(self) -> bool {
        !matches!(self, Self::Unused | Self::Start)
    }
}

impl Pipeline {
    /// The shape of a picture's latent, beside a sample's. `None` is an axis of any length.
    pub fn picture_shape(&self, latent_shape: &[usize]) -> Vec<Option<usize>> {
        let mut shape: Vec<_> = latent_shape.iter().copied().map(Some).collect();
        match self.defaults.image {
            PictureUse::Reference => shape[1..].fill(None),
            PictureUse::FirstFrame => shape[1] = Some(1),
            PictureUse::OpeningClip => shape[0] = self.geometry.frames_per_latent.map(|mask| mask + latent_shape[0]),
            PictureUse::Unused | PictureUse::Start => {}
        }
        shape
    }

    /// Takes `[height, width, 3]` in ±1, for a sample of this many frames.
    pub fn encode_picture(&self, pass: Pass, picture: &Tensor, frames: usize) -> Result<Tensor> {
        let opens_clip = self.defaults.image == PictureUse::OpeningClip;
        let latent = self.vae()?.encode(pass, picture, if opens_clip { frames } else { 1 }).computed()?;
        let Some(channels) = self.geometry.frames_per_latent.filter(|_| opens_clip) else { return Ok(latent) };
        let masked = || {
            let (_, frames, height, width) = latent.dims4()?;
            let given = Tensor::ones((channels, 1, height, width), DType::F32, &Device::Cpu)?;
            Tensor::cat(&[&given.pad_with_zeros(1, 0, frames - 1)?, &latent], 0)
        };
        masked().computed()
    }

    /// `pictures` are the latents of the sample's own.
    pub fn decode<'a>(&'a self, pass: Pass<'a>, latent: &Tensor, pictures: &[Tensor]) -> Result<Frames<'a>> {
        let vae = self.vae()?;
        let decode = || {
            let mut latent = pass.kernels.download(latent)?.wait()?;
            if let (PictureUse::FirstFrame, [first]) = (self.defaults.image, pictures) {
                latent = latent.slice_scatter(first, 1, 0)?;
            }
            vae.decode(pass, &latent)
        };
        decode().computed()
    }
}
