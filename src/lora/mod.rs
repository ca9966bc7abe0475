//! Adapters as trainers and model hubs write them: their keys, their scales and their files.

mod binding;
mod dense;
mod embeddings;
mod files;
mod keys;
mod peft;
mod unbound;

pub use binding::{Binder, Experts, Rules};
pub use embeddings::BaseModel;
pub use files::{Spec, describe, is_adapter};
pub use keys::{Dialects, Original, Part};
