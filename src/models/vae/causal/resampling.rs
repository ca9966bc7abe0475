//! Down and up blocks, which halve or double a frame's sides, and in some blocks the frame count.
//! A video's first frame stands alone: it is never paired and never split.

use candle_core::Result;
use rollflow_kernels::Tensor;

use super::blocks::{Filters, FrameCache, Resnet};
use super::{Config, per_pixel, resnets};
use crate::layers::{Conv, ForwardContext, Linear};
use crate::weights::Scope;

/// What a block caches of one video.
#[derive(Default)]
pub struct BlockCache {
    resnets: Vec<[FrameCache; 2]>,
    /// The inputs of the convolution in time.
    time: FrameCache,
    /// The input of the shortcut, for a frame that waits for its partner.
    unpaired: Option<Tensor>,
    frames: usize,
}

impl BlockCache {
    pub fn new(blank: FrameCache) -> Self {
        Self { time: blank, ..Self::default() }
    }

    /// Returns the frame after the residual blocks, and the frame's index.
    fn run_resnets(
        &mut self,
        ctx: ForwardContext,
        resnets: &[Resnet],
        x: Tensor,
    ) -> Result<(Tensor, usize)> {
        self.resnets.resize_with(resnets.len(), || [self.time.clone(), self.time.clone()]);
        let mut stages = resnets.iter().zip(&mut self.resnets);
        let x = stages.try_fold(x, |x, (resnet, cache)| resnet.forward(ctx, x, cache))?;
        self.frames += 1;
        Ok((x, self.frames - 1))
    }
}

/// `[pixels, count, channels]`: the frames side by side, with zeros before them if they are too few.
fn stack_frames(ctx: ForwardContext, frames: &[&Tensor], count: usize) -> Result<Tensor> {
    let mut rows = frames.iter().map(|frame| frame.flatten_to(1)).collect::<Result<Vec<_>>>()?;
    while rows.len() < count {
        rows.insert(0, ctx.kernels.affine(&rows[0], 0.0, 0.0)?);
    }
    ctx.kernels.concat(&rows, 1)?.reshape((rows[0].dim(0)?, count, ()))
}

/// A convolution over three frames of single pixels.
fn temporal_conv(
    ctx: ForwardContext,
    layer: &Linear,
    cache: &FrameCache,
    x: &Tensor,
) -> Result<Tensor> {
    let frames = stack_frames(ctx, &cache.frames().iter().chain([x]).collect::<Vec<_>>(), 3)?;
    let taps = ctx.kernels.activations(&frames.transpose(1, 2)?)?.flatten_from(1)?;
    per_pixel(x, |_| layer.forward(ctx, &taps))
}

fn add(ctx: ForwardContext, x: &Tensor, other: &Tensor) -> Result<Tensor> {
    per_pixel(x, |pixels| ctx.kernels.add(pixels, &other.flatten_to(1)?))
}

pub struct DownBlock {
    resnets: Vec<Resnet>,
    spatial_conv: Option<Conv>,
    time_conv: Option<Linear>,
    /// How many frames the shortcut pools, even in a model that has only one.
    time_factor: usize,
    has_shortcut: bool,
}

impl DownBlock {
    pub fn blocks(scope: &Scope, config: &Config) -> Vec<Self> {
        let filters = config.filters();
        let count = config.num_res_blocks;
        let mut inputs = config.base_dim;
        let block = |(index, mult): (usize, &usize)| {
            let dim = mult * config.base_dim;
            let inputs = std::mem::replace(&mut inputs, dim);
            // Without shortcuts, all blocks' layers are numbered in one list.
            let (resnets, sampler) = match (config.is_residual, index * (count + 1)) {
                (true, _) => (
                    resnets(&scope.at(index).at("resnets"), filters, 0..count, inputs, dim),
                    scope.at(index).at("downsampler"),
                ),
                (false, first) => (
                    resnets(scope, filters, first..first + count, inputs, dim),
                    scope.at(first + count),
                ),
            };
            let halves_time = config.temperal_downsample.get(index);
            Self {
                resnets,
                spatial_conv: halves_time.map(|_| Conv::new(sampler.at("resample.1"), dim, dim)),
                time_factor: 1 + usize::from(halves_time == Some(&true)),
                time_conv: (halves_time == Some(&true) && filters == Filters::Causal)
                    .then(|| Linear::with_shape(sampler.at("time_conv"), &[dim, dim, 3, 1, 1])),
                has_shortcut: config.is_residual,
            }
        };
        config.dim_mult.iter().enumerate().map(block).collect()
    }

    pub fn forward(
        &self,
        ctx: ForwardContext,
        x: Tensor,
        cache: &mut BlockCache,
    ) -> Result<Option<Tensor>> {
        let input = self.has_shortcut.then(|| x.clone());
        let (mut x, index) = cache.run_resnets(ctx, &self.resnets, x)?;
        if let Some(conv) = &self.spatial_conv {
            x = conv.downsample(ctx, &x)?;
        }
        if let Some(layer) = &self.time_conv {
            let frame = x.clone();
            if index > 0 && index % 2 == 0 {
                x = temporal_conv(ctx, layer, &cache.time, &x)?;
            }
            cache.time.push(frame);
            if index % 2 == 1 {
                cache.unpaired = input;
                return Ok(None);
            }
        }
        let Some(input) = input else { return Ok(Some(x)) };
        let frames = [cache.unpaired.take(), Some(input)];
        add(ctx, &x, &self.avg_down(ctx, &frames.iter().flatten().collect::<Vec<_>>(), &x)?)
            .map(Some)
    }

