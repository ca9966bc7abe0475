//! What an engine can be asked for, whichever kind of model it has.

use std::borrow::Cow;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;

use super::diffusion::{self, Asides, Evaluate, Extras};
use super::{Engine, ar};
use crate::error::{Result, failed};
use crate::interrupt::CancelFlag;
use crate::memory::DeviceBudget;
use crate::pipelines::Model;
use crate::progress::Report;
use crate::rollout::request::Lora;
use crate::rollout::{Replay, Request, Trajectory};

#[expect(clippy::large_enum_variant, reason = "there is one for each request")]
pub enum Order<'a> {
    Rollout(Cow<'a, Request>, Extras),
    /// The prompts of one call to a route for text.
    Write(Vec<ar::Writing>),
    /// Without `lora`, under the trajectory's adapters as they are now.
    Replay {
        trajectory: Cow<'a, Trajectory>,
        means: bool,
        lora: Option<Vec<Lora>>,
    },
}

impl Order<'_> {
    /// What it holds while it waits: itself, and the resolved copy of its fields.
    pub fn input_bytes(&self) -> f64 {
        let (fields, tensors) = match self {
            Self::Rollout(request, _) => (&request.fields, &request.tensors),
            Self::Replay { trajectory, .. } => (&trajectory.header.request, &trajectory.tensors),
            Self::Write(prompts) => {
                return prompts.iter().map(|prompt| prompt.fields.heap_bytes()).sum();
            }
        };
        2.0 * fields.heap_bytes()
            + tensors.values().map(|array| array.bytes().len() as f64).sum::<f64>()
    }
}

pub enum Outcome {
    Rolled(Box<Trajectory>, Asides),
    Replayed(Box<Replay>),
    /// Its transcript is complete.
    Written,
}

impl Outcome {
    pub fn rolled(self) -> Result<(Trajectory, Asides)> {
        let Self::Rolled(trajectory, asides) = self else {
            return Err(failed!("a replay has no trajectory"));
        };
        Ok((*trajectory, asides))
    }

    pub fn replayed(self) -> Result<Replay> {
        let Self::Replayed(replay) = self else { return Err(failed!("a rollout has no drift")) };
        Ok(*replay)
    }
}

/// An order that has been checked, and can be started any number of times.
pub enum Task<'a> {
    Diffusion(Rc<diffusion::Task<'a>>),
    Text { prompts: Vec<Rc<ar::Task<'a>>>, bytes: f64, brief_size: Option<usize> },
}

/// A task under way. Dropping it frees all that it holds.
pub enum Running<'a> {
    Diffusion(diffusion::Running<'a>),
    Text(ar::Call<'a>),
}

impl<'a> Task<'a> {
    pub fn new(model: &Model, room: DeviceBudget, order: Order<'a>) -> Result<Self> {
        Ok(match model {
            Model::Diffusion(pipeline) => {
                Self::Diffusion(diffusion::Task::new(pipeline, room, order)?.into())
            }
            Model::Language(language) => {
                let (prompts, bytes) = ar::Task::all(language, room.limits, order)?;
                Self::Text { brief_size: ar::brief_size(&prompts), prompts, bytes }
            }
        })
    }

    /// The adapters that each of its prompts asks for, or `None` for the active ones.
    pub fn loras(&self) -> Vec<Option<&[Lora]>> {
        let mut loras = match self {
            Self::Diffusion(task) => vec![task.fields().lora.as_deref()],
            Self::Text { prompts, .. } => {
                prompts.iter().map(|task| task.fields.lora.as_deref()).collect()
            }
        };
        loras.dedup();
        loras
    }

    /// What it holds from its start until its reply is sent, beside what all requests share.
    pub fn bytes(&self) -> f64 {
        match self {
            Self::Diffusion(task) => task.bytes(),
            Self::Text { bytes, .. } => *bytes,
        }
    }

    pub fn brief_size(&self) -> Option<usize> {
        match self {
            Self::Diffusion(_) => None,
            Self::Text { brief_size, .. } => *brief_size,
        }
    }

    /// Whether what it has made so far outlasts a retraction.
    pub fn resumes(&self) -> bool {
        matches!(self, Self::Text { prompts, .. } if prompts.iter().any(|task| task.resumes()))
    }

    pub fn start(
        &self,
        engine: impl Deref<Target = Engine> + 'a,
        report: Report<'a>,
        cancelled: &CancelFlag,
    ) -> Running<'a> {
        match self {
            Self::Diffusion(task) => Running::Diffusion(diffusion::Running::start(
                engine,
                task.clone(),
                report,
                cancelled.clone(),
            )),
            Self::Text { prompts, .. } => {
                Running::Text(ar::Call::start(&engine, prompts, cancelled))
            }
        }
    }
}

impl Running<'_> {
    pub fn result(&mut self) -> &mut Option<Result<Outcome>> {
        match self {
            Self::Diffusion(own) => &mut own.result,
            Self::Text(own) => &mut own.result,
        }
    }

    /// Whether it was stopped at a point that it cannot go on from, and has to start again.
    pub fn is_broken_off(&self) -> bool {
        matches!(self, Self::Diffusion(running) if running.is_broken_off)
    }

    /// As in SGLang, each prompt of a call for text counts as a request.
    pub fn unfinished(&self) -> usize {
        match self {
            Self::Diffusion(_) => 1,
            Self::Text(call) => call.unfinished(),
        }
    }
}

/// Runs one batch, and returns its size.
pub fn tick<'a, 'b: 'a>(
    engine: &Engine,
    requests: impl Iterator<Item = &'a mut Running<'b>>,
    evaluate: Evaluate,
) -> usize {
    let (mut pictures, mut texts) = (Vec::new(), Vec::new());
    for request in requests {
        match request {
            Running::Diffusion(own) => pictures.push(own),
            Running::Text(own) => texts.push(own),
        }
    }
    if texts.is_empty() {
        diffusion::tick(pictures, evaluate, &engine.interrupt)
    } else {
        ar::tick(engine, texts)
    }
}

/// Turns a panic into an error. What panicked is dropped, and shares no mutable state with the rest.
pub fn contained<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        Err(failed!("a fault in rollflow: {text}"))
    })
}
