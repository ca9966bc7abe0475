//! Input images on their way through the VAE, and latents on their way out of it.

use rollflow_kernels::Tensor;
use serde::Serialize;

use super::Pipeline;
use crate::error::{Computed, Result, require};
use crate::layers::ForwardContext;
use crate::models::vae::Frames;

/// The most reference images for one prompt.
pub const MAX_IMAGES: usize = 6;

/// What a model does with a request's image.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ImageInput {
    Unused,
    /// img2img: the image is noised by the request's strength, and denoising starts there.
    #[serde(rename = "start")]
    InitImage,
    /// Editing: the images' tokens are appended to the latent's. The first may be an init image too.
    Reference,
    /// WAN's TI2V: the image replaces the latent's first frame.
    FirstFrame,
    /// WAN's I2V, which requires an image: a video that starts with it is encoded, and concatenated
    /// with a mask to the latent's channels.
    #[serde(rename = "opening_clip")]
    VideoCondition,
}

impl ImageInput {
    pub fn max_images(self) -> usize {
        match self {
            Self::Unused => 0,
            Self::Reference => MAX_IMAGES,
            _ => 1,
        }
    }

    pub fn allows_init_image(self) -> bool {
        matches!(self, Self::InitImage | Self::Reference)
    }

    /// Whether the image is an input of the denoiser.
    pub fn is_condition(self) -> bool {
        !matches!(self, Self::Unused | Self::InitImage)
    }
}

impl Pipeline {
    pub fn check_image_count(&self, count: usize) -> Result<()> {
        match self.defaults.image.max_images() {
            0 => require!(field = "image", count == 0, "this model takes no image"),
            max => require!(
                field = "image",
                count <= max,
                "this model takes at most {max} image{}, not {count}",
                if max > 1 { "s" } else { "" }
            ),
        }
        let has_image = count > 0 || self.defaults.image != ImageInput::VideoCondition;
        require!(field = "image", has_image, "this model needs an image to start the video from");
        Ok(())
    }

    /// The shape of an image's latent, given the sample's. `None` is an axis of any length.
    pub fn image_latent_shape(&self, latent_shape: &[usize]) -> Vec<Option<usize>> {
        let mut shape: Vec<_> = latent_shape.iter().copied().map(Some).collect();
        match self.defaults.image {
            ImageInput::Reference => shape[1..].fill(None),
            ImageInput::FirstFrame => shape[1] = Some(1),
            ImageInput::VideoCondition => {
                shape[0] = self.geometry.frames_per_latent.map(|mask| mask + latent_shape[0])
            }
            ImageInput::Unused | ImageInput::InitImage => {}
        }
        shape
    }

    /// Takes `[height, width, 3]` in ±1, for a sample of this many frames.
    pub fn encode_image(&self, ctx: ForwardContext, rgb: &Tensor, frames: usize) -> Result<Tensor> {
        let is_video_condition = self.defaults.image == ImageInput::VideoCondition;
        let frames = if is_video_condition { frames } else { 1 };
        let latent = self.vae()?.encode(ctx, rgb, frames).computed()?;
        let Some(channels) = self.geometry.frames_per_latent.filter(|_| is_video_condition) else {
            return Ok(latent);
        };
        let masked = || {
            let (_, frames, height, width) = latent.shape().dims4()?;
            let ones = vec![1f32; channels * height * width];
            let given = Tensor::from_vec(ones, (channels, 1, height, width))?;
            Tensor::cat(&[&given.pad_with_zeros(1, 0, frames - 1)?, &latent], 0)
        };
        masked().computed()
    }

    /// `images` are the latents of the sample's input images.
    pub fn decode<'a>(
        &'a self,
        ctx: ForwardContext<'a>,
        latent: &Tensor,
        images: &[Tensor],
    ) -> Result<Frames<'a>> {
        let vae = self.vae()?;
        let decode = || {
            let mut latent = ctx.kernels.download(latent)?.wait()?;
            if let (ImageInput::FirstFrame, [first]) = (self.defaults.image, images) {
                latent = latent.map_host(|video| video.slice_scatter(first.host()?, 1, 0))?;
            }
            vae.decode(ctx, &latent)
        };
        decode().computed()
    }
}
