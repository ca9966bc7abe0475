//! Generating tokens and scoring them. Prefill, decoding and scoring are one loop over sequences:
//! each batch (`batching.rs`) takes the next token of some and a chunk of others, as the token
//! scheduler (`token_scheduler.rs`) allows.

mod batching;
mod memory;
mod output;
mod request;
mod sampler;
mod sequence;
mod sequence_group;
mod token_scheduler;

pub use batching::{MAX_SHORT_REQUESTS, RunningText, run_batch};
pub use memory::{JsonFootprint, running_bytes};
pub use output::{CompletionOutput, SharedOutput};
pub use request::{TextRequest, short_size};
