//! The ranks of one engine: how they are laid out, how they meet, and how they exchange tensors.
//!
//! A rank is a process. Nothing here adds tensors up, so a layout cannot change a sum.

mod frame;
mod group;
mod handshake;
mod links;
mod mesh;
mod rendezvous;
mod topology;

pub use frame::{Failure, with_host_bytes};
pub use group::Group;
pub use handshake::Key;
pub use links::Health;
pub use mesh::Mesh;
pub use rendezvous::{Meeting, Terms};
pub use topology::{Axis, Seat, Topology};

#[cfg(test)]
mod tests;
