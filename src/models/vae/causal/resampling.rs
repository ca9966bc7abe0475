//! The levels, which halve or double a frame's sides, and some of them the number of frames too.
//! A clip's first frame stands alone: it is never paired and never split.

use candle_core::Result;
use rollflow_kernels::Tensor;

use super::blocks::{Earlier, Resnet};
use super::{Config, over_pixels, resnets};
use crate::layers::{Conv, ForwardContext, Linear};
use crate::weights::Scope;

/// What a level remembers of one clip.
#[derive(Default)]
pub struct Memory {
    resnets: Vec<[Earlier; 2]>,
    /// The inputs of the convolution in time.
    time: Earlier,
    /// The input of the shortcut, for a frame that waits for its partner.
    unpaired: Option<Tensor>,
    frames: usize,
}

impl Memory {
    pub fn new(blank: Earlier) -> Self {
        Self { time: blank, ..Self::default() }
    }

    /// Returns the frame after the level's residual blocks, and its number.
    fn enter(
        &mut self,
        ctx: ForwardContext,
        resnets: &[Resnet],
        x: Tensor,
    ) -> Result<(Tensor, usize)> {
        self.resnets.resize_with(resnets.len(), || [self.time.clone(), self.time.clone()]);
        let mut stages = resnets.iter().zip(&mut self.resnets);
        let x = stages.try_fold(x, |x, (resnet, earlier)| resnet.forward(ctx, x, earlier))?;
        self.frames += 1;
        Ok((x, self.frames - 1))
    }
}

/// `[pixels, count, channels]`: the frames side by side, with zeros before them if they are too few.
fn side_by_side(ctx: ForwardContext, frames: &[&Tensor], count: usize) -> Result<Tensor> {
    let mut rows = frames.iter().map(|frame| frame.flatten_to(1)).collect::<Result<Vec<_>>>()?;
    while rows.len() < count {
        rows.insert(0, ctx.kernels.affine(&rows[0], 0.0, 0.0)?);
    }
    ctx.kernels.concat(&rows, 1)?.reshape((rows[0].dim(0)?, count, ()))
}

/// A convolution over three frames of single pixels.
fn convolve_in_time(
    ctx: ForwardContext,
    layer: &Linear,
    earlier: &Earlier,
    x: &Tensor,
) -> Result<Tensor> {
    let frames = side_by_side(ctx, &earlier.frames().iter().chain([x]).collect::<Vec<_>>(), 3)?;
    let taps = ctx.kernels.activations(&frames.transpose(1, 2)?)?.flatten_from(1)?;
    over_pixels(x, |_| layer.forward(ctx, &taps))
}

fn add(ctx: ForwardContext, x: &Tensor, other: &Tensor) -> Result<Tensor> {
    over_pixels(x, |pixels| ctx.kernels.add(pixels, &other.flatten_to(1)?))
}

/// A level of the encoder.
pub struct Falling {
    resnets: Vec<Resnet>,
    in_space: Option<Conv>,
    in_time: Option<Linear>,
    has_shortcut: bool,
}

impl Falling {
    pub fn levels(scope: &Scope, config: &Config) -> Vec<Self> {
        let (count, mut inputs) = (config.num_res_blocks, config.base_dim);
        let level = |(index, multiple): (usize, &usize)| {
            let width = multiple * config.base_dim;
            let inputs = std::mem::replace(&mut inputs, width);
            // Without shortcuts, all levels' parts are numbered in one list.
            let (resnets, sampler) = match (config.is_residual, index * (count + 1)) {
                (true, _) => (
                    resnets(&scope.at(index).at("resnets"), 0, count, inputs, width),
                    scope.at(index).at("downsampler"),
                ),
                (false, first) => {
                    (resnets(scope, first, count, inputs, width), scope.at(first + count))
                }
            };
            let halves_time = config.temperal_downsample.get(index);
            Self {
                resnets,
                in_space: halves_time.map(|_| Conv::new(sampler.at("resample.1"), width, width)),
                in_time: (halves_time == Some(&true))
                    .then(|| Linear::shaped(sampler.at("time_conv"), &[width, width, 3, 1, 1])),
                has_shortcut: config.is_residual,
            }
        };
        config.dim_mult.iter().enumerate().map(level).collect()
    }

    pub fn forward(
        &self,
        ctx: ForwardContext,
        x: Tensor,
        memory: &mut Memory,
    ) -> Result<Option<Tensor>> {
        let input = self.has_shortcut.then(|| x.clone());
        let (mut x, number) = memory.enter(ctx, &self.resnets, x)?;
        if let Some(conv) = &self.in_space {
            x = conv.downsampled(ctx, &x)?;
        }
        if let Some(layer) = &self.in_time {
            let (is_paired, frame) = (number > 0 && number % 2 == 0, x.clone());
            if is_paired {
                x = convolve_in_time(ctx, layer, &memory.time, &x)?;
            }
            memory.time.push(frame);
            if number % 2 == 1 {
                memory.unpaired = input;
                return Ok(None);
            }
        }
        let Some(input) = input else { return Ok(Some(x)) };
        let frames = [memory.unpaired.take(), Some(input)];
        add(ctx, &x, &self.averaged(ctx, &frames.iter().flatten().collect::<Vec<_>>(), &x)?)
            .map(Some)
    }

