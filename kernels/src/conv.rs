//! The VAEs' 3×3 and causal 3×3×3 convolutions, with what comes before and after them fused in.

use candle_core::{Result, bail};

use crate::norm::group_reference;
use crate::operand::check_vector;
use crate::{GroupNorm, HostTensor, Kernels, Matrix, Tensor, cpu};

/// `residual + conv(upsample(silu(norm(x))))`, at stride 1 with one pixel of zero padding.
#[derive(Clone, Copy)]
pub struct Conv3x3<'a> {
    /// PyTorch's `[outputs, inputs, 3, 3]`, or `[outputs, inputs, frames, 3, 3]`, flattened.
    pub weight: &'a Matrix,
    pub bias: &'a Tensor,
    /// The frames before `x`, oldest first. Any more that the filter reaches are zero, and cost
    /// nothing.
    pub past_frames: &'a [Tensor],
    /// How many frames later the output is. Those frames count as zero too.
    pub lag: usize,
    /// A group norm, and the SiLU that always follows it.
    pub norm: Option<GroupNorm<'a>>,
    /// Doubles the image by repeating pixels.
    pub upsample: bool,
    pub residual: Option<&'a Tensor>,
}

impl<'a> Conv3x3<'a> {
    pub fn new(weight: &'a Matrix, bias: &'a Tensor) -> Self {
        Self { weight, bias, past_frames: &[], lag: 0, norm: None, upsample: false, residual: None }
    }

    pub(crate) fn frames(&self, inputs: usize) -> usize {
        self.weight.inputs() / (9 * inputs)
    }

    /// The filter's frames that meet the earlier frames and `x`.
    pub(crate) fn live_frames(&self, inputs: usize) -> std::ops::Range<usize> {
        let end = self.frames(inputs) - self.lag;
        end - self.past_frames.len() - 1..end
    }

    pub(crate) fn output_size(&self, height: usize, width: usize) -> (usize, usize) {
        if self.upsample { (2 * height, 2 * width) } else { (height, width) }
    }
}

impl Kernels {
    /// Convolves one image, `[height, width, channels]`.
    pub fn conv3x3(&self, x: &Tensor, op: Conv3x3) -> Result<Tensor> {
        let (height, width, inputs) = x.dims3()?;
        let fits = x.elem_count() > 0
            && op.weight.inputs().is_multiple_of(9 * inputs)
            && op.past_frames.len() + op.lag < op.frames(inputs)
            && op.past_frames.iter().all(|frame| frame.dims() == x.dims() && op.norm.is_none());
        if !fits {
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
            Self::Reference => reference(x, op).map(Tensor::from),
            Self::Cuda(gpu) => crate::cuda::conv::run(gpu, x, op),
        }
    }
}

fn reference(x: &Tensor, op: Conv3x3) -> Result<HostTensor> {
    let (height, width, inputs) = x.dims3()?;
    let x = match op.norm {
        Some(norm) => {
            group_reference(&x.host()?.flatten_to(1)?, norm)?.silu()?.reshape(x.shape())?
        }
        None => {
            Tensor::cat(&op.past_frames.iter().chain([x]).collect::<Vec<_>>(), 2)?.host()?.clone()
        }
    };
    let (height, width) = op.output_size(height, width);
    let x = x.permute((2, 0, 1))?.unsqueeze(0)?.contiguous()?.upsample_nearest2d(height, width)?;
    let live = op.live_frames(inputs);
    let filter = op.weight.unpack()?.reshape(((), inputs, op.frames(inputs), 3, 3))?;
    let filter =
        filter.narrow(2, live.start, live.len())?.transpose(1, 2)?.flatten(1, 2)?.contiguous()?;
    let y = x.conv2d(&filter, 1, 1, 1, 1)?.squeeze(0)?.permute((1, 2, 0))?;
    let y = y.broadcast_add(op.bias.host()?)?;
    op.residual.map_or(Ok(y.clone()), |residual| y + residual.host()?)?.contiguous()
}
