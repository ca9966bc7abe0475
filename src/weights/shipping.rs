//! Weights between ranks. Rank 0 reads and checks a whole update, and sends each other rank its
//! share, packed as it will lie in memory.

use std::collections::BTreeMap;
use std::sync::Arc;

use rollflow_kernels::Kernels;
use rollflow_kernels::Tensor;

use super::{Catalog, ParamSpec, StagedWeights, Value, Weights};
use crate::error::{Computed, Result, failed};
use crate::memory;
use crate::parallel::{Mesh, with_host_bytes};

impl StagedWeights {
    /// `key` says what the other ranks know a handle as.
    pub(super) fn ship_as<K: serde::Serialize>(
        &self,
        mesh: &Mesh,
        kernels: &Kernels,
        peer: usize,
        key: impl Fn(usize) -> K,
    ) -> Result<()> {
        let nothing = Self::default();
        let Self { values, tied_head, .. } = self.others.get(&peer).unwrap_or(&nothing);
        let keys: Vec<K> = values.keys().map(|&at| key(at)).collect();
        mesh.send_json(peer, &(keys, tied_head.as_ref().map(|(at, _)| key(*at))))?;
        let mut values = values.values().chain(tied_head.iter().map(|(_, head)| head));
        values.try_for_each(|value| value.with_bytes(kernels, |own| mesh.send_bytes(peer, own)))
    }

    pub(super) fn receive_as<'a, K: serde::de::DeserializeOwned>(
        mesh: &Mesh,
        find: impl Fn(K) -> Result<(usize, &'a ParamSpec)>,
    ) -> Result<Self> {
        let (keys, tied_head): (Vec<K>, Option<K>) = mesh.receive_json(0)?;
        let places = keys.into_iter().map(&find).collect::<Result<Vec<_>>>()?;
        let bytes: usize = places.iter().map(|(_, spec)| spec.bytes()).sum();
        memory::require(bytes as f64, "staging the update", "put the engine to sleep first")?;
        let receive = |(at, spec): (usize, &ParamSpec)| {
            let bytes = mesh.receive_bytes(0)?;
            let value = spec.restore(|own| {
                if own.len() != bytes.len() {
                    return Err(failed!("a weight has another size on rank 0"));
                }
                own.copy_from_slice(&bytes);
                Ok(())
            });
            Ok((at, Arc::new(value?)))
        };
        let values: BTreeMap<usize, Arc<Value>> =
            places.into_iter().map(receive).collect::<Result<_>>()?;
        let tied_head = tied_head.map(|key| receive(find(key)?)).transpose()?;
        Ok(Self { values, tied_head, ..Self::default() })
    }

    pub fn send_to(
        &self,
        mesh: &Mesh,
        kernels: &Kernels,
        catalog: &Catalog,
        peer: usize,
    ) -> Result<()> {
        self.ship_as(mesh, kernels, peer, |at| catalog.entries[at].full_name())
    }

    pub fn receive(mesh: &Mesh, catalog: &Catalog) -> Result<Self> {
        Self::receive_as(mesh, |name: String| {
            catalog.index_of(&name).map(|at| (at, &catalog.entries[at].spec))
        })
    }
}

impl Weights {
    /// Gives rank 0 this rank's share of a parameter.
    pub fn send_shard(&self, mesh: &Mesh, kernels: &Kernels, at: usize) -> Result<()> {
        mesh.exchange(&[(0, self.local_shard(kernels, at)?.as_slice())]).map(drop)
    }

    /// Puts a parameter together from what the others [`publish`](Self::publish). Ranks that hold
    /// the same rows must agree, so a checksum speaks for all of them.
    pub fn gather(&self, mesh: &Mesh, kernels: &Kernels, at: usize) -> Result<Tensor> {
        let rows = self.slots[at].spec.partition.by_rank();
        let asked: Vec<_> = mesh.peers(rows.len()).map(|peer| (peer, &[][..])).collect();
        let partition = [self.local_shard(kernels, at)?].into_iter();
        let partition =
            partition.chain(mesh.exchange(&asked)?.into_iter().map(|mut own| own.pop()));
        let mut parts = BTreeMap::new();
        for (rank, share) in partition.enumerate().filter_map(|(rank, own)| Some((rank, own?))) {
            let (first, known) = parts.entry(rows[rank].start).or_insert((rank, share.clone()));
            if !with_host_bytes(known, |known| with_host_bytes(&share, |own| Ok(own == known)))? {
                return Err(failed!("ranks {first} and {rank} hold different copies of a weight"));
            }
        }
        Tensor::cat(&parts.values().map(|(_, part)| part).collect::<Vec<_>>(), 0).computed()
    }

    /// What this rank holds when it is awake.
    pub fn bytes(&self) -> usize {
        self.slots.iter().map(|slot| slot.spec.bytes()).sum()
    }
}
