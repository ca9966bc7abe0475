//! The linear layer: one cuBLASLt GEMM with the epilogue that it can fuse, then one kernel for the
//! rest.

use candle_core::{DType, Result, bail};

use super::batched_gemm::Batch;
use super::cublas::{ALIGNMENT, Epilogue, Operands, Problem};
use super::elementwise::Elementwise;
use super::{Gpu, copy, dequantize};
use crate::{Activation, Linear, Matrix, Tensor};

const PLAIN: Epilogue = Epilogue { bias: false, gelu: false };

pub(crate) fn run(gpu: &Gpu, x: &Tensor, op: Linear) -> Result<Tensor> {
    if op.loras.iter().any(|lora| lora.rows != (0..x.dims()[0])) {
        bail!("on a GPU, a LoRA applies to every row");
    }
    if !x.dim(0)?.is_multiple_of(op.samples) || op.samples == 0 {
        bail!("{} samples cannot have equal parts of {x:?}", op.samples);
    }
    match with_cublaslt(gpu, x, op)? {
        Some(output) => Ok(output),
        None => super::gemm::linear(gpu, x, op),
    }
}

/// `None` if the library has no kernel for one of the GEMMs. That depends only on one sample's shapes.
fn with_cublaslt(gpu: &Gpu, x: &Tensor, op: Linear) -> Result<Option<Tensor>> {
    let rows = x.dim(0)?;
    let x = aligned(gpu, x)?;
    let bias = op.bias.map(|bias| aligned(gpu, bias)).transpose()?;
    let output = gpu.empty(&[rows, op.weight.outputs()], DType::BF16)?;
    if rows == 0 {
        return Ok(Some(output));
    }

    // The LoRAs go first, and the layer's GEMM adds them to its f32 accumulators. So its epilogue
    // still applies, and a small update is not lost in the rounding of a large sum.
    for (index, lora) in op.loras.iter().enumerate() {
        let hidden = gpu.empty(&[rows, lora.down.outputs()], DType::BF16)?;
        let down = Gemm::new(&x, lora.down, &hidden);
        let up = Gemm::new(&hidden, lora.up, &output);
        let up = Gemm { scale: lora.scale, accumulate: index > 0, ..up };
        if down.queue(gpu, op.samples, PLAIN)?.is_none()
            || up.queue(gpu, op.samples, PLAIN)?.is_none()
        {
            return Ok(None);
        }
    }
    let gemm = Gemm::new(&x, op.weight, &output);
    let gemm = Gemm { bias: bias.as_ref(), accumulate: !op.loras.is_empty(), ..gemm };
    let gelu = op.activation == Some(Activation::GeluTanh);
    let Some(fused) = gemm.queue(gpu, op.samples, Epilogue { bias: bias.is_some(), gelu })? else {
        return Ok(None);
    };

    let rest = Elementwise {
        bias: bias.as_ref().filter(|_| !fused.bias),
        activation: op.activation.filter(|_| !fused.gelu),
        gate: op.gate,
        residual: op.residual,
    };
    if !rest.is_empty() {
        rest.write(gpu, &output, &output)?;
    }
    Ok(Some(output))
}

fn aligned(gpu: &Gpu, x: &Tensor) -> Result<Tensor> {
    copy::aligned(gpu, &gpu.resident(x)?, ALIGNMENT)
}

struct Gemm<'a> {
    x: &'a Tensor,
    weight: &'a Matrix,
    bias: Option<&'a Tensor>,
    output: &'a Tensor,
    scale: f32,
    accumulate: bool,
}

impl<'a> Gemm<'a> {
    fn new(x: &'a Tensor, weight: &'a Matrix, output: &'a Tensor) -> Self {
        Self { x, weight, bias: None, output, scale: 1.0, accumulate: false }
    }

    /// Returns the epilogue that was applied: the wanted one or the plain one, if either has a kernel.
    fn queue(&self, gpu: &Gpu, samples: usize, wanted: Epilogue) -> Result<Option<Epilogue>> {
        let (rows, inputs) = self.x.dims2()?;
        let outputs = self.weight.outputs();
        let Self { x, bias, output, scale, accumulate, .. } = *self;
        let weight = &aligned(gpu, &dequantize::widened(gpu, self.weight)?)?;
        for epilogue in [wanted, PLAIN] {
            let problem = Problem {
                rows: rows / samples,
                inputs,
                outputs,
                epilogue,
                accumulate,
                is_scaled: scale != 1.0,
            };
            if (Batch { problem, samples })
                .queue(gpu, Operands { x, weight, bias, output, scale })?
            {
                return Ok(Some(epilogue));
            }
        }
        Ok(None)
    }
}
