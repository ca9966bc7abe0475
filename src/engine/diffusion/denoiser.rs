//! Running a batch of evaluations, in as few passes as their kinds allow.

use std::cell::OnceCell;
use std::rc::Rc;

use rollflow_kernels::Call;
use rollflow_kernels::Tensor;

use super::inputs::classes;
use super::stages::{Action, Stage, call};
use crate::engine::Engine;
use crate::error::{Computed, Result, failed};
use crate::models::denoisers::PreparedPrompt;
use crate::weights::LoraStack;

/// A prompt at a timestep. Its modulations are computed when they are first needed.
pub struct Context {
    pub prompt: Rc<PreparedPrompt>,
    pub expert: usize,
    /// On the scale of 0 to 1000.
    pub timestep: f32,
    pub embedded_guidance: Option<f32>,
    pub stack: LoraStack,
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
        let has_offsets = stack
            .0
            .iter()
            .any(|&(place, _)| engine.adapters.table.read()[place].metadata.offsets > 0);
        let offsets = stack.words().filter(|_| has_offsets).collect();
        Kind {
            expert: *expert,
            skipped_layers: &self.skipped_layers,
            stops_at_head: self.stops_at_head,
            offsets,
        }
    }

    fn call(&self, key: &[usize], last: Option<&Tensor>) -> Result<Call> {
        let Context { prompt, stack, steering, .. } = &*self.context;
        let steering = steering.get().ok_or_else(|| failed!("a sample has not been steered"))?;
        let tensors = [&self.latent, steering].into_iter().chain(prompt.tensors()).chain(last);
        Ok(call(tensors.cloned().collect(), [&prompt.layout(), key].concat(), stack))
    }

    /// Runs a stage that is too light to be worth a batch.
    pub fn alone(
        &self,
        engine: &Engine,
        action: Action,
        last: Option<&Tensor>,
    ) -> Result<Vec<Tensor>> {
        steer(engine, 1, &[self])?;
        Stage { expert: self.context.expert, action }.lead(engine, &[self.call(&[], last)?])
    }
}

/// Returns each evaluation's answer.
pub fn evaluate(engine: &Engine, batch: &[Evaluation], lanes: usize) -> Result<Vec<Tensor>> {
    let mut kinds = classes(0..batch.len(), |at| batch[at].kind(engine));
    // The expert that is on the GPU goes first, so that they change places at most once.
    kinds.sort_by_key(|(kind, _)| (Some(kind.expert) != engine.seated(), kind.expert));
    let mut answers = Vec::new();
    for (kind, members) in kinds {
        let own: Vec<&Evaluation> = members.iter().map(|&at| &batch[at]).collect();
        let predicted =
            steer(engine, lanes, &own).and_then(|()| predict(engine, lanes, &kind, &own));
        answers.extend(members.into_iter().zip(predicted?));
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
    let Some(&&Context { expert, .. }) = contexts.first() else { return Ok(()) };
    let moment = |context: &&Context| {
        let time = engine.pipeline().experts[expert]
            .timestep_features(context.timestep, context.embedded_guidance)?;
        let tensors = [engine.kernels().upload_unrounded(&time)?]
            .into_iter()
            .chain(context.prompt.pooled.clone());
        Ok(call(tensors.collect(), [expert], &context.stack))
    };
    let calls = contexts.iter().map(moment).collect::<candle_core::Result<Vec<_>>>().computed()?;
    let steerings = Stage { expert, action: Action::Steer { lanes } }.lead(engine, &calls)?;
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
    let Kind { expert, skipped_layers, stops_at_head, .. } = *kind;
    let key = [&[expert, stops_at_head.into(), skipped_layers.len()], skipped_layers].concat();
    let calls = batch.iter().map(|own| own.call(&key, None)).collect::<Result<Vec<_>>>()?;
    let action = Action::Predict { lanes, skipped: skipped_layers.to_vec(), stops_at_head };
    Stage { expert, action }.lead(engine, &calls)
}
