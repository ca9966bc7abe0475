//! Every kernel at the sizes of published models, where grids, offsets and sums are long.
//!
//! Each case has the tolerance of its counterpart on small shapes, and every element must meet it.

use candle_core::{DType, Result};

use super::{Case, Trial, case};
use crate::{
    Activation, Attention, Choice, Chunk, ComputeDtype, Conv3x3, Expert, Filter, FusedMoe,
    GemmKind, GroupNorm, Guided, Linear, Lora, Modulation, Norm, NormKind, Outcome, PAGE_TOKENS,
    PageShape, Paged, Rescaled, Rows, SampleRequest, Span, Step, Stream, Tensor,
};

pub const REAL_SIZE_CASES: [Case; 17] = [
    case("FLUX's MLP, with GELU", 5e-6, 1.0, mlp),
    case("FLUX's projection, with gate and adapter", 5e-6, 4.0, projection),
    case("WAN 14B's time embedder, in f32", 1e-5, 0.0, time_embedder),
    case("FLUX's norms and RoPE", 1e-5, 1.0, norms),
    case("SD3.5's attention at 1024²", 5e-6, 3.0, |trial| {
        attend(trial, &[IMAGE_TOKENS, 333], 24, 64)
    }),
    case("FLUX's attention at 1024²", 5e-6, 3.0, |trial| {
        attend(trial, &[IMAGE_TOKENS, 512], 24, 128)
    }),
    case("WAN's attention over 81 frames, and to text", 5e-6, 3.0, video_attention),
    case("a VAE's attention at 1024²", 5e-6, 3.0, |trial| attend(trial, &[128 * 128], 1, 512)),
    case("a VAE's convolution at 1024²", 3e-5, 3.0, convolution),
    case("WAN's causal convolution at 480p", 3e-5, 1.0, causal_convolution),
    case("Qwen3-4B's GEMMs", 5e-6, 2.0, llm_gemms),
    case("Qwen3-4B's and SmolLM2's paged attention", 5e-6, 3.0, paged_attention),
    case("Qwen3-30B's experts", 5e-6, 3.0, experts),
    case("sampling from Qwen's vocabulary", 2e-6, 0.0, sampling),
    case("a video's noise, step and solver sums", 1e-6, 0.0, latents),
    case("a video's copies and lookups", 2e-7, 1.0, copies),
    case("word sums of FLUX's MLP", 0.0, 0.0, |trial| {
        super::tensors::sum_words(trial, trial.tokens(4 * DIM) * DIM)
    }),
];

/// FLUX's hidden size, and its image tokens at 1024².
const DIM: usize = 3072;
const IMAGE_TOKENS: usize = 4096;

/// WAN's tokens at 480p and 81 frames.
const VIDEO_TOKENS: usize = 32_760;

fn mlp(trial: &mut Trial) -> Result<()> {
    let x = trial.tensor(&[trial.tokens(IMAGE_TOKENS), DIM])?;
    let weight = trial.weight(4 * DIM, DIM)?;
    let bias = trial.tensor(&[4 * DIM])?;
    let op = Linear { activation: Some(Activation::GeluTanh), ..Linear::new(&weight, Some(&bias)) };
    trial.record(&trial.kernels.linear(&x, op)?)
}

fn projection(trial: &mut Trial) -> Result<()> {
    let rows = trial.tokens(IMAGE_TOKENS);
    let (x, residual) = (trial.tensor(&[rows, DIM])?, trial.tensor(&[rows, DIM])?);
    let weight = trial.weight(DIM, DIM)?;
    let bias = trial.around(&[DIM], 0.0, 1.0)?;
    let (down, up) = (trial.weight(32, DIM)?, trial.weight(DIM, 32)?);
    let gate = trial.around(&[1, DIM], 0.0, 1.0)?;
    let index = vec![0; rows];
    let op = Linear {
        loras: &[Lora { down: &down, up: &up, scale: 0.5, rows: 0..rows }],
        gate: Some(Rows::indexed(&gate, &index)),
        residual: Some(Rows::each(&residual)),
        ..Linear::new(&weight, Some(&bias))
    };
    trial.record(&trial.kernels.linear(&x, op)?)
}

fn time_embedder(trial: &mut Trial) -> Result<()> {
    let x = trial.unrounded(&[2, 5120])?;
    let weight = trial.unrounded_matrix(trial.tokens(5120), 5120)?;
    trial.record(&trial.kernels.linear(&x, Linear::new(&weight, None))?)
}