    /// Moves each cell of pixels and frames into channels, and averages runs of those.
    fn averaged(&self, ctx: ForwardContext, frames: &[&Tensor], like: &Tensor) -> Result<Tensor> {
        let ((height, width, channels), count) =
            (like.dims3()?, 1 + usize::from(self.in_time.is_some()));
        let (side, inputs) = (frames[0].dim(0)? / height, frames[0].dim(2)?);
        let cells = side_by_side(ctx, frames, count)?
            .reshape((height, side, width, side, count, inputs))?;
        let runs = ctx.kernels.activations(&cells.permute((0, 2, 5, 4, 1, 3))?)?.reshape((
            height,
            width,
            channels,
            (),
        ))?;
        let length = runs.dim(3)?;
        let share = |at: usize| {
            ctx.kernels.affine(&runs.narrow(3, at, 1)?.squeeze(3)?, (length as f32).recip(), 0.0)
        };
        (1..length).try_fold(share(0)?, |sum, at| add(ctx, &sum, &share(at)?))
    }
}

/// A level of the decoder.
pub struct Rising {
    resnets: Vec<Resnet>,
    in_time: Option<Linear>,
    in_space: Option<Conv>,
    has_shortcut: bool,
}

impl Rising {
    pub fn levels(scope: &Scope, config: &Config) -> Vec<Self> {
        let widths = config.dim_mult.iter().rev().map(|multiple| multiple * config.decoder_base());
        let mut inputs = widths.clone().next().unwrap_or(0);
        let level = |(index, width): (usize, usize)| {
            let (scope, doubles_time) =
                (scope.at(index), config.temperal_downsample.iter().rev().nth(index));
            let sampler = scope.at(if config.is_residual { "upsampler" } else { "upsamplers.0" });
            let outputs = if config.is_residual { width } else { width / 2 };
            let inputs = std::mem::replace(&mut inputs, outputs);
            Self {
                resnets: resnets(&scope.at("resnets"), 0, config.num_res_blocks + 1, inputs, width),
                in_time: (doubles_time == Some(&true))
                    .then(|| Linear::shaped(sampler.at("time_conv"), &[2 * width, width, 3, 1, 1])),
                in_space: doubles_time.map(|_| Conv::new(sampler.at("resample.1"), width, outputs)),
                has_shortcut: config.is_residual && doubles_time.is_some(),
            }
        };
        widths.enumerate().map(level).collect()
    }

    pub fn forward(
        &self,
        ctx: ForwardContext,
        x: Tensor,
        memory: &mut Memory,
    ) -> Result<Vec<Tensor>> {
        let input = self.has_shortcut.then(|| x.clone());
        let (x, number) = memory.enter(ctx, &self.resnets, x)?;
        let Some(conv) = &self.in_space else { return Ok(vec![x]) };
        let frames = match self.in_time.as_ref().filter(|_| number > 0) {
            Some(layer) => {
                let both = convolve_in_time(ctx, layer, &memory.time, &x)?;
                memory.time.push(x);
                both.chunk(2, 2)?
                    .iter()
                    .map(|half| ctx.kernels.activations(half))
                    .collect::<Result<_>>()?
            }
            None => vec![x],
        };
        let count = 1 + usize::from(self.in_time.is_some());
        // The first frame takes the shortcut of a pair's second.
        let numbers = count - frames.len()..;
        let upsample = |(frame, number): (Tensor, usize)| {
            memory.time.make_room(&frame);
            let shortcut = input.as_ref().map(|x| repeated(ctx, x, frame.dim(2)?, number, count));
            conv.upsampled(ctx, &frame, shortcut.transpose()?.as_ref())
        };
        frames.into_iter().zip(numbers).map(upsample).collect()
    }
}

/// Repeats channels until they fill a cell of `count` frames of 2×2 pixels, and returns one frame.
fn repeated(
    ctx: ForwardContext,
    x: &Tensor,
    channels: usize,
    number: usize,
    count: usize,
) -> Result<Tensor> {
    let (height, width, inputs) = x.dims3()?;
    // A level halves its channels at most, so a cell has one or two different values.
    let values = inputs / channels;
    let (in_time, in_rows) = if count > 1 { (values, 1) } else { (1, values) };
    let cells = x.reshape((height, width, channels, in_time, in_rows, 1))?;
    let cell = cells.narrow(3, number % in_time, 1)?.squeeze(3)?;
    let cell = cell.broadcast_as((height, width, channels, 2, 2))?;
    ctx.kernels.activations(&cell.permute((0, 3, 1, 4, 2))?)?.reshape((
        2 * height,
        2 * width,
        channels,
    ))
}
