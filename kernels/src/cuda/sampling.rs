//! Launches `sampling.cu`.

use std::sync::Arc;

use candle_core::{DType, Result};

use super::Gpu;
use super::launch::{Kernel, to_i32};
use super::memory::Address;
use crate::{Adjustment, Choice, Filter, SampleRequest, SampledToken, Tensor};

/// The size of the kernel's `SampleRequest`.
const DRAW_WORDS: usize = 16;

/// The kernels' constants, and the sizes of their `Slice`, `Bin` and `Cutoff`.
const SLICE_TOKENS: usize = 4096;
const LEVELS: usize = 3;
const BINS: usize = 1024;
const SLICE_WORDS: usize = 6;
const BIN_WORDS: usize = 4;
const CUTOFF_WORDS: usize = 6;

#[repr(C)]
#[derive(Clone, Copy)]
struct Arguments {
    logits: Address,
    words: Address,
    adjusted: Address,
    slices: Address,
    bins: Address,
    cutoffs: Address,
    results: Address,
    vocabulary: i32,
    slice_count: i32,
    result_width: i32,
    level: i32,
}

/// Whether top-k or top-p may drop a token, which takes three more passes to find out.
fn has_cutoff(request: &SampleRequest, vocabulary: usize) -> bool {
    matches!(request.choice, Choice::Random(_, filter) if filter.top_k < vocabulary || filter.top_p < 1.0)
}

fn words(requests: &[SampleRequest], vocabulary: usize) -> Vec<u32> {
    let (mut words, mut lists) = (Vec::new(), Vec::new());
    for request in requests {
        let none = Filter { top_k: vocabulary, top_p: 1.0, min_p: 0.0 };
        let (choice, token, uniform, filter) = match request.choice {
            Choice::Given(token) => (0, token, 0.0, none),
            Choice::Greedy => (1, 0, 0.0, none),
            Choice::Random(uniform, filter) => (2, 0, uniform, filter),
        };
        let (first, adjusted) =
            (DRAW_WORDS * requests.len() + lists.len(), request.adjustments.len());
        for &Adjustment { token, penalty, offset } in request.adjustments.iter() {
            lists.extend([token, penalty.to_bits(), offset.to_bits()]);
        }
        lists.extend(&request.asked);
        let mask = request.allowed.as_ref().map_or(&[][..], |mask| &mask.0);
        lists.extend(mask);
        let counts = [
            request.row,
            token as usize,
            filter.top_k.min(vocabulary),
            request.top,
            choice,
            first,
            adjusted,
            first + 3 * adjusted,
            request.asked.len(),
            first + 3 * adjusted + request.asked.len(),
            mask.len(),
        ];
        words.extend(bytemuck::cast::<f64, [u32; 2]>(uniform));
        words.extend(counts.map(|count| count as u32));
        words.extend([request.temperature, filter.top_p, filter.min_p].map(f32::to_bits));
    }
    [words, lists].concat()
}

pub(crate) fn run(
    gpu: &Arc<Gpu>,
    logits: &Tensor,
    requests: &[SampleRequest],
) -> Result<Vec<SampledToken>> {
    let Some(width) =
        requests.iter().map(|request| 2 + request.asked.len() + 2 * request.top).max()
    else {
        return Ok(Vec::new());
    };
    let (count, vocabulary) = (requests.len(), logits.dim(1)?);
    let slice_count = vocabulary.div_ceil(SLICE_TOKENS);
    let last_adjusted = requests
        .iter()
        .rposition(|request| !request.adjustments.is_empty() || request.allowed.is_some());
    let has_cutoffs = requests.iter().any(|request| has_cutoff(request, vocabulary));
    let levels = if has_cutoffs { LEVELS } else { 0 };
    let words = gpu.upload(&Tensor::vector(words(requests, vocabulary))?)?;
    let adjusted =
        gpu.empty(&[last_adjusted.map_or(0, |last| last + 1), vocabulary], DType::F32)?;
    let slices = gpu.empty(&[count, slice_count, SLICE_WORDS], DType::U32)?;
    let bins = gpu.empty(&[count, levels, BINS, BIN_WORDS], DType::U32)?;
    let cutoffs = gpu.empty(&[count, levels, CUTOFF_WORDS], DType::U32)?;
    let results = gpu.empty(&[count, width], DType::F32)?;
    if has_cutoffs {
        gpu.clear(&bins)?;
    }
    let arguments = Arguments {
        logits: gpu.dense(logits, DType::F32)?,
        words: gpu.address(&words)?,
        adjusted: gpu.address(&adjusted)?,
        slices: gpu.address(&slices)?,
        bins: gpu.address(&bins)?,
        cutoffs: gpu.address(&cutoffs)?,
        results: gpu.address(&results)?,
        vocabulary: to_i32(vocabulary)?,
        slice_count: to_i32(slice_count)?,
        result_width: to_i32(width)?,
        level: 0,
    };
    let launch = |name, slices, level: usize| {
        let arguments = Arguments { level: level as i32, ..arguments };
        // A level's bins take as much shared memory as four sums.
        let kernel = Kernel::reducing(name, 4);
        // SAFETY: the struct mirrors the kernels', and `Kernels::sample` checked every row and token.
        unsafe { gpu.launch(kernel, [count, slices, 1], &arguments) }
    };
    launch("sample_max", slice_count, 0)?;
    (0..=levels).try_for_each(|level| launch("sample_weigh", slice_count, level))?;
    launch("sample_tokens", 1, levels)?;
    let read = |(row, request): (Vec<f32>, &SampleRequest)| {
        let (asked, top) = row[2..].split_at(request.asked.len());
        let top = top.as_chunks().0[..request.top]
            .iter()
            .map(|&[token, log_prob]| (token as u32, log_prob));
        SampledToken {
            token: row[0] as u32,
            log_prob: row[1],
            asked: asked.to_vec(),
            top: top.collect(),
        }
    };
    Ok(gpu.download(&results)?.wait()?.to_vec2()?.into_iter().zip(requests).map(read).collect())
}
