//! Generation, rollout and replay, which are one denoising loop.
//!
//! Each request runs its own loop (`denoise_loop.rs`), which stops whenever it needs the denoiser.
//! The batcher (`batcher.rs`) draws one batch from all the loops that are waiting.

mod batcher;
mod denoise_loop;
mod encoder_cache;
mod forward_queue;
mod inputs;
mod memory;
mod micro_batch;
mod recorder;
mod teacache;

pub use batcher::{Forward, RunningDiffusion, forward, run_batch};
pub use denoise_loop::{Hooks, Job, Preview, Previews};
pub use encoder_cache::EncoderCache;
pub use memory::{MemoryEstimate, MemoryPlan};
