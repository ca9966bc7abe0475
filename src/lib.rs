//! An exact, fast rollout engine for diffusion and language models.
//!
//! A sample depends only on its own inputs, never on its batch or the thread count, and a replay
//! gives the rollout's log-probabilities bit for bit.
//!
//! ```
//! use rollflow::{Engine, EngineOptions, Request};
//!
//! let engine = Engine::load(&EngineOptions::default())?;
//! let request = Request::from_json(
//!     r#"{"prompts": ["a red circle"], "samples_per_prompt": 2, "sde": {"rule": "flow"}}"#,
//! )?;
//! let trajectory = engine.rollout(&request)?;
//! assert_eq!(trajectory.tensor("pixels").unwrap().shape(), [2, 1, 64, 64, 3]);
//! assert_eq!(engine.replay(&trajectory)?.drift().max, 0.0);
//! # Ok::<(), rollflow::Error>(())
//! ```

// Imports point down this list, never up. `tests/suite/imports.rs` checks that.

#[doc(hidden)]
pub mod cli;

mod server;

mod check;

pub mod config;

mod engine;

mod executor;

mod runner;

mod request;

mod options;

mod pipelines;

mod structured_output;

mod cache;

mod samplers;

mod models;

mod lora;

mod layers;

mod weights;

mod parallel;

mod checkpoint;

mod media;

mod error;
mod files;
mod interrupt;
mod logging;
mod memory;
mod progress;
mod sync;

#[cfg(test)]
mod testing;

pub use engine::Engine;
pub use error::{Error, ErrorKind, Result};
pub use options::{
    AttentionBackend, Device, EngineOptions, KernelChoice, LoraScaling, Offload, SleepTo,
};
pub use request::{Array, Drift, ElementType, RawRequest as Request, Replay, Trajectory};
pub use rollflow_kernels::ComputeDtype;
pub use server::Server;
pub use weights::{Precision, Quantization};
