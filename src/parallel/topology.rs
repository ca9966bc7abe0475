//! The parallel sizes, and each rank's place in its process groups.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::error::{Result, require};

/// Each pair of ranks has a connection and two threads.
const MAX_RANKS: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Topology {
    pub tp_size: usize,
    /// Divides `tp_size`: each tensor-parallel group splits the MoE experts this many ways.
    pub ep_size: usize,
    pub sp_size: usize,
    pub pp_size: usize,
    /// 2 if the two branches of classifier-free guidance run on different ranks, and otherwise 1.
    pub cfg_size: usize,
    pub nnodes: usize,
}

/// What a process group shards. Adjacent ranks differ along `Tensor`, which communicates most.
#[derive(Clone, Copy)]
pub enum Axis {
    /// A layer's outputs, and attention's heads. The next two are its factors.
    Tensor,
    /// The outputs of each expert that these ranks share.
    ExpertTensor,
    Expert,
    /// A sample's tokens.
    Sequence,
    /// A language model's layers.
    Pipeline,
    /// A batch's samples, such as the two branches of guidance.
    Cfg,
}

/// A rank's place in a group.
#[derive(Clone, Copy)]
pub struct GroupRank {
    pub index: usize,
    pub size: usize,
}

impl GroupRank {
    /// This rank's part of `0..total`. If that does not divide evenly, the first rank gets more.
    pub fn shard(self, total: usize) -> Range<usize> {
        let edge = |index: usize| (total * index).div_ceil(self.size);
        edge(self.index)..edge(self.index + 1)
    }

    /// This rank's attention heads. With fewer heads than ranks, each head is replicated.
    pub fn heads(self, total: usize) -> Range<usize> {
        let first = total * self.index / self.size;
        first..first + (total / self.size).max(1)
    }
}

impl Topology {
    pub const SINGLE: Self =
        Self { tp_size: 1, ep_size: 1, sp_size: 1, pp_size: 1, cfg_size: 1, nnodes: 1 };

    /// Fills in the tensor size from whichever of `tp_size` and `num_gpus` is given.
    pub fn sized(self, tp_size: Option<usize>, num_gpus: Option<usize>) -> Result<Self> {
        let Self { ep_size, sp_size, pp_size, cfg_size, nnodes, .. } = self;
        let others = pp_size * sp_size * cfg_size;
        let product =
            format!("pp_size {pp_size} × sp_size {sp_size} × {cfg_size} for cfg_parallel");
        let tp_size = tp_size.or(num_gpus.map(|count| count / others)).unwrap_or(1);
        let ranks = num_gpus.unwrap_or(tp_size * others);
        require!(ranks.is_multiple_of(others), "num_gpus {ranks} does not divide by {product}");
        let agrees = ranks == tp_size * others;
        require!(agrees, "num_gpus {ranks} is not tp_size {tp_size} × {product}");
        require!(ranks <= MAX_RANKS, "num_gpus is {ranks}; an engine has at most {MAX_RANKS}");
        require!(
            tp_size.is_multiple_of(ep_size),
            "ep_size {ep_size} does not divide tp_size {tp_size}, whose ranks hold the experts"
        );
        require!(ranks.is_multiple_of(nnodes), "nnodes {nnodes} does not divide num_gpus {ranks}");
        Ok(Self { tp_size, ..self })
    }

    pub fn world_size(self) -> usize {
        self.tp_size * self.sp_size * self.pp_size * self.cfg_size
    }

    /// Whether ranks exchange tensors in the middle of a forward pass.
    pub fn shards_forward(self) -> bool {
        self.world_size() > self.cfg_size
    }

    pub fn ranks_per_node(self) -> usize {
        self.world_size() / self.nnodes
    }

    pub fn node_of(self, rank: usize) -> usize {
        rank / self.ranks_per_node()
    }

    pub fn ranks_on_node(self, node: usize) -> Range<usize> {
        GroupRank { index: node, size: self.nnodes }.shard(self.world_size())
    }

    /// The distance between a group's ranks, and their number.
    pub(super) fn stride_and_size(self, axis: Axis) -> (usize, usize) {
        let within = self.tp_size / self.ep_size;
        match axis {
            Axis::Tensor => (1, self.tp_size),
            Axis::ExpertTensor => (1, within),
            Axis::Expert => (within, self.ep_size),
            Axis::Sequence => (self.tp_size, self.sp_size),
            Axis::Pipeline => (self.tp_size * self.sp_size, self.pp_size),
            Axis::Cfg => (self.tp_size * self.sp_size * self.pp_size, self.cfg_size),
        }
    }

    pub fn group_rank(self, axis: Axis, rank: usize) -> GroupRank {
        let (stride, size) = self.stride_and_size(axis);
        GroupRank { index: rank / stride % size, size }
    }

    /// The sizes under the names of their options.
    pub fn options(self) -> [(&'static str, serde_json::Value); 7] {
        [
            ("tp_size", self.tp_size.into()),
            ("pp_size", self.pp_size.into()),
            ("ep_size", self.ep_size.into()),
            ("sp_size", self.sp_size.into()),
            ("cfg_parallel", (self.cfg_size > 1).into()),
            ("nnodes", self.nnodes.into()),
            ("num_gpus", self.world_size().into()),
        ]
    }

    /// A rank as errors name it.
    pub fn rank_name(self, rank: usize) -> String {
        match self.nnodes {
            1 => format!("rank {rank}"),
            _ => format!("rank {rank} (node {})", self.node_of(rank)),
        }
    }
}
