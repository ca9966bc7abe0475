//! A diffusion request while it is being checked.

use super::Task;
use crate::pipelines::Pipeline;
use crate::request::array::Arrays;
use crate::request::fields::RequestFields;

/// Each check fills in its own defaults, which later checks can then read.
pub struct Draft<'a> {
    pub fields: RequestFields,
    pub tensors: &'a Arrays,
    pub pipeline: &'a Pipeline,
    pub task: Task,
}
