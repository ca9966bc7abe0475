//! The fused operations that rollflow's models are made of.
//!
//! Each operation has a file here with its arguments, their checks and a plain reference in stock
//! candle. `cpu/` has the fast CPU kernels, and `cuda/` launches those in `kernels/cuda`.
//! Activations are matrices with one row per token or pixel: f32 on CPUs, bf16 on GPUs.
//!
//! The fast kernels are batch-invariant: **an output row's bits depend only on that row's inputs**,
//! never on its neighbours, the thread count or the instruction set. Threads divide outputs, and
//! every reduction runs in an order fixed by the constants in this crate. The exception is cuBLASLt,
//! whose order depends on the number of rows, so it is told [which rows are one
//! sample's](Linear::samples), or else a GPU uses [our own GEMM](GemmKind).

mod activation;
mod attention;
pub mod check;
mod compute_dtype;
mod conv;
mod copy;
mod cpu;
mod cuda;
mod device;
mod finite;
mod graphs;
mod joint_linear;
mod latents;
mod linear;
mod matrix;
mod moe;
mod noise;
mod norm;
mod operand;
mod paged;
mod peers;
mod qk_norm;
mod quantization;
mod residency;
mod rope;
mod sampling;
mod step;
mod tensor;
mod transfer;
mod word_sums;

pub use activation::Activation;
pub use attention::{Attention, Span, Stream};
pub use compute_dtype::ComputeDtype;
pub use conv::Conv3x3;
pub use cpu::{Isa, counted_flops, fma_peak};
pub use cuda::driver::NoGpu;
#[doc(hidden)]
pub use cuda::{Nvrtc, Target, Version, cache_kernels};
pub use device::{CudaLibraries, GpuMemory, OutOfMemory};
pub use finite::AllFinite;
pub use latents::Rescaled;
pub use linear::{GemmKind, Linear, Lora};
pub use matrix::{Element, Matrix};
pub use moe::{Expert, FusedMoe, MoeShard};
pub use norm::{GroupNorm, Modulation, Norm, NormKind, Normed, Residual};
pub use operand::Rows;
pub use paged::{Chunk, PAGE_TOKENS, PageShape, Paged, Pages};
pub use peers::{Peers, Stop, Transfer, Watch};
pub use qk_norm::{QkNorm, QkNormInput, Qkv};
pub use quantization::{BlockType, ByteType, QuantType, Scaled};
pub use residency::{Import, Imported, Overwrite, Pinned, SharedRange};
pub use rope::QkRope;
pub use sampling::{Adjustment, Choice, Filter, SampleRequest, SampledToken, TokenMask};
pub use step::{Guided, Kept, Outcome, Step, Stepped};
pub use tensor::{HostTensor, Tensor};
pub use transfer::{Download, Upload};
pub use word_sums::Shard;

type Result<T, E = candle_core::Error> = std::result::Result<T, E>;

/// The backend that runs the operations.
pub enum Kernels {
    /// The fast CPU kernels, on the current rayon pool.
    Fast(Isa),
    /// Stock candle on the CPU. Its results are close, but not batch-invariant.
    Reference,
    /// Operations are queued and return at once. Weights that are on the host are uploaded for
    /// each use.
    Cuda(cuda::Opened),
}
