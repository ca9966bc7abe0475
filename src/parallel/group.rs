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

    fn exchange(
        self,
        outgoing: impl Iterator<Item = (usize, &'a [Tensor])>,
    ) -> Result<Vec<Vec<Tensor>>> {
        let first = self.mesh.rank - self.rank.index * self.stride;
        let outgoing: Vec<_> =
            outgoing.map(|(index, tensors)| (first + index * self.stride, tensors)).collect();
        self.mesh.exchange(&outgoing).map_err(Error::msg)
    }

    /// Sends `lists[i]` to rank `i` of the group, and returns what each rank sent to this one.
    pub fn all_to_all(self, mut lists: Vec<Vec<Tensor>>) -> Result<Vec<Vec<Tensor>>> {
        let local = std::mem::take(&mut lists[self.rank.index]);
        let others = lists.iter().map(Vec::as_slice).enumerate();
        let mut received = self.exchange(others.filter(|(index, _)| *index != self.rank.index))?;
        received.insert(self.rank.index, local);
        Ok(received)
    }

    /// Every rank's `x`, concatenated along `axis`.
    pub fn all_gather(self, kernels: &Kernels, x: &Tensor, axis: usize) -> Result<Tensor> {
        kernels.concat(&self.all_to_all(vec![vec![x.clone()]; self.rank.size])?.concat(), axis)
    }

    /// Blocks until rank `index` calls [`receive`](Self::receive).
    pub fn send(self, index: usize, tensors: &[Tensor]) -> Result<()> {
        self.exchange([(index, tensors)].into_iter()).map(drop)
    }

    pub fn receive(self, index: usize) -> Result<Vec<Tensor>> {
        Ok(self.exchange([(index, &[][..])].into_iter())?.concat())
    }
}
