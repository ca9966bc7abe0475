//! The fast CPU kernels.
//!
//! All vector code is written once against sixteen logical lanes, which are one register with
//! AVX-512, two with AVX2 and four with NEON. Fused multiply-adds are always fused and nothing
//! else ever is, so every instruction set gives the same bits.

#[macro_use]
mod simd;

mod arithmetic;
pub(crate) mod attention;
mod awake;
mod bf16_dot;
mod buffer;
pub(crate) mod conv;
pub(crate) mod dequantize;
pub(crate) mod elementwise;
mod few_rows;
mod gemm;
pub(crate) mod group_norm;
pub(crate) mod latents;
mod layer;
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

impl Isa {
    /// The instructions that multiply in bf16 here. All give the same bits.
    pub fn bf16_instructions(self) -> &'static str {
        arithmetic::Arithmetic::new(self, crate::ComputeDtype::Bf16).name()
    }
}

pub(crate) use arithmetic::is_rounded;
pub(crate) use few_rows::MAX_ROWS as FEW_ROWS;
pub use peak::{counted_flops, fma_peak};
pub use simd::Isa;
pub(crate) use simd::LANES;
