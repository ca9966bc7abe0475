//! Running a batch so that no sample's bits depend on the others, with CUDA graphs where they are on.
//!
//! A CPU takes the whole batch at once. A GPU takes one sample at a time, since cuBLASLt's
//! summation order depends on the batch size. This is the only place where a batch is split.

use candle_core::{Error, Result};
use rollflow_kernels::{Call, Kernels, Tensor, Work};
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

/// None of this changes a result.
#[derive(Clone, Copy)]
pub struct GraphOptions {
    pub uses_graphs: bool,
    pub streams: usize,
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
    let call = |input: &I| {
        let mut tensors = Vec::new();
        input.map_tensors(&mut |tensor| {
            tensors.push(tensor.clone());
            tensor.clone()
        });
        let key = serde_json::to_vec(&key(input)).map_err(Error::wrap)?;
        Ok(Call { tensors, settings: key.into_iter().map(usize::from).collect() })
    };
    let calls = inputs.iter().map(call).collect::<Result<Vec<_>>>()?;
    let work = Work { name: "", graphs: options.uses_graphs, lanes: options.streams };
    kernels.each_sample(work, &calls, &|one| {
        let tensors = &one[0].tensors;
        let index = calls.iter().position(|call| call.settings == one[0].settings).unwrap_or(0);
        let mut next = 0;
        let input = inputs[index].map_tensors(&mut |_| {
            next += 1;
            tensors[next - 1].clone()
        });
        forward(&[input])
    })
}
