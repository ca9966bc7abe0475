//! Rollout and replay, which go through one denoising loop.

mod batcher;
mod budget;
mod denoiser;
mod inputs;
mod job;
mod recipe;
mod recorder;
mod resolve;
mod skipping;
mod stages;
mod task;
mod tensors;
mod warnings;
mod wave;

use crate::pipelines::Selection;
use crate::rollout::Trajectory;
use crate::rollout::request::has_raw_picture;
pub use batcher::{Evaluate, Running, tick};
pub use budget::ReplyCost;
pub use denoiser::evaluate;
pub use recorder::INTERNALS;
pub use stages::Stage;
pub use task::{Asides, Extras, Preview, Previews, Task, resolved, within_budget};

/// The denoisers, and the rollout's encoders unless their output is stored. Adapters may bind
/// to whatever the rollout used.
pub fn replay_selection(trajectory: &Trajectory, is_adapted: bool) -> Selection {
    let (header, mut names) = (&trajectory.header, Vec::new());
    if is_adapted || header.request.needs_text_encoders(&trajectory.tensors) {
        names.extend_from_slice(&header.text_encoders);
    }
    names.extend((is_adapted || has_raw_picture(&trajectory.tensors)).then(|| "vae".to_owned()));
    Selection::DenoisersAnd(names)
}
