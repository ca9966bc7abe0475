//! Copies of whole weights, and giving memory back.

use candle_core::cuda::cudarc::driver::sys;
use candle_core::{DType, Result, Storage, Tensor, bail};
use half::bf16;

use super::memory::Address;
use super::pinned::Pinned;
use super::transfer::PIECE_BYTES;
use super::{CONTEXT, Gpu, lock};
use crate::SharedRange;

fn size(x: &Tensor) -> usize {
    x.elem_count() * x.dtype().size_in_bytes()
}

impl Gpu {
    pub(crate) fn copy_out(&self, x: &Tensor, to: &mut Pinned) -> Result<()> {
        // SAFETY: the tensor is contiguous, and is borrowed until the wait below is over.
        unsafe { self.receive(to, size(x), self.dense(x, x.dtype())?)? };
        to.bytes().map(drop)
    }

    pub(crate) fn copy_in(&self, from: &mut Pinned, shape: &[usize]) -> Result<Tensor> {
        let x = self.empty(shape, DType::BF16)?;
        // SAFETY: the tensor is new and has that size.
        unsafe { self.send(from, size(&x), self.address(&x)?)? };
        Ok(x)
    }

    pub(crate) fn overwrite(&self, from_and_to: &[(Tensor, Tensor)]) -> Result<()> {
        for (from, to) in from_and_to {
            let is_plain = from.device().is_cpu() && from.is_contiguous();
            if !is_plain || from.dtype() != DType::BF16 || from.elem_count() != to.elem_count() {
                bail!("{from:?} cannot be written over {to:?}");
            }
            self.dense(to, DType::BF16)?;
        }
        // One is filled while the other is sent.
        let largest =
            from_and_to.iter().map(|(_, to)| size(to)).fold(0, usize::max).min(PIECE_BYTES);
        let mut buffers = [self.take_pinned(largest)?, self.take_pinned(largest)?];
        for (from, to) in from_and_to {
            let (storage, layout) = from.storage_and_layout();
            let Storage::Cpu(host) = &*storage else { unreachable!("it was checked above") };
            let values = &host.as_slice::<bf16>()?[layout.start_offset()..][..from.elem_count()];
            for (number, piece) in bytemuck::cast_slice(values).chunks(PIECE_BYTES).enumerate() {
                buffers.swap(0, 1);
                buffers[0].bytes()?[..piece.len()].copy_from_slice(piece);
                let place = self.address(to)? + (number * PIECE_BYTES) as u64;
                // SAFETY: both tensors have the same size.
                unsafe { self.send(&mut buffers[0], piece.len(), place)? };
            }
        }
        buffers.into_iter().for_each(|buffer| self.return_pinned(buffer));
        self.synchronize()
    }

    pub(crate) fn read_shared(
        &self,
        SharedRange { handle, bytes }: &SharedRange,
    ) -> Result<Vec<u8>> {
        let mapping = Mapping::open(self, handle)?;
        if bytes.end > mapping.bytes {
            bail!("bytes {bytes:?} are outside the handle's allocation of {}", mapping.bytes);
        }
        // Declared after the mapping, so that a copy under way ends before that is closed.
        let mut buffer = self.take_pinned(bytes.len().min(PIECE_BYTES))?;
        let mut read = Vec::with_capacity(bytes.len());
        for first in bytes.clone().step_by(PIECE_BYTES) {
            let length = PIECE_BYTES.min(bytes.end - first);
            // SAFETY: the piece lies within the mapping.
            unsafe { self.receive(&mut buffer, length, mapping.start + first as u64)? };
            read.extend_from_slice(&buffer.bytes()?[..length]);
        }
        self.return_pinned(buffer);
        Ok(read)
    }

    pub(crate) fn forget_graphs(&self) -> Result<()> {
        self.synchronize()?;
        *lock(&self.graphs) = <_>::default();
        Ok(())
    }

    pub(crate) fn release_working_memory(&self) -> Result<()> {
        self.forget_graphs()?;
        lock(&self.products).release_workspaces();
        *lock(&self.pinned) = <_>::default();
        self.release_spare_memory()
    }
}

/// Another process's allocation, open in this one.
struct Mapping {
    start: Address,
    bytes: usize,
}

impl Mapping {
    fn open(gpu: &Gpu, handle: &[u8; 64]) -> Result<Self> {
        const FLAGS: u32 = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        let handle = sys::CUipcMemHandle { reserved: bytemuck::cast(*handle) };
        let (mut start, mut base) = (0, 0);
        gpu.bind()?;
        // SAFETY: a context is current, and the driver checks the handle.
        let opened = unsafe { sys::cuIpcOpenMemHandle_v2(&raw mut start, handle, FLAGS) };
        gpu.checked("open an IPC handle", opened.result())?;
        let mut mapping = Self { start, bytes: 0 };
        // SAFETY: both pointers are to live values.
        let measured =
            unsafe { sys::cuMemGetAddressRange_v2(&raw mut base, &raw mut mapping.bytes, start) };
        gpu.checked("measure a shared allocation", measured.result())?;
        mapping.bytes -= (start - base) as usize;
        Ok(mapping)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let _context = lock(&CONTEXT);
        // SAFETY: the address came from opening a handle, and is closed once.
        unsafe { sys::cuIpcCloseMemHandle(self.start) }.result().ok();
    }
}
