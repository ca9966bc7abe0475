//! Element-wise non-linearities.

use candle_core::{Result, Tensor};

use crate::{Kernels, cpu};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Relu,
    Silu,
    /// x·Φ(x).
    Gelu,
    /// GELU's tanh approximation.
    GeluTanh,
    /// x·sigmoid(1.702x).
    QuickGelu,
}

impl Kernels {
    /// Maps `[rows, width]`.
    pub fn activate(&self, x: &Tensor, activation: Activation) -> Result<Tensor> {
        match self {
            Self::Fast(isa) => cpu::math::activate_tensor(*isa, x, activation),
            Self::Reference => reference(x, activation),
            #[cfg(feature = "cuda")]
            Self::Cuda(gpu) => {
                let activation = Some(activation);
                crate::cuda::elementwise::Tail { activation, ..Default::default() }
                    .applied_to(gpu, x)
            }
        }
    }
}

pub(crate) fn reference(x: &Tensor, activation: Activation) -> Result<Tensor> {
    match activation {
        Activation::Relu => x.relu(),
        Activation::Silu => x.silu(),
        Activation::Gelu => x.gelu_erf(),
        Activation::GeluTanh => x.gelu(),
        Activation::QuickGelu => x / ((x * -1.702)?.exp()? + 1.0)?,
    }
}
