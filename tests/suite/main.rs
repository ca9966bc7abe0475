//! The tests that use rollflow as its users do. They are one program, so that it is linked once.

// They hold the CPU's figures, and a CUDA build would take the GPU. Its tests are in `tests/cuda`.
#![cfg(not(feature = "cuda"))]

mod checkpoints;
mod commands;
mod config;
mod demo;
mod families;
mod hub;
mod language;
mod lifecycle;
mod messages;
mod promises;
mod reference;
mod requests;
mod support;
mod teacache;
mod trajectories;
mod twin;
