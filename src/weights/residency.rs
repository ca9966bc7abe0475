//! Committing new weights, and swapping them out and in for sleep. Each operation has two phases:
//! the first can fail and changes nothing that is read, and the second cannot fail.

use std::sync::Arc;

use rayon::prelude::*;
use rollflow_kernels::{Kernels, Matrix, Pinned};

use super::slices::{EMBED_TOKENS, LM_HEAD};
use super::source::with_float;
use super::swap_file::Extent;
use super::{
    Catalog, Location, ParamSpec, Precision, Slot, StagedWeights, SwapFile, Value, Weights,
};
use crate::error::{Computed, Result, failed, require};

#[derive(Clone, Copy)]
pub struct SwapTarget<'a> {
    pub kernels: &'a Kernels,
    /// Without a file, GPU weights are swapped to pinned memory and host weights stay in place.
    pub swap_file: Option<&'a Arc<SwapFile>>,
}

/// Called between the two phases. It fails if the first phase failed on any other rank.
pub type Vote<'a> = &'a dyn Fn() -> Result<()>;

pub(super) enum Swapped {
    File(Extent),
    Pinned(Pinned),
}

/// Values that have been read back, by handle.
pub struct SwappedIn(Vec<(usize, Value)>);

impl SwapTarget<'_> {
    fn swaps(self, spec: &ParamSpec) -> bool {
        spec.is_local() && (self.swap_file.is_some() || spec.location == Location::Gpu)
    }

    /// Reuses the space of the `earlier` copy.
    fn swap_out(
        self,
        value: &Value,
        spec: &ParamSpec,
        earlier: Option<Swapped>,
    ) -> Result<Swapped> {
        let kernels = self.kernels;
        if let Some(swap_file) = self.swap_file {
            return value.with_bytes(kernels, |bytes| {
                let extent = match earlier {
                    Some(Swapped::File(extent)) => extent,
                    _ => swap_file.allocate(bytes.len()),
                };
                extent.write(bytes).map(|()| Swapped::File(extent))
            });
        }
        let pinned = match earlier {
            Some(Swapped::Pinned(pinned)) => pinned,
            _ => kernels.pin(spec.bytes()).computed()?,
        };
        match value.unpacked()? {
            values if values.is_on_gpu() => kernels.copy_out(values, &pinned).computed(),
            _ => value.with_bytes(kernels, |bytes| {
                pinned.with_bytes(|copy| copy.copy_from_slice(bytes)).computed()
            }),
        }?;
        Ok(Swapped::Pinned(pinned))
    }
}

impl Swapped {
    fn to_host(&self, spec: &ParamSpec) -> Result<Value> {
        spec.restore(|bytes| match self {
            Self::File(extent) => extent.read(0, bytes),
            Self::Pinned(pinned) => {
                pinned.with_bytes(|copy| bytes.copy_from_slice(copy)).computed()
            }
        })
    }

    fn to_gpu(&self, kernels: &Kernels, spec: &ParamSpec) -> Result<Value> {
        spec.value_of(match self {
            Self::Pinned(pinned) => {
                kernels.copy_in(pinned, &spec.local_shape(), spec.precision.dtype()).computed()?
            }
            Self::File(extent) => with_float!(spec.precision, T => {
                let read = |first: usize, piece: &mut [T]| {
                    extent.read(first * size_of::<T>(), bytemuck::cast_slice_mut(piece))
                };
                kernels.upload_pieces(&spec.local_shape(), read).computed()??
            }),
        })
    }
}

impl Slot {
    fn drop_swapped(&mut self) {
        self.swapped = None;
        self.is_swap_current = false;
    }

    fn current(&self) -> Option<&Swapped> {
        self.swapped.as_ref().filter(|_| self.is_swap_current)
    }

    /// The value, read from its swapped copy if need be.
    pub(super) fn peek(&self) -> Result<Arc<Value>> {
        match (&self.value, self.current()) {
            (Some(value), _) => Ok(value.clone()),
            (None, Some(swapped)) => swapped.to_host(&self.spec).map(Arc::new),
            (None, None) => Err(failed!("a weight has been discarded")),
        }
    }
}

impl Weights {
    /// Makes all of `staged` current, or none of it.
    pub fn commit(
        &mut self,
        target: SwapTarget,
        staged: &StagedWeights,
        is_asleep: bool,
        vote: Vote,
    ) -> Result<()> {
        enum Prepared {
            Swapped(Swapped),
            Value(Arc<Value>),
        }
        self.check_tied_head(target.kernels, staged)?;
        let mut prepared = Vec::new();
        let mut overwrites = Vec::new();
        for (&index, value) in &staged.values {
            let Slot { spec, value: old, .. } = &self.slots[index];
            prepared.push(match (spec.location, old) {
                _ if is_asleep && target.swaps(spec) => {
                    Prepared::Swapped(target.swap_out(value, spec, None)?)
                }
                _ if !spec.is_local() => Prepared::Value(value.clone()),
                // In place, since a GPU that is shared with a trainer has no room for two copies.
                (Location::Gpu, Some(old)) => {
                    overwrites.push((value.unpacked()?.clone(), old.unpacked()?.clone()));
                    Prepared::Value(old.clone())
                }
                (Location::Gpu, None) if !value.unpacked()?.is_on_gpu() => {
                    let uploaded = target.kernels.upload_unrounded(value.unpacked()?).computed()?;
                    Prepared::Value(Arc::new(spec.value_of(uploaded)?))
                }
                _ => Prepared::Value(value.clone()),
            });
        }
        let overwrite = target.kernels.prepare_overwrite(overwrites).computed()?;
        vote()?;
        overwrite().computed()?;

        for (&index, new) in staged.values.keys().zip(prepared) {
            let slot = &mut self.slots[index];
            slot.is_replaced = true;
            slot.is_swap_current = matches!(new, Prepared::Swapped(_));
            match new {
                Prepared::Swapped(swapped) => slot.swapped = Some(swapped),
                Prepared::Value(value) => slot.value = Some(value),
            }
        }
        Ok(())
    }

