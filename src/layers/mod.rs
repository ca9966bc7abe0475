//! The layers that models are assembled from. They hold handles, never weights.

mod attention;
mod causal;
mod conv;
mod embedding;
mod heads;
mod linear;
mod mixture;
mod norm;
mod pass;
mod rotary;
mod sharding;

pub use attention::SelfAttention;
pub use causal::CausalAttention;
pub use conv::Conv;
pub use embedding::{Embedding, Vector, sinusoids};
pub use heads::own_pages;
pub use linear::Linear;
pub use mixture::Mixture;
pub use norm::{GroupNorm, Norm};
pub use pass::Pass;
pub use rotary::Rotary;
pub use sharding::divide;
