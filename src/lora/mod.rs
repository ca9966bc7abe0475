//! Loading LoRA adapters from trainers, files and the hub: their keys, scales and formats.

mod dense;
mod embeddings;
mod files;
mod keys;
mod loader;
mod peft;
mod unbound;

pub use embeddings::BaseModel;
pub use files::{AdapterSpec, describe, is_adapter};
pub use keys::{Alias, KeyMap, Part};
pub use loader::{AdapterLimits, AdapterLoader, TargetExpert};
