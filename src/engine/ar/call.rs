//! The prompts that one caller sent together. They take one place in the queue, and one share of a batch.

use std::rc::Rc;

use super::running::Running;
use super::task::Task;
use crate::engine::{Engine, Outcome};
use crate::error::Result;
use crate::interrupt::Cancelled;

/// A call within both of these is over in a few batches, so it need not wait its turn.
const BRIEF_NEW_TOKENS: usize = 8;
const BRIEF_PROMPT_TOKENS: usize = 512;

pub struct Call<'a> {
    /// Those that have not ended.
    pub(super) prompts: Vec<Running<'a>>,
    pub(super) is_brief: bool,
    pub result: Option<Result<Outcome>>,
}

pub fn is_brief(tasks: &[Rc<Task>]) -> bool {
    let new_tokens =
        tasks.iter().map(|task| task.rows() * task.fields.max_new_tokens.unwrap_or(0).max(1));
    let prompts = tasks.iter().flat_map(|task| task.fields.input_ids.iter().flatten());
    new_tokens.sum::<usize>() <= BRIEF_NEW_TOKENS
        && prompts.map(Vec::len).sum::<usize>() <= BRIEF_PROMPT_TOKENS
}

impl<'a> Call<'a> {
    pub fn start(engine: &Engine, tasks: &[Rc<Task<'a>>], cancelled: &Cancelled) -> Self {
        let prompts =
            tasks.iter().map(|task| Running::start(engine, task.clone(), cancelled.clone()));
        Self { prompts: prompts.collect(), is_brief: is_brief(tasks), result: None }
    }

    pub fn unfinished(&self) -> usize {
        self.prompts.len()
    }

    /// Drops the prompts that have ended. It has its result once all have, or one has failed.
    pub(super) fn settle(&mut self) {
        self.prompts.iter_mut().for_each(Running::settle);
        let ended = self.prompts.extract_if(.., |prompt| prompt.result.is_some());
        let result = ended.filter_map(|prompt| prompt.result).reduce(Result::and);
        if matches!(result, Some(Err(_))) {
            self.prompts.clear();
        }
        if self.prompts.is_empty() && result.is_some() {
            self.result = result;
        }
    }
}
