//! The blocks that map one frame, `[height, width, channels]`, to one frame.

use candle_core::Result;
use rollflow_kernels::{Activation, Attention, Rows, Span, Stream, Tensor};

use super::per_pixel;
use crate::layers::{Conv, ForwardContext, Linear, Norm};
use crate::weights::Scope;

/// From this many values a frame, returning free memory to the OS is worth the later page faults.
const LARGE_FRAME: usize = 1 << 22;

/// Whether a model's convolutions have an axis of time.
#[derive(Clone, Copy, PartialEq)]
pub enum Filters {
    Causal,
    Planar,
}

impl Filters {
    pub fn conv(self, scope: Scope, inputs: usize, outputs: usize) -> Conv {
        (if self == Self::Causal { Conv::causal } else { Conv::new })(scope, inputs, outputs)
    }

    pub fn pointwise(self, scope: Scope, inputs: usize, outputs: usize) -> Linear {
        match self {
            Self::Causal => Linear::with_shape(scope, &[outputs, inputs, 1, 1, 1]),
            Self::Planar => Linear::from_conv(scope, inputs, outputs, 1),
        }
    }
}

/// A causal convolution's last two input frames, or their partial sums for its next two outputs.
#[derive(Clone, Default)]
pub struct FrameCache {
    frames: Vec<Tensor>,
    is_enabled: bool,
}

impl FrameCache {
    pub fn new(is_enabled: bool) -> Self {
        Self { frames: Vec::new(), is_enabled }
    }

    pub fn frames(&self) -> &[Tensor] {
        &self.frames
    }

    pub fn push(&mut self, frame: Tensor) {
        self.frames.drain(..self.frames.len().saturating_sub(1));
        self.frames.extend(self.is_enabled.then_some(frame));
    }

    /// Cached frames fragment the heap into pieces that few later frames fit, so those are released.
    pub fn make_room(&self, x: &Tensor) {
        if self.is_enabled && !x.is_on_gpu() && x.elem_count() >= LARGE_FRAME {
            crate::memory::trim_allocators();
        }
    }

    pub fn convolve(
        &mut self,
        ctx: ForwardContext,
        conv: &Conv,
        x: Tensor,
        residual: Option<&Tensor>,
    ) -> Result<Tensor> {
        self.make_room(&x);
        conv.forward_causal(ctx, &self.frames, &x, residual).inspect(|_| self.push(x))
    }

    /// Like `convolve`, but caches partial sums, for a convolution with fewer outputs than inputs.
    fn accumulate(&mut self, ctx: ForwardContext, conv: &Conv, x: &Tensor) -> Result<Tensor> {
        self.make_room(x);
        let mut pending = std::mem::take(&mut self.frames).into_iter();
        let mut add = |lag| conv.accumulate(ctx, x, lag, pending.next().as_ref());
        let output = add(0)?;
        if self.is_enabled {
            self.frames = vec![add(1)?, add(2)?];
        }
        Ok(output)
    }
}

/// `conv(silu(norm(x)))`.
pub struct NormedConv {
    norm: Norm,
    conv: Conv,
    reduces_channels: bool,
}

impl NormedConv {
    pub fn new(
        scope: &Scope,
        [norm, conv]: [&str; 2],
        filters: Filters,
        inputs: usize,
        outputs: usize,
    ) -> Self {
        Self {
            norm: Norm::channels(scope.at(norm), inputs, 3),
            conv: filters.conv(scope.at(conv), inputs, outputs),
            reduces_channels: outputs < inputs,
        }
    }

    fn activated(&self, ctx: ForwardContext, x: &Tensor) -> Result<Tensor> {
        per_pixel(x, |pixels| self.norm.activated(ctx, pixels, Activation::Silu))
    }

    fn convolve(
        &self,
        ctx: ForwardContext,
        activated: Tensor,
        cache: &mut FrameCache,
    ) -> Result<Tensor> {
        // A GPU would round each partial sum to bf16.
        match self.reduces_channels && !ctx.kernels.is_gpu() {
            true => cache.accumulate(ctx, &self.conv, &activated),
            false => cache.convolve(ctx, &self.conv, activated, None),
        }
    }

    pub fn forward(
        &self,
        ctx: ForwardContext,
        x: Tensor,
        cache: &mut FrameCache,
    ) -> Result<Tensor> {
        let activated = self.activated(ctx, &x)?;
        drop(x);
        self.convolve(ctx, activated, cache)
    }
}

pub struct Resnet {
    first: NormedConv,
    second: NormedConv,
    shortcut: Option<Linear>,
}

impl Resnet {
    pub fn new(scope: &Scope, filters: Filters, inputs: usize, outputs: usize) -> Self {
        Self {
            first: NormedConv::new(scope, ["norm1", "conv1"], filters, inputs, outputs),
            second: NormedConv::new(scope, ["norm2", "conv2"], filters, outputs, outputs),
            shortcut: (inputs != outputs)
                .then(|| filters.pointwise(scope.at("conv_shortcut"), inputs, outputs)),
        }
    }

    pub fn forward(
        &self,
        ctx: ForwardContext,
        mut x: Tensor,
        [first, second]: &mut [FrameCache; 2],
    ) -> Result<Tensor> {
        first.make_room(&x);
        let activated = self.first.activated(ctx, &x)?;
        if let Some(shortcut) = &self.shortcut {
            x = per_pixel(&x, |pixels| shortcut.forward(ctx, pixels))?;
        }
        let hidden = self.second.activated(ctx, &self.first.convolve(ctx, activated, first)?)?;
        second.convolve(ctx, &self.second.conv, hidden, Some(&x))
    }
}

/// Two residual blocks, with attention among a frame's positions between them.
pub struct MidBlock {
    resnets: [Resnet; 2],
    norm: Norm,
    qkv: Linear,
    out: Linear,
}

impl MidBlock {
    pub fn new(scope: &Scope, filters: Filters, channels: usize) -> Self {
        let attention = scope.at("attentions.0");
        Self {
            resnets: [0, 1].map(|index| {
                Resnet::new(&scope.at("resnets").at(index), filters, channels, channels)
            }),
            norm: Norm::channels(attention.at("norm"), channels, 2),
            qkv: Linear::from_conv(attention.at("to_qkv"), channels, 3 * channels, 1),
            out: Linear::from_conv(attention.at("proj"), channels, channels, 1),
        }
    }

    pub fn forward(
        &self,
        ctx: ForwardContext,
        x: Tensor,
        cache: &mut [[FrameCache; 2]; 2],
    ) -> Result<Tensor> {
        let x = per_pixel(&self.resnets[0].forward(ctx, x, &mut cache[0])?, |pixels| {
            let (rows, channels) = pixels.dims2()?;
            let parts = self.qkv.forward(ctx, &self.norm.forward(ctx, pixels)?)?.chunk(3, 1)?;
            let spans = [Span::from(0..rows)];
            let stream = Stream::new([&parts[0], &parts[1], &parts[2]], &spans);
            let attended = ctx.local_attention(&[stream], Attention::new(1, channels))?;
            self.out.forward_add(ctx, &attended[0], Rows::each(pixels), None)
        })?;
        self.resnets[1].forward(ctx, x, &mut cache[1])
    }
}
