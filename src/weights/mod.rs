//! Parameters, owned in one place under their published names.
//!
//! Building a model only *declares* its parameters in a [`Plan`] and hands its layers handles.
//! So names, shapes and memory are checked before a weight is read, and whatever is done to
//! weights is written once for every model.

mod load;
mod plan;
mod random;
mod sources;

use candle_core::Tensor;
use rollflow_kernels::Matrix;

pub use load::Placement;
pub use plan::{Component, MatrixId, Plan, Scope, TensorId};
pub use sources::{Precision, Sources};

/// The values of a plan's parameters.
pub struct Weights {
    matrices: Vec<Matrix>,
    tensors: Vec<Tensor>,
}

impl Weights {
    pub fn matrix(&self, id: MatrixId) -> &Matrix {
        &self.matrices[id.0]
    }

    pub fn tensor(&self, id: TensorId) -> &Tensor {
        &self.tensors[id.0]
    }
}
