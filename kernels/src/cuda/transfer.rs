//! Copies between the host and the GPU. All go through pinned memory, and none waits for the GPU.

use std::convert::Infallible;
use std::sync::Arc;

use bytemuck::Pod;
use candle_core::{DType, Storage, WithDType, bail};
use cudarc::driver::{CudaEvent, CudaStream, result, sys};
use half::bf16;
use rayon::prelude::*;

use super::memory::Address;
use super::pinned::Pinned;
use super::{Gpu, copy};
use crate::copy::Conversion;
use crate::{Result, Tensor};

/// One piece is read while the last is copied.
pub(super) const PIECE_BYTES: usize = 32 << 20;

impl Gpu {
    /// `x` itself if it is on the GPU, or else a copy.
    pub(crate) fn resident(&self, x: &Tensor) -> Result<Tensor> {
        if !x.is_on_gpu() { self.upload(x) } else { Ok(x.clone()) }
    }

    pub(super) fn resident_if_any(&self, x: Option<&Tensor>) -> Result<Option<Tensor>> {
        x.map(|x| self.resident(x)).transpose()
    }

    pub(crate) fn upload(&self, x: &Tensor) -> Result<Tensor> {
        match x.dtype() {
            DType::BF16 => self.upload_as::<bf16>(x),
            DType::F32 => self.upload_as::<f32>(x),
            DType::U32 => self.upload_as::<u32>(x),
            other => bail!("no CUDA kernel takes {other:?}"),
        }
    }

    fn upload_as<T: WithDType + Pod>(&self, x: &Tensor) -> Result<Tensor> {
        let x = x.contiguous()?;
        let (storage, layout) = x.host()?.storage_and_layout();
        let Storage::Cpu(host) = &*storage else { bail!("only host tensors can be uploaded") };
        let values = &host.as_slice::<T>()?[layout.start_offset()..];
        let Ok(uploaded) = self.upload_pieces(x.dims(), |first, piece: &mut [T]| {
            piece.copy_from_slice(&values[first..][..piece.len()]);
            Ok::<_, Infallible>(())
        })?;
        Ok(uploaded)
    }

    pub(crate) fn upload_pieces<T: WithDType + Pod, E>(
        &self,
        shape: &[usize],
        read: impl Fn(usize, &mut [T]) -> Result<(), E>,
    ) -> Result<Result<Tensor, E>> {
        if self.stream.is_capturing() {
            bail!("an upload cannot be part of a graph");
        }
        let tensor = self.empty(shape, T::DTYPE)?;
        let address = self.address(&tensor)?;
        let bytes = tensor.elem_count() * size_of::<T>();
        for offset in (0..bytes).step_by(PIECE_BYTES) {
            let length = PIECE_BYTES.min(bytes - offset);
            let mut buffer = self.take_pinned(length)?;
            let piece = &mut buffer.bytes()?[..length];
            if let Err(error) = read(offset / size_of::<T>(), bytemuck::cast_slice_mut(piece)) {
                return Ok(Err(error));
            }
            // SAFETY: the piece lies within the tensor.
            unsafe { self.send(&self.stream, &mut buffer, length, address + offset as u64)? };
            self.return_pinned(buffer);
        }
        Ok(Ok(tensor))
    }

    /// The copy starts when the work so far is done, since that frees its memory, and later work runs
    /// beside it.
    pub(crate) fn upload_ahead(self: &Arc<Self>, x: &Tensor) -> Result<Arriving> {
        /// One thread does not fill a buffer as fast as the bus empties it.
        const THREAD_BYTES: usize = 1 << 20;
        if self.stream.is_capturing() {
            bail!("an upload cannot be part of a graph");
        }
        let target = self.empty(x.dims(), x.dtype())?;
        let address = self.address(&target)?;
        let mut arriving = Arriving { target, copied: None, gpu: self.clone() };
        self.checked("order an upload", self.uploads.join(&self.stream))?;
        x.with_bytes(|bytes| {
            for (index, piece) in bytes.chunks(PIECE_BYTES).enumerate() {
                let mut buffer = self.take_pinned(piece.len())?;
                let parts = buffer.bytes()?[..piece.len()].par_chunks_mut(THREAD_BYTES);
                parts
                    .zip(piece.par_chunks(THREAD_BYTES))
                    .for_each(|(to, from)| to.copy_from_slice(from));
                let to = address + (index * PIECE_BYTES) as u64;
                // SAFETY: the piece lies within the target, whose free waits for the event below.
                unsafe { self.send(&self.uploads, &mut buffer, piece.len(), to)? };
                arriving.copied = Some(self.mark(&self.uploads)?);
                self.return_pinned(buffer);
            }
            Ok(arriving)
        })?
    }

