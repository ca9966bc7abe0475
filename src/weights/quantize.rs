//! `--quantization`: which of a plain checkpoint's layers are packed, and into what.

use rollflow_kernels::{ByteType, QuantType, Scaled};
use serde::{Deserialize, Serialize};

use super::{Layout, Parameter};

/// Each row of a weight gets a scale of its own. Activations are not quantized.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Quantization {
    /// E4M3.
    Fp8,
    Int8,
}

/// What the lists of a transformer's blocks are called.
const BLOCK_LISTS: [&str; 7] = [
    "transformer_blocks",
    "single_transformer_blocks",
    "blocks",
    "block",
    "layers",
    "noise_refiner",
    "context_refiner",
];

impl Quantization {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Fp8 => "fp8",
            Self::Int8 => "int8",
        }
    }

    /// The layers around the blocks are few and sensitive, and so is a router of experts.
    pub(crate) fn type_for(self, parameter: &Parameter) -> Option<QuantType> {
        let byte = match self {
            Self::Fp8 => ByteType::Fp8E4M3,
            Self::Int8 => ByteType::Int8,
        };
        let is_packed = parameter.is_block_matrix()
            && !parameter.keeps_f32
            && !parameter.name.ends_with("mlp.gate.weight");
        is_packed.then_some(QuantType::Scaled(Scaled::by_row(byte)))
    }
}

impl Parameter {
    /// The name of the transformer block that it belongs to.
    pub fn block(&self) -> Option<&str> {
        let mut end = 0;
        let mut parts = self.name.split('.').peekable();
        while let Some(part) = parts.next() {
            end += part.len() + 1;
            if let Some(number) = parts.peek().filter(|_| BLOCK_LISTS.contains(&part)) {
                return Some(&self.name[..end + number.len()]);
            }
        }
        None
    }

    /// Whether it is the weight of a linear layer or of an expert, within a block.
    pub fn is_block_matrix(&self) -> bool {
        matches!(self.layout, Layout::Matrix | Layout::Filter)
            && self.shape.len() == 2
            && self.block().is_some()
    }
}