fn norms(trial: &mut Trial) -> Result<()> {
    let kernels = trial.kernels;
    let rows = trial.tokens(IMAGE_TOKENS);
    let x = trial.tensor(&[rows, DIM])?;
    let table = trial.tensor(&[1, DIM])?;
    let index = vec![0; rows];
    let shared = Rows::indexed(&table, &index);
    let modulation = Some(Modulation { shift: shared, scale: shared });
    trial.record(&kernels.norm(&x, Norm { modulation, ..Norm::new(NormKind::Layer, 1e-6) })?)?;

    let cos_sin = trial.cos_sin(rows, 128)?;
    let weight = trial.tensor(&[128])?;
    let op = Norm { weight: Some(&weight), rope: Some(&cos_sin), ..Norm::new(NormKind::Rms, 1e-6) };
    trial.record(&kernels.norm(&x.reshape(((), 128))?, op)?)?;
    trial.record(&kernels.rope_neox(&x, &cos_sin)?)
}

/// Among thousands of keys, uniform attention would average every error away, so this is sharper.
fn peaked(heads: usize, head_dim: usize) -> Attention<'static> {
    let usual = Attention::new(heads, head_dim);
    Attention { scale: 3.0 * usual.scale, ..usual }
}

/// `tokens` has the length of each stream.
fn attend(trial: &mut Trial, tokens: &[usize], heads: usize, head_dim: usize) -> Result<()> {
    let mut operands = Vec::new();
    for rows in tokens.iter().map(|&real| trial.tokens(real)).collect::<Vec<_>>() {
        let qkv = trial.tensor(&[rows, 3 * heads * head_dim])?.chunk(3, 1)?;
        operands.push((qkv, [Span::from(0..rows)]));
    }
    let streams =
        operands.iter().map(|(parts, spans)| Stream::new([&parts[0], &parts[1], &parts[2]], spans));
    let outputs = trial.kernels.attention(&streams.collect::<Vec<_>>(), peaked(heads, head_dim))?;
    outputs.iter().try_for_each(|output| trial.record(output))
}

fn video_attention(trial: &mut Trial) -> Result<()> {
    attend(trial, &[VIDEO_TOKENS], 1, 128)?;
    let rows = trial.tokens(VIDEO_TOKENS);
    let query = trial.tensor(&[rows, 12 * 128])?;
    let text = trial.tensor(&[128, 2 * 12 * 128])?.chunk(2, 1)?;
    let spans = &[Span { rows: 0..128, last_repeats: 385 }];
    let stream = Stream::new([&query, &text[0], &text[1]], spans);
    let op = Attention { queries: Some(&[Span::from(0..rows)]), ..peaked(12, 128) };
    trial.record(&trial.kernels.attention(&[stream], op)?[0])
}

fn convolution(trial: &mut Trial) -> Result<()> {
    let side = trial.side(1024);
    let channels = 128;
    let x = trial.tensor(&[side, side, channels])?;
    let vector = trial.around(&[channels], 0.0, 1.0)?;
    let weight = trial.weight(channels, 9 * channels)?;
    let norm = Some(GroupNorm { groups: 32, eps: 1e-6, weight: &vector, bias: &vector });
    let op = Conv3x3 { norm, residual: Some(&x), ..Conv3x3::new(&weight, &vector) };
    trial.record(&trial.kernels.conv3x3(&x, op)?)
}

fn causal_convolution(trial: &mut Trial) -> Result<()> {
    let shape = [trial.side(480), trial.side(832), 96];
    let channels = 96;
    let frames = (0..3).map(|_| trial.tensor(&shape)).collect::<Result<Vec<_>>>()?;
    let weight = trial.weight(channels, 27 * channels)?;
    let bias = trial.tensor(&[channels])?;
    let op = Conv3x3 { past_frames: &frames[..2], ..Conv3x3::new(&weight, &bias) };
    trial.record(&trial.kernels.conv3x3(&frames[2], op)?)
}

/// A prefill, and its last row as a decoding step.
fn llm_gemms(trial: &mut Trial) -> Result<()> {
    let kernels = trial.kernels;
    let rows = trial.tokens(2048);
    let x = trial.tensor(&[rows, 9728])?;
    let weight = trial.weight(trial.side(2560), 9728)?;
    let op = Linear { gemm_kind: GemmKind::BatchInvariant, ..Linear::new(&weight, None) };
    let prefill = kernels.linear(&x, op)?;
    trial.record(&prefill)?;
    trial.expect_same(&prefill.get(rows - 1)?, &kernels.linear(&x.narrow(0, rows - 1, 1)?, op)?)
}

