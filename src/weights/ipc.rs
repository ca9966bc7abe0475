//! Staging a bucket that a trainer shares through CUDA IPC, with no copy on the host.

use std::sync::Arc;

use rollflow_kernels::{Import, Imported, Kernels, SharedRange};

use super::staging::Assignment;
use super::value::download;
use super::{Catalog, Location, ParamSpec, StagedWeights, Value};
use crate::checkpoint::Tensors;
use crate::error::{Computed, Error, ErrorKind, Result};
use crate::memory;

/// A wrong handle or range is the sender's mistake.
pub fn ipc_error(error: candle_core::Error) -> Error {
    Error::from_kernels(&error, ErrorKind::Invalid, "cuda_ipc: ")
}

/// Whether this much of a GPU is free, or can be without dropping a graph.
pub(super) fn has_room(kernels: &Kernels, bytes: usize) -> Result<bool> {
    let fits = || -> Result<bool> {
        Ok(kernels.gpu_memory(0).computed()?.is_some_and(|gpu| gpu.free >= bytes as u64))
    };
    Ok(fits()? || kernels.release_spare_memory().computed().and_then(|()| fits())?)
}

/// A bucket in a trainer's memory, on rank 0's GPU.
#[derive(Clone, Copy)]
pub struct SharedBucket<'a> {
    pub kernels: &'a Kernels,
    pub range: &'a SharedRange,
}

/// Where a copy goes. Each has its own allocation, since rank 0's may become its weights, and must
/// not keep the others' memory alive.
#[derive(Clone, Copy, PartialEq)]
enum Destination {
    ThisGpu,
    OtherGpu,
    Host,
}

/// The rows of a parameter that `rank` holds, and no lower rank does.
struct ShardImport<'a> {
    part: &'a Assignment<'a>,
    rank: usize,
    spec: ParamSpec,
}

impl ShardImport<'_> {
    fn destination(&self) -> Destination {
        match (self.spec.location, self.rank) {
            (Location::Gpu, 0) => Destination::ThisGpu,
            (Location::Gpu, _) => Destination::OtherGpu,
            _ => Destination::Host,
        }
    }

    fn import(&self) -> Import {
        let Self { part: Assignment { source, .. }, spec, .. } = self;
        let shape = spec.local_shape();
        Import {
            pieces: source.byte_ranges(spec.start(), shape.iter().product()),
            stored: source.precision.dtype(),
            dtype: spec.precision.dtype(),
            shape,
        }
    }

    fn value(&self, kernels: &Kernels, imported: Imported) -> Result<Value> {
        let Self { part: Assignment { source, .. }, spec, .. } = self;
        spec.value_of(match imported {
            Imported::NotFinite => return Err(source.not_finite()),
            Imported::TooLarge => return Err(source.too_large_for(spec.precision.dtype())),
            Imported::Finite(tensor) if spec.location == Location::Gpu => tensor,
            Imported::Finite(tensor) => download(kernels, &tensor)?,
        })
    }
}

fn shard_imports<'a>(parts: &'a [Assignment]) -> impl Iterator<Item = ShardImport<'a>> {
    parts.iter().flat_map(|part| {
        part.spec.holders().map(move |rank| ShardImport {
            part,
            rank,
            spec: part.spec.for_rank(rank),
        })
    })
}

impl SharedBucket<'_> {
    /// Like [`StagedWeights::read`], on the GPU. Only offloaded weights then go on to the host.
    pub(super) fn read(self, parts: &[Assignment]) -> Result<StagedWeights> {
        let Self { kernels, range } = self;
        let mut staged = StagedWeights::default();
        parts.iter().for_each(|part| staged.insert(0, part.index, Arc::new(Value::Remote)));
        for destination in [Destination::ThisGpu, Destination::OtherGpu, Destination::Host] {
            let shards = shard_imports(parts).filter(|shard| shard.destination() == destination);
            let shards: Vec<_> = shards.collect();
            // The handle is checked even if nothing is read through it.
            if shards.is_empty() && destination != Destination::ThisGpu {
                continue;
            }
            let imports: Vec<_> = shards.iter().map(ShardImport::import).collect();
            let imported = kernels.import_shared(range, &imports).map_err(ipc_error)?;
            if destination == Destination::Host {
                let bytes: usize = imports.iter().map(Import::bytes).sum();
                memory::require(
                    bytes as f64,
                    "staging the update",
                    "send fewer offloaded weights",
                )?;
            }
            for (shard, imported) in shards.iter().zip(imported) {
                let value = Arc::new(shard.value(kernels, imported)?);
                let partition = &shard.spec.partition;
                let ranks = 0..partition.by_rank().len();
                for rank in ranks.filter(|&rank| partition.first_holder(rank) == shard.rank) {
                    staged.insert(rank, shard.part.index, value.clone());
                }
            }
        }
        Ok(staged)
    }
}

impl Catalog {
    /// Like [`stage`](Self::stage), for `tensors` that lie in `bucket`. Returns `None` if they would
    /// leave less than `reserve` bytes of the GPU free or need quantizing, and so must be staged on the host.
    pub fn stage_on_gpu(
        &self,
        bucket: SharedBucket,
        tensors: &Tensors,
        targets: Option<&[String]>,
        reserve: usize,
    ) -> Result<Option<StagedWeights>> {
        let matches = self.matches(tensors, targets)?;
        if matches.parts.iter().chain(&matches.head).any(|part| part.spec.quantization.is_some()) {
            return Ok(None);
        }
        let shards = shard_imports(&matches.parts).chain(shard_imports(&matches.head));
        let bytes: usize = shards.map(|shard| shard.spec.bytes()).sum();
        let fits = has_room(bucket.kernels, bytes + reserve)?;
        fits.then(|| matches.read_with(|parts| bucket.read(parts))).transpose()
    }
}
