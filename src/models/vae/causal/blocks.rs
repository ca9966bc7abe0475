//! The parts that take one frame, `[height, width, channels]`, to one frame.

use candle_core::Result;
use rollflow_kernels::Tensor;
use rollflow_kernels::{Activation, Attention, Rows, Span, Stream};

use super::over_pixels;
use crate::layers::{Conv, ForwardContext, Linear, Norm};
use crate::weights::Scope;

/// Values in a frame from which memory is worth more than the time to fault it in again.
const LARGE_FRAME: usize = 1 << 22;

/// The last two frames that a causal convolution was given, or what they add to its next two.
#[derive(Clone, Default)]
pub struct Earlier {
    frames: Vec<Tensor>,
    remembers: bool,
}

impl Earlier {
    pub fn new(remembers: bool) -> Self {
        Self { frames: Vec::new(), remembers }
    }

    pub fn frames(&self) -> &[Tensor] {
        &self.frames
    }

    pub fn push(&mut self, frame: Tensor) {
        self.frames.drain(..self.frames.len().saturating_sub(1));
        self.frames.extend(self.remembers.then_some(frame));
    }

    /// Remembered frames pin the allocator's free space in pieces, which few later frames fit.
    pub fn make_room(&self, x: &Tensor) {
        if self.remembers && !x.is_on_gpu() && x.elem_count() >= LARGE_FRAME {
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
        conv.following(ctx, &self.frames, &x, residual).inspect(|_| self.push(x))
    }

    /// The same for a convolution whose outputs are smaller to keep than its inputs.
    fn accumulate(&mut self, ctx: ForwardContext, conv: &Conv, x: &Tensor) -> Result<Tensor> {
        self.make_room(x);
        let mut pending = std::mem::take(&mut self.frames).into_iter();
        let mut add = |lag| conv.lagged(ctx, x, lag, pending.next().as_ref());
        let output = add(0)?;
        if self.remembers {
            self.frames = vec![add(1)?, add(2)?];
        }
        Ok(output)
    }
}

/// `conv(silu(norm(x)))`.
pub struct NormedConv {
    norm: Norm,
    conv: Conv,
    narrows: bool,
}

impl NormedConv {
    pub fn new(scope: &Scope, [norm, conv]: [&str; 2], inputs: usize, outputs: usize) -> Self {
        Self {
            norm: Norm::channels(scope.at(norm), inputs, 3),
            conv: Conv::causal(scope.at(conv), inputs, outputs),
            narrows: outputs < inputs,
        }
    }

    fn activated(&self, ctx: ForwardContext, x: &Tensor) -> Result<Tensor> {
        over_pixels(x, |pixels| self.norm.activated(ctx, pixels, Activation::Silu))
    }

    fn convolve(
        &self,
        ctx: ForwardContext,
        activated: Tensor,
        earlier: &mut Earlier,
    ) -> Result<Tensor> {
        // A GPU would round each partial sum to bf16.
        match self.narrows && !ctx.kernels.is_gpu() {
            true => earlier.accumulate(ctx, &self.conv, &activated),
            false => earlier.convolve(ctx, &self.conv, activated, None),
        }
    }

    pub fn forward(&self, ctx: ForwardContext, x: Tensor, earlier: &mut Earlier) -> Result<Tensor> {
        let activated = self.activated(ctx, &x)?;
        drop(x);
        self.convolve(ctx, activated, earlier)
    }
}

pub struct Resnet {
    first: NormedConv,
    second: NormedConv,
    shortcut: Option<Linear>,
}

impl Resnet {
    pub fn new(scope: &Scope, inputs: usize, outputs: usize) -> Self {
        Self {
            first: NormedConv::new(scope, ["norm1", "conv1"], inputs, outputs),
            second: NormedConv::new(scope, ["norm2", "conv2"], outputs, outputs),
            shortcut: (inputs != outputs)
                .then(|| Linear::shaped(scope.at("conv_shortcut"), &[outputs, inputs, 1, 1, 1])),
        }
    }

    pub fn forward(
        &self,
        ctx: ForwardContext,
        mut x: Tensor,
        [first, second]: &mut [Earlier; 2],
    ) -> Result<Tensor> {
        first.make_room(&x);
        let activated = self.first.activated(ctx, &x)?;
        if let Some(shortcut) = &self.shortcut {
            x = over_pixels(&x, |pixels| shortcut.forward(ctx, pixels))?;
        }
        let hidden = self.second.activated(ctx, &self.first.convolve(ctx, activated, first)?)?;
        second.convolve(ctx, &self.second.conv, hidden, Some(&x))
    }
}

/// Two residual blocks, with attention among a frame's positions between them.
pub struct Middle {
    resnets: [Resnet; 2],
    norm: Norm,
    qkv: Linear,
    out: Linear,
}

impl Middle {
    pub fn new(scope: &Scope, width: usize) -> Self {
        let attention = scope.at("attentions.0");
        Self {
            resnets: [0, 1].map(|index| Resnet::new(&scope.at("resnets").at(index), width, width)),
            norm: Norm::channels(attention.at("norm"), width, 2),
            qkv: Linear::over_patches(attention.at("to_qkv"), width, 3 * width, 1),
            out: Linear::over_patches(attention.at("proj"), width, width, 1),
        }
    }

    pub fn forward(
        &self,
        ctx: ForwardContext,
        x: Tensor,
        earlier: &mut [[Earlier; 2]; 2],
    ) -> Result<Tensor> {
        let x = over_pixels(&self.resnets[0].forward(ctx, x, &mut earlier[0])?, |pixels| {
            let (rows, width) = pixels.dims2()?;
            let parts = self.qkv.forward(ctx, &self.norm.forward(ctx, pixels)?)?.chunk(3, 1)?;
            let stream = Stream {
                query: Some(&parts[0]),
                key: &parts[1],
                value: &parts[2],
                spans: &[Span::from(0..rows)],
            };
            let mixed = ctx.local_attention(&[stream], Attention::new(1, width))?;
            self.out.added_to(ctx, &mixed[0], Rows::each(pixels), None)
        })?;
        self.resnets[1].forward(ctx, x, &mut earlier[1])
    }
}
