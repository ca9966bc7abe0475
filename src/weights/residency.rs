//! Replacing weights, sending them away and bringing them back. Each has a part that can fail and
//! changes nothing that is read, and then a part that cannot fail.

use std::sync::Arc;

use rayon::prelude::*;
use rollflow_kernels::{Kernels, Matrix, Pinned};

use super::pieces::{EMBED_TOKENS, LM_HEAD};
use super::sources::with_float;
use super::swap_file::Extent;
use super::{
    Catalog, Location, ParamSpec, Precision, Slot, StagedWeights, SwapFile, Value, Weights,
};
use crate::error::{Computed, Result, failed, require};

#[derive(Clone, Copy)]
pub struct SwapTarget<'a> {
    pub kernels: &'a Kernels,
    /// Without one, a GPU's weights wait in pinned memory, and those on the host stay there.
    pub swap_file: Option<&'a Arc<SwapFile>>,
}

/// Called between a change's two parts. It fails if any other rank's first part did.
pub type Vote<'a> = &'a dyn Fn() -> Result<()>;

pub(super) enum Parked {
    Shelved(Extent),
    Pinned(Pinned),
}

/// Values that have been read back, by handle.
pub struct Fetched(Vec<(usize, Value)>);

impl SwapTarget<'_> {
    fn parks(self, spec: &ParamSpec) -> bool {
        spec.is_held() && (self.swap_file.is_some() || spec.place == Location::Gpu)
    }

    /// `room` is where an earlier value waited.
    fn park(self, value: &Value, spec: &ParamSpec, room: Option<Parked>) -> Result<Parked> {
        let kernels = self.kernels;
        if let Some(swap_file) = self.swap_file {
            return value.with_bytes(kernels, |bytes| {
                let extent = match room {
                    Some(Parked::Shelved(extent)) => extent,
                    _ => swap_file.take(bytes.len()),
                };
                extent.write(bytes).map(|()| Parked::Shelved(extent))
            });
        }
        let pinned = match room {
            Some(Parked::Pinned(pinned)) => pinned,
            _ => kernels.pin(spec.bytes()).computed()?,
        };
        match value.unpacked()? {
            values if values.is_on_gpu() => kernels.copy_out(values, &pinned).computed(),
            _ => value.with_bytes(kernels, |bytes| {
                pinned.with_bytes(|own| own.copy_from_slice(bytes)).computed()
            }),
        }?;
        Ok(Parked::Pinned(pinned))
    }
}

impl Parked {
    fn on_host(&self, spec: &ParamSpec) -> Result<Value> {
        spec.restore(|bytes| match self {
            Self::Shelved(extent) => extent.read(0, bytes),
            Self::Pinned(pinned) => pinned.with_bytes(|own| bytes.copy_from_slice(own)).computed(),
        })
    }

    fn on_gpu(&self, kernels: &Kernels, spec: &ParamSpec) -> Result<Value> {
        spec.value_of(match self {
            Self::Pinned(pinned) => {
                kernels.copy_in(pinned, &spec.own_shape(), spec.precision.dtype()).computed()?
            }
            Self::Shelved(extent) => with_float!(spec.precision, T => {
                let read = |first: usize, piece: &mut [T]| {
                    extent.read(first * size_of::<T>(), bytemuck::cast_slice_mut(piece))
                };
                kernels.upload_pieces(&spec.own_shape(), read).computed()??
            }),
        })
    }
}

impl Slot {
    fn current(&self) -> Option<&Parked> {
        self.parked.as_ref().filter(|_| self.is_parked_current)
    }

    /// Its value, wherever that is.
    pub(super) fn peek(&self) -> Result<Arc<Value>> {
        match (&self.value, self.current()) {
            (Some(value), _) => Ok(value.clone()),
            (None, Some(parked)) => parked.on_host(&self.spec).map(Arc::new),
            (None, None) => Err(failed!("a weight has been discarded")),
        }
    }
}

impl Weights {
    /// Makes all of `staged` current, or none of it.
    pub fn commit(
        &mut self,
        home: SwapTarget,
        staged: &StagedWeights,
        is_asleep: bool,
        vote: Vote,
    ) -> Result<()> {
        enum New {
            Parked(Parked),
            Value(Arc<Value>),
        }
        self.check_tied_head(home.kernels, staged)?;
        let (mut news, mut overwrites) = (Vec::new(), Vec::new());
        for (&at, value) in &staged.values {
            let Slot { spec, value: old, .. } = &self.slots[at];
            news.push(match (spec.place, old) {
                _ if is_asleep && home.parks(spec) => New::Parked(home.park(value, spec, None)?),
                _ if !spec.is_held() => New::Value(value.clone()),
                // In place, since a GPU that is shared with a trainer has no room for two copies.
                (Location::Gpu, Some(old)) => {
                    overwrites.push((value.unpacked()?.clone(), old.unpacked()?.clone()));
                    New::Value(old.clone())
                }
                (Location::Gpu, None) if !value.unpacked()?.is_on_gpu() => {
                    let uploaded = home.kernels.upload_unrounded(value.unpacked()?).computed()?;
                    New::Value(Arc::new(spec.value_of(uploaded)?))
                }
                _ => New::Value(value.clone()),
            });
        }
        vote()?;
        home.kernels.overwrite(&overwrites).computed()?;

        for (&at, new) in staged.values.keys().zip(news) {
            let slot = &mut self.slots[at];
            (slot.is_replaced, slot.is_parked_current) = (true, matches!(new, New::Parked(_)));
            match new {
                New::Parked(parked) => slot.parked = Some(parked),
                New::Value(value) => slot.value = Some(value),
            }
        }
        Ok(())
    }

