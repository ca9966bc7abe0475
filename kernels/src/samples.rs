//! Running a batch one sample at a time, so that every GEMM has one shape whatever the batch.

use candle_core::Result;

use crate::{Kernels, Tensor};

/// The most samples that a GPU works on at once. One sample's GEMMs leave part of it idle.
pub const MAX_STREAMS: usize = 4;

pub struct SampleInput {
    /// Contiguous.
    pub tensors: Vec<Tensor>,
    /// Samples with the same key and shapes share a CUDA graph, so they must do the same work, with
    /// the same weights.
    pub key: Vec<u8>,
}

/// None of this changes a result.
#[derive(Clone, Copy)]
pub struct GraphOptions {
    pub uses_graphs: bool,
    /// How many samples' graphs may run side by side.
    pub streams: usize,
}

/// Takes a sample's index and tensors, and returns a contiguous tensor. It may neither upload nor
/// download.
pub(crate) type Forward<'a> = &'a dyn Fn(usize, &[Tensor]) -> Result<Tensor>;

impl Kernels {
    pub fn each_sample(
        &self,
        options: GraphOptions,
        samples: &[SampleInput],
        forward: Forward,
    ) -> Result<Vec<Tensor>> {
        match self {
            Self::Cuda(gpu) if options.uses_graphs => {
                gpu.run_graphs(options.streams, samples, forward)
            }
            _ => (0..samples.len()).map(|index| forward(index, &samples[index].tensors)).collect(),
        }
    }
}
