//! Launches `dequantize.cu`.

use candle_core::{DType, Result};

use super::Gpu;
use super::launch::{Kernel, RawRows, grid_for, to_i32};
use super::memory::Address;
use crate::{ByteType, Matrix, QuantType, Scaled, Tensor};

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Quantization {
    id: i32,
    row_bytes: i32,
    block_weights_log2: i32,
    block_bytes: i32,
    group_size: i32,
    scales_offset: i32,
}

impl Quantization {
    pub fn new(quantization: QuantType, inputs: usize) -> Result<Self> {
        let row_bytes = to_i32(quantization.row_bytes(inputs))?;
        Ok(match quantization {
            QuantType::Blocks(block) => Self {
                id: block as i32,
                row_bytes,
                block_weights_log2: block.weights().ilog2() as i32,
                block_bytes: block.bytes() as i32,
                ..Self::default()
            },
            QuantType::Scaled(Scaled { byte, group_size, .. }) => Self {
                id: match byte {
                    ByteType::Int8 => 100,
                    ByteType::Fp8E4M3 => 101,
                    ByteType::Fp8E5M2 => 102,
                },
                row_bytes,
                block_weights_log2: 0,
                block_bytes: 1,
                group_size: to_i32(group_size.unwrap_or(inputs))?,
                scales_offset: to_i32(Scaled::scales_offset(inputs))?,
            },
        })
    }
}

#[repr(C)]
struct Arguments {
    weight: Address,
    index: Address,
    output: RawRows,
    quantization: Quantization,
    rows: i32,
    width: i32,
    rotation: i32,
}

/// A matrix on the GPU, as floats. A quantized one is widened into memory that lives only as long as
/// the result.
pub(super) fn widened(gpu: &Gpu, weight: &Matrix) -> Result<Tensor> {
    match weight.quantization() {
        Some(quantization) => rows(gpu, weight, quantization, None),
        None => gpu.resident(weight.plain()?),
    }
}

/// The rows that `index` names, all of which must exist, or else every row.
pub(crate) fn rows(
    gpu: &Gpu,
    weight: &Matrix,
    quantization: QuantType,
    index: Option<&Tensor>,
) -> Result<Tensor> {
    let (rows, width) = (index.map_or(weight.outputs(), Tensor::elem_count), weight.inputs());
    let bytes = gpu.resident(weight.plain()?)?;
    let output = gpu.empty(&[rows, width], DType::BF16)?;
    let arguments = Arguments {
        weight: gpu.dense(&bytes, DType::U32)?,
        index: gpu.dense(index, DType::U32)?,
        output: gpu.rows(&output)?,
        quantization: Quantization::new(quantization, width)?,
        rows: to_i32(rows)?,
        width: to_i32(width)?,
        rotation: quantization.rotation().unwrap_or(1) as i32,
    };
    let grid = grid_for(rows * width.div_ceil(8));
    // SAFETY: the struct mirrors the kernel's, and the matrix has `row_bytes` for each row.
    unsafe { gpu.launch(Kernel::plain("dequantize_rows"), grid, &arguments)? };
    Ok(output)
}
