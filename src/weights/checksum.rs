//! SGLang's two checksums and our fingerprint, which a trainer can compute from its own tensors.

use candle_core::DType;
use rollflow_kernels::{Kernels, Tensor};
use sha2::{Digest, Sha256};

use super::{Catalog, Component, Location, Slot, Weights};
use crate::error::{Computed, Result};
use crate::parallel::with_host_bytes;

impl Weights {
    /// This rank's shard of a parameter, if any: on the host, row-major and in its resident dtype.
    pub fn local_shard(&self, kernels: &Kernels, index: usize) -> Result<Option<Tensor>> {
        let slot = &self.slots[index];
        slot.spec.is_local().then(|| slot.spec.to_row_major(kernels, &*slot.peek()?)).transpose()
    }

    /// A parameter that lies on this rank's GPU just as a trainer would hold it.
    pub fn on_gpu(&self, index: usize) -> Result<Option<Tensor>> {
        let Slot { spec, value, .. } = &self.slots[index];
        let value = value.as_ref().filter(|_| spec.location == Location::Gpu && spec.is_local());
        let Some(value) = value else { return Ok(None) };
        let tensor = value.unpacked()?;
        let is_whole = tensor.elem_count() == spec.elements();
        let is_as_published =
            is_whole && tensor.is_contiguous() && tensor.dtype() == spec.precision.dtype();
        is_as_published.then(|| tensor.reshape(&spec.shape[..])).transpose().computed()
    }
}

fn hash(tensor: &Tensor, hasher: &mut Sha256) -> Result<()> {
    with_host_bytes(tensor, |bytes| {
        hasher.update(bytes);
        Ok(())
    })
}

impl Catalog {
    /// Hashes each tensor's name and bytes, sorted by name. `gather` returns a whole parameter.
    pub fn checksum(
        &self,
        component: Component,
        gather: impl Fn(usize) -> Result<Tensor>,
    ) -> Result<String> {
        let mut entries: Vec<_> = self.params_of(component).collect();
        entries.sort_by_key(|(_, entry)| &entry.name);
        let mut hasher = Sha256::new();
        for (index, entry) in entries {
            hasher.update(&entry.name);
            hash(&gather(index)?, &mut hasher)?;
        }
        Ok(format!("{:x}", hasher.finalize()))
    }
}

/// Both kinds are a SHA-256 that starts with the tensor's dtype and shape, as Python prints them.
#[derive(Clone, Copy, PartialEq)]
pub enum ChecksumKind {
    /// The tensor's bytes follow.
    Bytes,
    /// Sums of the tensor's 16-bit words follow, so that a GPU's tensor need not come to the host.
    Fingerprint,
}

pub fn tensor_checksum(kernels: &Kernels, tensor: &Tensor, kind: ChecksumKind) -> Result<String> {
    let dtype = match tensor.dtype() {
        DType::BF16 => "bfloat16",
        DType::F16 => "float16",
        _ => "float32",
    };
    let axes: Vec<String> = tensor.dims().iter().map(usize::to_string).collect();
    let comma = if axes.len() == 1 { "," } else { "" };
    let mut hasher = Sha256::new_with_prefix(format!("torch.{dtype}({}{comma})", axes.join(", ")));
    match kind {
        ChecksumKind::Bytes => hash(tensor, &mut hasher)?,
        ChecksumKind::Fingerprint => {
            let sums = kernels.word_sums(tensor).computed()?;
            sums.iter().for_each(|sum| hasher.update(sum.to_le_bytes()));
        }
    }
    Ok(format!("{:x}", hasher.finalize()))
}
