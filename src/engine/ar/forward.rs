//! One batch through the decoder, its head and the sampler.

use rollflow_kernels::{Call, Draw, Drawn, Pages};

use super::stages::{Run, Stage};
use crate::engine::Engine;
use crate::error::{Computed, Result};

/// Each takes a vocabulary's worth of logits, so they go through the head this many at a time.
const MOST_DRAWS: usize = 256;

/// One sequence's share of a batch.
pub struct Part {
    pub run: Run,
    /// Each with the number of its row in the part.
    pub draws: Vec<(usize, Draw)>,
}

/// Returns the answers to each part's draws.
pub fn forward(engine: &Engine, pages: &Pages, parts: Vec<Part>) -> Result<Vec<Vec<Drawn>>> {
    let counts: Vec<usize> = parts.iter().map(|part| part.draws.len()).collect();
    let (mut runs, mut draws, mut first) = (Vec::new(), Vec::new(), 0);
    for Part { run, draws: own } in parts {
        draws.extend(
            own.into_iter().map(|(row, draw)| ((first + row) as u32, run.stack.clone(), draw)),
        );
        first += run.ids.len();
        runs.push(run);
    }
    if first == 0 {
        return Ok(Vec::new());
    }
    let (states, kernels, mut answers) =
        (Stage::States(runs).lead(engine, pages, &[])?, engine.kernels(), Vec::new());
    for some in draws.chunks(MOST_DRAWS) {
        let by_row: Vec<_> = some.chunk_by(|one, next| one.0 == next.0).collect();
        let (rows, stacks): (Vec<u32>, _) =
            by_row.iter().map(|own| (own[0].0, own[0].1.clone())).unzip();
        let tensors = vec![kernels.gather(&states[0], &rows).computed()?];
        let logits =
            Stage::Logits(stacks).lead(engine, pages, &[Call { tensors, settings: Vec::new() }])?;
        let numbered = by_row
            .iter()
            .enumerate()
            .flat_map(|(row, own)| own.iter().map(move |(.., draw)| Draw { row, ..draw.clone() }));
        answers.extend(kernels.sample(&logits[0], &numbered.collect::<Vec<_>>()).computed()?);
    }
    let mut answers = answers.into_iter();
    Ok(counts.into_iter().map(|count| answers.by_ref().take(count).collect()).collect())
}
