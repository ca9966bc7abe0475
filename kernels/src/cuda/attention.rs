//! Launches `attention.cu`, once for each sample.

use candle_core::{DType, Result, bail};

use super::launch::{Kernel, RawRows, to_i32};
use super::memory::Address;
use super::{Gpu, copy};
use crate::copy::Conversion;
use crate::{Attention, Stream, Tensor};

const BLOCK_M: usize = 128;

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Arguments {
    query: [RawRows; 2],
    key: [RawRows; 2],
    value: [RawRows; 2],
    output: [RawRows; 2],
    bias: RawRows,
    padding: Address,
    split: i32,
    tokens: i32,
    first_query: i32,
    query_end: i32,
    head_dim: i32,
    heads_per_kv: i32,
    is_causal: i32,
    scale: f32,
    log_repeats: [f32; 2],
}

/// The kernel for a head, and how many features its tiles have.
fn kernel(head_dim: usize) -> (Kernel, usize) {
    let (name, tile_dim) = match head_dim {
        ..=64 => ("attention_64", 64),
        65..=128 => ("attention_128", 128),
        _ => ("attention_wide", 128),
    };
    // Queries, and 4096 values each of keys and values.
    (Kernel::tensor_core(name, BLOCK_M * tile_dim + 2 * 4096), tile_dim)
}

/// A stream in which every head starts on a 16-byte boundary.
struct Aligned {
    key: Tensor,
    value: Tensor,
    query_and_output: Option<(Tensor, Tensor)>,
}

impl Aligned {
    fn new(gpu: &Gpu, stream: &Stream, op: Attention, head_dim: usize) -> Result<Self> {
        let align = |x: &Tensor| {
            let RawRows { values, stride } = gpu.rows(x)?;
            if values % 16 == 0 && stride % 8 == 0 && head_dim.is_multiple_of(8) {
                return Ok(x.clone());
            }
            let heads = copy::aligned(gpu, x, 1)?.reshape((x.dim(0)?, (), head_dim))?;
            copy::padded(gpu, &heads)?.flatten_from(1)
        };
        let query_and_output = stream.query.map(|query| {
            let query = align(query)?;
            let rows = op.query_spans(stream).iter().map(|span| span.rows.len());
            let output = gpu.empty(&[rows.sum(), query.dim(1)?], DType::BF16)?;
            Ok::<_, candle_core::Error>((query, output))
        });
        let query_and_output = query_and_output.transpose()?;
        Ok(Self { key: align(stream.key)?, value: align(stream.value)?, query_and_output })
    }
}

pub(crate) fn run(gpu: &Gpu, streams: &[Stream], op: Attention) -> Result<Vec<Tensor>> {
    if streams.len() > 2 || op.scale <= 0.0 {
        bail!("attention on a GPU takes one or two streams and a positive scale");
    }
    let head_dim = op.head_dim(streams)?;
    let aligned = streams.iter().map(|stream| Aligned::new(gpu, stream, op, head_dim));
    let aligned = aligned.collect::<Result<Vec<_>>>()?;
    let bias = op.relative_bias.map(|table| gpu.rows(&table.narrow(1, table.dim(1)? / 2, 1)?));
    let common = Arguments {
        bias: bias.transpose()?.unwrap_or_default(),
        head_dim: to_i32(head_dim.next_multiple_of(8))?,
        heads_per_kv: to_i32(op.heads / op.kv_heads)?,
        is_causal: op.causal.into(),
        scale: op.scale,
        ..Arguments::default()
    };
    let (kernel, tile_dim) = kernel(head_dim);
    let mut written = [0; 2];
    for sample in 0..streams[0].spans.len() {
        let padding = op.padding.map(|counts| counts.get(sample)).transpose()?;
        let mut arguments =
            Arguments { padding: gpu.dense(padding.as_ref(), DType::U32)?, ..common };
        for (i, (stream, inputs)) in streams.iter().zip(&aligned).enumerate() {
            let span = &stream.spans[sample];
            let first = arguments.tokens;
            let end = to_i32(arguments.tokens as usize + span.rows.len())?;
            arguments.key[i] = gpu.rows(&inputs.key)?.starting_at(span.rows.start);
            arguments.value[i] = gpu.rows(&inputs.value)?.starting_at(span.rows.start);
            arguments.log_repeats[i] = libm::logf(span.last_repeats as f32);
            arguments.tokens = end;
            if let Some((query, output)) = &inputs.query_and_output {
                let span = &op.query_spans(stream)[sample];
                arguments.query[i] = gpu.rows(query)?.starting_at(span.rows.start);
                arguments.output[i] = gpu.rows(output)?.starting_at(written[i]);
                written[i] += span.rows.len();
                if arguments.query_end == 0 {
                    arguments.first_query = first;
                }
                arguments.query_end = to_i32(first as usize + span.rows.len())?;
            }
        }
        arguments.split = to_i32(streams[0].spans[sample].rows.len())?;
        if op.queries.is_some() {
            // Queries that outnumber the keys count as a second stream, which goes on from the first.
            arguments.query[1] = arguments.query[0].starting_at(arguments.split as usize);
            arguments.output[1] = arguments.output[0].starting_at(arguments.split as usize);
        }
        let queries = (arguments.query_end - arguments.first_query) as usize;
        let grid = [queries.div_ceil(BLOCK_M), op.heads, head_dim.div_ceil(tile_dim)];
        // SAFETY: the struct mirrors the kernel's, and `Kernels::attention` checked spans and bias.
        unsafe { gpu.launch(kernel, grid, &arguments)? };
    }

    let unpad = |output: &Tensor| {
        if head_dim.is_multiple_of(8) {
            return Ok(output.clone());
        }
        let heads = output.reshape((output.dim(0)?, op.heads, ()))?.narrow(2, 0, head_dim)?;
        copy::convert(gpu, &heads, Conversion::to(DType::BF16))?.flatten_from(1)
    };
    let outputs = aligned.iter().flat_map(|inputs| &inputs.query_and_output);
    outputs.map(|(_, output)| unpad(output)).collect()
}
