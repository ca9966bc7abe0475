//! Launches `paged_attention.cu`.

use candle_core::{DType, Result, bail};

use super::launch::{Kernel, RawRows, grid_for, to_i32};
use super::memory::Address;
use super::{Gpu, copy};
use crate::copy::Conversion;
use crate::paged::{TILE_PAIRS, tiles};
use crate::{PageShape, Paged, Tensor};

/// The queries, and 32 keys and values for each of four warps.
const ROWS: usize = TILE_PAIRS + 4 * 2 * 32;
const NARROW: Kernel = Kernel::tensor_core("paged_attention_64", ROWS * 64);
const WIDE: Kernel = Kernel::tensor_core("paged_attention_128", ROWS * 128);

#[repr(C)]
struct Arguments {
    query: RawRows,
    key: RawRows,
    value: RawRows,
    output: RawRows,
    pages: Address,
    page_stride: u64,
    plan: Address,
    rows: i32,
    kv_heads: i32,
    heads_per_kv: i32,
    head_dim: i32,
    scale: f32,
}

pub(crate) fn allocate(gpu: &Gpu, shape: PageShape, size: [usize; 2]) -> Result<Tensor> {
    if shape.head_dim > 128 || !shape.head_dim.is_multiple_of(8) {
        bail!("on a GPU, a language model's head_dim must be a multiple of 8 up to 128");
    }
    gpu.empty(&size, DType::BF16)
}

pub(crate) fn copy(gpu: &Gpu, pages: &Tensor, from: usize, to: usize) -> Result<()> {
    copy::copy(gpu, &pages.get(from)?, &pages.get(to)?, Conversion::to(DType::BF16))
}

pub(crate) fn attend(
    gpu: &Gpu,
    paged: Paged,
    layer: usize,
    [query, key, value]: [&Tensor; 3],
    scale: f32,
) -> Result<Tensor> {
    let shape = paged.pages.shape;
    let pages = paged.pages.on_gpu()?;
    let rows = query.dim(0)?;
    let (query, output, page_stride) =
        (copy::aligned(gpu, query, 16)?, gpu.empty(query.dims(), DType::BF16)?, pages.dim(1)?);
    let arguments = Arguments {
        query: gpu.rows(&query)?,
        key: gpu.rows(key)?,
        value: gpu.rows(value)?,
        output: gpu.rows(&output)?,
        pages: gpu.address(&pages.narrow(1, page_stride / shape.layers * layer, 1)?)?,
        page_stride: page_stride as u64,
        plan: gpu.dense(paged.plan, DType::U32)?,
        rows: to_i32(rows)?,
        kv_heads: to_i32(shape.kv_heads)?,
        heads_per_kv: to_i32(shape.heads / shape.kv_heads)?,
        head_dim: to_i32(shape.head_dim)?,
        scale,
    };
    let blocks = paged.chunks.iter().map(|chunk| tiles(shape, chunk)).sum();
    let kernel = if shape.head_dim <= 64 { NARROW } else { WIDE };
    // SAFETY: the struct mirrors the kernels', and `Kernels::plan_pages` checked every page in the
    // plan.
    unsafe {
        gpu.launch(Kernel::plain("store_kv"), grid_for(key.elem_count() / 8), &arguments)?;
        gpu.launch(kernel, [blocks, shape.kv_heads, 1], &arguments)?;
    }
    Ok(output)
}
