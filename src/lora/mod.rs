//! Loading adapters from trainers, files and the hub: their keys, scales and formats.

mod base;
mod dense;
mod dora;
mod embeddings;
mod files;
mod keys;
mod layer;
mod loader;
mod lycoris;
mod peft;
mod unbound;

pub use base::BaseModel;
pub use files::{AdapterSpec, describe, is_adapter};
pub use keys::KeyMap;
pub use loader::{AdapterLimits, AdapterLoader, TargetExpert};
