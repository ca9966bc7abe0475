//! Single operations at SD3.5-medium's sizes, timed. `bench/` times the same ones in its peers.
//! A GPU also times those of Qwen3-4B.

use std::time::Instant;

use candle_core::Result;

use super::Trial;
use crate::{
    Activation, Attention, Choice, Chunk, Conv3x3, Filter, GemmKind, GroupNorm, Kernels, Linear,
    Modulation, Norm, NormKind, PAGE_TOKENS, PageShape, Paged, Rows, SampleRequest, Span, Stream,
    Tensor,
};

const RUNS: usize = 7;
/// Calls in one run on a GPU, so that the wait at its end does not count.
const QUEUED: usize = 50;

const TOKENS: usize = 1024;
const DIM: usize = 1536;
const MLP_DIM: usize = 4 * DIM;
const CHANNELS: usize = 256;
const SIDE: usize = 128;

pub struct Rate {
    pub name: &'static str,
    /// The time of the fastest run.
    pub seconds: f64,
    /// The plain algorithm's FLOPs, for compute-bound operations.
    pub flops: Option<f64>,
    /// The bytes read and written, for memory-bound operations.
    pub bytes: Option<f64>,
}

fn fastest<T>(kernels: &Kernels, work: impl Fn() -> Result<T>) -> Result<f64> {
    let calls = if kernels.is_gpu() { QUEUED } else { 1 };
    let run = || {
        let start = Instant::now();
        (0..calls).try_for_each(|_| work().map(drop))?;
        kernels.synchronize().map(|()| start.elapsed().as_secs_f64() / calls as f64)
    };
    run()?;
    (0..RUNS).try_fold(f64::INFINITY, |best, _| Ok(best.min(run()?)))
}

pub fn rates(kernels: &Kernels) -> Result<Vec<Rate>> {
    let mut trial = Trial::new(kernels, kernels.activation_type());
    let (x, one) = (trial.tensor(&[TOKENS, DIM])?, trial.tensor(&[1, DIM])?);
    let weight = trial.weight(MLP_DIM, DIM)?;
    let bias = trial.tensor(&[MLP_DIM])?;
    let linear = Linear::new(&weight, Some(&bias));
    let with_gelu = Linear { activation: Some(Activation::GeluTanh), ..linear };
    let spans = [Span::from(0..TOKENS)];
    let stream = Stream::new([&x, &x, &x], &spans);
    let attend =
        |width| Ok(kernels.attention(&[stream], Attention::new(DIM / width, width))?.remove(0));
    let shared = Rows::indexed(&one, &[0; TOKENS]);
    let modulation = Some(Modulation { shift: shared, scale: shared });
    let norm = Norm { modulation, ..Norm::new(NormKind::Layer, 1e-6) };
    let heads = x.reshape(((), 64))?;
    let head_weight = trial.tensor(&[64])?;
    let head_norm = Norm { weight: Some(&head_weight), ..Norm::new(NormKind::Rms, 1e-6) };
    let (image, vector) = (trial.tensor(&[SIDE, SIDE, CHANNELS])?, trial.tensor(&[CHANNELS])?);
    let filter = trial.weight(CHANNELS, 9 * CHANNELS)?;
    let conv = Conv3x3::new(&filter, &vector);
    let group_norm = GroupNorm { groups: 32, eps: 1e-6, weight: &vector, bias: &vector };

    type Timed<'a> = (&'static str, usize, &'a dyn Fn() -> Result<Tensor>);
    let gemm = 2 * TOKENS * DIM * MLP_DIM;
    let scores = 4 * TOKENS * TOKENS * DIM;
    let by_flops: [Timed; 6] = [
        ("linear, 1024×1536×6144", gemm, &|| kernels.linear(&x, linear)),
        ("the same with GELU", gemm, &|| kernels.linear(&x, with_gelu)),
        ("attention, 24 heads × 1024 × 64", scores, &|| attend(64)),
        ("attention, 12 heads × 1024 × 128", scores, &|| attend(128)),
        ("attention, 3 heads × 1024 × 512", scores, &|| attend(512)),
        ("3×3 convolution, 256 channels, 128²", 18 * image.elem_count() * CHANNELS, &|| {
            kernels.conv3x3(&image, conv)
        }),
    ];
    let by_bytes: [Timed; 5] = [
        ("linear, one row", 2 * DIM * MLP_DIM, &|| kernels.linear(&one, linear)),
        ("norm with modulation, 1024×1536", 2 * x.byte_count(), &|| kernels.norm(&x, norm)),
        ("QK norm, 24 heads × 1024 × 64", 2 * x.byte_count(), &|| {
            kernels.norm(&heads, head_norm)
        }),
        ("residual, 1024×1536", 3 * x.byte_count(), &|| kernels.add(&x, &x)),
        ("group norm, 256 channels, 128²", 3 * image.byte_count(), &|| {
            kernels.group_norm(&image.flatten_to(1)?, group_norm)
        }),
    ];
    let time = |(name, amount, work): Timed, is_flops: bool| {
        let amount = amount as f64;
        let [flops, bytes] = [is_flops, !is_flops].map(|is_set| is_set.then_some(amount));
        Ok(Rate { name, seconds: fastest(kernels, work)?, flops, bytes })
    };
    let by_flops = by_flops.into_iter().map(|timed| time(timed, true));
    let by_bytes = by_bytes.into_iter().map(|timed| time(timed, false));
    let mut rates = by_flops.chain(by_bytes).collect::<Result<Vec<_>>>()?;
    if kernels.is_gpu() {
        rates.extend(language_rates(&mut trial)?);
    }
    Ok(rates)
}

