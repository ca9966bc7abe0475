//! The prompts that one caller sent together. They take one place in the queue, and one share of a batch.

use std::rc::Rc;

use super::running::Running;
use super::task::Task;
use crate::engine::{Engine, Outcome};
use crate::error::Result;
use crate::interrupt::CancelFlag;

/// A call within both of these is over in a few batches, so it need not wait its turn.
const BRIEF_NEW_TOKENS: usize = 8;
const BRIEF_PROMPT_TOKENS: usize = 1024;

pub struct Call<'a> {
    /// Those that have not ended.
    pub(super) prompts: Vec<Running<'a>>,
    pub(super) brief_size: Option<usize>,
    pub result: Option<Result<Outcome>>,
}

/// The tokens of a call that is brief, among which the smallest go first.
pub fn brief_size(tasks: &[Rc<Task>]) -> Option<usize> {
    let new_tokens =
        tasks.iter().map(|task| task.rows() * task.fields.max_new_tokens.unwrap_or(0).max(1));
    let new_tokens: usize = new_tokens.sum();
    let prompts = tasks.iter().flat_map(|task| task.fields.input_ids.iter().flatten());
    let prompt_tokens: usize = prompts.map(Vec::len).sum();
    (new_tokens <= BRIEF_NEW_TOKENS && prompt_tokens <= BRIEF_PROMPT_TOKENS)
        .then_some(new_tokens + prompt_tokens)
}

impl<'a> Call<'a> {
    pub fn start(engine: &Engine, tasks: &[Rc<Task<'a>>], cancelled: &CancelFlag) -> Self {
        let prompts =
            tasks.iter().map(|task| Running::start(engine, task.clone(), cancelled.clone()));
        Self { prompts: prompts.collect(), brief_size: brief_size(tasks), result: None }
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
