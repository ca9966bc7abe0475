//! The result of a rollout, its file format, and the result of scoring it again.

mod file;
mod gather;
mod pixels;
mod replay;
mod tokens;
mod validate;

pub use file::Trajectory;
pub use pixels::{Pixels, to_image};
pub use replay::{Drift, Replay, ReplayOptions};
pub use tokens::{ScoredToken, token_tensors};
