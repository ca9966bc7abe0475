//! Running a batch so that no sample's bits depend on the others.

use candle_core::Result;

use crate::{Kernels, Tensor};

/// The most samples that a GPU works on at once. One sample's GEMMs leave part of it idle.
pub const MAX_LANES: usize = 4;

/// One sample's inputs to a stage of a model.
#[derive(Clone)]
pub struct Call {
    /// Contiguous.
    pub tensors: Vec<Tensor>,
    /// Everything else that the stage depends on. It is part of a CUDA graph's key.
    pub settings: Vec<usize>,
}

/// How a GPU is to run some work. None of this changes a result.
#[derive(Clone, Copy)]
pub struct Work {
    /// Work with the same name, settings and shapes must do the same, with the same weights.
    pub name: &'static str,
    pub graphs: bool,
    /// How many samples' graphs may run side by side, each on its own stream.
    pub lanes: usize,
}

/// Returns a contiguous tensor for each call. It may neither upload nor download.
pub(crate) type Body<'a> = &'a dyn Fn(&[Call]) -> Result<Vec<Tensor>>;

impl Kernels {
    /// Runs `body` on the calls: on a CPU all at once, which reads the weights once; on a GPU each
    /// alone, so that every GEMM has the same shape whatever the batch.
    pub fn each_sample(&self, work: Work, calls: &[Call], body: Body) -> Result<Vec<Tensor>> {
        match self {
            Self::Cuda(gpu) => gpu.each_sample(work, calls, body),
            _ => body(calls),
        }
    }
}
