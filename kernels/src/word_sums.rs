//! A fingerprint of a tensor's bits, which rollflow and PyTorch can both compute on its device.

use candle_core::{DType, bail};
use half::{bf16, f16};

use crate::{Kernels, Result, Tensor};

/// Few enough that a run's sum is exact in an f64. The kernel and the Python client have it too.
pub(crate) const RUN_WORDS: usize = 4096;

fn on_host(words: &[i16]) -> Vec<i64> {
    let sum = |run: &[i16]| {
        run.iter().enumerate().map(|(index, &word)| i64::from(word) * (2 * index as i64 + 1)).sum()
    };
    words.chunks(RUN_WORDS).map(sum).collect()
}

impl Kernels {
    /// Reads floats as signed 16-bit words, and returns `Σ word[j] · (2j + 1)` for each run of 4096.
    /// The weights make a word that has moved show, as well as one that has changed.
    pub fn word_sums(&self, x: &Tensor) -> Result<Vec<i64>> {
        if let (Self::Cuda(gpu), true) = (self, x.is_on_gpu()) {
            let sums = self.download(&crate::cuda::ipc::word_sums(gpu, x)?)?.wait()?;
            return Ok(sums.to_vec1::<f64>()?.into_iter().map(|sum| sum as i64).collect());
        }
        let x = x.flatten_all()?;
        Ok(match x.dtype() {
            DType::BF16 => on_host(bytemuck::cast_slice(&x.to_vec1::<bf16>()?)),
            DType::F16 => on_host(bytemuck::cast_slice(&x.to_vec1::<f16>()?)),
            DType::F32 => on_host(bytemuck::cast_slice(&x.to_vec1::<f32>()?)),
            other => bail!("a tensor of {other:?} has no word sums"),
        })
    }
}
