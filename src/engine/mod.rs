//! Decides what runs when. A server's request takes this path:
//!
//! 1. [`async_engine`] hands the checked request to the engine's thread.
//! 2. [`core`] plans its memory, and [`scheduler`] starts it when there is room.
//! 3. Each step draws one batch from all running requests, in [`diffusion`] or [`llm`], and gives it
//!    to the executor.
//!
//! [`offline`] runs one request on its caller's thread, and so leaves out 1 and the waiting in 2.
//! [`offline_queue`] does the same for a series of requests, several at a time.
//! [`control`] pauses the engine, and commits weights between requests.

mod active;
mod async_engine;
mod calibrate;
mod checksums;
mod control;
mod core;
mod diffusion;
pub(crate) mod llm;
mod offline;
mod offline_queue;
mod policy;
mod registry;
mod request;
mod scheduler;
mod state;

#[cfg(test)]
mod tests;

pub(crate) use active::RequestMemory;
pub(crate) use async_engine::{AsyncEngine, Capacity, IpcBucket};
pub(crate) use calibrate::{
    CALIBRATION_SAMPLES, GOOD_MEAN_PSNR, GOOD_PSNR, calibrate, take_settings,
};
pub(crate) use checksums::{component_checksums, parameter_checksum};
pub(crate) use control::{Change, InFlight, PauseMode};
pub(crate) use diffusion::{Hooks, Preview, Previews};
pub use offline::Engine;
pub(crate) use offline_queue::samples_per_batch;
pub(crate) use policy::{Activation, AdapterEdit};
pub(crate) use request::EngineRequest;
pub(crate) use state::EngineStatus;
