//! The VAE's 3×3 convolution, with what comes before and after it fused in.

use candle_core::{Result, Tensor, bail};

use crate::norm::group_reference;
use crate::operand::check_vector;
use crate::{GroupNorm, Kernels, Matrix, cpu};

/// `residual + conv(upsample(silu(norm(x))))`, at stride 1 with one pixel of zero padding.
#[derive(Clone, Copy)]
pub struct Conv3x3<'a> {
    /// PyTorch's `[outputs, inputs, 3, 3]` with its last three axes flattened.
    pub weight: &'a Matrix,
    pub bias: &'a Tensor,
    /// A group norm, and the SiLU that always follows it.
    pub norm: Option<GroupNorm<'a>>,
    /// Doubles the picture by repeating pixels.
    pub upsample: bool,
    pub residual: Option<&'a Tensor>,
}

impl Conv3x3<'_> {
    pub(crate) fn output_size(&self, height: usize, width: usize) -> (usize, usize) {
        if self.upsample { (2 * height, 2 * width) } else { (height, width) }
    }
}

impl Kernels {
    /// Convolves one picture, `[height, width, channels]`.
    pub fn conv3x3(&self, x: &Tensor, op: Conv3x3) -> Result<Tensor> {
        let (height, width, inputs) = x.dims3()?;
        if x.elem_count() == 0 || op.weight.inputs() != inputs * 9 {
            bail!("a filter of {} taps was given {:?}", op.weight.inputs(), x.dims());
        }
        check_vector(Some(op.bias), op.weight.outputs())?;
        op.norm.map_or(Ok(()), |norm| norm.check(inputs))?;
        let (height, width) = op.output_size(height, width);
        let shape = [height, width, op.weight.outputs()];
        if let Some(residual) = op.residual.filter(|residual| residual.dims() != shape) {
            bail!("a residual of {:?} does not match an output of {shape:?}", residual.dims());
        }
        match self {
            Self::Fast(isa) => cpu::conv::run(*isa, x, op),
            Self::Reference => reference(x, op),
            #[cfg(feature = "cuda")]
            Self::Cuda(gpu) => crate::cuda::conv::run(gpu, x, op),
        }
    }
}

fn reference(x: &Tensor, op: Conv3x3) -> Result<Tensor> {
    let (height, width, inputs) = x.dims3()?;
    let x = match op.norm {
        Some(norm) => group_reference(&x.flatten_to(1)?, norm)?.silu()?.reshape(x.shape())?,
        None => x.clone(),
    };
    let (height, width) = op.output_size(height, width);
    let x = x.permute((2, 0, 1))?.unsqueeze(0)?.contiguous()?.upsample_nearest2d(height, width)?;
    let filter = op.weight.unpack()?.reshape(((), inputs, 3, 3))?;
    let y =
        x.conv2d(&filter, 1, 1, 1, 1)?.squeeze(0)?.permute((1, 2, 0))?.broadcast_add(op.bias)?;
    match op.residual {
        Some(residual) => y + residual,
        None => Ok(y),
    }?
    .contiguous()
}
