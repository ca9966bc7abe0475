//! The language-model engine: generating tokens and scoring them, which are one loop.

mod batch;
mod call;
mod footprint;
mod forward;
mod planner;
mod resolve;
mod running;
mod sequence;
mod settings;
mod stages;
mod task;
mod transcript;

pub use batch::tick;
pub use call::{Call, brief_size};
pub use footprint::JsonFootprint;
pub use planner::BRIEF_CALLS;
pub use resolve::{DEFAULT_LENGTH, TextBytes, render, resolve};
pub use settings::Settings;
pub use stages::Stage;
pub use task::{Reports, Task, Writing};
pub use transcript::{Sample, Transcript};
