//! A decoder's stages, as every rank runs them.

use std::ops::Range;

use candle_core::{Error, Result};
use rollflow_kernels::Tensor;
use rollflow_kernels::{Call, Chunk, Paged, Pages, Span, Work};
use serde::{Deserialize, Serialize};

use crate::engine::Engine;
use crate::engine::ranks::{Among, Duty};
use crate::error::{Computed, failed};
use crate::parallel::{Axis, Group};
use crate::pipelines::LanguageModel;
use crate::weights::LoraStack;

/// A run of one sequence's tokens.
#[derive(Clone, Serialize, Deserialize)]
pub struct Run {
    pub ids: Vec<u32>,
    pub positions: Range<usize>,
    pub pages: Vec<u32>,
    pub stack: LoraStack,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Stage {
    /// The last layer's states of every token.
    States(Vec<Run>),
    /// The one call has a state for each stack.
    Logits(Vec<LoraStack>),
    CopyPage {
        from: u32,
        to: u32,
    },
}

impl Stage {
    /// Runs it on the ranks that it needs.
    pub fn lead(
        self,
        engine: &Engine,
        pages: &Pages,
        calls: &[Call],
    ) -> crate::Result<Vec<Tensor>> {
        let among = if matches!(self, Self::Logits(_)) { Among::FirstGroup } else { Among::All };
        engine.together(
            among,
            || Duty::Write(self.clone()),
            calls,
            || self.run(engine, pages, calls),
        )
    }

    pub fn follow(&self, engine: &Engine, calls: &[Call]) -> crate::Result<()> {
        let pool = engine.pool();
        let pool = pool.as_ref().ok_or_else(|| failed!("the engine has no KV cache"))?;
        self.run(engine, &pool.pages, calls).map(drop)
    }

    fn run(&self, engine: &Engine, pages: &Pages, calls: &[Call]) -> crate::Result<Vec<Tensor>> {
        let language = engine.model.language()?;
        let layers = Layers { engine, language, pages };
        match self {
            Self::States(runs) => match engine.group(Axis::Pipeline) {
                Some(stages) => layers.in_pipeline(stages, runs),
                None => {
                    layers.run(runs, 0..language.decoder.num_layers(), None).map(|[x, _]| vec![x])
                }
            },
            Self::Logits(stacks) => {
                let spans = spans(stacks.iter().map(|_| 1));
                let pass = engine.divided_pass(stacks).with_spans(&spans);
                language.decoder.logits(pass, &calls[0].tensors[0]).map(|logits| vec![logits])
            }
            &Self::CopyPage { from, to } => {
                engine.kernels().copy_page(pages, from, to).map(|()| Vec::new())
            }
        }
        .computed()
    }
}

fn spans(lengths: impl Iterator<Item = usize>) -> Vec<Span> {
    lengths
        .scan(0, |end, length| Some(Span::from(std::mem::replace(end, *end + length)..*end)))
        .collect()
}

struct Layers<'a> {
    engine: &'a Engine,
    language: &'a LanguageModel,
    pages: &'a Pages,
}

impl Layers<'_> {
    /// The batch goes through in as many parts as there are stages, so that they work side by side.
    /// Only the first stage returns the states.
    fn in_pipeline(&self, stages: Group, runs: &[Run]) -> Result<Vec<Tensor>> {
        let (own, last, mut done) = (stages.rank.index, stages.rank.size - 1, Vec::new());
        let layers = stages.rank.shard(self.language.decoder.num_layers());
        for runs in runs.chunks(runs.len().div_ceil(stages.rank.size)) {
            let given = own.checked_sub(1).map(|before| stages.receive(before)).transpose()?;
            let given = given.map(<[Tensor; 2]>::try_from).transpose();
            let given = given.map_err(|_| Error::msg("a stage was sent no states"))?;
            let passed = self.run(runs, layers.clone(), given)?;
            if own == last {
                done.push(passed[0].clone())
            } else {
                stages.send(own + 1, &passed)?
            }
        }
        match own {
            0 => Ok(vec![self.engine.kernels().concat(&stages.receive(last)?, 0)?]),
            _ if own == last => stages.send(0, &done).map(|()| Vec::new()),
            _ => Ok(Vec::new()),
        }
    }

    /// Takes and returns the states and their positions' turns. Without any, it embeds the tokens.
    fn run(
        &self,
        runs: &[Run],
        layers: Range<usize>,
        given: Option<[Tensor; 2]>,
    ) -> Result<[Tensor; 2]> {
        let (engine, pages, mut runs) = (self.engine, self.pages, Vec::from_iter(runs));
        let is_alike = runs.iter().all(|run| run.ids.len() == 1 && run.stack == runs[0].stack);
        let graphs = engine.is_on_gpu()
            && engine.uses_graphs()
            && is_alike
            && runs.len() <= engine.text.graph_rows;
        if graphs {
            // So that few graphs serve all batches. A copy writes what its original writes.
            runs.resize(runs.len().next_power_of_two(), runs[0]);
        }
        let ids: Vec<u32> = runs.iter().flat_map(|run| &run.ids).copied().collect();
        let spans = spans(runs.iter().map(|run| run.ids.len()));
        let chunk =
            |run: &Run| Chunk { positions: run.positions.clone(), pages: run.pages.clone() };
        let (chunks, stacks): (Vec<Chunk>, Vec<LoraStack>) =
            runs.iter().map(|run| (chunk(run), run.stack.clone())).unzip();
        let (pass, decoder) =
            (engine.divided_pass(&stacks).with_spans(&spans), &self.language.decoder);
        let positions = runs.iter().flat_map(|run| run.positions.clone());
        let [x, turns] = given.map_or_else(|| decoder.embed(pass, &ids, positions), Ok)?;
        let call = Call {
            tensors: vec![x, turns.clone(), pass.kernels.plan_pages(pages, &chunks)?],
            settings: stacks[0].words().collect(),
        };
        let body = |calls: &[Call]| {
            let [x, turns, plan] = [0, 1, 2].map(|at| &calls[0].tensors[at]);
            let pass = pass.with_kv_cache(Paged { pages, chunks: &chunks, plan }, layers.start);
            Ok(vec![decoder.blocks(pass, x, turns, layers.clone())?])
        };
        let work = Work { name: "decode", graphs, lanes: 1 };
        Ok([pass.kernels.each_sample(work, &[call], &body)?.swap_remove(0), turns])
    }
}
