//! The cases for what language models add.

use std::ops::Range;

use candle_core::{DType, Result};

use super::Trial;
use crate::{
    Activation, Adjustment, Choice, Chunk, ComputeDtype, Expert, Filter, FusedMoe, GemmKind,
    Linear, Lora, PAGE_TOKENS, PageShape, Paged, QkRope, Rows, SampleRequest, Tensor, TokenMask,
};

pub(super) fn batch_invariant_linear(trial: &mut Trial) -> Result<()> {
    let kernels = trial.kernels;
    for (rows, inputs, outputs, gemm_kind) in [
        (2, 1, 1, GemmKind::BatchInvariant),
        (37, 1030, 45, GemmKind::BatchInvariantF32),
        (140, 328, 136, GemmKind::BatchInvariant),
    ] {
        let [weight, down, up] = [(outputs, inputs), (3, inputs), (outputs, 3)]
            .map(|(outputs, inputs)| trial.weight(outputs, inputs));
        let [weight, down, up] = &[weight?, down?, up?];
        let x = trial.tensor(&[rows, inputs])?;
        let bias = trial.tensor(&[outputs])?;
        let other = trial.tensor(&[rows, outputs])?;
        let run = |first, count, adapted| {
            let (x, other) = (x.narrow(0, first, count)?, other.narrow(0, first, count)?);
            let pairs =
                Vec::from_iter(Option::map(adapted, |rows| Lora { down, up, scale: 0.5, rows }));
            let other = Some(Rows::each(&other));
            let op =
                Linear { activation: Some(Activation::Silu), ..Linear::new(weight, Some(&bias)) };
            let op = Linear { loras: &pairs, gate: other, residual: other, gemm_kind, ..op };
            kernels.linear(&x, op)
        };
        let together = run(0, rows, Some(rows / 2..rows))?;
        trial.record(&together)?;
        trial.expect_same(&together.narrow(0, rows - 1, 1)?, &run(rows - 1, 1, Some(0..1))?)?;
        trial.expect_same(&together.narrow(0, 0, rows / 2)?, &run(0, rows / 2, None)?)?;
        trial.record(&kernels.gather_packed(weight, &[outputs as u32 - 1, 0])?)?;
    }
    Ok(())
}

/// On a GPU with 132 multiprocessors, each of these numbers of rows takes another tile.
pub const TILED_ROWS: [usize; 6] = [1, 17, 33, 65, 129, 257];
pub const TILED_OUTPUTS: usize = 5701;

pub(super) fn linear_tiles(trial: &mut Trial) -> Result<()> {
    let kernels = trial.kernels;
    let ([fewer_rows @ .., rows], inputs) = (TILED_ROWS, 264);
    let weight = trial.weight(if trial.is_for_gpu() { TILED_OUTPUTS } else { 45 }, inputs)?;
    let x = trial.tensor(&[rows, inputs])?;
    // In f32, where another order of the sum would show.
    let op = Linear { gemm_kind: GemmKind::BatchInvariantF32, ..Linear::new(&weight, None) };
    let together = kernels.linear(&x, op)?;
    trial.record(&together)?;
    for count in fewer_rows {
        let last = |x: &Tensor| x.narrow(0, rows - count, count);
        trial.expect_same(&last(&together)?, &kernels.linear(&last(&x)?, op)?)?;
    }
    Ok(())
}

