//! Launches `sampling.cu`.

use std::sync::Arc;

use candle_core::{DType, Result};

use super::Gpu;
use super::launch::{Kernel, THREADS, to_i32};
use super::memory::Address;
use crate::{Adjustment, Choice, Filter, SampleRequest, SampledToken, Tensor};

/// The size of the kernel's `SampleRequest`.
const DRAW_WORDS: usize = 14;

#[repr(C)]
struct Arguments {
    logits: Address,
    words: Address,
    scratch: Address,
    results: Address,
    vocabulary: i32,
    result_width: i32,
    padded: i32,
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
    let (vocabulary, padded) = (logits.dim(1)?, logits.dim(1)?.next_multiple_of(8 * THREADS));
    let words = gpu.upload(&Tensor::vector(words(requests, vocabulary))?)?;
    let scratch = gpu.empty(&[requests.len(), 2, padded], DType::F32)?;
    let results = gpu.empty(&[requests.len(), width], DType::F32)?;
    let arguments = Arguments {
        logits: gpu.dense(logits, DType::F32)?,
        words: gpu.address(&words)?,
        scratch: gpu.address(&scratch)?,
        results: gpu.address(&results)?,
        vocabulary: to_i32(vocabulary)?,
        result_width: to_i32(width)?,
        padded: to_i32(padded)?,
    };
    // SAFETY: the struct mirrors the kernel's, and `Kernels::sample` checked every row and token.
    unsafe {
        gpu.launch(Kernel::reducing("sample_tokens", 1), [requests.len(), 1, 1], &arguments)?
    };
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
