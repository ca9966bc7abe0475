//! Rollout and replay, which go through one denoising loop.

mod batcher;
mod budget;
mod denoiser;
mod inputs;
mod job;
mod recipe;
mod recorder;
mod resolve;
mod task;
mod warnings;
mod wave;

use crate::pipelines::Selection;
use crate::rollout::Trajectory;
pub use batcher::{Evaluate, Running, contained, tick};
pub use denoiser::evaluate;
pub use recorder::INTERNALS;
pub use task::{Extras, Order, Outcome, Previews, Task};

/// The denoiser, and the rollout's text encoders unless their output is stored. Adapters may bind
/// to whatever the rollout used.
pub fn replay_selection(trajectory: &Trajectory, is_adapted: bool) -> Selection {
    let (header, mut names) = (&trajectory.header, vec!["transformer".to_owned()]);
    if is_adapted || header.request.needs_text_encoders(&trajectory.tensors) {
        names.extend_from_slice(&header.text_encoders);
    }
    names.extend(is_adapted.then(|| "vae".to_owned()));
    Selection::Named(names)
}
