//! Input images on their way through the VAE, and latents on their way out of it.

use rollflow_kernels::{HostTensor, Tensor};
use serde::Serialize;

use super::{Defaults, Pipeline};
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
    /// FLUX.1 Fill, which requires an image and a mask: the image with a grey hole is encoded, and
    /// concatenated with the mask to the latent's channels.
    MaskedImage,
    /// WAN's TI2V: the image replaces the latent's first frame.
    FirstFrame,
    /// WAN's I2V: a video that starts with it is encoded, and concatenated
    /// with a mask to the latent's channels.
    #[serde(rename = "opening_clip")]
    VideoCondition,
}

impl ImageInput {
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
        let Defaults { image, min_images, max_images, .. } = self.defaults;
        match max_images {
            0 => require!(field = "image", count == 0, "this model takes no image"),
            max => require!(
                field = "image",
                count <= max,
                "this model takes at most {max} image{}, not {count}",
                if max > 1 { "s" } else { "" }
            ),
        }
        let purpose =
            if image == ImageInput::VideoCondition { "start the video from" } else { "edit" };
        require!(field = "image", count >= min_images, "this model needs an image to {purpose}");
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
            ImageInput::MaskedImage => {
                shape[0] = Some(latent_shape[0] + self.geometry.vae_scale_factor.pow(2))
            }
            ImageInput::Unused | ImageInput::InitImage => {}
        }
        shape
    }

    /// Takes `[height, width, channels]` in ±1, for a sample of this many frames. `mask` is
    /// `[height, width]`, and 1 where the image is repainted.
    pub fn encode_image(
        &self,
        ctx: ForwardContext,
        image: &Tensor,
        mask: Option<&Tensor>,
        frames: usize,
    ) -> Result<Tensor> {
        if let Some(mask) = mask.filter(|_| self.defaults.image == ImageInput::MaskedImage) {
            return self.encode_masked(ctx, image, mask);
        }
        let is_video_condition = self.defaults.image == ImageInput::VideoCondition;
        let frames = if is_video_condition { frames } else { 1 };
        let with_alpha = |rgb: &HostTensor| match rgb.dim(2)? < self.geometry.pixel_channels {
            true => HostTensor::cat(&[rgb, &rgb.narrow(2, 0, 1)?.ones_like()?], 2),
            false => Ok(rgb.clone()),
        };
        let image = &image.map_host(with_alpha).computed()?;
        let latent = self.vae()?.encode(ctx, image, frames).computed()?;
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

    /// Each pixel of a latent position's cell is a channel of the mask.
    fn encode_masked(&self, ctx: ForwardContext, image: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let vae = self.vae()?;
        let encode = || {
            let kept = mask.host()?.affine(-1.0, 1.0)?.unsqueeze(2)?;
            let latent = vae.encode(ctx, &image.map_host(|x| x.broadcast_mul(&kept))?, 1)?;
            let (_, height, width) = latent.dims3()?;
            let side = self.geometry.vae_scale_factor;
            let cells = mask.reshape((height, side, width, side))?.permute((1, 3, 0, 2))?;
            Tensor::cat(&[latent, cells.reshape(((), height, width))?], 0)
        };
        encode().computed()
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
