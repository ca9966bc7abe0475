//! Moving tensors between the GPUs of several processes.

#![cfg_attr(not(feature = "nccl"), expect(unused_variables))]

use std::time::Duration;

use candle_core::{DType, Error, Result, Tensor};

use crate::Kernels;

/// One GPU's end of an NCCL communicator.
pub struct Peers(#[cfg(feature = "nccl")] crate::cuda::nccl::Communicator);

/// A contiguous tensor on this GPU, and the rank that it goes to or comes from.
pub type Transfer = (usize, Tensor);

fn no_nccl<T>() -> Result<T> {
    Err(Error::msg(
        "this build has no NCCL, which several GPUs need; build it with --features nccl",
    ))
}

impl Peers {
    /// Fails in a build that cannot join GPUs.
    pub fn check_built() -> Result<()> {
        if cfg!(feature = "nccl") { Ok(()) } else { no_nccl() }
    }

    /// What one rank makes, and every rank then [joins](Self::join) with.
    pub fn invitation() -> Result<Vec<u8>> {
        #[cfg(feature = "nccl")]
        return crate::cuda::nccl::unique_id();
        #[cfg(not(feature = "nccl"))]
        no_nccl()
    }

    /// Returns when all `count` ranks have joined.
    pub fn join(
        kernels: &Kernels,
        invitation: &[u8],
        [rank, count]: [usize; 2],
        patience: Duration,
    ) -> Result<Self> {
        match kernels {
            #[cfg(feature = "nccl")]
            Kernels::Cuda(gpu) => {
                crate::cuda::nccl::Communicator::open(gpu, invitation, [rank, count], patience)
                    .map(Self)
            }
            _ => no_nccl(),
        }
    }

    /// A tensor to receive into.
    pub fn room(&self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        #[cfg(feature = "nccl")]
        return self.0.gpu.empty(shape, dtype);
        #[cfg(not(feature = "nccl"))]
        no_nccl()
    }

    /// A view as it can be sent.
    pub fn packed(&self, x: &Tensor) -> Result<Tensor> {
        #[cfg(feature = "nccl")]
        return crate::cuda::arrange::aligned(&self.0.gpu, x, 1);
        #[cfg(not(feature = "nccl"))]
        no_nccl()
    }

    /// Queues them all together. Each must meet its counterpart, in the same order for each pair of
    /// ranks, or the GPU waits for ever.
    pub fn exchange(&self, sends: &[Transfer], receives: &[Transfer]) -> Result<()> {
        #[cfg(feature = "nccl")]
        return self.0.exchange(sends, receives);
        #[cfg(not(feature = "nccl"))]
        no_nccl()
    }
}
