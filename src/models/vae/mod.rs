//! Autoencoders between latents and pixels.

pub mod kl;
