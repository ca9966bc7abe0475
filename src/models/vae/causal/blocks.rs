//! The parts that take one frame, `[height, width, channels]`, to one frame.

use candle_core::{Result, Tensor};
use rollflow_kernels::{Activation, Attention, Rows, Span, Stream};

use super::over_pixels;
use crate::layers::{Conv, Linear, Norm, Pass};
use crate::weights::Scope;

/// The last two frames that a causal convolution was given.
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

    pub fn convolve(
        &mut self,
        pass: Pass,
        conv: &Conv,
        x: Tensor,
        residual: Option<&Tensor>,
    ) -> Result<Tensor> {
        conv.following(pass, &self.frames, &x, residual).inspect(|_| self.push(x))
    }
}

/// `conv(silu(norm(x)))`.
pub struct NormedConv(Norm, Conv);

impl NormedConv {
    pub fn new(scope: &Scope, [norm, conv]: [&str; 2], inputs: usize, outputs: usize) -> Self {
        Self(
            Norm::channels(scope.at(norm), inputs, 3),
            Conv::causal(scope.at(conv), inputs, outputs),
        )
    }

    fn activated(&self, pass: Pass, x: &Tensor) -> Result<Tensor> {
        over_pixels(x, |pixels| self.0.activated(pass, pixels, Activation::Silu))
    }

    pub fn forward(
        &self,
        pass: Pass,
        x: &Tensor,
        earlier: &mut Earlier,
        residual: Option<&Tensor>,
    ) -> Result<Tensor> {
        earlier.convolve(pass, &self.1, self.activated(pass, x)?, residual)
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
        pass: Pass,
        mut x: Tensor,
        [first, second]: &mut [Earlier; 2],
    ) -> Result<Tensor> {
        let hidden = self.second.activated(pass, &self.first.forward(pass, &x, first, None)?)?;
        if let Some(shortcut) = &self.shortcut {
            x = over_pixels(&x, |pixels| shortcut.forward(pass, pixels))?;
        }
        second.convolve(pass, &self.second.1, hidden, Some(&x))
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
        pass: Pass,
        x: Tensor,
        earlier: &mut [[Earlier; 2]; 2],
    ) -> Result<Tensor> {
        let x = over_pixels(&self.resnets[0].forward(pass, x, &mut earlier[0])?, |pixels| {
            let (rows, width) = pixels.dims2()?;
            let parts = self.qkv.forward(pass, &self.norm.forward(pass, pixels)?)?.chunk(3, 1)?;
            let stream = Stream {
                query: Some(&parts[0]),
                key: &parts[1],
                value: &parts[2],
                spans: &[Span::from(0..rows)],
            };
            let mixed = pass.kernels.attention(&[stream], Attention::new(1, width))?;
            self.out.added_to(pass, &mixed[0], Rows::each(pixels), None)
        })?;
        self.resnets[1].forward(pass, x, &mut earlier[1])
    }
}
