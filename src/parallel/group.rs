//! A process group: the ranks along one axis of the topology, and their collectives.

use candle_core::{Error, Result};
use rollflow_kernels::{Kernels, Tensor};

use super::{Axis, GroupRank, Mesh};

#[derive(Clone, Copy)]
pub struct Group<'a> {
    mesh: &'a Mesh,
    stride: usize,
    pub rank: GroupRank,
}

impl<'a> Group<'a> {
    pub(super) fn new(mesh: &'a Mesh, axis: Axis) -> Self {
        let (stride, _) = mesh.topology.stride_and_size(axis);
        Self { mesh, stride, rank: mesh.topology.group_rank(axis, mesh.rank) }
    }

    pub fn ranks(self) -> impl Iterator<Item = GroupRank> + Clone {
        (0..self.rank.size).map(move |index| GroupRank { index, ..self.rank })
    }

    /// The rank in the mesh of the group's rank `index`.
    fn global_rank(self, index: usize) -> usize {
        self.mesh.rank - self.rank.index * self.stride + index * self.stride
    }

    /// Sends `lists[i]` to rank `i` of the group, and returns what each rank sent to this one.
    pub fn all_to_all(self, mut lists: Vec<Vec<Tensor>>) -> Result<Vec<Vec<Tensor>>> {
        let local = std::mem::take(&mut lists[self.rank.index]);
        let others = lists.iter().map(Vec::as_slice).enumerate();
        let others = others.filter(|(index, _)| *index != self.rank.index);
        let outgoing: Vec<_> =
            others.map(|(index, list)| (self.global_rank(index), list)).collect();
        let mut received = self.mesh.exchange(&outgoing).map_err(Error::msg)?;
        received.insert(self.rank.index, local);
        Ok(received)
    }

    /// Every rank's `x`, concatenated along `axis`.
    pub fn all_gather(self, kernels: &Kernels, x: &Tensor, axis: usize) -> Result<Tensor> {
        kernels.concat(&self.all_to_all(vec![vec![x.clone()]; self.rank.size])?.concat(), axis)
    }

    /// Blocks until rank `index` calls [`receive`](Self::receive).
    pub fn send(self, index: usize, tensors: &[Tensor]) -> Result<()> {
        self.mesh.exchange(&[(self.global_rank(index), tensors)]).map(drop).map_err(Error::msg)
    }

    pub fn receive(self, index: usize) -> Result<Vec<Tensor>> {
        Ok(self.mesh.exchange(&[(self.global_rank(index), &[])]).map_err(Error::msg)?.concat())
    }
}
