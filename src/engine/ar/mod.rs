//! The language-model engine: generating tokens and scoring them, which are one loop.

mod batch;
mod forward;
mod resolve;
mod running;
mod sequence;
mod settings;
mod stages;
mod task;
mod transcript;

pub use batch::tick;
pub use resolve::{USUAL_NEW_TOKENS, resolve};
pub use running::Running;
pub use settings::Settings;
pub use stages::Stage;
pub use task::{Reports, Task, Writing};
pub use transcript::{Sample, Transcript};