    /// An `lm_head` that differs from the embedding was trained untied, and must not be ignored.
    fn check_tied_head(&self, kernels: &Kernels, staged: &StagedWeights) -> Result<()> {
        let Some((index, head)) = &staged.tied_head else { return Ok(()) };
        let embedding =
            staged.values.get(index).cloned().map_or_else(|| self.slots[*index].peek(), Ok)?;
        let is_same = head.with_bytes(kernels, |head| {
            embedding.with_bytes(kernels, |embedding| Ok(head == embedding))
        })?;
        require!(
            is_same,
            "{LM_HEAD} differs from {EMBED_TOKENS}, but the model's tie_word_embeddings is true"
        );
        Ok(())
    }

    /// Copies out what has changed since the last sleep, unless it is to be discarded.
    pub fn swap_out(&mut self, target: SwapTarget, discards: bool) -> Result<()> {
        for slot in self.slots.iter_mut().filter(|slot| target.swaps(&slot.spec)) {
            let is_needed = !(slot.is_swap_current || (discards && slot.is_replaced));
            if let Some(value) = slot.value.as_ref().filter(|_| is_needed) {
                slot.swapped = Some(target.swap_out(value, &slot.spec, slot.swapped.take())?);
                slot.is_swap_current = true;
            }
        }
        Ok(())
    }

    /// After a failed [`swap_out`](Self::swap_out), so that a full disk is not left full.
    pub fn drop_swapped(&mut self) {
        self.slots.iter_mut().for_each(Slot::drop_swapped);
    }

    /// Frees the values, once they have been copied out.
    pub fn release(&mut self, discards: bool) {
        for slot in &mut self.slots {
            if discards && slot.is_replaced {
                slot.value = None;
                slot.drop_swapped();
            } else if slot.is_swap_current {
                slot.value = None;
            }
        }
    }

    fn swapped_out(&self) -> impl Iterator<Item = (usize, &ParamSpec, &Swapped)> {
        let slots = self.slots.iter().enumerate().filter(|(_, slot)| slot.value.is_none());
        slots.filter_map(|(index, slot)| Some((index, &slot.spec, slot.current()?)))
    }

    /// What [`swap_in`](Self::swap_in) would take of a GPU's memory, or of the host's.
    pub fn swapped_bytes(&self, on_gpu: bool) -> usize {
        let specs = self.swapped_out().map(|(_, spec, _)| spec);
        specs.filter(|spec| (spec.location == Location::Gpu) == on_gpu).map(ParamSpec::bytes).sum()
    }

    pub fn swap_in(&self, kernels: &Kernels) -> Result<SwappedIn> {
        let (for_gpu, for_host): (Vec<_>, Vec<_>) =
            self.swapped_out().partition(|(_, spec, _)| spec.location == Location::Gpu);
        let on_host =
            for_host.par_iter().map(|&(index, spec, swapped)| Ok((index, swapped.to_host(spec)?)));
        let mut values: Vec<_> = on_host.collect::<Result<_>>()?;
        for (index, spec, swapped) in for_gpu {
            values.push((index, swapped.to_gpu(kernels, spec)?));
        }
        kernels.synchronize().computed().map(|()| SwappedIn(values))
    }

    pub fn install(&mut self, swapped_in: SwappedIn) {
        for (index, value) in swapped_in.0 {
            self.slots[index].value = Some(Arc::new(value));
        }
    }

    /// The same weights, with a copy on the GPU of a component that is offloaded.
    pub fn with_uploaded(
        &self,
        kernels: &Kernels,
        catalog: &Catalog,
        component: &str,
    ) -> candle_core::Result<Self> {
        let mut slots = Vec::new();
        for (slot, param) in self.slots.iter().zip(&catalog.entries) {
            let value = match slot.value.as_deref().filter(|_| param.component.name == component) {
                Some(Value::Matrix(matrix)) => {
                    let uploaded = kernels.upload_unrounded(matrix.plain()?)?;
                    Some(Arc::new(Value::Matrix(Matrix::for_gpu(&uploaded)?)))
                }
                Some(Value::Tensor(tensor)) => {
                    Some(Arc::new(Value::Tensor(kernels.upload_unrounded(tensor)?)))
                }
                Some(Value::Remote) | None => slot.value.clone(),
            };
            slots.push(Slot { value, ..Slot::new(slot.spec.clone(), None) });
        }
        Ok(Self { slots })
    }

    /// The handles of parameters that were discarded and have not been sent again.
    pub fn discarded(&self) -> impl Iterator<Item = usize> {
        let is_discarded = |slot: &Slot| slot.value.is_none() && !slot.is_swap_current;
        (0..self.slots.len()).filter(move |&index| is_discarded(&self.slots[index]))
    }
}
