//! Launches `conv.cu`. Its only workspace is a reordered filter and a normed or doubled input.

use candle_core::{DType, Result};

use super::launch::{Kernel, RawRows, to_i32};
use super::memory::Address;
use super::{Gpu, copy, norm};
use crate::{Activation, Conv3x3, Tensor};

const TILE: usize = 128;
/// Three stages, each with a tile of pixels and one of filters, 64 deep.
const CONV: Kernel = Kernel::tensor_core("conv3x3", 3 * 2 * TILE * 64);

#[repr(C)]
struct Arguments {
    x: Address,
    filter: Address,
    bias: Address,
    residual: RawRows,
    output: RawRows,
    height: i32,
    width: i32,
    inputs: i32,
    outputs: i32,
}

pub(crate) fn run(gpu: &Gpu, x: &Tensor, op: Conv3x3) -> Result<Tensor> {
    let (height, width, inputs) = x.dims3()?;
    let outputs = op.weight.outputs();
    let live = op.live_frames(inputs);
    let channels = inputs;
    // Earlier frames count as more input channels.
    let frames =
        op.past_frames.iter().chain([x]).map(|frame| copy::aligned(gpu, frame, 16)?.flatten_to(1));
    let frames = frames.collect::<Result<Vec<_>>>()?;
    let mut x = copy::concat(gpu, &frames.iter().collect::<Vec<_>>(), 1)?;
    let inputs = live.len() * channels;
    if let Some(group_norm) = op.norm {
        x = norm::group(gpu, &x, group_norm, Some(Activation::Silu))?;
    }
    if op.upsample {
        x = x
            .reshape((height, 1, width, 1, inputs))?
            .broadcast_as((height, 2, width, 2, inputs))?;
    }
    if op.upsample || !inputs.is_multiple_of(8) {
        x = copy::padded(gpu, &x)?;
    }
    // Weights stay as they are published, and are small beside an image.
    let filter =
        gpu.resident(op.weight.plain()?)?.reshape((outputs, channels, op.frames(channels), 9))?;
    let filter = filter.narrow(2, live.start, live.len())?.transpose(1, 3)?;
    let mut filter = copy::aligned(gpu, &filter, 16)?.flatten_from(2)?;
    if !inputs.is_multiple_of(8) {
        filter = copy::padded(gpu, &filter)?;
    }
    let bias = gpu.resident(op.bias)?;
    let (height, width) = op.output_size(height, width);
    let output = gpu.empty(&[height, width, outputs], DType::BF16)?;
    let pixels = |image: Option<&Tensor>| -> Result<RawRows> {
        Ok(RawRows { values: gpu.dense(image, DType::BF16)?, stride: outputs as u64 })
    };
    let arguments = Arguments {
        x: gpu.dense(&x, DType::BF16)?,
        filter: gpu.address(&filter)?,
        bias: gpu.dense(&bias, DType::BF16)?,
        residual: pixels(op.residual)?,
        output: pixels(Some(&output))?,
        height: to_i32(height)?,
        width: to_i32(width)?,
        inputs: to_i32(inputs.next_multiple_of(8))?,
        outputs: to_i32(outputs)?,
    };
    let grid = [(height * width).div_ceil(TILE) * outputs.div_ceil(TILE), 1, 1];
    // SAFETY: the struct mirrors the kernel's, and `Kernels::conv3x3` checked every operand.
    unsafe { gpu.launch(CONV, grid, &arguments)? };
    Ok(output)
}
