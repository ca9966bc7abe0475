//! The tests that use rollflow as its users do. They are one program, so that it is linked once.

mod checkpoints;
mod commands;
mod demo;
mod hub;
mod promises;
mod reference;
mod requests;
mod support;
mod trajectories;
mod twin;
