//! Swapping weights out and in for sleep. Each has two phases: the first can fail and changes nothing
//! that is read, and the second cannot fail.

use std::sync::Arc;

use bytemuck::Pod;
use candle_core::WithDType;
use rayon::prelude::*;
use rollflow_kernels::{Kernels, Pinned, Tensor};

use super::source::with_float;
use super::swap_file::Extent;
use super::{Catalog, Location, ParamSpec, Precision, Slot, SwapFile, Value, Weights};
use crate::error::{Computed, Result, failed};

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
    pub(super) fn swaps(self, spec: &ParamSpec) -> bool {
        spec.is_local() && (self.swap_file.is_some() || spec.location == Location::Gpu)
    }
}

impl Value {
    /// Reuses the space of the `earlier` copy.
    pub(super) fn write_to(
        &self,
        kernels: &Kernels,
        swap_file: &Arc<SwapFile>,
        earlier: Option<Swapped>,
    ) -> Result<Swapped> {
        let extent = |bytes| match earlier {
            Some(Swapped::File(extent)) => extent,
            _ => swap_file.allocate(bytes),
        };
        if !self.is_on_gpu() {
            return self.with_bytes(kernels, |bytes| {
                let extent = extent(bytes.len());
                extent.write(0, bytes).map(|()| Swapped::File(extent))
            });
        }
        let values = self.unpacked()?;
        let extent = extent(values.byte_count());
        kernels
            .download_pieces(values, |offset, piece| extent.write(offset, piece))
            .computed()??;
        Ok(Swapped::File(extent))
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
        let (shape, dtype) = spec.gpu_storage();
        spec.value_of(match self {
            Self::Pinned(pinned) => kernels.copy_in(pinned, &shape, dtype).computed()?,
            Self::File(extent) if spec.quantization.is_some() => {
                upload::<u32>(kernels, extent, &shape)?
            }
            Self::File(extent) => {
                with_float!(spec.precision, T => upload::<T>(kernels, extent, &shape)?)
            }
        })
    }
}

fn upload<T: WithDType + Pod>(
    kernels: &Kernels,
    extent: &Extent,
    shape: &[usize],
) -> Result<Tensor> {
    let read = |first: usize, piece: &mut [T]| {
        extent.read(first * size_of::<T>(), bytemuck::cast_slice_mut(piece))
    };
    kernels.upload_pieces(shape, read).computed()?
}

impl Slot {
    fn drop_swapped(&mut self) {
        self.swapped = None;
        self.is_swap_current = false;
    }

    pub(super) fn pinned(&self) -> Option<&Pinned> {
        if let Some(Swapped::Pinned(pinned)) = &self.swapped { Some(pinned) } else { None }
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
    /// Gives each of these parameters pinned memory, unless it has some from an earlier sleep.
    pub(super) fn reserve_pinned(&mut self, kernels: &Kernels, indices: &[usize]) -> Result<()> {
        let lacks = |&index: &usize| self.slots[index].pinned().is_none();
        let lacking: Vec<usize> = indices.iter().copied().filter(lacks).collect();
        let sizes: Vec<usize> = lacking.iter().map(|&at| self.slots[at].spec.bytes()).collect();
        for (index, pinned) in lacking.into_iter().zip(kernels.pin(&sizes).computed()?) {
            self.slots[index].swapped = Some(Swapped::Pinned(pinned));
        }
        Ok(())
    }

    /// Copies out what has changed since the last sleep, unless it is to be discarded. Copies to pinned
    /// memory are only queued, so the caller waits for the GPU afterwards.
    pub fn swap_out(&mut self, target: SwapTarget, discards: bool) -> Result<()> {
        let kernels = target.kernels;
        let is_needed = |&index: &usize| {
            let slot = &self.slots[index];
            let is_spared = slot.is_swap_current || (discards && slot.is_replaced);
            slot.value.is_some() && target.swaps(&slot.spec) && !is_spared
        };
        let needed: Vec<usize> = (0..self.slots.len()).filter(is_needed).collect();
        if target.swap_file.is_none() {
            self.reserve_pinned(kernels, &needed)?;
        }
        for index in needed {
            let slot = &mut self.slots[index];
            let value = slot.peek()?;
            if let Some(swap_file) = target.swap_file {
                slot.swapped = Some(value.write_to(kernels, swap_file, slot.swapped.take())?);
            } else if let Some(pinned) = slot.pinned() {
                kernels.copy_out(value.unpacked()?, pinned).computed()?;
            }
            slot.is_swap_current = true;
        }
        Ok(())
    }

    /// After a failed [`swap_out`](Self::swap_out), so that a full disk is not left full. What is
    /// already asleep keeps its only copy.
    pub fn drop_swapped(&mut self) {
        self.slots.iter_mut().filter(|slot| slot.value.is_some()).for_each(Slot::drop_swapped);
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

    /// Uploads are only queued, so the caller waits for the GPU afterwards.
    pub fn swap_in(&self, kernels: &Kernels) -> Result<SwappedIn> {
        let (for_gpu, for_host): (Vec<_>, Vec<_>) =
            self.swapped_out().partition(|(_, spec, _)| spec.location == Location::Gpu);
        let on_host =
            for_host.par_iter().map(|&(index, spec, swapped)| Ok((index, swapped.to_host(spec)?)));
        let mut values: Vec<_> = on_host.collect::<Result<_>>()?;
        for (index, spec, swapped) in for_gpu {
            values.push((index, swapped.to_gpu(kernels, spec)?));
        }
        Ok(SwappedIn(values))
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
                    Some(Arc::new(Value::Matrix(matrix.moved_to(uploaded))))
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
