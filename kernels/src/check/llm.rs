//! The cases for what language models add.

use candle_core::Result;

use super::Trial;
use crate::{
    Activation, Adjustment, Choice, Chunk, Expert, Filter, FusedMoe, GemmKind, Linear, Lora,
    PageShape, Paged, Rows, SampleRequest,
};

pub fn batch_invariant_linear(trial: &mut Trial) -> Result<()> {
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

pub fn paged_attention(trial: &mut Trial) -> Result<()> {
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
            kernels.paged_attention(Paged { pages, chunks, plan }, 1, [&query?, &key?, &value?])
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
    }
    Ok(())
}

pub fn experts(trial: &mut Trial) -> Result<()> {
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
            let op = FusedMoe { experts, router_logits, top_k, renormalize, residual, shard: None };
            kernels.moe(&x?, op)
        };
        let together = run(0)?;
        trial.record(&together)?;
        trial.expect_same(&together.narrow(0, rows - 1, 1)?, &run(rows - 1)?)?;
    }
    Ok(())
}

pub fn sampling(trial: &mut Trial) -> Result<()> {
    let kernels = trial.kernels;
    for vocabulary in [5, 2311] {
        let logits = kernels.upload_unrounded(&trial.draw(&[3, vocabulary], 0.0, 6.0)?)?;
        let filters = [
            (usize::MAX, 1.0, 0.0),
            (3, 1.0, 0.0),
            (usize::MAX, 0.6, 0.0),
            (400, 0.9, 0.2),
            (1, 1.0, 0.0),
        ];
        let sampled = filters.into_iter().flat_map(|(top_k, top_p, min_p)| {
            [0.0, 0.43, 0.97].map(|share| Choice::Random(share, Filter { top_k, top_p, min_p }))
        });
        let adjustments = [(1, 1.5, 0.0), (2, 1.0, f32::NEG_INFINITY), (4, 0.7, 3.0)]
            .map(|(token, penalty, offset)| Adjustment { token, penalty, offset });
        let draw = |(i, choice): (usize, Choice)| SampleRequest {
            row: i % 3,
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
        together.into_iter().try_for_each(|token| trial.record_token(token))?;
    }
    Ok(())
}
