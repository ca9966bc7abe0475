//! The layers that models are assembled from. They hold handles, never weights.

mod attention;
mod causal;
mod context;
mod conv;
mod embedding;
mod heads;
mod linear;
mod mixture;
mod norm;
mod rotary;
mod sharding;

pub use attention::SelfAttention;
pub use causal::CausalAttention;
pub use context::ForwardContext;
pub use conv::Conv;
pub use embedding::{Embedding, Vector, sinusoids};
pub use heads::shard_kv_cache;
pub use linear::Linear;
pub use mixture::Mixture;
pub use norm::{GroupNorm, Norm};
pub use rotary::Rotary;
pub use sharding::shard_parameters;
