//! An engine of several processes. Rank 0 alone has the queue, the text encoders, the VAE and the
//! sampler. The others hold shares of the denoiser or decoder, and keep nothing of a request but
//! its pages: each round brings them all that they need.

mod children;
mod duty;
mod follower;
mod layout;
mod muster;

use std::sync::Arc;

use rollflow_kernels::Call;
use serde::{Deserialize, Serialize};

use super::Engine;
use super::work::contained;
use crate::error::Result;
use crate::parallel::{Axis, Group, Health, Mesh, Topology};
use children::Children;
pub use children::{Node, Phase, run_as_command};
pub use duty::Duty;
pub use follower::follow;
pub use layout::deal;

pub struct Crew {
    /// Its farewell ends the children, so it is dropped first.
    mesh: Arc<Mesh>,
    _children: Children,
}

/// What `/server_info` says of a rank.
#[derive(Clone, Serialize, Deserialize)]
pub struct Member {
    rank: usize,
    node: usize,
    pid: u32,
    device: String,
    weight_bytes: usize,
}

/// The ranks that a round needs.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Among {
    /// Rank 0's tensor group, which between them hold all that a light stage reads.
    FirstGroup,
    All,
}

impl Among {
    fn count(self, topology: Topology) -> usize {
        match self {
            Self::FirstGroup => topology.tp_size,
            Self::All => topology.world_size(),
        }
    }
}

/// Has the other ranks do `duty` with `calls`, while rank 0 does `work`.
pub fn lead<T>(
    mesh: &Mesh,
    among: Among,
    duty: Duty,
    calls: &[Call],
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let ranks = among.count(mesh.topology);
    mesh.round(ranks, || contained(|| duty.give(mesh, among, calls).and_then(|()| work())))
}

impl Engine {
    pub(super) fn mesh(&self) -> Option<&Arc<Mesh>> {
        self.crew.as_ref().map(|crew| &crew.mesh)
    }

    pub(super) fn topology(&self) -> Topology {
        self.mesh().map_or(Topology::SINGLE, |mesh| mesh.topology)
    }

    pub(super) fn group(&self, axis: Axis) -> Option<Group<'_>> {
        self.mesh()?.group(axis)
    }

    pub(super) fn health(&self) -> Health {
        self.mesh().map(|mesh| mesh.health().clone()).unwrap_or_default()
    }

    /// A graph cannot hold an exchange, in which the hosts take part.
    pub(super) fn uses_graphs(&self) -> bool {
        self.cuda_graphs && !self.topology().shards_forward()
    }

    /// [`lead`], or only `work` if that needs no other rank.
    pub(super) fn together<T>(
        &self,
        among: Among,
        duty: impl FnOnce() -> Duty,
        calls: &[Call],
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        match self.mesh().filter(|mesh| among.count(mesh.topology) > 1) {
            Some(mesh) => lead(mesh, among, duty(), calls, work),
            None => work(),
        }
    }
}
