//! Staging a bucket that a trainer shares through CUDA IPC, with no copy on the host.

use std::sync::Arc;

use rollflow_kernels::{Import, Imported, Kernels, SharedRange};

use super::staging::Assignment;
use super::{Catalog, Location, StagedWeights};
use crate::checkpoint::Tensors;
use crate::error::{Computed, Error, ErrorKind, Result};

/// The fraction of GPU memory that staging leaves free, since the trainer uses the GPU too.
const FREE_FRACTION: f64 = 0.25;

/// A wrong handle or range is the sender's mistake.
pub fn ipc_error(error: candle_core::Error) -> Error {
    Error::from_kernels(&error, ErrorKind::Invalid, "cuda_ipc: ")
}

fn import(Assignment { spec, source, .. }: &Assignment, range: &SharedRange) -> Option<Import> {
    let import = Import {
        offset: source.offset()?,
        stored: source.precision.dtype(),
        dtype: spec.precision.dtype(),
        shape: spec.shape.clone(),
    };
    let is_unsharded_on_gpu =
        spec.location == Location::Gpu && spec.is_local() && spec.partition.by_rank().len() == 1;
    (is_unsharded_on_gpu && import.is_aligned(range)).then_some(import)
}

fn has_memory(kernels: &Kernels, bytes: usize) -> Result<bool> {
    let memory = kernels.gpu_memory(0).computed()?;
    Ok(memory.is_some_and(|gpu| gpu.free as f64 >= bytes as f64 + FREE_FRACTION * gpu.total as f64))
}

impl Catalog {
    /// Like [`stage`](Self::stage), for `tensors` that lie in `range`. Returns `None` if they must
    /// be staged on the host: the GPU is too full, or they are offloaded, or other ranks need them.
    pub fn stage_on_gpu(
        &self,
        kernels: &Kernels,
        range: &SharedRange,
        tensors: &Tensors,
        targets: Option<&[String]>,
    ) -> Result<Option<StagedWeights>> {
        let matches = self.matches(tensors, targets)?;
        let parts = matches.parts.iter().chain(&matches.head);
        let sizes = parts.map(|part| Some(import(part, range)?.bytes()));
        let Some(bytes) = sizes.sum::<Option<usize>>() else { return Ok(None) };
        if !has_memory(kernels, bytes)? {
            kernels.release_spare_memory().computed()?;
            if !has_memory(kernels, bytes)? {
                return Ok(None);
            }
        }
        let read = |parts: &[Assignment]| {
            let imports: Vec<Import> =
                parts.iter().filter_map(|part| import(part, range)).collect();
            let mut staged = StagedWeights::default();
            let imported = kernels.import_shared(range, &imports).map_err(ipc_error)?;
            for (Assignment { index, spec, source }, imported) in parts.iter().zip(imported) {
                let value = match imported {
                    Imported::Finite(tensor) => spec.value_of(tensor)?,
                    Imported::NotFinite => return Err(source.not_finite()),
                    Imported::TooLarge => return Err(source.too_large_for(spec.precision.dtype())),
                };
                staged.values.insert(*index, Arc::new(value));
            }
            Ok(staged)
        };
        matches.read_with(read).map(Some)
    }
}
