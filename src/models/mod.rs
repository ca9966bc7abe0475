//! The networks. They know nothing of files, devices or caches.

pub mod denoisers;
pub mod text;
pub mod vae;