pub(super) fn joint_linears(trial: &mut Trial) -> Result<()> {
    let kernels = trial.kernels;
    // The first has more steps than any pipeline has stages, and the others reach the wide tiles.
    for (rows, inputs, wide, narrow, ranks) in
        [(3, 1288, 45, 21, [8, 8, 8]), (40, 24, 3210, 70, [3, 8, 8]), (130, 24, 4250, 9, [3; 3])]
    {
        let wide = trial.gpu_size(wide);
        let x = trial.tensor(&[rows, inputs])?;
        let (mut matrices, mut biases) = (Vec::new(), Vec::new());
        for (outputs, rank) in [wide, narrow, wide].into_iter().zip(ranks) {
            let (down, up) = (trial.weight(rank, inputs)?, trial.weight(outputs, rank)?);
            matrices.push([trial.weight(outputs, inputs)?, down, up]);
            biases.push(trial.tensor(&[outputs])?);
        }
        let loras = matrices.iter().zip([0.5, 0.25, -0.125]).map(|([_, down, up], scale)| {
            [0..rows, 1..2].map(|rows| Lora { down, up, scale, rows })
        });
        let loras = Vec::from_iter(loras);
        let ops = [0, 1, 2].map(|index| Linear {
            loras: &loras[index],
            gemm_kind: GemmKind::BatchInvariant,
            ..Linear::new(&matrices[index][0], Some(&biases[index]))
        });
        let outputs = kernels.linears(&x, &ops)?;
        for (output, op) in outputs.iter().zip(ops) {
            trial.record(output)?;
            trial.expect_same(output, &kernels.linear(&x, op)?)?;
        }
        let gate = Linear { activation: Some(Activation::Silu), ..ops[0] };
        let gated = kernels.gated_linear(&x, gate, ops[2])?;
        trial.record(&gated)?;
        let apart = kernels.linear(&x, Linear { gate: Some(Rows::each(&outputs[2])), ..gate })?;
        trial.expect_same(&gated, &apart)?;
    }
    Ok(())
}

pub(super) fn paged_attention(trial: &mut Trial) -> Result<()> {
    const TOKENS: usize = 165;
    let kernels = trial.kernels;
    for (heads, kv_heads, head_dim) in [(3, 1, 64), (2, 2, 24), (2, 1, 128)] {
        let pages = &kernels.pages(PageShape { layers: 2, heads, kv_heads, head_dim }, 8)?;
        let qkv =
            [heads, kv_heads, kv_heads].map(|count| trial.tensor(&[TOKENS, count * head_dim]));
        let qkv = qkv.into_iter().collect::<Result<Vec<_>>>()?;
        let attend = |chunks: &[Chunk]| {
            let positions = chunks.iter().flat_map(|chunk| chunk.positions.clone());
            let rows: Vec<u32> = positions.map(|position| position as u32).collect();
            let [query, key, value] = [0, 1, 2].map(|i| kernels.gather(&qkv[i], &rows));
            let plan = &kernels.plan_pages(pages, chunks)?;
            kernels.paged_attention(
                Paged { pages, chunks, plan },
                1,
                [&query?, &key?, &value?],
                None,
            )
        };
        let chunk = |positions, pages: &[u32]| Chunk { positions, pages: pages.to_vec() };
        let prefill = attend(&[chunk(0..TOKENS, &[5, 0, 3])])?;
        trial.record(&prefill)?;
        // The same sequence again in pieces, beside one that goes on from a copy of its last page.
        kernels.copy_page(pages, 3, 4)?;
        for piece in [0..1, 1..63, 63..64, 64..65, 65..131, 131..132] {
            let both =
                attend(&[chunk(TOKENS - 1..TOKENS, &[5, 0, 4]), chunk(piece.clone(), &[7, 1, 2])])?;
            trial.expect_same(&both.narrow(0, 0, 1)?, &prefill.narrow(0, TOKENS - 1, 1)?)?;
            let expected = &prefill.narrow(0, piece.start, piece.len())?;
            trial.expect_same(&both.narrow(0, 1, piece.len())?, expected)?;
        }
        // Sequences that share some of their pages, at different lengths, with a stranger among them.
        kernels.copy_page(pages, 0, 6)?;
        let tables: [(usize, &[u32]); 4] =
            [(164, &[5, 0, 4]), (9, &[7]), (70, &[5, 6]), (130, &[5, 0, 3])];
        let group = attend(&tables.map(|(position, table)| chunk(position..position + 1, table)))?;
        for (row, (position, _)) in tables.into_iter().enumerate() {
            trial.expect_same(&group.narrow(0, row, 1)?, &prefill.narrow(0, position, 1)?)?;
        }
    }
    Ok(())
}

