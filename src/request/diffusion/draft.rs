//! A diffusion request while it is being checked.

use crate::pipelines::Pipeline;
use crate::request::array::Arrays;
use crate::request::fields::RequestFields;

/// Which parts of the denoising loop a request runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Task {
    Rollout,
    /// Takes both ends of each step from the trajectory's tensors, and only scores the step.
    Replay,
    Encode,
    Decode,
}

/// Each check fills in its own defaults, which later checks can then read.
pub struct Draft<'a> {
    pub fields: RequestFields,
    pub tensors: &'a Arrays,
    pub pipeline: &'a Pipeline,
    pub task: Task,
}
