//! Layer, RMS and group normalisation.

use candle_core::{Result, Tensor, bail};

use crate::operand::check_vector;
use crate::{Kernels, Rows, cpu};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    Layer,
    Rms,
}

/// Normalises each row, then applies `weight`, `bias` and `modulation`, each optional.
#[derive(Clone, Copy)]
pub struct Norm<'a> {
    pub kind: NormKind,
    pub eps: f32,
    pub weight: Option<&'a Tensor>,
    pub bias: Option<&'a Tensor>,
    pub modulation: Option<Modulation<'a>>,
}

/// `x·(1 + scale) + shift`.
#[derive(Clone, Copy)]
pub struct Modulation<'a> {
    pub shift: Rows<'a>,
    pub scale: Rows<'a>,
}

/// Normalises groups of channels over a whole picture.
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
    pub fn norm(self, x: &Tensor, op: Norm) -> Result<Tensor> {
        let (rows, width) = x.dims2()?;
        check_vector(op.weight, width)?;
        check_vector(op.bias, width)?;
        if let Some(modulation) = op.modulation {
            modulation.shift.check(rows, width)?;
            modulation.scale.check(rows, width)?;
        }
        match self {
            Self::Fast(isa) => cpu::norm::run(isa, x, op),
            Self::Reference => reference(x, op),
        }
    }

    /// Normalises one picture, `[pixels, channels]`.
    pub fn group_norm(self, x: &Tensor, op: GroupNorm) -> Result<Tensor> {
        op.check(x.dims2()?.1)?;
        match self {
            Self::Fast(isa) => cpu::group_norm::run(isa, x, op),
            Self::Reference => group_reference(x, op),
        }
    }
}

fn standardise(x: &Tensor, kind: NormKind, eps: f32) -> Result<Tensor> {
    let centred = match kind {
        NormKind::Layer => x.broadcast_sub(&x.mean_keepdim(1)?)?,
        NormKind::Rms => x.clone(),
    };
    centred.broadcast_div(&(centred.sqr()?.mean_keepdim(1)? + f64::from(eps))?.sqrt()?)
}

fn reference(x: &Tensor, op: Norm) -> Result<Tensor> {
    let mut y = standardise(x, op.kind, op.eps)?;
    if let Some(weight) = op.weight {
        y = y.broadcast_mul(weight)?;
    }
    if let Some(bias) = op.bias {
        y = y.broadcast_add(bias)?;
    }
    if let Some(Modulation { shift, scale }) = op.modulation {
        y = ((y * (scale.gather()? + 1.0)?)? + shift.gather()?)?;
    }
    Ok(y)
}

pub(crate) fn group_reference(x: &Tensor, op: GroupNorm) -> Result<Tensor> {
    let (pixels, channels) = x.dims2()?;
    // A group can hold millions of values, more than an f32 sum keeps track of.
    let groups = x.t()?.reshape((op.groups, ()))?.to_dtype(candle_core::DType::F64)?;
    let y = standardise(&groups, NormKind::Layer, op.eps)?.to_dtype(x.dtype())?;
    y.reshape((channels, pixels))?
        .t()?
        .broadcast_mul(op.weight)?
        .broadcast_add(op.bias)?
        .contiguous()
}