fn language_rates(trial: &mut Trial) -> Result<Vec<Rate>> {
    let kernels = trial.kernels;
    let by_bytes = |name, seconds, bytes: usize| Rate {
        name,
        seconds,
        flops: None,
        bytes: Some(bytes as f64),
    };
    let by_flops = |name, seconds, flops: usize| Rate {
        name,
        seconds,
        flops: Some(flops as f64),
        bytes: None,
    };

    // The three weights are larger than any L2 cache, so each comes from memory as in a model.
    let (hidden, inner) = (2560, 9728);
    let weights = trial.experts(1, hidden, inner)?;
    let [gate, up, down] = [0, 1, 2].map(|index| Linear {
        gemm_kind: GemmKind::BatchInvariant,
        ..Linear::new(&weights[index], None)
    });
    let gate = Linear { activation: Some(Activation::Silu), ..gate };
    let x = trial.tensor(&[4096, hidden])?;
    let mlp = |rows| {
        let x = x.narrow(0, 0, rows)?;
        fastest(kernels, || kernels.linear(&kernels.gated_linear(&x, gate, up)?, down))
    };
    let parameters = 3 * hidden * inner;

    let shape = PageShape { layers: 1, heads: 32, kv_heads: 8, head_dim: 128 };
    let (tokens, count) = (4096, 4096 / PAGE_TOKENS);
    let pages = &kernels.pages(shape, 16 * count)?;
    let (query, key) = (trial.tensor(&[tokens, 32 * 128])?, trial.tensor(&[tokens, 8 * 128])?);
    let attention = |sequences: usize, first: usize| {
        let chunk = |index: usize| Chunk {
            positions: first..tokens,
            pages: (index * count..(index + 1) * count).map(|page| page as u32).collect(),
        };
        let chunks = &Vec::from_iter((0..sequences).map(chunk));
        let paged = Paged { pages, chunks, plan: &kernels.plan_pages(pages, chunks)? };
        let rows = sequences * (tokens - first);
        let (query, key) = (&query.narrow(0, 0, rows)?, &key.narrow(0, 0, rows)?);
        fastest(kernels, || kernels.paged_attention(paged, 0, [query, key, key], None))
    };
    let prefill_seconds = attention(1, 0)?;
    // The other sequences get copies of the pages that the prefill has filled.
    for page in count..16 * count {
        kernels.copy_page(pages, (page % count) as u32, page as u32)?;
    }

    let logits = kernels.upload_unrounded(&trial.draw(&[16, 151_936], 0.0, 9.0)?)?;
    let requests = Vec::from_iter((0..16).map(|row| SampleRequest {
        allowed: None,
        row,
        adjustments: [].into(),
        temperature: 1.0,
        choice: Choice::Random(0.5, Filter { top_k: usize::MAX, top_p: 0.95, min_p: 0.0 }),
        asked: Vec::new(),
        top: 0,
    }));
    let sampling_seconds = fastest(kernels, || kernels.sample(&logits, &requests))?;
    let cache_bytes = 16 * count * shape.bytes(kernels);
    Ok(vec![
        by_bytes("Qwen3-4B's MLP, 1 row", mlp(1)?, 2 * parameters),
        by_bytes("Qwen3-4B's MLP, 16 rows", mlp(16)?, 2 * parameters),
        by_bytes("Qwen3-4B's MLP, 128 rows", mlp(128)?, 2 * parameters),
        by_flops("Qwen3-4B's MLP, 4096 rows", mlp(4096)?, 2 * 4096 * parameters),
        by_bytes("paged attention, decoding 16 × 4096", attention(16, tokens - 1)?, cache_bytes),
        by_flops("paged attention, prefill of 4096", prefill_seconds, 2 * tokens * tokens * 4096),
        by_bytes("top-p sampling, 16 × 151936", sampling_seconds, logits.byte_count()),
    ])
}
