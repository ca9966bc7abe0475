//! Compares every kernel with its reference on awkward shapes, and times it on real ones.
//! The tests and `rollflow check` run the same cases.

mod attention;
mod bf16;
mod fused;
mod layers;
pub(crate) mod llm;
mod quantized;
mod rates;
mod real_sizes;
mod tensors;
mod trial;

use candle_core::{DType, Result};

use crate::{Isa, Kernels};
pub use rates::{Rate, rates};
pub use real_sizes::REAL_SIZE_CASES;
use trial::Trial;

/// The most that rounding to bf16 moves a value, as a share of it.
const BF16_ROUNDING: f64 = 1.0 / 256.0;

pub struct Case {
    pub name: &'static str,
    /// Relative to the expected value, or to 1 if that is larger.
    f32_tolerance: f64,
    /// What a GPU may add, in roundings to bf16 of the result or of what is summed into it.
    roundings: f64,
    run: fn(&mut Trial) -> Result<()>,
}

const fn case(
    name: &'static str,
    f32_tolerance: f64,
    roundings: f64,
    run: fn(&mut Trial) -> Result<()>,
) -> Case {
    Case { name, f32_tolerance, roundings, run }
}

const CASES: [Case; 37] = [
    case("linear", 5e-6, 1.0, layers::linear),
    // The GEMM's output is rounded before it is gated, and may be twice the size of the result.
    case("linear, fused", 5e-6, 4.0, layers::fused_linear),
    // The outputs of LoRA's A and B are rounded too.
    case("linear, with LoRA", 5e-6, 4.0, layers::loras),
    case("linear, several samples in one GEMM", 5e-6, 4.0, layers::batched_linear),
    case("linear, whatever ran before it", 5e-6, 4.0, layers::history),
    // Nothing is rounded, so a GPU gets no allowance.
    case("linear and sums in f32", 5e-6, 0.0, layers::unrounded_linear),
    case("modulation and gate in f32", 1e-5, 1.0, layers::unrounded_modulation),
    case("activations", 6e-7, 1.0, layers::activations),
    case("norm with modulation", 1e-5, 1.0, layers::norms),
    case("QK norm with RoPE", 1e-5, 1.0, layers::qk_norm_rope),
    case("gate, residual and norm in one pass", 1e-5, 1.0, fused::residual_norm),
    case("QK norm of all streams in one pass", 1e-5, 1.0, fused::qk_norm),
    case("group norm", 1e-5, 1.0, layers::group_norm),
    // The normed input is rounded too.
    case("convolution", 3e-5, 3.0, layers::convolution),
    case("convolution, causal in time", 3e-5, 1.0, layers::causal_convolution),
    // The softmax's weights are rounded too, and values reach 2.
    case("attention: masks, bias, grouped heads", 5e-6, 3.0, attention::one_stream),
    case("attention: text with image", 5e-6, 3.0, attention::joint),
    case("attention: one wide head", 5e-6, 3.0, attention::wide),
    case("attention: cross-attention", 5e-6, 3.0, attention::cross),
    case("attention: samples of one shape", 5e-6, 3.0, attention::pass),
    case("attention: cuDNN, if it is installed", 5e-6, 3.0, attention::cudnn),
    case("linear, batch-invariant", 5e-6, 2.0, llm::batch_invariant_linear),
    // The result is f32, but tensor cores truncate each of its seventeen partial sums.
    case("linear, batch-invariant in every tile", 2e-5, 0.0, llm::linear_tiles),
    // LoRA's A and the up projection are rounded too, and the gate that multiplies them reaches 4.
    case("linear, several layers in one launch", 5e-6, 4.0, llm::joint_linears),
    // A GPU rounds the widened weights too.
    case("linear, quantized in every type", 5e-6, 3.0, quantized::linear),
    case("experts and joint layers, quantized", 5e-6, 6.0, quantized::joint),
    // The addend and the outputs of LoRA's A are rounded too.
    case("linear, with DoRA and LoKr", 5e-6, 4.0, layers::magnitude_and_addend),
    case("attention: pages, in any chunks", 5e-6, 3.0, llm::paged_attention),
    // The rotated queries and keys are rounded too.
    case("attention: pages, with RoPE and split keys", 5e-6, 4.0, llm::split_attention),
    // An expert's intermediate activations are rounded twice, and its result once.
    case("mixture of experts", 5e-6, 3.0, llm::experts),
    case("token sampling", 2e-6, 0.0, llm::sampling),
    case("sampler step", 1e-6, 0.0, tensors::step),
    case("solver sums, rescaled guidance, distance", 1e-6, 0.0, tensors::latents),
    case("ChaCha noise", 1.2e-7, 0.0, tensors::noise),
    case("copies and lookups", 2e-7, 1.0, tensors::copies),
    case("word sums", 0.0, 0.0, tensors::word_sums),
    case("offsets past 2³¹", 1e-5, 3.0, tensors::far_offsets),
];

const BF16_CASES: [Case; 3] = [
    case("linear in bf16", 5e-6, 0.0, bf16::linear),
    case("linear in bf16, with subnormals", 5e-6, 0.0, bf16::subnormals),
    // The reference does not round the softmax's weights, and values reach 2.
    case("attention in bf16", 2.0 * BF16_ROUNDING, 0.0, bf16::attention),
];

/// The cases that apply to a device.
pub fn cases(kernels: &Kernels) -> impl Iterator<Item = &'static Case> {
    CASES.iter().chain(if kernels.is_gpu() { &[][..] } else { &BF16_CASES })
}

#[derive(Debug)]
pub struct Finding {
    /// NaN if a result was.
    pub error: f64,
    pub tolerance: f64,
    /// Whether results that must be equal were, such as a row's alone and in a batch.
    pub same_bits: bool,
}

impl Finding {
    pub fn passes(&self) -> bool {
        self.error <= self.tolerance && self.same_bits
    }
}

impl Case {
    pub fn check(&self, kernels: &Kernels) -> Result<Finding> {
        self.compare(kernels, &Kernels::Reference, 1)
    }

    /// Against the fast CPU kernels, since the reference ones would take too much time and memory.
    pub fn check_at_real_size(&self, kernels: &Kernels, shrink: usize) -> Result<Finding> {
        self.compare(kernels, &Kernels::Fast(Isa::best()), shrink)
    }

    fn compare(&self, kernels: &Kernels, reference: &Kernels, shrink: usize) -> Result<Finding> {
        let operands = kernels.activation_type();
        let got = self.trial(kernels, operands, shrink)?;
        let want = self.trial(reference, operands, shrink)?;
        let rounding = if kernels.is_gpu() { self.roundings * BF16_ROUNDING } else { 0.0 };
        Ok(Finding {
            error: got.largest_error(&want)?,
            tolerance: self.f32_tolerance + rounding,
            same_bits: got.same_bits || matches!(kernels, Kernels::Reference),
        })
    }

    /// The bits of all results, for comparing instruction sets and thread counts.
    pub fn bits(&self, kernels: &Kernels) -> Result<Vec<u32>> {
        self.trial(kernels, kernels.activation_type(), 1)?.bits()
    }

    fn trial<'a>(&self, kernels: &'a Kernels, operands: DType, shrink: usize) -> Result<Trial<'a>> {
        let mut trial = Trial::new(kernels, operands);
        trial.shrink = shrink;
        (self.run)(&mut trial)?;
        Ok(trial)
    }
}
