//! Autoencoders between latents and pixels.

pub mod causal;
pub mod kl;

use candle_core::Result;
use rollflow_kernels::Tensor;

use crate::layers::ForwardContext;

/// Lazily decoded frames. Each is `[height, width, channels]`, near ±1 but not clamped.
pub type Frames<'a> = Box<dyn Iterator<Item = Result<Tensor>> + 'a>;

/// Latents are the denoiser's: normalised, channels first, and on the host.
pub trait Autoencoder: Send + Sync {
    fn decode<'a>(&'a self, ctx: ForwardContext<'a>, latent: &Tensor) -> Result<Frames<'a>>;

    /// The posterior's mode for a video that starts with `image`, `[height, width, channels]` in ±1, and is
    /// mid-grey after it.
    fn encode(&self, ctx: ForwardContext, image: &Tensor, frames: usize) -> Result<Tensor>;

    /// The peak memory of encoding or decoding, for frames of this many pixels.
    fn working_bytes(&self, pixels: f64, frames: usize, on_gpu: bool) -> f64;
}

/// `raw = latent · scale + shift`, for each channel.
struct LatentNorm {
    scales: Vec<f32>,
    shifts: Vec<f32>,
}

impl LatentNorm {
    fn denormalize(&self, latent: &Tensor) -> Result<Tensor> {
        self.map(latent, |x, scale, shift| x * scale + shift)
    }

    fn normalize(&self, raw: &Tensor) -> Result<Tensor> {
        self.map(raw, |x, scale, shift| (x - shift) / scale)
    }

    fn map(&self, x: &Tensor, change: fn(f32, f32, f32) -> f32) -> Result<Tensor> {
        let channels = x.flatten_from(1)?.to_vec2::<f32>()?;
        let norms = self.scales.iter().zip(&self.shifts);
        let values = channels.into_iter().zip(norms).flat_map(|(channel, (&scale, &shift))| {
            channel.into_iter().map(move |x| change(x, scale, shift))
        });
        Tensor::vector(values)?.reshape(x.shape())
    }
}

/// Applies a layer that takes rows to an image's pixels.
fn per_pixel(image: &Tensor, layer: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let (height, width, _) = image.dims3()?;
    layer(&image.flatten_to(1)?)?.reshape((height, width, ()))
}

/// The first half of an encoder's channels, channels first and on the host. The rest are variances.
fn posterior_mode(ctx: ForwardContext, moments: &Tensor) -> Result<Tensor> {
    let moments = ctx.kernels.download(moments)?.wait()?;
    moments.narrow(2, 0, moments.dim(2)? / 2)?.permute((2, 0, 1))?.contiguous()
}
