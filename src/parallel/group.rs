//! The ranks that divide one thing between them, and their collectives.

use candle_core::{Error, Result};
use rollflow_kernels::Kernels;
use rollflow_kernels::Tensor;

use super::{Axis, GroupRank, Mesh};

#[derive(Clone, Copy)]
pub struct Group<'a> {
    mesh: &'a Mesh,
    stride: usize,
    /// This rank's.
    pub rank: GroupRank,
}

impl<'a> Group<'a> {
    pub(super) fn new(mesh: &'a Mesh, axis: Axis) -> Self {
        let (stride, _) = mesh.topology.spacing(axis);
        Self { mesh, stride, rank: mesh.topology.group_rank(axis, mesh.rank) }
    }

    pub fn ranks(self) -> impl Iterator<Item = GroupRank> + Clone {
        (0..self.rank.size).map(move |index| GroupRank { index, ..self.rank })
    }

    fn exchange(
        self,
        parcels: impl Iterator<Item = (usize, &'a [Tensor])>,
    ) -> Result<Vec<Vec<Tensor>>> {
        let first = self.mesh.rank - self.rank.index * self.stride;
        let parcels: Vec<_> =
            parcels.map(|(index, own)| (first + index * self.stride, own)).collect();
        self.mesh.exchange(&parcels).map_err(Error::msg)
    }

    /// Gives each seat its list, and returns the one that each had for this seat.
    pub fn all_to_all(self, mut lists: Vec<Vec<Tensor>>) -> Result<Vec<Vec<Tensor>>> {
        let own = std::mem::take(&mut lists[self.rank.index]);
        let others = lists.iter().map(Vec::as_slice).enumerate();
        let mut all = self.exchange(others.filter(|(index, _)| *index != self.rank.index))?;
        all.insert(self.rank.index, own);
        Ok(all)
    }

    /// Every seat's matrix, joined along `axis`.
    pub fn all_gather(self, kernels: &Kernels, x: &Tensor, axis: usize) -> Result<Tensor> {
        kernels.concat(&self.all_to_all(vec![vec![x.clone()]; self.rank.size])?.concat(), axis)
    }

    /// Returns when that seat comes to [`receive`](Self::receive).
    pub fn send(self, index: usize, tensors: &[Tensor]) -> Result<()> {
        self.exchange([(index, tensors)].into_iter()).map(drop)
    }

    pub fn receive(self, index: usize) -> Result<Vec<Tensor>> {
        Ok(self.exchange([(index, &[][..])].into_iter())?.concat())
    }
}
