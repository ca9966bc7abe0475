//! Input images on their way through the VAE, and latents on their way out of it.

use image::imageops::{FilterType, crop_imm};
use image::{DynamicImage, RgbImage};
use rollflow_kernels::Tensor;
use serde::Serialize;

use super::Pipeline;
use crate::error::{Computed, Result, require};
use crate::layers::ForwardContext;
use crate::models::vae::Frames;
use crate::rollout::request::PICTURES;
use crate::rollout::{Array, ElementType, Request};

/// diffusers' default for img2img.
const DEFAULT_STRENGTH: f64 = 0.6;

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
            Self::Reference => PICTURES.len(),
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
            0 => require!(count == 0, "this model takes no image"),
            max => require!(
                count <= max,
                "this model takes at most {max} image{}, not {count}",
                if max > 1 { "s" } else { "" }
            ),
        }
        require!(
            count > 0 || self.defaults.image != ImageInput::VideoCondition,
            "this model needs an image to start the video from"
        );
        Ok(())
    }

    /// Gives these images, of any size, to every prompt of a request. A request that has no size
    /// takes the first image's.
    pub fn attach_images(&self, request: &mut Request, images: Vec<RgbImage>) -> Result<()> {
        let Some(first) = images.first() else { return Ok(()) };
        self.check_image_count(images.len())?;
        let fields = &mut request.fields;
        let natural = self.natural_size(first);
        let width = *fields.width.get_or_insert(natural.0 as usize);
        let height = *fields.height.get_or_insert(natural.1 as usize);
        self.geometry.latent_shape(width, height, 1)?;
        let groups = fields.groups(&request.tensors);
        crate::memory::require(
            16.0 * (width * height) as f64 * groups as f64,
            "the image",
            "ask for a smaller size",
        )?;
        if self.defaults.image == ImageInput::InitImage {
            fields.strength.get_or_insert(DEFAULT_STRENGTH);
        }
        let fills_frame = self.defaults.image != ImageInput::Reference
            || fields.strength.is_some_and(|strength| strength < 1.0);
        for (index, image) in images.into_iter().enumerate() {
            let is_frame = index == 0 && fills_frame;
            let (width, height) =
                if is_frame { (width as u32, height as u32) } else { self.natural_size(&image) };
            let pixels =
                resize_and_crop(image, width, height, self.geometry.size_multiple() as u32)
                    .repeat(groups);
            let array =
                Array::new(ElementType::U8, &[groups, height as usize, width as usize, 3], pixels)?;
            request.tensors.insert(PICTURES[index][0].to_owned(), array);
        }
        Ok(())
    }

    /// The image's size, shrunk to the model's default area and rounded down to a valid size.
    fn natural_size(&self, image: &RgbImage) -> (u32, u32) {
        let [width, height] = [image.width(), image.height()].map(f64::from);
        let multiple = self.geometry.size_multiple();
        let scale = ((self.defaults.width * self.defaults.height) as f64 / (width * height))
            .sqrt()
            .min(1.0);
        let fit = |side: f64| {
            self.geometry.nearest_side((side * scale + 1e-6) as usize / multiple * multiple) as u32
        };
        (fit(width), fit(height))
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
    pub fn encode_image(
        &self,
        ctx: ForwardContext,
        image: &Tensor,
        frames: usize,
    ) -> Result<Tensor> {
        let is_video_condition = self.defaults.image == ImageInput::VideoCondition;
        let latent = self
            .vae()?
            .encode(ctx, image, if is_video_condition { frames } else { 1 })
            .computed()?;
        let Some(channels) = self.geometry.frames_per_latent.filter(|_| is_video_condition) else {
            return Ok(latent);
        };
        let masked = || {
            let (_, frames, height, width) = latent.shape().dims4()?;
            let given = Tensor::from_vec(
                vec![1f32; channels * height * width],
                (channels, 1, height, width),
            )?;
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

/// Scales the image's centre to fill the size. An image less than `slack` larger is only cropped.
fn resize_and_crop(image: RgbImage, width: u32, height: u32, slack: u32) -> Vec<u8> {
    let (old_width, old_height) = image.dimensions();
    let is_near = (width..width + slack).contains(&old_width)
        && (height..height + slack).contains(&old_height);
    let scale = if is_near {
        1.0
    } else {
        (f64::from(old_width) / f64::from(width)).min(f64::from(old_height) / f64::from(height))
    };
    let [crop_width, crop_height] = [(width, old_width), (height, old_height)]
        .map(|(side, old_side)| ((f64::from(side) * scale).round() as u32).clamp(1, old_side));
    let [left, top] = [(old_width - crop_width) / 2, (old_height - crop_height) / 2];
    let centre = crop_imm(&image, left, top, crop_width, crop_height).to_image();
    DynamicImage::from(centre).resize_exact(width, height, FilterType::Lanczos3).into_bytes()
}
