//! The fast CPU kernels.
//!
//! All vector code is written once against sixteen logical lanes, which are one register with
//! AVX-512, two with AVX2 and four with NEON. Fused multiply-adds are always fused and nothing
//! else ever is, so every instruction set gives the same bits.

#[macro_use]
mod simd;

pub(crate) mod attention;
mod buffer;
pub(crate) mod conv;
pub(crate) mod elementwise;
mod gemm;
pub(crate) mod group_norm;
pub(crate) mod latents;
pub(crate) mod linear;
mod math;
pub(crate) mod noise;
pub(crate) mod norm;
pub(crate) mod paged;
mod peak;
pub(crate) mod sampling;
mod softmax;
pub(crate) mod step;
mod winograd;

pub use peak::{counted_flops, fma_peak};
pub use simd::Isa;
pub(crate) use simd::LANES;