/// Past 1,024 tokens, a GPU's splits of the keys have more than one tile each.
pub(super) fn split_attention(trial: &mut Trial) -> Result<()> {
    let kernels = trial.kernels;
    for (heads, kv_heads, head_dim, tokens, has_norm) in
        [(1, 1, 24, trial.gpu_size(1130), false), (4, 2, 128, 70, true), (36, 2, 8, 40, true)]
    {
        let count = tokens.div_ceil(PAGE_TOKENS);
        let pages = &kernels.pages(PageShape { layers: 1, heads, kv_heads, head_dim }, count)?;
        let qkv =
            [heads, kv_heads, kv_heads].map(|count| trial.tensor(&[tokens, count * head_dim]));
        let qkv = qkv.into_iter().collect::<Result<Vec<_>>>()?;
        let cos_sin = trial.cos_sin(tokens, head_dim)?;
        let weights = [trial.around(&[head_dim], 1.0, 0.5)?, trial.around(&[head_dim], 1.0, 0.5)?];
        // Each piece is computed again over the pages that the whole sequence has filled.
        let attend = |pieces: &[Range<usize>]| {
            let rows = |x: &Tensor| {
                let parts = pieces.iter().map(|piece| x.narrow(0, piece.start, piece.len()));
                kernels.concat(&parts.collect::<Result<Vec<_>>>()?, 0)
            };
            let table = Vec::from_iter((0..count as u32).rev());
            let chunk = |piece: &Range<_>| Chunk { positions: piece.clone(), pages: table.clone() };
            let chunks = &Vec::from_iter(pieces.iter().map(chunk));
            let paged = Paged { pages, chunks, plan: &kernels.plan_pages(pages, chunks)? };
            let norm_weights = has_norm.then_some(weights.each_ref());
            let rope = QkRope { cos_sin: &rows(&cos_sin)?, norm_weights, eps: 1e-6 };
            let qkv = [&rows(&qkv[0])?, &rows(&qkv[1])?, &rows(&qkv[2])?];
            kernels.paged_attention(paged, 0, qkv, Some(rope))
        };
        let prefill = attend(std::slice::from_ref(&(0..tokens)))?;
        trial.record(&prefill)?;
        let token = |position: usize| position..position + 1;
        let batches = match tokens {
            // Decoding around the ends of tiles and splits; then beside a prefill that crosses one.
            1024.. => vec![
                [0, 31, 32, 127, 128, 1023, 1024, 1055, 1056, 1129].map(token).to_vec(),
                vec![token(1100), 1003..1090, 20..45],
                vec![1001..1061, 3..90],
            ],
            // One token; then, with many heads, more than a GPU gives a warp for each split.
            _ => vec![
                vec![token(tokens - 1)],
                vec![token(5), 30..35],
                (0..58).map(|index| token(index % tokens)).collect(),
            ],
        };
        for pieces in batches {
            let rows = pieces.iter().cloned().flatten().map(|position| position as u32);
            let expected = kernels.gather(&prefill, &rows.collect::<Vec<_>>())?;
            trial.expect_same(&attend(&pieces)?, &expected)?;
        }
    }
    Ok(())
}

pub(super) fn experts(trial: &mut Trial) -> Result<()> {
    let kernels = trial.kernels;
    let (width, hidden) = (24, 19);
    for (rows, count, top_k, renormalize) in [(260, 3, 2, true), (5, 131, 3, false)] {
        let matrices = trial.experts(count, width, hidden)?;
        let experts =
            matrices.as_chunks().0.iter().map(|[gate, up, down]| Expert { gate, up, down });
        let experts = &experts.collect::<Vec<_>>();
        let (x, residual) = (trial.tensor(&[rows, width])?, trial.tensor(&[rows, width])?);
        let router_logits = kernels.upload_unrounded(&trial.draw(&[rows, count], 0.0, 9.0)?)?;
        let run = |first| {
            let [x, router_logits, residual] =
                [&x, &router_logits, &residual].map(|x| x.narrow(0, first, rows - first));
            let [router_logits, residual] = &[router_logits?, residual?];
            let compute_dtype = ComputeDtype::F32;
            let op = FusedMoe {
                experts,
                router_logits,
                top_k,
                renormalize,
                residual,
                shard: None,
                compute_dtype,
            };
            kernels.moe(&x?, op)
        };
        let together = run(0)?;
        trial.record(&together)?;
        trial.expect_same(&together.narrow(0, rows - 1, 1)?, &run(rows - 1)?)?;
    }
    Ok(())
}

