//! Running a batch of evaluations. Each stage is a function of one sample's tensors, so that a GPU
//! can replay it as a graph.

use std::cell::OnceCell;
use std::rc::Rc;

use candle_core::{Error, Result, Tensor};
use rollflow_kernels::{Call, Work};

use super::inputs::classes;
use crate::engine::Engine;
use crate::error::Computed;
use crate::layers::Pass;
use crate::models::denoisers::{Denoiser, Moment, Prompt, Sample};
use crate::weights::Stack;

/// A prompt at a timestep. Its modulations are computed when they are first needed.
pub struct Context {
    pub prompt: Rc<Prompt>,
    pub expert: usize,
    /// On the scale of 0 to 1000.
    pub timestep: f32,
    pub embedded_guidance: Option<f32>,
    pub stack: Stack,
    pub steering: OnceCell<Tensor>,
}

#[derive(Clone)]
pub struct Evaluation {
    pub latent: Tensor,
    pub context: Rc<Context>,
    pub skipped_layers: Vec<usize>,
    /// Whether its answer is the blocks' output rather than the velocity.
    pub stops_at_head: bool,
}

/// What evaluations must have in common to share a pass.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Kind<'a> {
    expert: usize,
    skipped_layers: &'a [usize],
    stops_at_head: bool,
    /// Empty unless an adapter adds to vectors, which all of a pass's rows share.
    offsets: Vec<usize>,
}

impl Evaluation {
    fn kind(&self, engine: &Engine) -> Kind<'_> {
        let Context { expert, stack, .. } = &*self.context;
        let has_offsets =
            stack.0.iter().any(|&(place, _)| engine.adapters.loaded[place].about.offsets > 0);
        let offsets = stack.words().filter(|_| has_offsets).collect();
        Kind {
            expert: *expert,
            skipped_layers: &self.skipped_layers,
            stops_at_head: self.stops_at_head,
            offsets,
        }
    }

    /// Runs stages that are too light to be worth a batch.
    pub fn alone<T>(
        &self,
        engine: &Engine,
        work: impl FnOnce(&dyn Denoiser, Pass, Sample) -> Result<T>,
    ) -> crate::Result<T> {
        let context = &*self.context;
        let run = || {
            let seat = engine.seat(context.expert)?;
            steer(engine, 1, &[self])?;
            let sample = Sample {
                latent: &self.latent,
                prompt: &context.prompt,
                steering: context.steered()?,
            };
            work(seat.denoiser, seat.pass(std::slice::from_ref(&context.stack)), sample)
        };
        run().computed()
    }
}

impl Context {
    fn steered(&self) -> Result<&Tensor> {
        self.steering.get().ok_or_else(|| Error::msg("a sample has not been steered"))
    }
}

/// Returns each evaluation's answer.
pub fn evaluate(engine: &Engine, batch: &[Evaluation], lanes: usize) -> crate::Result<Vec<Tensor>> {
    let mut kinds = classes(0..batch.len(), |at| batch[at].kind(engine));
    // The expert that is on the GPU goes first, so that they change places at most once.
    kinds.sort_by_key(|(kind, _)| (Some(kind.expert) != engine.seated(), kind.expert));
    let mut answers = Vec::new();
    for (kind, members) in kinds {
        let own: Vec<&Evaluation> = members.iter().map(|&at| &batch[at]).collect();
        let predicted =
            steer(engine, lanes, &own).and_then(|()| predict(engine, lanes, &kind, &own));
        answers.extend(members.into_iter().zip(predicted.computed()?));
    }
    answers.sort_by_key(|(at, _)| *at);
    Ok(answers.into_iter().map(|(_, answer)| answer).collect())
}

/// For evaluations of one kind.
fn steer(engine: &Engine, lanes: usize, batch: &[&Evaluation]) -> Result<()> {
    let unsteered = (0..batch.len()).filter(|&at| batch[at].context.steering.get().is_none());
    let distinct = classes(unsteered, |at| Rc::as_ptr(&batch[at].context));
    let contexts: Vec<&Context> =
        distinct.iter().map(|(_, members)| &*batch[members[0]].context).collect();
    let Some(first) = contexts.first() else { return Ok(()) };
    let seat = engine.seat(first.expert)?;
    let call = |context: &&Context| {
        let time = engine
            .kernels()
            .upload(&seat.denoiser.time_features(context.timestep, context.embedded_guidance)?)?;
        Ok(Call {
            tensors: [time].into_iter().chain(context.prompt.pooled.clone()).collect(),
            settings: [context.expert].into_iter().chain(context.stack.words()).collect(),
        })
    };
    let calls = contexts.iter().map(call).collect::<Result<Vec<_>>>()?;
    let work = Work { name: "steer", graphs: engine.cuda_graphs, lanes };
    let steerings = engine.kernels().each_sample(work, &calls, &|calls| {
        let moments =
            calls.iter().map(|call| Moment { time: &call.tensors[0], pooled: call.tensors.get(1) });
        seat.denoiser.steer(seat.pass(&stacks(calls, 1)), &moments.collect::<Vec<_>>())
    })?;
    for (context, steering) in contexts.into_iter().zip(steerings) {
        context.steering.get_or_init(|| steering);
    }
    Ok(())
}

fn predict(
    engine: &Engine,
    lanes: usize,
    kind: &Kind,
    batch: &[&Evaluation],
) -> Result<Vec<Tensor>> {
    let (seat, skipped) = (engine.seat(kind.expert)?, kind.skipped_layers);
    let shared = [&[kind.expert, kind.stops_at_head.into(), skipped.len()], skipped].concat();
    let call = |evaluation: &&Evaluation| {
        let Context { prompt, stack, .. } = &*evaluation.context;
        let tensors =
            [&evaluation.latent, evaluation.context.steered()?].into_iter().chain(prompt.tensors());
        let settings =
            prompt.outline().into_iter().chain(shared.iter().copied()).chain(stack.words());
        Ok(Call { tensors: tensors.cloned().collect(), settings: settings.collect() })
    };
    let calls = batch.iter().map(call).collect::<Result<Vec<_>>>()?;
    let work = Work { name: "predict", graphs: engine.cuda_graphs, lanes };
    engine.kernels().each_sample(work, &calls, &|calls| {
        let prompts: Vec<Prompt> =
            calls.iter().map(|call| Prompt::rebuilt(&call.settings, &call.tensors[2..])).collect();
        let samples = calls.iter().zip(&prompts).map(|(call, prompt)| Sample {
            latent: &call.tensors[0],
            steering: &call.tensors[1],
            prompt,
        });
        let (samples, stacks) =
            (samples.collect::<Vec<_>>(), stacks(calls, Prompt::OUTLINE + shared.len()));
        let (denoiser, pass) = (seat.denoiser, seat.pass(&stacks));
        let mut image = denoiser.embed(pass, &samples)?;
        denoiser.blocks(pass, &samples, &mut image, skipped)?;
        match kind.stops_at_head {
            true => image
                .spans
                .iter()
                .map(|span| image.values.narrow(0, span.rows.start, span.rows.len()))
                .collect(),
            false => denoiser.head(pass, &samples, &image),
        }
    })
}

/// Each call's adapters, which are among its settings so that they are part of a graph's key.
fn stacks(calls: &[Call], first_word: usize) -> Vec<Stack> {
    calls.iter().map(|call| Stack::from_words(&call.settings[first_word..])).collect()
}
