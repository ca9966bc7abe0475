//! Moving tensors between the GPUs of several processes.

use std::sync::Arc;
use std::time::Duration;

use candle_core::{DType, Result, bail};

use crate::cuda::nccl::{Communicator, Nccl};
use crate::{Kernels, Tensor};

/// One GPU's end of an NCCL communicator.
pub struct Peers(Arc<Communicator>);

/// A contiguous tensor on this GPU, and the rank that it goes to or comes from.
pub type Transfer = (usize, Tensor);

/// Says why the ranks can no longer work together, once that is so. NCCL may never notice by itself.
pub type IsLost = Box<dyn Fn() -> Option<String> + Send + Sync>;

impl Peers {
    /// Loads NCCL, or says how to install it.
    pub fn check_installed() -> Result<()> {
        Nccl::get().map(drop)
    }

    /// One rank makes the id, and every rank then [joins](Self::join) with it.
    pub fn unique_id() -> Result<Vec<u8>> {
        Nccl::get()?.unique_id()
    }

    /// Returns when all `count` ranks have joined.
    pub fn join(
        kernels: &Kernels,
        unique_id: &[u8],
        [rank, count]: [usize; 2],
        timeout: Duration,
        is_lost: IsLost,
    ) -> Result<Self> {
        let Kernels::Cuda(gpu) = kernels else { bail!("NCCL joins only GPUs") };
        Communicator::open(gpu, unique_id, [rank, count], timeout, is_lost).map(Self)
    }

    /// A tensor to receive into.
    pub fn empty(&self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        self.0.gpu.empty(shape, dtype)
    }

    /// A contiguous form of a view, for sending.
    pub fn packed(&self, x: &Tensor) -> Result<Tensor> {
        crate::cuda::copy::aligned(&self.0.gpu, x, 1)
    }

    /// Queues the transfers as one NCCL group. Each must meet its counterpart, in the same order
    /// for each pair of ranks, or the GPU waits until a rank is lost.
    pub fn exchange(&self, sends: &[Transfer], receives: &[Transfer]) -> Result<()> {
        self.0.exchange(sends, receives)
    }
}