pub(super) fn sampling(trial: &mut Trial) -> Result<()> {
    let kernels = trial.kernels;
    // A GPU takes the vocabulary in slices of 4,096. Logits in bf16 have ties, and those that are
    // close together differ only in their weights' last bits.
    for (vocabulary, spread, dtype) in [
        (5, 6.0, DType::F32),
        (2311, 6.0, DType::F32),
        (8300, 6.0, DType::BF16),
        (4097, 0.01, DType::F32),
    ] {
        let logits = trial.draw(&[3, vocabulary], 0.0, spread)?.to_dtype(dtype)?;
        let logits = kernels.upload_unrounded(&logits.to_dtype(DType::F32)?)?;
        let last = vocabulary as u32 - 1;
        let filters = [
            (usize::MAX, 1.0, 0.0),
            (3, 1.0, 0.0),
            (usize::MAX, 0.6, 0.0),
            (400, 0.9, 0.2),
            (1, 1.0, 0.0),
            (usize::MAX, 1.0, 0.3),
        ];
        let sampled = filters.into_iter().flat_map(|(top_k, top_p, min_p)| {
            [0.0, 0.43, 0.97].map(|share| Choice::Random(share, Filter { top_k, top_p, min_p }))
        });
        let adjustments = [(1, 1.5, 0.0), (2, 1.0, f32::NEG_INFINITY), (last, 0.7, 3.0)]
            .map(|(token, penalty, offset)| Adjustment { token, penalty, offset });
        // Whole words that are empty, full and mixed, and then whole slices that are empty. All
        // allow the tokens that are scored, and enough others to fill the top ones.
        let mask = |words: &[u32]| {
            let later = words.iter().copied().cycle();
            let all = [0x9d3b_551f].into_iter().chain(later);
            Some(TokenMask(all.take(vocabulary.div_ceil(32)).collect()))
        };
        let masks = [None, None, mask(&[0, u32::MAX, 0x8040_f001]), None, mask(&[0])];
        let draw = |(i, choice): (usize, Choice)| SampleRequest {
            row: i % 3,
            allowed: masks[i % 5].clone(),
            adjustments: adjustments[..i % 4].into(),
            temperature: [1.0, 0.7][i % 2],
            choice,
            asked: vec![4; i % 2],
            top: i % 4,
        };
        let draws: Vec<SampleRequest> =
            sampled.chain([Choice::Greedy, Choice::Given(3)]).enumerate().map(draw).collect();
        let together = kernels.sample(&logits, &draws)?;
        trial.same_bits &= kernels.sample(&logits, &draws[7..8])? == together[7..8];
        // Replay scores a token without the filters that it was drawn with.
        let given = SampleRequest { choice: Choice::Given(together[7].token), ..draws[7].clone() };
        trial.same_bits &= kernels.sample(&logits, &[given])? == together[7..8];
        together.into_iter().try_for_each(|token| trial.record_token(token))?;
    }
    // A fault in one logit shows in the log-probability, and the token is still one that exists.
    for fault in [f32::NAN, f32::INFINITY] {
        let logits = Vec::from_iter((0..4200).map(|token| if token == 4100 { fault } else { 0.5 }));
        let logits = kernels.upload_unrounded(&Tensor::from_vec(logits, (1, 4200))?)?;
        let request = SampleRequest {
            row: 0,
            allowed: None,
            adjustments: [].into(),
            temperature: 1.0,
            choice: Choice::Random(0.5, Filter { top_k: 9, top_p: 0.5, min_p: 0.0 }),
            asked: Vec::new(),
            top: 2,
        };
        let sampled = kernels.sample(&logits, &[request])?.remove(0);
        let facts = [sampled.log_prob.is_nan(), sampled.token < 4200];
        trial.record(&Tensor::vector(facts.map(f32::from))?)?;
    }
    Ok(())
}
