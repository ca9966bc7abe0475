//! SGLang's two checksums and our fingerprint, which a trainer can compute from its own tensors.

use candle_core::DType;
use rollflow_kernels::Kernels;
use rollflow_kernels::Tensor;
use sha2::{Digest, Sha256};

use super::{Catalog, Component, Location, Slot, Weights};
use crate::error::{Computed, Result};
use crate::parallel::with_host_bytes;

impl Weights {
    /// This rank's share of a parameter, if any: on the host, row-major and in its resident type.
    pub fn local_shard(&self, kernels: &Kernels, at: usize) -> Result<Option<Tensor>> {
        let slot = &self.slots[at];
        slot.spec.is_held().then(|| slot.spec.published(kernels, &*slot.peek()?)).transpose()
    }

    /// A parameter that lies on this rank's GPU just as a trainer would hold it.
    pub fn on_gpu(&self, at: usize) -> Result<Option<Tensor>> {
        let Slot { spec, value, .. } = &self.slots[at];
        let value = value.as_ref().filter(|_| spec.place == Location::Gpu && spec.is_held());
        let Some(x) = value.map(|value| value.unpacked()).transpose()? else { return Ok(None) };
        let is_whole = x.elem_count() == spec.shape.iter().product::<usize>();
        let is_as_published = is_whole && x.is_contiguous() && x.dtype() == spec.precision.dtype();
        is_as_published.then(|| x.reshape(&spec.shape[..])).transpose().computed()
    }
}

fn hash(x: &Tensor, hasher: &mut Sha256) -> Result<()> {
    with_host_bytes(x, |bytes| {
        hasher.update(bytes);
        Ok(())
    })
}

impl Catalog {
    /// Of each tensor's name and bytes, in the order of the names. `whole` gives one by its handle.
    pub fn checksum(
        &self,
        component: Component,
        whole: impl Fn(usize) -> Result<Tensor>,
    ) -> Result<String> {
        let mut entries: Vec<_> = self.params_of(component).collect();
        entries.sort_by_key(|(_, entry)| &entry.name);
        let mut hasher = Sha256::new();
        for (at, entry) in entries {
            hasher.update(&entry.name);
            hash(&whole(at)?, &mut hasher)?;
        }
        Ok(format!("{:x}", hasher.finalize()))
    }
}

/// Both are a SHA-256 that starts with the tensor's type and shape, as Python prints them.
#[derive(Clone, Copy, PartialEq)]
pub enum ChecksumKind {
    /// Goes on with its bytes.
    Bytes,
    /// Goes on with its word sums, so that a GPU's tensor need not come to the host.
    Fingerprint,
}

pub fn tensor_checksum(kernels: &Kernels, x: &Tensor, kind: ChecksumKind) -> Result<String> {
    let dtype = match x.dtype() {
        DType::BF16 => "bfloat16",
        DType::F16 => "float16",
        _ => "float32",
    };
    let axes: Vec<String> = x.dims().iter().map(usize::to_string).collect();
    let comma = if axes.len() == 1 { "," } else { "" };
    let mut hasher = Sha256::new_with_prefix(format!("torch.{dtype}({}{comma})", axes.join(", ")));
    match kind {
        ChecksumKind::Bytes => hash(x, &mut hasher)?,
        ChecksumKind::Fingerprint => {
            kernels.word_sums(x).computed()?.iter().for_each(|sum| hasher.update(sum.to_le_bytes()))
        }
    }
    Ok(format!("{:x}", hasher.finalize()))
}
