//! The linear layer: one cuBLASLt product with what it can fuse, then one kernel for the rest.

use candle_core::{DType, Result, Tensor, bail};

use super::cublas::{ALIGNMENT, Epilogue, Operands, Problem};
use super::elementwise::Tail;
use super::{Gpu, arrange};
use crate::{Activation, Linear, Matrix};

const PLAIN: Epilogue = Epilogue { bias: false, gelu: false };

pub(crate) fn run(gpu: &Gpu, x: &Tensor, op: Linear) -> Result<Tensor> {
    let (rows, x) = (x.dim(0)?, aligned(gpu, x)?);
    let bias = op.bias.map(|bias| aligned(gpu, bias)).transpose()?;
    let output = gpu.empty(&[rows, op.weight.outputs()], DType::BF16)?;
    if rows == 0 {
        return Ok(output);
    }

    // The pairs go first, and the layer's own product adds them to its f32 sums. So its epilogue
    // still applies, and a small update is not lost in the rounding of a large sum.
    for (earlier, pair) in op.low_ranks.iter().enumerate() {
        if pair.rows != (0..rows) {
            bail!("on a GPU, a low-rank pair applies to every row");
        }
        let hidden = gpu.empty(&[rows, pair.down.outputs()], DType::BF16)?;
        Product::new(&x, pair.down, &hidden).queue(gpu, PLAIN)?;
        let up = Product::new(&hidden, pair.up, &output);
        Product { scale: pair.scale, accumulate: earlier > 0, ..up }.queue(gpu, PLAIN)?;
    }
    let product = Product::new(&x, op.weight, &output);
    let product = Product { bias: bias.as_ref(), accumulate: !op.low_ranks.is_empty(), ..product };
    let gelu = op.activation == Some(Activation::GeluTanh);
    let fused = product.queue(gpu, Epilogue { bias: bias.is_some(), gelu })?;

    let rest = Tail {
        bias: bias.as_ref().filter(|_| !fused.bias),
        activation: op.activation.filter(|_| !fused.gelu),
        gate: op.gate,
        residual: op.residual,
    };
    if !rest.is_empty() {
        rest.write(gpu, &output, &output)?;
    }
    Ok(output)
}

fn aligned(gpu: &Gpu, x: &Tensor) -> Result<Tensor> {
    arrange::aligned(gpu, &gpu.resident(x)?, ALIGNMENT)
}

struct Product<'a> {
    x: &'a Tensor,
    weight: &'a Matrix,
    bias: Option<&'a Tensor>,
    output: &'a Tensor,
    scale: f32,
    accumulate: bool,
}

impl<'a> Product<'a> {
    fn new(x: &'a Tensor, weight: &'a Matrix, output: &'a Tensor) -> Self {
        Self { x, weight, bias: None, output, scale: 1.0, accumulate: false }
    }

    /// Returns the epilogue that was applied: the wanted one, or none.
    fn queue(&self, gpu: &Gpu, wanted: Epilogue) -> Result<Epilogue> {
        let ((rows, inputs), outputs) = (self.x.dims2()?, self.weight.outputs());
        let weight = aligned(gpu, self.weight.plain()?)?;
        let operands = Operands {
            x: gpu.dense(self.x, DType::BF16)?,
            weight: gpu.dense(&weight, DType::BF16)?,
            bias: gpu.dense(self.bias, DType::BF16)?,
            output: gpu.address(self.output)?,
            scale: self.scale,
            accumulate: self.accumulate,
        };
        for epilogue in [wanted, PLAIN] {
            // SAFETY: `Kernels::linear` checked the shapes, and the output has the problem's.
            if unsafe { gpu.multiply(Problem { rows, inputs, outputs, epilogue }, operands)? } {
                return Ok(epilogue);
            }
        }
        bail!("cuBLASLt has no kernel for a {rows}×{inputs}×{outputs} product")
    }
}
