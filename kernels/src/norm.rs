//! Layer, RMS and group normalisation.

use candle_core::{Result, bail};

use crate::cuda::elementwise::Elementwise;
use crate::operand::check_vector;
use crate::{Activation, HostTensor, Kernels, Rows, Tensor, activation, cpu, rope};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    Layer,
    Rms,
}

/// Normalises each row, then applies `weight`, `bias`, `modulation`, `activation` and `rope`, each
/// optional.
#[derive(Clone, Copy)]
pub struct Norm<'a> {
    pub kind: NormKind,
    pub eps: f32,
    pub weight: Option<&'a Tensor>,
    pub bias: Option<&'a Tensor>,
    pub modulation: Option<Modulation<'a>>,
    pub activation: Option<Activation>,
    /// f32 `[tokens, head_dim]`: a cosine and a sine for each pair of neighbouring columns. A
    /// token's heads may be consecutive rows or lie side by side in one row.
    pub rope: Option<&'a Tensor>,
}

impl Norm<'_> {
    pub const fn new(kind: NormKind, eps: f32) -> Self {
        Self { kind, eps, weight: None, bias: None, modulation: None, activation: None, rope: None }
    }

    fn check(&self, x: &Tensor) -> Result<()> {
        let (rows, width) = x.dims2()?;
        check_vector(self.weight, width)?;
        check_vector(self.bias, width)?;
        if let Some(modulation) = self.modulation {
            modulation.shift.check(rows, width)?;
            modulation.scale.check(rows, width)?;
        }
        self.rope.map_or(Ok(()), |cos_sin| rope::check(cos_sin, rows, width))
    }
}

/// `x·(1 + scale) + shift`.
#[derive(Clone, Copy)]
pub struct Modulation<'a> {
    pub shift: Rows<'a>,
    pub scale: Rows<'a>,
}

/// `values + gate · x`.
#[derive(Clone, Copy)]
pub struct Residual<'a> {
    pub values: &'a Tensor,
    pub gate: Option<Rows<'a>>,
}

impl Residual<'_> {
    fn check(&self, x: &Tensor) -> Result<()> {
        let (rows, width) = x.dims2()?;
        let operands = [Some(Rows::each(self.values)), self.gate];
        operands.iter().flatten().try_for_each(|operand| operand.check(rows, width))
    }
}

pub struct Normed {
    pub input: Tensor,
    pub output: Tensor,
}

/// Normalises groups of channels over a whole image.
#[derive(Clone, Copy)]
pub struct GroupNorm<'a> {
    pub groups: usize,
    pub eps: f32,
    pub weight: &'a Tensor,
    pub bias: &'a Tensor,
}

impl GroupNorm<'_> {
    pub(crate) fn check(&self, channels: usize) -> Result<()> {
        if self.groups == 0 || !channels.is_multiple_of(self.groups) {
            bail!("{channels} channels do not divide into {} groups", self.groups);
        }
        check_vector(Some(self.weight), channels)?;
        check_vector(Some(self.bias), channels)
    }
}

impl Kernels {
    /// Normalises the rows of `[rows, width]`.
    pub fn norm(&self, x: &Tensor, op: Norm) -> Result<Tensor> {
        op.check(x)?;
        match self {
            Self::Fast(isa) => cpu::norm::run(*isa, x, op),
            Self::Reference => x.map_host(|x| reference(x, op)),
            Self::Cuda(gpu) => Ok(crate::cuda::norm::run(gpu, x, None, op)?.output),
        }
    }

    /// The norm of each `head_dim` columns of `x`, which may have gaps between its rows.
    pub(crate) fn norm_per_head(&self, x: &Tensor, head_dim: usize, op: Norm) -> Result<Tensor> {
        let contiguous = if x.is_contiguous() { x } else { &self.activations(x)? };
        self.norm(&contiguous.reshape(((), head_dim))?, op)?.reshape(x.shape())
    }

    /// Adds `x` to a residual. A CPU's [linear layer](crate::Linear) does that at no cost.
    pub fn add_residual(&self, x: &Tensor, residual: Residual) -> Result<Tensor> {
        residual.check(x)?;
        let Residual { values, gate } = residual;
        match self {
            Self::Cuda(gpu) => {
                let residual = Some(Rows::each(values));
                Elementwise { gate, residual, ..Elementwise::default() }.run(gpu, x)
            }
            Self::Fast(_) => cpu::elementwise::add_residual(x, residual),
            Self::Reference => x.map_host(|x| {
                gate.map_or(Ok(x.clone()), |gate| x * gate.gather()?)? + values.host()?
            }),
        }
    }

    /// [`Self::add_residual`] and then [`Self::norm`], with their bits. On a GPU they are one pass.
    pub fn add_residual_norm(&self, x: &Tensor, residual: Residual, op: Norm) -> Result<Normed> {
        let Self::Cuda(gpu) = self else {
            let input = self.add_residual(x, residual)?;
            return Ok(Normed { output: self.norm(&input, op)?, input });
        };
        residual.check(x)?;
        op.check(x)?;
        crate::cuda::norm::run(gpu, x, Some(residual), op)
    }

    /// Normalises one image, `[pixels, channels]`.
    pub fn group_norm(&self, x: &Tensor, op: GroupNorm) -> Result<Tensor> {
        op.check(x.dims2()?.1)?;
        if x.elem_count() == 0 {
            bail!("a group norm was given no pixels");
        }
        match self {
            Self::Fast(isa) => cpu::group_norm::run(*isa, x, op),
            Self::Reference => x.map_host(|x| group_reference(x, op)),
            Self::Cuda(gpu) => crate::cuda::norm::group(gpu, x, op, None),
        }
    }
}

fn standardize(x: &HostTensor, kind: NormKind, eps: f32) -> Result<HostTensor> {
    let centred = match kind {
        NormKind::Layer => x.broadcast_sub(&x.mean_keepdim(1)?)?,
        NormKind::Rms => x.clone(),
    };
    centred.broadcast_div(&(centred.sqr()?.mean_keepdim(1)? + f64::from(eps))?.sqrt()?)
}

fn reference(x: &HostTensor, op: Norm) -> Result<HostTensor> {
    let mut y = standardize(x, op.kind, op.eps)?;
    if let Some(weight) = op.weight {
        y = y.broadcast_mul(weight.host()?)?;
    }
    if let Some(bias) = op.bias {
        y = y.broadcast_add(bias.host()?)?;
    }
    if let Some(Modulation { shift, scale }) = op.modulation {
        y = ((y * (scale.gather()? + 1.0)?)? + shift.gather()?)?;
    }
    if let Some(activation) = op.activation {
        y = activation::reference(&y, activation)?;
    }
    op.rope.map_or(Ok(y.clone()), |cos_sin| rope::reference(&y, cos_sin, false))
}

pub(crate) fn group_reference(x: &HostTensor, op: GroupNorm) -> Result<HostTensor> {
    let (pixels, channels) = x.dims2()?;
    // A group can hold millions of values, more than an f32 sum keeps track of.
    let groups = x.t()?.reshape((op.groups, ()))?.to_dtype(candle_core::DType::F64)?;
    let y = standardize(&groups, NormKind::Layer, op.eps)?.to_dtype(x.dtype())?;
    let y = y.reshape((channels, pixels))?.t()?;
    y.broadcast_mul(op.weight.host()?)?.broadcast_add(op.bias.host()?)?.contiguous()
}
