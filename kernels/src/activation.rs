//! Element-wise non-linearities.

use candle_core::{DType, Result, bail};

use crate::copy::Conversion;
use crate::cuda::elementwise::Elementwise;
use crate::{HostTensor, Kernels, Rows, Tensor, cpu, cuda};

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
    Tanh,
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

    /// `left`, with `silu(a) · b` beside it, where `a` and `b` are the halves of `x`. A GPU writes that
    /// in place, and a CPU frees `x` before it copies.
    pub fn concat_swiglu(&self, left: &Tensor, x: Tensor) -> Result<Tensor> {
        let [rows, width] = [left.dim(0)?, left.dim(1)?];
        let halves = x.chunk(2, 1)?;
        drop(x);
        let (Self::Cuda(gpu), true) = (self, halves[0].dims2()?.0 == rows) else {
            let gated = self.gated(&halves[0], Activation::Silu, &halves[1])?;
            drop(halves);
            return self.concat(&[left, &gated], 1);
        };
        let inner = halves[0].dim(1)?;
        let output = gpu.empty(&[rows, width + inner], DType::BF16)?;
        cuda::copy::copy(gpu, left, &output.narrow(1, 0, width)?, Conversion::to(DType::BF16))?;
        let gate = Some(Rows::each(&halves[1]));
        let swiglu = Elementwise { activation: Some(Activation::Silu), gate, ..Default::default() };
        swiglu.write(gpu, &halves[0], &output.narrow(1, width, inner)?)?;
        Ok(output)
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
                let gate = gate.map(Rows::each);
                Elementwise { activation, gate, ..Default::default() }.run(gpu, x)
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
        Activation::Tanh => x.tanh(),
    }
}
