//! Running a batch of evaluations. Each stage is a function of one sample's tensors, so that a GPU
//! can replay it as a graph.

use std::cell::OnceCell;
use std::rc::Rc;

use candle_core::{Result, Tensor};
use rollflow_kernels::{Call, Work};

use super::inputs::classes;
use crate::engine::Engine;
use crate::error::Computed;
use crate::models::denoisers::{Moment, Prompt, Sample};
use crate::weights::Stack;

/// A prompt at a timestep. Its modulations are computed when they are first needed.
pub struct Context {
    prompt: Rc<Prompt>,
    /// On the scale of 0 to 1000.
    timestep: f32,
    stack: Stack,
    steering: OnceCell<Tensor>,
}

impl Context {
    pub fn new(prompt: &Rc<Prompt>, timestep: f32, stack: &Stack) -> Rc<Self> {
        Rc::new(Self {
            prompt: prompt.clone(),
            timestep,
            stack: stack.clone(),
            steering: OnceCell::new(),
        })
    }
}

pub struct Evaluation {
    pub latent: Tensor,
    pub context: Rc<Context>,
    pub skipped_layers: Vec<usize>,
}

/// Returns each evaluation's velocity.
pub fn evaluate(engine: &Engine, batch: &[Evaluation], lanes: usize) -> crate::Result<Vec<Tensor>> {
    let work = |name| Work { name, graphs: engine.cuda_graphs, lanes };
    steer(engine, work("steer"), batch).computed()?;
    let mut velocities = Vec::new();
    for (skipped, members) in classes(0..batch.len(), |at| &batch[at].skipped_layers) {
        let call = |&at: &usize| {
            let Context { prompt, stack, steering, .. } = &*batch[at].context;
            let tensors = [&batch[at].latent, &prompt.text].into_iter().chain(steering.get());
            let counts = [prompt.last_repeats, skipped.len()].into_iter();
            let settings = counts.chain(skipped.iter().copied()).chain(stack.words()).collect();
            Call { tensors: tensors.cloned().collect(), settings }
        };
        let calls: Vec<Call> = members.iter().map(call).collect();
        let predicted = predict(engine, work("predict"), &calls, skipped).computed()?;
        velocities.extend(members.into_iter().zip(predicted));
    }
    velocities.sort_by_key(|(at, _)| *at);
    Ok(velocities.into_iter().map(|(_, velocity)| velocity).collect())
}

fn steer(engine: &Engine, work: Work, batch: &[Evaluation]) -> Result<()> {
    let unsteered = (0..batch.len()).filter(|&at| batch[at].context.steering.get().is_none());
    let distinct = classes(unsteered, |at| Rc::as_ptr(&batch[at].context));
    let contexts: Vec<&Context> =
        distinct.iter().map(|(_, members)| &*batch[members[0]].context).collect();
    if contexts.is_empty() {
        return Ok(());
    }
    let call = |context: &&Context| {
        let time = engine.kernels().upload(&engine.pipeline.time_features(context.timestep)?)?;
        Ok(Call {
            tensors: vec![context.prompt.pooled.clone(), time],
            settings: context.stack.words().collect(),
        })
    };
    let calls = contexts.iter().map(call).collect::<Result<Vec<_>>>()?;
    let steerings = engine.kernels().each_sample(work, &calls, &|calls| {
        let moments =
            calls.iter().map(|call| Moment { pooled: &call.tensors[0], time: &call.tensors[1] });
        engine.pipeline.steer(engine.pass(&stacks(calls, 0)), &moments.collect::<Vec<_>>())
    })?;
    for (context, steering) in contexts.into_iter().zip(steerings) {
        context.steering.get_or_init(|| steering);
    }
    Ok(())
}

fn predict(engine: &Engine, work: Work, calls: &[Call], skipped: &[usize]) -> Result<Vec<Tensor>> {
    engine.kernels().each_sample(work, calls, &|calls| {
        let samples = calls.iter().map(|Call { tensors, settings }| Sample {
            latent: &tensors[0],
            text: &tensors[1],
            steering: &tensors[2],
            last_repeats: settings[0],
        });
        let stacks = stacks(calls, 2 + skipped.len());
        engine.pipeline.predict(engine.pass(&stacks), &samples.collect::<Vec<_>>(), skipped)
    })
}

/// Each call's adapters, which are among its settings so that they are part of a graph's key.
fn stacks(calls: &[Call], first_word: usize) -> Vec<Stack> {
    calls.iter().map(|call| Stack::from_words(&call.settings[first_word..])).collect()
}