fn paged_attention(trial: &mut Trial) -> Result<()> {
    let kernels = trial.kernels;
    let tokens = trial.tokens(4096);
    let count = tokens.div_ceil(PAGE_TOKENS);
    for (heads, kv_heads, head_dim) in [(32, 8, 128), (9, 3, 64)] {
        let pages = &kernels.pages(PageShape { layers: 2, heads, kv_heads, head_dim }, count)?;
        // Large queries, for the reason that `peaked` gives.
        let query = trial.around(&[tokens, heads * head_dim], 0.0, 6.0)?;
        let both = trial.tensor(&[tokens, 2 * kv_heads * head_dim])?.chunk(2, 1)?;
        let from = |first: usize| {
            let chunks =
                &[Chunk { positions: first..tokens, pages: (0..count as u32).rev().collect() }];
            let [query, key, value] = [&query, &both[0], &both[1]]
                .map(|x| kernels.activations(&x.narrow(0, first, tokens - first)?));
            let plan = &kernels.plan_pages(pages, chunks)?;
            kernels.paged_attention(
                Paged { pages, chunks, plan },
                1,
                [&query?, &key?, &value?],
                None,
            )
        };
        let prefill = from(0)?;
        trial.record(&prefill)?;
        trial.expect_same(&prefill.get(tokens - 1)?, &from(tokens - 1)?)?;
    }
    Ok(())
}

fn experts(trial: &mut Trial) -> Result<()> {
    let rows = trial.tokens(512);
    let width = 2048;
    let hidden = trial.side(768);
    // Seven sets of weights stand for the 128, which would take long to draw.
    let matrices = trial.experts(7, width, hidden)?;
    let sets = matrices.as_chunks().0.iter().map(|[gate, up, down]| Expert { gate, up, down });
    let experts = &sets.cycle().take(128).collect::<Vec<_>>();
    let x = trial.tensor(&[rows, width])?;
    let router_logits = &trial.unrounded(&[rows, 128])?;
    let op = FusedMoe {
        experts,
        router_logits,
        top_k: 8,
        renormalize: true,
        residual: &x,
        shard: None,
        compute_dtype: ComputeDtype::F32,
    };
    trial.record(&trial.kernels.moe(&x, op)?)
}

fn sampling(trial: &mut Trial) -> Result<()> {
    let rows = trial.side(16);
    let logits = trial.kernels.upload_unrounded(&trial.draw(&[rows, 151_936], 0.0, 30.0)?)?;
    let filter = Filter { top_k: 50, top_p: 0.9, min_p: 0.0 };
    let draw = |row: usize| SampleRequest {
        allowed: None,
        row,
        adjustments: [].into(),
        temperature: 0.7,
        choice: if row == 0 { Choice::Greedy } else { Choice::Random(0.37, filter) },
        asked: vec![151_935],
        top: 5,
    };
    let tokens = trial.kernels.sample(&logits, &(0..rows).map(draw).collect::<Vec<_>>())?;
    tokens.into_iter().try_for_each(|token| trial.record_token(token))
}

fn latents(trial: &mut Trial) -> Result<()> {
    let kernels = trial.kernels;
    let shape = [16, 2 * trial.tokens(21 * 30), 104];
    let (latent, conditional) = (&trial.unrounded(&shape)?, &trial.unrounded(&shape)?);
    let unconditional = &trial.unrounded(&shape)?;
    let noise = kernels.noise(1, &shape)?;
    let op = Step {
        velocity: Guided { conditional, unconditional: Some((unconditional, 5.0)), skipped: None },
        latent_weight: 0.9,
        velocity_weight: -0.05,
        history: None,
        denoise_from: None,
        outcome: Outcome::Drawn(&noise, 0.3),
        kept: None,
        round_to: DType::F32,
    };
    let stepped = kernels.step(latent, op)?;
    let error =
        kernels.download(&stepped.squared_error)?.wait()?.map_host(|parts| parts.sum_all())?;
    let mixed = kernels.mix(&[(latent, 0.5), (conditional, -0.25)])?;
    let rescaled = Rescaled { conditional, unconditional, weight: 4.0, patch: 2 };
    let rescaled = kernels.rescaled_guidance(rescaled)?;
    [noise, stepped.next, error, mixed, rescaled].iter().try_for_each(|result| trial.record(result))
}

fn copies(trial: &mut Trial) -> Result<()> {
    let kernels = trial.kernels;
    let rows = trial.tokens(VIDEO_TOKENS);
    let (x, before) = (trial.tensor(&[rows, 1536])?, trial.tensor(&[rows, 1536])?);
    let backwards: Vec<u32> = (0..rows as u32).rev().collect();
    let change = Tensor::vector([kernels.relative_change(&x, &before)? as f32])?;
    let results = [
        kernels.activations(&x.t()?)?,
        kernels.gather(&x, &backwards)?,
        kernels.add(&x, &before)?,
        change,
    ];
    results.iter().try_for_each(|result| trial.record(result))
}
