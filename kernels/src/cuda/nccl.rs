//! NCCL's sends and receives, on the stream that all other work is queued on.
//!
//! They move bytes and add nothing up, so NCCL's choice of algorithm cannot show in a result.

use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use candle_core::cuda::cudarc::nccl::result::{self, NcclError};
use candle_core::cuda::cudarc::nccl::sys;
use candle_core::{Error, Result, bail};

use super::launch::int;
use super::{Gpu, lock};
use crate::peers::Transfer;

pub(crate) struct Communicator {
    handle: Mutex<Handle>,
    pub gpu: Arc<Gpu>,
}

struct Handle(sys::ncclComm_t);

// SAFETY: NCCL lets any thread use a communicator, one at a time, which the lock ensures.
unsafe impl Send for Handle {}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: this is its last use. Destroying it instead would wait for ranks that may be gone.
        unsafe { result::comm_abort(self.0) }.ok();
    }
}

fn failure(action: &str, NcclError(code): NcclError) -> Error {
    Error::msg(format!("NCCL failed to {action}: {code:?}; NCCL_DEBUG=WARN makes it say why"))
}

pub(crate) fn unique_id() -> Result<Vec<u8>> {
    let id = result::get_uniqueid().map_err(|error| failure("start", error))?;
    Ok(bytemuck::cast_slice(&id.internal).to_vec())
}

impl Communicator {
    pub fn open(
        gpu: &Arc<Gpu>,
        id: &[u8],
        [rank, count]: [usize; 2],
        patience: Duration,
    ) -> Result<Self> {
        let internal = bytemuck::cast_slice(id).try_into().map_err(Error::msg)?;
        let (rank, count, own) = (int(rank)?, int(count)?, gpu.clone());
        let join = move || {
            let (mut handle, id) = (std::ptr::null_mut(), sys::ncclUniqueId { internal });
            own.bind()?;
            // SAFETY: the pointer is to a live handle, and the GPU's context is current.
            let joined = unsafe { result::comm_init_rank(&raw mut handle, count, id, rank) };
            joined.map(|_| Handle(handle)).map_err(|error| failure("join the GPUs", error))
        };
        // On a thread that can be left behind, because the call has no deadline.
        let (done, outcome) = mpsc::channel();
        std::thread::Builder::new().spawn(move || drop(done.send(join())))?;
        let Ok(handle) = outcome.recv_timeout(patience) else {
            bail!("NCCL did not join the GPUs within {patience:?}; see NCCL_SOCKET_IFNAME")
        };
        Ok(Self { handle: handle?.into(), gpu: gpu.clone() })
    }

    pub fn exchange(&self, sends: &[Transfer], receives: &[Transfer]) -> Result<()> {
        const BYTES: sys::ncclDataType_t = sys::ncclDataType_t::ncclUint8;
        let located = |transfers: &[Transfer]| {
            let locate = |(peer, x): &Transfer| {
                let bytes = x.elem_count() * x.dtype().size_in_bytes();
                Ok((self.gpu.dense(x, x.dtype())?, bytes, int(*peer)?))
            };
            transfers.iter().filter(|(_, x)| x.elem_count() > 0).map(locate).collect()
        };
        let [sends, receives]: [Result<Vec<_>>; 2] = [located(sends), located(receives)];
        let (sends, receives) = (sends?, receives?);
        let (handle, stream) = (lock(&self.handle), self.gpu.stream.cu_stream().cast());
        self.gpu.bind()?;
        result::group_start().map_err(|error| failure("start an exchange", error))?;
        let sent = sends.into_iter().try_for_each(|(at, bytes, peer)| {
            // SAFETY: the tensor has that many bytes, and is freed on the same stream, so later.
            unsafe { result::send(at as _, bytes, BYTES, peer, handle.0, stream) }.map(drop)
        });
        let received = receives.into_iter().try_for_each(|(at, bytes, peer)| {
            // SAFETY: as above, and nothing has read the tensor yet.
            unsafe { result::recv(at as _, bytes, BYTES, peer, handle.0, stream) }.map(drop)
        });
        let ended = result::group_end().map(drop);
        sent.and(received).and(ended).map_err(|error| failure("exchange tensors", error))
    }
}
