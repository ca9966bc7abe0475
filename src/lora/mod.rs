//! Adapters as trainers and model hubs write them: their keys, their scales and their files.

mod dense;
mod embeddings;
mod files;
mod keys;
mod loader;
mod peft;
mod unbound;

pub use embeddings::BaseModel;
pub use files::{AdapterSpec, describe, is_adapter};
pub use keys::{KeyMap, Original, Part};
pub use loader::{AdapterLimits, AdapterLoader, TargetExpert};
