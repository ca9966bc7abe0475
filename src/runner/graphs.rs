//! Running a batch so that no sample's bits depend on the others, with CUDA graphs where they are on.
//!
//! A CPU takes the whole batch at once. A GPU takes one sample at a time, since cuBLASLt's
//! summation order depends on the batch size. This is the only place where a batch is split.

use candle_core::{Error, Result};
use rollflow_kernels::{GraphOptions, Kernels, SampleInput, Tensor};
use serde::Serialize;

use crate::models::denoisers::PreparedPrompt;
use crate::weights::LoraStack;

/// Everything that a graph depends on, other than the shapes of its inputs.
#[derive(Default, Serialize)]
pub struct GraphKey<'a> {
    pub stage: &'static str,
    pub expert: usize,
    pub lora: LoraStack,
    /// Which of its tensors the prompt has.
    pub prompt: Option<PreparedPrompt<()>>,
    pub skipped_layers: &'a [usize],
    pub returns_hidden: bool,
}

/// One sample's inputs. A graph is captured on copies of their tensors.
pub trait GraphInput {
    fn map_tensors(&self, convert: &mut dyn FnMut(&Tensor) -> Tensor) -> Self;
}

/// `forward` returns a contiguous tensor for each input, and may neither upload nor download.
pub fn run<'a, I: GraphInput>(
    kernels: &Kernels,
    options: GraphOptions,
    inputs: &[I],
    key: impl Fn(&I) -> GraphKey<'a>,
    forward: impl Fn(&[I]) -> Result<Vec<Tensor>>,
) -> Result<Vec<Tensor>> {
    if !kernels.is_gpu() {
        return forward(inputs);
    }
    let flatten = |input: &I| {
        let mut tensors = Vec::new();
        input.map_tensors(&mut |tensor| {
            tensors.push(tensor.clone());
            tensor.clone()
        });
        Ok(SampleInput { tensors, key: serde_json::to_vec(&key(input)).map_err(Error::wrap)? })
    };
    let samples = inputs.iter().map(flatten).collect::<Result<Vec<_>>>()?;
    kernels.each_sample(options, &samples, &|index, tensors| {
        let mut tensors = tensors.iter();
        let input = inputs[index].map_tensors(&mut |x| tensors.next().unwrap_or(x).clone());
        Ok(forward(&[input])?.remove(0))
    })
}