    pub(crate) fn download(self: &Arc<Self>, x: &Tensor) -> Result<Pending> {
        let source = match x.is_contiguous() {
            true => x.clone(),
            false => copy::convert(self, x, Conversion::to(x.dtype()))?,
        };
        let bytes = source.byte_count();
        let address = self.address(&source)?;
        let mut buffer = self.take_pinned(bytes)?;
        // SAFETY: the source has that many bytes, and `Pending` keeps it until the copy is done.
        unsafe { self.receive(&mut buffer, bytes, address)? };
        Ok(Pending { source, buffer: Some(buffer), gpu: self.clone() })
    }

    pub(crate) fn download_pieces<E>(
        &self,
        x: &Tensor,
        write: impl Fn(usize, &[u8]) -> Result<(), E>,
    ) -> Result<Result<(), E>> {
        let address = self.dense(x, x.dtype())?;
        let length_at = |offset: usize| PIECE_BYTES.min(x.byte_count() - offset);
        let start = |offset: usize| -> Result<_> {
            let mut buffer = self.take_pinned(length_at(offset))?;
            // SAFETY: the piece lies within the tensor, and dropping the buffer waits for the copy.
            unsafe { self.receive(&mut buffer, length_at(offset), address + offset as u64)? };
            Ok((offset, buffer))
        };
        let mut pieces = (0..x.byte_count()).step_by(PIECE_BYTES).map(start);
        let mut next = pieces.next().transpose()?;
        while let Some((offset, mut buffer)) = next {
            next = pieces.next().transpose()?;
            if let Err(error) = write(offset, &buffer.bytes()?[..length_at(offset)]) {
                return Ok(Err(error));
            }
            self.return_pinned(buffer);
        }
        Ok(Ok(()))
    }

    /// Queues a copy of the buffer's first `bytes`.
    ///
    /// # Safety
    ///
    /// There must be room for them at `to`.
    pub(super) unsafe fn send(
        &self,
        stream: &CudaStream,
        buffer: &mut Pinned,
        bytes: usize,
        to: Address,
    ) -> Result<()> {
        let piece = &buffer.bytes()?[..bytes];
        self.bind()?;
        // SAFETY: the caller vouches for the target, and the event below guards the buffer.
        let copied = unsafe { result::memcpy_htod_async(to, piece, stream.cu_stream()) };
        self.checked("upload a tensor", copied)?;
        buffer.busy_until = Some(self.mark(stream)?);
        Ok(())
    }

    /// Queues a copy into the buffer, after all work so far.
    ///
    /// # Safety
    ///
    /// There must be that many bytes at `from` until the copy is done.
    pub(super) unsafe fn receive(
        &self,
        buffer: &mut Pinned,
        bytes: usize,
        from: Address,
    ) -> Result<()> {
        let to = buffer.bytes()?[..bytes].as_mut_ptr();
        self.checked("order a download", self.downloads.join(&self.stream))?;
        // SAFETY: the caller vouches for the source, and the event below guards the buffer.
        let copied = unsafe {
            sys::cuMemcpyDtoHAsync_v2(to.cast(), from, bytes, self.downloads.cu_stream()).result()
        };
        self.checked("download a tensor", copied)?;
        buffer.busy_until = Some(self.mark(&self.downloads)?);
        Ok(())
    }
}

pub(crate) struct Arriving {
    target: Tensor,
    copied: Option<CudaEvent>,
    gpu: Arc<Gpu>,
}

impl Arriving {
    /// Work that is queued from now on waits for the copy. The host does not.
    pub fn join(&mut self) -> Result<Tensor> {
        if let Some(copied) = self.copied.take() {
            self.gpu.checked("wait for an upload", self.gpu.stream.wait(&copied))?;
        }
        Ok(self.target.clone())
    }
}

impl Drop for Arriving {
    fn drop(&mut self) {
        // If the upload was abandoned, its memory must still outlast the copy.
        self.join().ok();
    }
}

pub(crate) struct Pending {
    source: Tensor,
    /// Taken only when this is dropped.
    buffer: Option<Pinned>,
    gpu: Arc<Gpu>,
}

impl Pending {
    pub fn wait(mut self) -> Result<Tensor> {
        let dtype = self.source.dtype();
        let shape = self.source.dims();
        let Some(buffer) = &mut self.buffer else { bail!("a download has no buffer") };
        let bytes = &buffer.bytes()?[..self.source.elem_count() * dtype.size_in_bytes()];
        Tensor::from_bytes(bytes, dtype, shape)
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        let Some(buffer) = self.buffer.take() else { return };
        // If the download was abandoned, the source must still outlast the copy.
        if let Some(copied) = &buffer.busy_until {
            self.gpu.stream.wait(copied).ok();
        }
        self.gpu.return_pinned(buffer);
    }
}
