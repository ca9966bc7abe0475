//! Converts between latents, `[channels, …, height, width]`, and rows of square patches.

use candle_core::{DType, Result};
use rollflow_kernels::{Span, Tensor};

use super::{Sample, Tokens};
use crate::layers::ForwardContext;

/// How the values of one patch are ordered.
#[derive(Clone, Copy)]
pub enum Order {
    ChannelsFirst,
    ChannelsLast,
}

/// A frame's height and width, in patches.
pub fn grid(latent_shape: &[usize], patch: usize) -> (usize, usize) {
    let last = latent_shape.len() - 1;
    (latent_shape[last - 1] / patch, latent_shape[last] / patch)
}

/// Each patch's row and column, in the order of the rows that [`patchify`] gives.
pub fn positions((height, width): (usize, usize)) -> impl Iterator<Item = (isize, isize)> {
    (0..height as isize).flat_map(move |y| (0..width as isize).map(move |x| (y, x)))
}

/// The same, with the origin at the image's centre.
pub fn centred_positions(grid: (usize, usize)) -> impl Iterator<Item = (isize, isize)> {
    let [top, left] = [grid.0, grid.1].map(|length| length.div_ceil(2) as isize);
    positions(grid).map(move |(y, x)| (y - top, x - left))
}

/// Channels come first in each row.
pub fn patchify(ctx: ForwardContext, latent: &Tensor, patch: usize) -> Result<Tensor> {
    patchify_in(Order::ChannelsFirst, ctx, latent, patch)
}

pub fn patchify_in(
    order: Order,
    ctx: ForwardContext,
    latent: &Tensor,
    patch: usize,
) -> Result<Tensor> {
    let channels = latent.dim(0)?;
    let (_, width) = grid(latent.dims(), patch);
    let split = latent.reshape((channels, (), patch, width, patch))?;
    let axes = match order {
        Order::ChannelsFirst => (1, 3, 0, 2, 4),
        Order::ChannelsLast => (1, 3, 2, 4, 0),
    };
    ctx.kernels.activations(&split.permute(axes)?)?.reshape(((), channels * patch * patch))
}

/// The rows of all of a prompt's input images, if it has any.
pub fn patchify_all(
    ctx: ForwardContext,
    images: &[Tensor],
    patch: usize,
) -> Result<Option<Tensor>> {
    let parts = images.iter().map(|image| patchify(ctx, image, patch));
    let parts = parts.collect::<Result<Vec<_>>>()?;
    (!parts.is_empty()).then(|| ctx.kernels.concat(&parts, 0)).transpose()
}

/// A sample's rows, joined with its input images': as more tokens along axis 0, or as more channels
/// along axis 1.
pub fn with_images(
    ctx: ForwardContext,
    sample: &Sample,
    patch: usize,
    axis: usize,
) -> Result<Tensor> {
    let latent = patchify(ctx, sample.latent, patch)?;
    match &sample.prompt.ref_images {
        Some(images) => ctx.kernels.concat(&[&latent, images], axis),
        None => Ok(latent),
    }
}

/// Each sample's velocity, from the first of its rows in `patches`.
pub fn unpatchify(
    ctx: ForwardContext,
    patches: &Tensor,
    batch: &[Sample],
    image: &Tokens,
    patch: usize,
    order: Order,
) -> Result<Vec<Tensor>> {
    let velocity = |(sample, span): (&Sample, &Span)| {
        let channels = sample.latent.dim(0)?;
        let (_, width) = grid(sample.latent.dims(), patch);
        let rows =
            patches.narrow(0, span.rows.start, sample.latent.elem_count() / patches.dim(1)?)?;
        let split = match order {
            Order::ChannelsFirst => {
                rows.reshape(((), width, channels, patch, patch))?.permute((2, 0, 3, 1, 4))?
            }
            Order::ChannelsLast => {
                rows.reshape(((), width, patch, patch, channels))?.permute((4, 0, 2, 1, 3))?
            }
        };
        ctx.kernels.floats(&split, DType::F32)?.reshape(sample.latent.shape())
    };
    batch.iter().zip(&image.spans).map(velocity).collect()
}
