//! The layers that models are assembled from. They hold handles, never weights.

mod adapted;
mod attention;
mod causal_attention;
mod context;
mod conv;
mod embedding;
mod joint_linear;
mod linear;
mod moe;
mod norm;
mod parallel_attention;
mod rope;
mod sharding;

pub use attention::SelfAttention;
pub use causal_attention::CausalAttention;
pub use context::ForwardContext;
pub use conv::Conv;
pub use embedding::{Embedding, Vector, timestep_embedding};
pub use linear::Linear;
pub use moe::Moe;
pub use norm::{GroupNorm, Norm, QkNormWeights};
pub use parallel_attention::shard_kv_cache;
pub use rope::Rope;
pub use sharding::shard_parameters;
