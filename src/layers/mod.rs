//! The layers that models are assembled from. They hold handles, never weights.

mod attention;
mod conv;
mod embedding;
mod linear;
mod norm;

use rollflow_kernels::Kernels;

use crate::weights::Weights;
pub use attention::SelfAttention;
pub use conv::Conv;
pub use embedding::{Embedding, sinusoids};
pub use linear::Linear;
pub use norm::{GroupNorm, Norm};

/// What one forward pass runs with.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub kernels: &'a Kernels,
    pub weights: &'a Weights,
}
