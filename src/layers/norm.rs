use candle_core::{Result, Tensor};
use rollflow_kernels::{self as kernels, Modulation, NormKind, Rows};

use super::Pass;
use crate::weights::{Scope, TensorId};

/// A norm over each row.
pub struct Norm {
    kind: NormKind,
    eps: f32,
    weight: Option<TensorId>,
    bias: Option<TensorId>,
}

impl Norm {
    pub fn layer(scope: Scope, width: usize, eps: f32) -> Self {
        let (weight, bias) = (scope.vector("weight", width), scope.vector("bias", width));
        Self { weight: Some(weight), bias: Some(bias), ..Self::unweighted(eps) }
    }

    pub fn rms(scope: Scope, width: usize, eps: f32) -> Self {
        Self { kind: NormKind::Rms, eps, weight: Some(scope.vector("weight", width)), bias: None }
    }

    /// A layer norm with no parameters of its own, for use with a modulation.
    pub const fn unweighted(eps: f32) -> Self {
        Self { kind: NormKind::Layer, eps, weight: None, bias: None }
    }

    pub fn forward(&self, pass: Pass, x: &Tensor) -> Result<Tensor> {
        pass.kernels.norm(x, self.bind(pass))
    }

    pub fn modulated(&self, pass: Pass, x: &Tensor, shift: Rows, scale: Rows) -> Result<Tensor> {
        let modulation = Some(Modulation { shift, scale });
        pass.kernels.norm(x, kernels::Norm { modulation, ..self.bind(pass) })
    }

    /// Normalises each head of `[rows, heads · width]` by itself.
    pub fn per_head(&self, pass: Pass, x: &Tensor, heads: usize) -> Result<Tensor> {
        self.forward(pass, &x.reshape((x.dim(0)? * heads, ()))?)?.reshape(x.shape())
    }

    fn bind<'a>(&self, pass: Pass<'a>) -> kernels::Norm<'a> {
        let [weight, bias] =
            [self.weight, self.bias].map(|id| id.map(|id| pass.weights.tensor(id)));
        kernels::Norm { weight, bias, ..kernels::Norm::new(self.kind, self.eps) }
    }
}

/// A norm over groups of channels of a whole picture.
pub struct GroupNorm {
    groups: usize,
    eps: f32,
    weight: TensorId,
    bias: TensorId,
}

impl GroupNorm {
    pub fn new(scope: Scope, groups: usize, channels: usize, eps: f32) -> Self {
        Self {
            groups,
            eps,
            weight: scope.vector("weight", channels),
            bias: scope.vector("bias", channels),
        }
    }

    pub fn forward(&self, pass: Pass, pixels: &Tensor) -> Result<Tensor> {
        pass.kernels.group_norm(pixels, self.bind(pass))
    }

    pub(super) fn bind<'a>(&self, pass: Pass<'a>) -> kernels::GroupNorm<'a> {
        let (weight, bias) = (pass.weights.tensor(self.weight), pass.weights.tensor(self.bias));
        kernels::GroupNorm { groups: self.groups, eps: self.eps, weight, bias }
    }
}
