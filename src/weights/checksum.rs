//! SGLang's two checksums, which a trainer can compute from its own tensors.

use candle_core::Tensor;
use rollflow_kernels::Kernels;
use sha2::{Digest, Sha256};

use super::value::with_host_bytes;
use super::{Catalog, Component, Precision, Weights};
use crate::error::Result;

impl Weights {
    /// A parameter on the host, row-major and in its resident type.
    pub fn published(&self, kernels: &Kernels, at: usize) -> Result<Tensor> {
        self.slots[at].form.published(kernels, &*self.slots[at].peek()?)
    }

    fn hash(&self, kernels: &Kernels, at: usize, hasher: &mut Sha256) -> Result<()> {
        with_host_bytes(&self.published(kernels, at)?, |bytes| {
            hasher.update(bytes);
            Ok(())
        })
    }

    /// Of each tensor's name and bytes, in the order of the names.
    pub fn component_checksum(
        &self,
        kernels: &Kernels,
        catalog: &Catalog,
        component: Component,
    ) -> Result<String> {
        let mut entries: Vec<_> = catalog.of(component).collect();
        entries.sort_by_key(|(_, entry)| &entry.name);
        let mut hasher = Sha256::new();
        for (at, entry) in entries {
            hasher.update(&entry.name);
            self.hash(kernels, at, &mut hasher)?;
        }
        Ok(format!("{:x}", hasher.finalize()))
    }

    /// Of its type and shape as Python prints them, and its bytes.
    pub fn tensor_checksum(&self, kernels: &Kernels, at: usize) -> Result<String> {
        let form = &self.slots[at].form;
        let dtype = match form.precision {
            Precision::F32 => "float32",
            Precision::Bf16 => "bfloat16",
            Precision::F16 => "float16",
        };
        let axes: Vec<String> = form.shape.iter().map(usize::to_string).collect();
        let comma = if axes.len() == 1 { "," } else { "" };
        let mut hasher =
            Sha256::new_with_prefix(format!("torch.{dtype}({}{comma})", axes.join(", ")));
        self.hash(kernels, at, &mut hasher)?;
        Ok(format!("{:x}", hasher.finalize()))
    }
}
