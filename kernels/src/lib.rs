//! The fused operations that rollflow's models are made of.
//!
//! Each operation has a file here that holds its arguments, their checks and a plain reference
//! body in stock candle; its fast body is in `cpu/`. Activations are f32 matrices with one row
//! per token or pixel.
//!
//! The fast bodies keep one contract: **an output row's bits depend only on that row's inputs**,
//! never on its neighbours, the thread count or the instruction set. Threads divide outputs, and
//! every sum runs in an order fixed by the constants in this crate.

mod activation;
mod attention;
mod conv;
mod cpu;
mod linear;
mod matrix;
mod norm;
mod operand;
mod step;

pub use activation::Activation;
pub use attention::{Attention, Span, Stream};
pub use conv::Conv3x3;
pub use cpu::{Isa, fma_peak};
pub use linear::Linear;
pub use matrix::{Element, Matrix};
pub use norm::{GroupNorm, Modulation, Norm, NormKind};
pub use operand::Rows;
pub use step::{Guided, Outcome, Step, Stepped};

/// Which bodies run the operations.
#[derive(Clone, Copy, Debug)]
pub enum Kernels {
    /// The tuned CPU bodies, on the current rayon pool.
    Fast(Isa),
    /// Stock candle. Its sums depend on the batch, so results are close but not exact.
    Reference,
}
