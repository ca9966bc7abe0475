//! Copies of whole weights, and giving memory back.

use std::ops::Range;

use candle_core::{DType, Result, bail};
use cudarc::driver::{result, sys};

use super::pinned::Pinned;
use super::transfer::PIECE_BYTES;
use super::{Gpu, lock, proof};
use crate::Tensor;

pub(crate) enum Direction {
    ToHost,
    ToGpu,
}

impl Gpu {
    pub(crate) fn copy_out(&self, x: &Tensor, to: &mut Pinned) -> Result<()> {
        // SAFETY: the tensor is contiguous, and is borrowed until the wait below is over.
        unsafe { self.receive(to, x.byte_count(), self.dense(x, x.dtype())?)? };
        to.bytes().map(drop)
    }

    /// Queues a copy between a tensor and as many bytes of a block, and waits for nothing. All such
    /// copies are on the main stream, so the end of the last is the end of all.
    pub(crate) fn queue_copy(
        &self,
        direction: Direction,
        x: &Tensor,
        block: &mut Pinned,
        range: Range<usize>,
    ) -> Result<()> {
        let bytes = range.len();
        if x.byte_count() != bytes {
            bail!("{x:?} does not have the {bytes} bytes of its copy on the host");
        }
        let device = self.dense(x, x.dtype())?;
        let host = block.pointer(range.start).cast();
        let stream = self.stream.cu_stream();
        self.bind()?;
        // SAFETY: both ends have that many bytes. The tensor is freed in this stream's order, and
        // the event below guards the block.
        let copied = unsafe {
            match direction {
                Direction::ToHost => sys::cuMemcpyDtoHAsync_v2(host, device, bytes, stream),
                Direction::ToGpu => sys::cuMemcpyHtoDAsync_v2(device, host, bytes, stream),
            }
        };
        self.checked("copy a weight", copied.result())?;
        block.busy_until = Some(self.mark(&self.stream)?);
        Ok(())
    }

    pub(crate) fn have_same_bits(&self, one: &Tensor, other: &Tensor) -> Result<bool> {
        proof::agree(self, one, other, 0.0)
    }

    /// Checks the pairs. If any come from the host, it returns two buffers, so that one is filled
    /// while the other is sent.
    pub(crate) fn prepare_overwrite(&self, pairs: &[(Tensor, Tensor)]) -> Result<Vec<Pinned>> {
        for (from, to) in pairs {
            let is_plain = from.is_contiguous()
                && matches!(from.dtype(), DType::BF16 | DType::F32 | DType::U32);
            if !is_plain || from.elem_count() != to.elem_count() {
                bail!("{from:?} cannot be written over {to:?}");
            }
            self.dense(to, from.dtype())?;
        }
        let on_host = pairs.iter().filter(|(from, _)| !from.is_on_gpu());
        let largest = on_host.map(|(_, to)| to.byte_count().min(PIECE_BYTES)).max();
        largest
            .into_iter()
            .flat_map(|bytes| [bytes; 2])
            .map(|bytes| self.take_pinned(bytes))
            .collect()
    }

    pub(crate) fn overwrite(
        &self,
        pairs: &[(Tensor, Tensor)],
        mut buffers: Vec<Pinned>,
    ) -> Result<()> {
        let (on_gpu, on_host): (Vec<_>, Vec<_>) =
            pairs.iter().partition(|(from, _)| from.is_on_gpu());
        self.bind()?;
        for (from, to) in on_gpu {
            let start = self.address(from)?;
            let bytes = from.byte_count();
            // SAFETY: both are contiguous, with that many bytes.
            let copied = unsafe {
                result::memcpy_dtod_async(self.address(to)?, start, bytes, self.stream.cu_stream())
            };
            self.checked("copy a weight", copied)?;
        }
        for (from, to) in on_host {
            from.with_bytes(|bytes| {
                for (index, piece) in bytes.chunks(PIECE_BYTES).enumerate() {
                    buffers.swap(0, 1);
                    buffers[0].bytes()?[..piece.len()].copy_from_slice(piece);
                    let target = self.address(to)? + (index * PIECE_BYTES) as u64;
                    // SAFETY: both tensors have the same size.
                    unsafe { self.send(&self.stream, &mut buffers[0], piece.len(), target)? };
                }
                Ok::<_, candle_core::Error>(())
            })??;
        }
        buffers.into_iter().for_each(|buffer| self.return_pinned(buffer));
        self.synchronize()
    }

    pub(crate) fn forget_graphs(&self) -> Result<()> {
        self.synchronize()?;
        lock(&self.graphs).clear();
        Ok(())
    }

    pub(crate) fn release_working_memory(&self) -> Result<()> {
        self.forget_graphs()?;
        lock(&self.gemm_plans).release_workspace();
        self.release_spare_memory()
    }

    pub(crate) fn release_pinned_pool(&self) {
        *lock(&self.pinned) = <_>::default();
    }
}
