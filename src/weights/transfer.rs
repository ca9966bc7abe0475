//! Sending weights between ranks. Rank 0 reads and checks a whole update, and sends each other
//! rank its shard, packed as it will lie in memory.

use std::collections::BTreeMap;
use std::sync::Arc;

use rollflow_kernels::{Kernels, Tensor};
use serde::Serialize;

use super::{Catalog, ParamSpec, StagedWeights, Value, Weights};
use crate::error::{Computed, Result, failed};
use crate::memory;
use crate::parallel::{Mesh, with_host_bytes};

/// A rank that weights are sent to.
#[derive(Clone, Copy)]
pub struct Peer<'a> {
    pub rank: usize,
    pub mesh: &'a Mesh,
    pub kernels: &'a Kernels,
}

impl StagedWeights {
    /// `key` translates a handle into what the other rank calls that parameter.
    pub(super) fn send_keyed<K: Serialize>(
        &self,
        to: Peer,
        key: impl Fn(usize) -> K,
    ) -> Result<()> {
        let Peer { rank: peer, mesh, kernels } = to;
        let nothing = Self::default();
        let Self { values, tied_head, .. } = self.by_peer.get(&peer).unwrap_or(&nothing);
        let keys: Vec<K> = values.keys().map(|&index| key(index)).collect();
        mesh.send_json(peer, &(keys, tied_head.as_ref().map(|(index, _)| key(*index))))?;
        let mut values = values.values().chain(tied_head.iter().map(|(_, head)| head));
        values.try_for_each(|value| value.with_bytes(kernels, |bytes| mesh.send_bytes(peer, bytes)))
    }

    pub(super) fn receive_keyed<'a, K: serde::de::DeserializeOwned>(
        mesh: &Mesh,
        find: impl Fn(K) -> Result<(usize, &'a ParamSpec)>,
    ) -> Result<Self> {
        let (keys, tied_head): (Vec<K>, Option<K>) = mesh.receive_json(0)?;
        let params = keys.into_iter().map(&find).collect::<Result<Vec<_>>>()?;
        let bytes: usize = params.iter().map(|(_, spec)| spec.bytes()).sum();
        memory::require(bytes as f64, "staging the update", "put the engine to sleep first")?;
        let receive = |(index, spec): (usize, &ParamSpec)| {
            let bytes = mesh.receive_bytes(0)?;
            let value = spec.restore(|buffer| {
                if buffer.len() != bytes.len() {
                    return Err(failed!("a weight has another size on rank 0"));
                }
                buffer.copy_from_slice(&bytes);
                Ok(())
            });
            Ok((index, Arc::new(value?)))
        };
        let values: BTreeMap<usize, Arc<Value>> =
            params.into_iter().map(receive).collect::<Result<_>>()?;
        let tied_head = tied_head.map(|key| receive(find(key)?)).transpose()?;
        Ok(Self { values, tied_head, ..Self::default() })
    }

    pub fn send_to(&self, peer: Peer, catalog: &Catalog) -> Result<()> {
        self.send_keyed(peer, |index| catalog.entries[index].full_name())
    }

    pub fn receive(mesh: &Mesh, catalog: &Catalog) -> Result<Self> {
        Self::receive_keyed(mesh, |name: String| {
            catalog.index_of(&name).map(|index| (index, &catalog.entries[index].spec))
        })
    }
}

impl Weights {
    /// Sends rank 0 this rank's shard of a parameter.
    pub fn send_shard(&self, mesh: &Mesh, kernels: &Kernels, index: usize) -> Result<()> {
        mesh.exchange(&[(0, self.local_shard(kernels, index)?.as_slice())]).map(drop)
    }

    /// Gathers a parameter from the other ranks' [`send_shard`](Self::send_shard). Ranks that hold
    /// the same rows must agree, so that one checksum covers all of them.
    pub fn gather(&self, mesh: &Mesh, kernels: &Kernels, index: usize) -> Result<Tensor> {
        let rows = self.slots[index].spec.partition.by_rank();
        let asked: Vec<_> = mesh.peers(rows.len()).map(|peer| (peer, &[][..])).collect();
        let shards = [self.local_shard(kernels, index)?].into_iter();
        let shards =
            shards.chain(mesh.exchange(&asked)?.into_iter().map(|mut tensors| tensors.pop()));
        let mut parts = BTreeMap::new();
        for (rank, shard) in shards.enumerate().filter_map(|(rank, shard)| Some((rank, shard?))) {
            let (first, known) = parts.entry(rows[rank].start).or_insert((rank, shard.clone()));
            if !with_host_bytes(known, |known| with_host_bytes(&shard, |copy| Ok(copy == known)))? {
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
