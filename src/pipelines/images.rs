//! Pictures that go into a model, and the frames that come out.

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

/// diffusers' own for image to image.
const USUAL_STRENGTH: f64 = 0.6;

/// What a model takes a request's picture for.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ImageInput {
    Unused,
    /// Noise is added to it, by the request's strength, and denoising starts there.
    #[serde(rename = "start")]
    InitImage,
    /// The denoiser sees it, and any others, beside the latent. It may be a start as well.
    Reference,
    /// It stands in for the latent's first frame.
    FirstFrame,
    /// The clip that it opens is encoded, and is more channels of the denoiser's input. It is needed.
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

    /// Whether the denoiser sees it.
    pub fn is_condition(self) -> bool {
        !matches!(self, Self::Unused | Self::InitImage)
    }
}

impl Pipeline {
    pub fn check_image_count(&self, count: usize) -> Result<()> {
        match self.defaults.image.max_images() {
            0 => require!(count == 0, "this model takes no image"),
            most => require!(
                count <= most,
                "this model takes at most {most} image{}, not {count}",
                if most > 1 { "s" } else { "" }
            ),
        }
        require!(
            count > 0 || self.defaults.image != ImageInput::VideoCondition,
            "this model needs an image to start the video from"
        );
        Ok(())
    }

    /// Gives every group of a request these pictures, of any size. Without a size of its own, it
    /// takes the first picture's.
    pub fn attach_images(&self, request: &mut Request, pictures: Vec<RgbImage>) -> Result<()> {
        let Some(first) = pictures.first() else { return Ok(()) };
        self.check_image_count(pictures.len())?;
        let (fields, natural) = (&mut request.fields, self.natural_size(first));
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
            fields.strength.get_or_insert(USUAL_STRENGTH);
        }
        let fills_frame = self.defaults.image != ImageInput::Reference
            || fields.strength.is_some_and(|own| own < 1.0);
        for (number, picture) in pictures.into_iter().enumerate() {
            let is_frame = number == 0 && fills_frame;
            let (width, height) =
                if is_frame { (width as u32, height as u32) } else { self.natural_size(&picture) };
            let pixels =
                fitted(picture, width, height, self.geometry.size_multiple() as u32).repeat(groups);
            let array =
                Array::new(ElementType::U8, &[groups, height as usize, width as usize, 3], pixels)?;
            request.tensors.insert(PICTURES[number][0].to_owned(), array);
        }
        Ok(())
    }

    /// The picture's own size, shrunk to the model's usual area and cut to its multiple.
    fn natural_size(&self, picture: &RgbImage) -> (u32, u32) {
        let (width, height, multiple) = (
            f64::from(picture.width()),
            f64::from(picture.height()),
            self.geometry.size_multiple(),
        );
        let scale = ((self.defaults.width * self.defaults.height) as f64 / (width * height))
            .sqrt()
            .min(1.0);
        let side = |own: f64| {
            self.geometry.nearest_side((own * scale + 1e-6) as usize / multiple * multiple) as u32
        };
        (side(width), side(height))
    }

    /// The shape of a picture's latent, beside a sample's. `None` is an axis of any length.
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
        pass: ForwardContext,
        picture: &Tensor,
        frames: usize,
    ) -> Result<Tensor> {
        let opens_clip = self.defaults.image == ImageInput::VideoCondition;
        let latent =
            self.vae()?.encode(pass, picture, if opens_clip { frames } else { 1 }).computed()?;
        let Some(channels) = self.geometry.frames_per_latent.filter(|_| opens_clip) else {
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

    /// `pictures` are the latents of the sample's own.
    pub fn decode<'a>(
        &'a self,
        pass: ForwardContext<'a>,
        latent: &Tensor,
        pictures: &[Tensor],
    ) -> Result<Frames<'a>> {
        let vae = self.vae()?;
        let decode = || {
            let mut latent = pass.kernels.download(latent)?.wait()?;
            if let (ImageInput::FirstFrame, [first]) = (self.defaults.image, pictures) {
                latent = latent.map_host(|clip| clip.slice_scatter(first.host()?, 1, 0))?;
            }
            vae.decode(pass, &latent)
        };
        decode().computed()
    }
}

/// The picture's centre, scaled to fill the size. One that is less than `slack` larger is only cut.
fn fitted(picture: RgbImage, width: u32, height: u32, slack: u32) -> Vec<u8> {
    let (own_width, own_height) = picture.dimensions();
    let is_near = (width..width + slack).contains(&own_width)
        && (height..height + slack).contains(&own_height);
    let scale = if is_near {
        1.0
    } else {
        (f64::from(own_width) / f64::from(width)).min(f64::from(own_height) / f64::from(height))
    };
    let kept = |side: u32, own: u32| ((f64::from(side) * scale).round() as u32).clamp(1, own);
    let (across, down) = (kept(width, own_width), kept(height, own_height));
    let centre =
        crop_imm(&picture, (own_width - across) / 2, (own_height - down) / 2, across, down)
            .to_image();
    DynamicImage::from(centre).resize_exact(width, height, FilterType::Lanczos3).into_bytes()
}
