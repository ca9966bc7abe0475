//! An engine's sizes, and each rank's place among the others.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::error::{Result, require};

/// Each pair of ranks has a connection and two threads.
const MOST_RANKS: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Topology {
    pub tensor: usize,
    /// Each tensor group holds a mixture's experts in this many runs.
    pub experts: usize,
    pub sequence: usize,
    pub stages: usize,
    /// 2 if the branches of guidance run side by side.
    pub guidance: usize,
    pub nodes: usize,
}

/// What a group of ranks divides. Neighbouring ranks differ along the first, which talks most.
#[derive(Clone, Copy)]
pub enum Axis {
    /// A layer's outputs, and attention's heads. The next two are its factors.
    Tensor,
    /// The outputs of the same experts.
    WithinExperts,
    Experts,
    /// A sample's tokens.
    Sequence,
    /// A language model's layers.
    Stage,
    /// A batch's evaluations.
    Guidance,
}

/// A rank's place in a group.
#[derive(Clone, Copy)]
pub struct Seat {
    pub index: usize,
    pub size: usize,
}

impl Seat {
    /// Its run of `total` things. If they do not divide evenly, the first rank has a longer one.
    pub fn share(self, total: usize) -> Range<usize> {
        let edge = |index: usize| (total * index).div_ceil(self.size);
        edge(self.index)..edge(self.index + 1)
    }

    /// Its run of `total` heads, of which it has a copy of one if they are fewer than the ranks.
    pub fn heads(self, total: usize) -> Range<usize> {
        let first = total * self.index / self.size;
        first..first + (total / self.size).max(1)
    }
}

impl Topology {
    pub const ALONE: Self =
        Self { tensor: 1, experts: 1, sequence: 1, stages: 1, guidance: 1, nodes: 1 };

    /// Fills in the tensor size from whichever of `tp_size` and `num_gpus` is given.
    pub fn sized(self, tp_size: Option<usize>, num_gpus: Option<usize>) -> Result<Self> {
        let Self { experts, sequence, stages, guidance, nodes, .. } = self;
        let others = stages * sequence * guidance;
        let product =
            format!("pp_size {stages} × sp_size {sequence} × {guidance} for cfg_parallel");
        let tensor = tp_size.or(num_gpus.map(|all| all / others)).unwrap_or(1);
        let ranks = num_gpus.unwrap_or(tensor * others);
        require!(ranks.is_multiple_of(others), "num_gpus {ranks} does not divide by {product}");
        require!(ranks == tensor * others, "num_gpus {ranks} is not tp_size {tensor} × {product}");
        require!(ranks <= MOST_RANKS, "num_gpus is {ranks}; an engine has at most {MOST_RANKS}");
        require!(
            tensor.is_multiple_of(experts),
            "ep_size {experts} does not divide tp_size {tensor}, whose ranks hold the experts"
        );
        require!(ranks.is_multiple_of(nodes), "nnodes {nodes} does not divide num_gpus {ranks}");
        Ok(Self { tensor, ..self })
    }

    pub fn ranks(self) -> usize {
        self.tensor * self.sequence * self.stages * self.guidance
    }

    /// Whether ranks exchange tensors in the middle of a forward pass.
    pub fn divides_passes(self) -> bool {
        self.ranks() > self.guidance
    }

    pub fn per_node(self) -> usize {
        self.ranks() / self.nodes
    }

    pub fn node_of(self, rank: usize) -> usize {
        rank / self.per_node()
    }

    pub fn on_node(self, node: usize) -> Range<usize> {
        Seat { index: node, size: self.nodes }.share(self.ranks())
    }

    /// The distance between a group's ranks, and their number.
    pub(super) fn spacing(self, axis: Axis) -> (usize, usize) {
        let within = self.tensor / self.experts;
        match axis {
            Axis::Tensor => (1, self.tensor),
            Axis::WithinExperts => (1, within),
            Axis::Experts => (within, self.experts),
            Axis::Sequence => (self.tensor, self.sequence),
            Axis::Stage => (self.tensor * self.sequence, self.stages),
            Axis::Guidance => (self.tensor * self.sequence * self.stages, self.guidance),
        }
    }

    pub fn seat(self, axis: Axis, rank: usize) -> Seat {
        let (stride, size) = self.spacing(axis);
        Seat { index: rank / stride % size, size }
    }

    /// Its sizes under the names of their options.
    pub fn options(self) -> [(&'static str, serde_json::Value); 7] {
        [
            ("tp_size", self.tensor.into()),
            ("pp_size", self.stages.into()),
            ("ep_size", self.experts.into()),
            ("sp_size", self.sequence.into()),
            ("cfg_parallel", (self.guidance > 1).into()),
            ("nnodes", self.nodes.into()),
            ("num_gpus", self.ranks().into()),
        ]
    }

    /// How errors call a rank.
    pub fn name(self, rank: usize) -> String {
        match self.nodes {
            1 => format!("rank {rank}"),
            _ => format!("rank {rank} (node {})", self.node_of(rank)),
        }
    }
}