    /// A head that differs has been trained apart, and passing over it would lose that.
    fn check_tied_head(&self, kernels: &Kernels, staged: &StagedWeights) -> Result<()> {
        let Some((at, head)) = &staged.tied_head else { return Ok(()) };
        let table = staged.values.get(at).cloned().map_or_else(|| self.slots[*at].peek(), Ok)?;
        let is_same =
            head.with_bytes(kernels, |head| table.with_bytes(kernels, |table| Ok(head == table)))?;
        require!(
            is_same,
            "{LM_HEAD} differs from {EMBED_TOKENS}, but the model's tie_word_embeddings is true"
        );
        Ok(())
    }

    /// Copies out what has changed since the last sleep, unless it is to be discarded.
    pub fn swap_out(&mut self, home: SwapTarget, discards: bool) -> Result<()> {
        for slot in self.slots.iter_mut().filter(|slot| home.parks(&slot.spec)) {
            let is_needed = !(slot.is_parked_current || (discards && slot.is_replaced));
            if let Some(value) = slot.value.as_ref().filter(|_| is_needed) {
                slot.parked = Some(home.park(value, &slot.spec, slot.parked.take())?);
                slot.is_parked_current = true;
            }
        }
        Ok(())
    }

    /// After a failed [`copy_out`](Self::copy_out), so that a full disk is not left full.
    pub fn drop_swapped(&mut self) {
        self.slots
            .iter_mut()
            .for_each(|slot| (slot.parked, slot.is_parked_current) = (None, false));
    }

    /// Frees the values, once they have been copied out.
    pub fn release(&mut self, discards: bool) {
        for slot in &mut self.slots {
            if discards && slot.is_replaced {
                (slot.value, slot.parked, slot.is_parked_current) = (None, None, false);
            } else if slot.is_parked_current {
                slot.value = None;
            }
        }
    }

    fn away(&self) -> impl Iterator<Item = (usize, &ParamSpec, &Parked)> {
        let slots = self.slots.iter().enumerate().filter(|(_, slot)| slot.value.is_none());
        slots.filter_map(|(at, slot)| Some((at, &slot.spec, slot.current()?)))
    }

    /// What [`fetch`](Self::fetch) would take of a GPU's memory, or of the host's.
    pub fn swapped_bytes(&self, on_gpu: bool) -> usize {
        let specs = self.away().map(|(_, spec, _)| spec);
        specs.filter(|spec| (spec.place == Location::Gpu) == on_gpu).map(ParamSpec::bytes).sum()
    }

    pub fn swap_in(&self, kernels: &Kernels) -> Result<Fetched> {
        let (for_gpu, for_host): (Vec<_>, Vec<_>) =
            self.away().partition(|(_, spec, _)| spec.place == Location::Gpu);
        let on_host =
            for_host.par_iter().map(|&(at, spec, parked)| Ok((at, parked.on_host(spec)?)));
        let mut values: Vec<_> = on_host.collect::<Result<_>>()?;
        for (at, spec, parked) in for_gpu {
            values.push((at, parked.on_gpu(kernels, spec)?));
        }
        kernels.synchronize().computed().map(|()| Fetched(values))
    }

    pub fn install(&mut self, fetched: Fetched) {
        fetched.0.into_iter().for_each(|(at, value)| self.slots[at].value = Some(Arc::new(value)));
    }

    /// The same weights, with a copy on the GPU of a component that is offloaded.
    pub fn with_uploaded(
        &self,
        kernels: &Kernels,
        catalog: &Catalog,
        component: &str,
    ) -> candle_core::Result<Self> {
        let slot = |(slot, entry): (&Slot, &super::ParamInfo)| {
            let value = match slot.value.as_deref().filter(|_| entry.component.name == component) {
                Some(Value::Matrix(matrix)) => Some(Arc::new(Value::Matrix(Matrix::for_gpu(
                    &kernels.upload_unrounded(matrix.plain()?)?,
                )?))),
                Some(Value::Tensor(tensor)) => {
                    Some(Arc::new(Value::Tensor(kernels.upload_unrounded(tensor)?)))
                }
                Some(Value::Elsewhere) | None => slot.value.clone(),
            };
            Ok(Slot { value, ..Slot::new(slot.spec.clone(), None) })
        };
        Ok(Self {
            slots: self
                .slots
                .iter()
                .zip(&catalog.entries)
                .map(slot)
                .collect::<candle_core::Result<_>>()?,
        })
    }

    /// The handles of those that were discarded and have not been sent again.
    pub fn discarded(&self) -> impl Iterator<Item = usize> {
        let slots = self.slots.iter().enumerate();
        slots.filter(|(_, slot)| slot.value.is_none() && !slot.is_parked_current).map(|(at, _)| at)
    }
}
