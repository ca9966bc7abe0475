//! The tests that use rollflow as its users do. They are one program, so that it is linked once.

mod checkpoints;
mod commands;
mod compute_dtype;
mod config;
mod demo;
mod editing;
mod families;
mod folders;
mod hub;
mod imports;
mod language;
mod lifecycle;
mod messages;
mod outputs;
mod promises;
mod reference;
mod requests;
mod support;
mod sweep;
mod teacache;
mod trajectories;
mod trajectory_cases;
mod twin;

/// These hold the CPU's figures, whatever the machine has. A GPU's tests are in `tests/cuda`.
#[ctor::ctor(unsafe)]
fn hide_gpus() {
    // SAFETY: it runs before `main`, so there is no other thread.
    unsafe { std::env::set_var("CUDA_VISIBLE_DEVICES", "") };
}
