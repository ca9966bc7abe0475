//! The linear layer, with everything that follows it fused in.

use std::ops::Range;

use candle_core::{DType, Result, bail};

use crate::operand::check_vector;
use crate::{Activation, ComputeDtype, HostTensor, Kernels, Matrix, Rows, Tensor, activation, cpu};

/// `residual + gate · activation((1 + magnitude) · x·weightᵀ + addend + Σ loras + bias)`, each part
/// optional.
#[derive(Clone, Copy)]
pub struct Linear<'a> {
    pub weight: &'a Matrix,
    /// DoRA's change to each output's scale.
    pub magnitude: Option<&'a Tensor>,
    /// `[rows, outputs]`, from adapters that are not of low rank.
    pub addend: Option<&'a Tensor>,
    pub loras: &'a [Lora<'a>],
    pub bias: Option<&'a Tensor>,
    pub activation: Option<Activation>,
    pub gate: Option<Rows<'a>>,
    pub residual: Option<Rows<'a>>,
    pub gemm_kind: GemmKind,
    /// For [`GemmKind::CublasLt`] on a GPU, the rows are this many samples' in equal parts.
    pub samples: usize,
    /// For `x` and `weight` on a CPU. LoRAs stay in f32.
    pub compute_dtype: ComputeDtype,
}

/// Which GEMM a GPU runs. A CPU has only one, and its results are always f32.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum GemmKind {
    /// Its summation order depends on the number of rows, so each sample gets the bits that it gets alone.
    CublasLt,
    /// Our GEMM, in which a row's bits do not depend on the other rows.
    BatchInvariant,
    /// Our GEMM, with its output in f32.
    BatchInvariantF32,
}

/// `scale · x·downᵀ·upᵀ`, for some of the rows. A LoRA that is zero changes no bit.
#[derive(Clone)]
pub struct Lora<'a> {
    pub down: &'a Matrix,
    pub up: &'a Matrix,
    pub scale: f32,
    /// With [`GemmKind::CublasLt`] on a GPU, all of them.
    pub rows: Range<usize>,
}

impl Lora<'_> {
    fn check(&self, rows: usize, weight: &Matrix) -> Result<()> {
        let Self { down, up, .. } = self;
        let ends = [down.inputs(), up.outputs()] == [weight.inputs(), weight.outputs()];
        if !ends || up.inputs() == 0 || up.inputs() != down.outputs() || self.rows.end > rows {
            bail!("a LoRA does not fit its layer or its {rows} rows");
        }
        Ok(())
    }

    pub(crate) fn input_rows(&self, x: &Tensor) -> Result<Tensor> {
        x.narrow(0, self.rows.start, self.rows.len())
    }
}

impl<'a> Linear<'a> {
    pub fn new(weight: &'a Matrix, bias: Option<&'a Tensor>) -> Self {
        Self {
            weight,
            magnitude: None,
            addend: None,
            loras: &[],
            bias,
            activation: None,
            gate: None,
            residual: None,
            gemm_kind: GemmKind::CublasLt,
            samples: 1,
            compute_dtype: ComputeDtype::F32,
        }
    }
}

impl Linear<'_> {
    /// Whether it has no DoRA magnitude and no addend, for which cuBLASLt has no epilogue.
    fn has_only_loras(&self) -> bool {
        self.magnitude.is_none() && self.addend.is_none()
    }

    pub(crate) fn check(&self, x: &Tensor) -> Result<()> {
        let (rows, inputs) = x.dims2()?;
        if inputs == 0 || inputs != self.weight.inputs() {
            bail!("a linear layer of {} inputs was given {inputs}", self.weight.inputs());
        }
        self.loras.iter().try_for_each(|lora| lora.check(rows, self.weight))?;
        check_vector(self.bias, self.weight.outputs())?;
        check_vector(self.magnitude, self.weight.outputs())?;
        for operand in [self.gate, self.residual, self.addend.map(Rows::each)].iter().flatten() {
            operand.check(rows, self.weight.outputs())?;
        }
        Ok(())
    }
}

impl Kernels {
    /// Maps `[rows, inputs]` to `[rows, outputs]`. A GPU rounds nothing if the weight is f32.
    pub fn linear(&self, x: &Tensor, op: Linear) -> Result<Tensor> {
        op.check(x)?;
        match self {
            Self::Fast(isa) => cpu::linear::run(*isa, x, op),
            Self::Reference => x.map_host(|x| reference(x, op)),
            Self::Cuda(gpu) if op.weight.plain()?.dtype() == DType::F32 => {
                crate::cuda::gemm::linear_f32(gpu, x, op)
            }
            Self::Cuda(gpu) if op.gemm_kind == GemmKind::CublasLt && op.has_only_loras() => {
                crate::cuda::linear::run(gpu, x, op)
            }
            Self::Cuda(gpu) => crate::cuda::gemm::linear(gpu, x, op),
        }
    }
}

fn reference(x: &HostTensor, op: Linear) -> Result<HostTensor> {
    let weight = op.compute_dtype.round(&op.weight.unpack()?)?;
    let mut y = op.compute_dtype.round(x)?.contiguous()?.matmul(&weight.t()?)?;
    if let Some(magnitude) = op.magnitude {
        y = y.broadcast_mul(&(magnitude.host()? + 1.0)?)?;
    }
    if let Some(addend) = op.addend {
        y = (y + addend.host()?)?;
    }
    for lora in op.loras {
        let input = x.narrow(0, lora.rows.start, lora.rows.len())?.contiguous()?;
        let hidden = input.matmul(&lora.down.unpack()?.t()?)?;
        let update = (hidden.matmul(&lora.up.unpack()?.t()?)? * f64::from(lora.scale))?;
        y = (&y + update.pad_with_zeros(0, lora.rows.start, y.dim(0)? - lora.rows.end)?)?;
    }
    if let Some(bias) = op.bias {
        y = y.broadcast_add(bias.host()?)?;
    }
    if let Some(activation) = op.activation {
        y = activation::reference(&y, activation)?;
    }
    if let Some(gate) = op.gate {
        y = (y * gate.gather()?)?;
    }
    if let Some(residual) = op.residual {
        y = (y + residual.gather()?)?;
    }
    Ok(y)
}
