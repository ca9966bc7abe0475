//! Vision encoders, through which a prompt's encoder or a denoiser sees an input image.

pub mod clip;
pub mod qwen;

use candle_core::Result;
use rollflow_kernels::Tensor;

use crate::layers::ForwardContext;

/// What a vision encoder makes of one image.
#[derive(Clone)]
pub struct ImageFeatures {
    /// `[tokens, features]` on the host: the output, then any that Qwen3-VL adds after its first layers.
    pub levels: Vec<Tensor>,
    /// The rows and columns that the image's tokens cover.
    pub grid: (usize, usize),
}

pub trait VisionModel: Send + Sync {
    /// `image` is `[height, width, 3]` on the host, resized and normalised by the model's processor.
    fn forward(&self, ctx: ForwardContext, image: &Tensor) -> Result<ImageFeatures>;
}

/// Each patch of an image as a row, with its channels first.
fn patch_rows(image: &Tensor, patch_size: usize) -> Result<Tensor> {
    let (height, width, channels) = image.dims3()?;
    let split = (height / patch_size, patch_size, width / patch_size, patch_size, channels);
    image.reshape(split)?.permute((0, 2, 4, 1, 3))?.reshape(((), channels * patch_size.pow(2)))
}