    /// `AvgDown3D`: moves each cell of pixels and frames into channels, and averages groups of
    /// channels.
    fn avg_down(&self, ctx: ForwardContext, frames: &[&Tensor], like: &Tensor) -> Result<Tensor> {
        let (height, width, channels) = like.dims3()?;
        let count = self.time_factor;
        let side = frames[0].dim(0)? / height;
        let inputs = frames[0].dim(2)?;
        let cells = stack_frames(ctx, frames, count)?
            .reshape((height, side, width, side, count, inputs))?;
        let groups = ctx.kernels.activations(&cells.permute((0, 2, 5, 4, 1, 3))?)?;
        let groups = groups.reshape((height, width, channels, ()))?;
        let length = groups.dim(3)?;
        let weight = (length as f32).recip();
        let term =
            |index| ctx.kernels.affine(&groups.narrow(3, index, 1)?.squeeze(3)?, weight, 0.0);
        (1..length).try_fold(term(0)?, |sum, index| add(ctx, &sum, &term(index)?))
    }
}

pub struct UpBlock {
    resnets: Vec<Resnet>,
    time_conv: Option<Linear>,
    spatial_conv: Option<Conv>,
    /// How many frames the shortcut makes, even in a model that keeps only one.
    time_factor: usize,
    has_shortcut: bool,
}

impl UpBlock {
    pub fn blocks(scope: &Scope, config: &Config) -> Vec<Self> {
        let filters = config.filters();
        let count = config.num_res_blocks + 1;
        let dims = config.dim_mult.iter().rev().map(|mult| mult * config.decoder_base());
        let mut inputs = dims.clone().next().unwrap_or(0);
        let block = |(index, dim): (usize, usize)| {
            let scope = scope.at(index);
            let doubles_time = config.temperal_downsample.iter().rev().nth(index);
            let sampler = scope.at(if config.is_residual { "upsampler" } else { "upsamplers.0" });
            let outputs = if config.is_residual { dim } else { dim / 2 };
            let inputs = std::mem::replace(&mut inputs, outputs);
            Self {
                resnets: resnets(&scope.at("resnets"), filters, 0..count, inputs, dim),
                time_factor: 1 + usize::from(doubles_time == Some(&true)),
                time_conv: (doubles_time == Some(&true) && filters == Filters::Causal)
                    .then(|| Linear::with_shape(sampler.at("time_conv"), &[2 * dim, dim, 3, 1, 1])),
                spatial_conv: doubles_time
                    .map(|_| Conv::new(sampler.at("resample.1"), dim, outputs)),
                has_shortcut: config.is_residual && doubles_time.is_some(),
            }
        };
        dims.enumerate().map(block).collect()
    }

    pub fn forward(
        &self,
        ctx: ForwardContext,
        x: Tensor,
        cache: &mut BlockCache,
    ) -> Result<Vec<Tensor>> {
        let input = self.has_shortcut.then(|| x.clone());
        let (x, index) = cache.run_resnets(ctx, &self.resnets, x)?;
        let Some(conv) = &self.spatial_conv else { return Ok(vec![x]) };
        let frames = match self.time_conv.as_ref().filter(|_| index > 0) {
            Some(layer) => {
                let both = temporal_conv(ctx, layer, &cache.time, &x)?;
                cache.time.push(x);
                let halves = both.chunk(2, 2)?;
                halves.iter().map(|half| ctx.kernels.activations(half)).collect::<Result<_>>()?
            }
            None => vec![x],
        };
        let count = self.time_factor;
        // The first frame takes the shortcut of a pair's second.
        let indices = count - frames.len()..;
        let upsample = |(frame, index): (Tensor, usize)| {
            cache.time.make_room(&frame);
            let shortcut = input.as_ref().map(|x| dup_up(ctx, x, frame.dim(2)?, index, count));
            conv.upsample(ctx, &frame, shortcut.transpose()?.as_ref())
        };
        frames.into_iter().zip(indices).map(upsample).collect()
    }
}

/// `DupUp3D`: repeats channels to fill a cell of `count` frames of 2×2 pixels. Returns one frame.
fn dup_up(
    ctx: ForwardContext,
    x: &Tensor,
    channels: usize,
    index: usize,
    count: usize,
) -> Result<Tensor> {
    let (height, width, inputs) = x.dims3()?;
    // A block halves its channels at most, so a cell has one or two different values.
    let values = inputs / channels;
    let (in_time, in_rows) = if count > 1 { (values, 1) } else { (1, values) };
    let cells = x.reshape((height, width, channels, in_time, in_rows, 1))?;
    let cell = cells.narrow(3, index % in_time, 1)?.squeeze(3)?;
    let cell = cell.broadcast_as((height, width, channels, 2, 2))?;
    let frame = ctx.kernels.activations(&cell.permute((0, 3, 1, 4, 2))?)?;
    frame.reshape((2 * height, 2 * width, channels))
}
