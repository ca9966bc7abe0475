//! One batch through the decoder, its head and the sampler.

use candle_core::{Result, Tensor};
use rollflow_kernels::{Call, Chunk, Draw, Drawn, Paged, Pages, Span, Work};

use crate::engine::Engine;
use crate::pipelines::Language;
use crate::weights::Stack;

/// Each takes a vocabulary's worth of logits, so they go through the head this many at a time.
const MOST_DRAWS: usize = 256;

/// One sequence's share of a batch.
#[derive(Clone)]
pub struct Part<'a> {
    pub chunk: Chunk,
    pub ids: &'a [u32],
    pub stack: &'a Stack,
    /// Each with the number of its row in the part.
    pub draws: Vec<(usize, Draw)>,
}

/// Returns the answers to each part's draws.
pub fn forward(
    engine: &Engine,
    language: &Language,
    pages: &Pages,
    mut parts: Vec<Part>,
) -> Result<Vec<Vec<Drawn>>> {
    let counts: Vec<usize> = parts.iter().map(|part| part.draws.len()).collect();
    let (mut draws, mut first) = (Vec::new(), 0);
    for part in &mut parts {
        draws.extend(
            part.draws.drain(..).map(|(row, draw)| ((first + row) as u32, part.stack, draw)),
        );
        first += part.ids.len();
    }
    if first == 0 {
        return Ok(Vec::new());
    }
    let (states, kernels, mut answers) =
        (states(engine, language, pages, parts)?, engine.kernels(), Vec::new());
    for some in draws.chunks(MOST_DRAWS) {
        let by_row: Vec<_> = some.chunk_by(|one, next| one.0 == next.0).collect();
        let (rows, stacks): (Vec<u32>, Vec<Stack>) =
            by_row.iter().map(|own| (own[0].0, own[0].1.clone())).unzip();
        let spans = spans(rows.iter().map(|_| 1));
        let logits = language
            .decoder
            .logits(engine.pass(&stacks).over(&spans), &kernels.gather(&states, &rows)?)?;
        let numbered = by_row
            .iter()
            .enumerate()
            .flat_map(|(row, own)| own.iter().map(move |(.., draw)| Draw { row, ..draw.clone() }));
        answers.extend(kernels.sample(&logits, &numbered.collect::<Vec<_>>())?);
    }
    let mut answers = answers.into_iter();
    Ok(counts.into_iter().map(|count| answers.by_ref().take(count).collect()).collect())
}

fn spans(lengths: impl Iterator<Item = usize>) -> Vec<Span> {
    lengths
        .scan(0, |end, length| Some(Span::from(std::mem::replace(end, *end + length)..*end)))
        .collect()
}

/// The last layer's states of every row.
fn states(
    engine: &Engine,
    language: &Language,
    pages: &Pages,
    mut parts: Vec<Part>,
) -> Result<Tensor> {
    let is_alike = parts.iter().all(|part| part.ids.len() == 1 && part.stack == parts[0].stack);
    let graphs = engine.is_on_gpu()
        && engine.cuda_graphs
        && is_alike
        && parts.len() <= engine.text.graph_rows;
    if graphs {
        // So that few graphs serve all batches. A copy writes what its original writes.
        parts.resize(parts.len().next_power_of_two(), parts[0].clone());
    }
    let ids: Vec<u32> = parts.iter().flat_map(|part| part.ids).copied().collect();
    let spans = spans(parts.iter().map(|part| part.ids.len()));
    let (chunks, stacks): (Vec<Chunk>, Vec<Stack>) =
        parts.into_iter().map(|part| (part.chunk, part.stack.clone())).unzip();
    let (pass, decoder) = (engine.pass(&stacks).over(&spans), &language.decoder);
    let [x, turns] =
        decoder.embed(pass, &ids, chunks.iter().flat_map(|chunk| chunk.positions.clone()))?;
    let call = Call {
        tensors: vec![x, turns, pass.kernels.plan_pages(pages, &chunks)?],
        settings: stacks[0].words().collect(),
    };
    let body = |calls: &[Call]| {
        let [x, turns, plan] = [0, 1, 2].map(|at| &calls[0].tensors[at]);
        Ok(vec![decoder.blocks(pass.paged(Paged { pages, chunks: &chunks, plan }), x, turns)?])
    };
    Ok(pass
        .kernels
        .each_sample(Work { name: "decode", graphs, lanes: 1 }, &[call], &body)?
        .swap_remove(0))
}
