//! Between latents, `[channels, …, height, width]`, and rows of square patches.

use candle_core::{DType, Result};
use rollflow_kernels::Tensor;

use super::{Sample, Tokens};
use crate::layers::ForwardContext;

/// How the values of one patch are ordered.
#[derive(Clone, Copy)]
pub enum Order {
    ChannelsFirst,
    ChannelsLast,
}

/// The patches down and across one frame.
pub fn grid(latent_shape: &[usize], side: usize) -> (usize, usize) {
    let last = latent_shape.len() - 1;
    (latent_shape[last - 1] / side, latent_shape[last] / side)
}

/// Each patch's row and column, in the order of the rows that [`cut`] gives.
pub fn places((down, across): (usize, usize)) -> impl Iterator<Item = (isize, isize)> {
    (0..down as isize).flat_map(move |y| (0..across as isize).map(move |x| (y, x)))
}

/// Channels come first in each row.
pub fn cut(ctx: ForwardContext, latent: &Tensor, side: usize) -> Result<Tensor> {
    let (channels, (_, across)) = (latent.dim(0)?, grid(latent.dims(), side));
    let split = latent.reshape((channels, (), side, across, side))?;
    ctx.kernels.activations(&split.permute((1, 3, 0, 2, 4))?)?.reshape(((), channels * side * side))
}

/// Each sample's velocity, from the first of its rows in `patches`.
pub fn join(
    ctx: ForwardContext,
    patches: &Tensor,
    batch: &[Sample],
    image: &Tokens,
    side: usize,
    order: Order,
) -> Result<Vec<Tensor>> {
    let velocity = |(sample, span): (&Sample, &rollflow_kernels::Span)| {
        let (channels, (_, across)) = (sample.latent.dim(0)?, grid(sample.latent.dims(), side));
        let own =
            patches.narrow(0, span.rows.start, sample.latent.elem_count() / patches.dim(1)?)?;
        let split = match order {
            Order::ChannelsFirst => {
                own.reshape(((), across, channels, side, side))?.permute((2, 0, 3, 1, 4))?
            }
            Order::ChannelsLast => {
                own.reshape(((), across, side, side, channels))?.permute((4, 0, 2, 1, 3))?
            }
        };
        ctx.kernels.floats(&split, DType::F32)?.reshape(sample.latent.shape())
    };
    batch.iter().zip(&image.spans).map(velocity).collect()
}
