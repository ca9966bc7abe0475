//! Element-wise non-linearities.

use candle_core::{Result, bail};

use crate::{HostTensor, Kernels, Tensor, cpu};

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
        self.activate_and_gate(x, activation, None)
    }

    /// `gate · activation(x)`, for gated units whose halves come from one GEMM.
    pub fn gated(&self, x: &Tensor, activation: Activation, gate: &Tensor) -> Result<Tensor> {
        if x.dims2()? != gate.dims2()? {
            bail!("{:?} cannot gate {:?}", gate.dims(), x.dims());
        }
        self.activate_and_gate(x, activation, Some(gate))
    }

    fn activate_and_gate(
        &self,
        x: &Tensor,
        activation: Activation,
        gate: Option<&Tensor>,
    ) -> Result<Tensor> {
        match self {
            Self::Fast(isa) => cpu::elementwise::activate(*isa, x, activation, gate),
            Self::Reference => {
                let y = reference(x.host()?, activation)?;
                gate.map_or(Ok(y.clone()), |gate| y * gate.host()?).map(Tensor::from)
            }
            Self::Cuda(gpu) => {
                let activation = Some(activation);
                let gate = gate.map(crate::Rows::each);
                crate::cuda::elementwise::Elementwise { activation, gate, ..Default::default() }
                    .run(gpu, x)
            }
        }
    }
}

pub(crate) fn reference(x: &HostTensor, activation: Activation) -> Result<HostTensor> {
    match activation {
        Activation::Relu => x.relu(),
        Activation::Silu => x.silu(),
        Activation::Gelu => x.gelu_erf(),
        Activation::GeluTanh => x.gelu(),
        Activation::QuickGelu => x / ((x * -1.702)?.exp()? + 1.0)?,
    }
}
