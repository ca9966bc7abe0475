//! What can be chosen when a model is loaded.

use std::str::FromStr;

use crate::checkpoint::DEMO;
use crate::error::{Error, invalid};
use crate::pipelines::Selection;
use crate::weights::Precision;

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EngineOptions {
    /// `demo`, a folder in the diffusers layout, or a hub id.
    pub model: String,
    /// A branch, tag or commit of a hub id.
    pub revision: Option<String>,
    pub device: Device,
    /// All cores by default. The count never changes a result.
    pub threads: Option<usize>,
    /// The type that weights are kept in; by default, the one that they are stored in. A GPU
    /// always keeps them in bf16.
    pub dtype: Option<Precision>,
    /// The checkpoint's folders to load, such as `transformer` and `vae`; by default, all.
    pub components: Option<Vec<String>>,
    pub kernels: KernelChoice,
    pub offload: Offload,
    /// Whether a GPU replays denoising steps as CUDA graphs. It never changes a result.
    pub cuda_graphs: bool,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self::new(DEMO)
    }
}

impl EngineOptions {
    pub fn new(model: impl Into<String>) -> Self {
        Self {
            model: model.into(),
            revision: None,
            device: Device::Auto,
            threads: None,
            dtype: None,
            components: None,
            kernels: KernelChoice::Fast,
            offload: Offload::Auto,
            cuda_graphs: true,
        }
    }

    /// The named components, or else those that are needed.
    pub(crate) fn selection(&self, text_encoders: bool, decoder: bool) -> Selection {
        self.components
            .clone()
            .map_or(Selection::Needed { text_encoders, decoder }, Selection::Named)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The first GPU, if this build supports CUDA and there is one; otherwise the CPU.
    Auto,
    Cpu,
    Cuda(usize),
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let device = match text {
            "auto" => Some(Self::Auto),
            "cpu" => Some(Self::Cpu),
            "cuda" => Some(Self::Cuda(0)),
            _ => text.strip_prefix("cuda:").and_then(|index| index.parse().ok()).map(Self::Cuda),
        };
        device.ok_or_else(|| invalid!("a device is auto, cpu, cuda or cuda:N"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KernelChoice {
    Fast,
    /// Plain candle operations on the CPU, for finding faults. Results then depend on their batch.
    Reference,
}

/// What a GPU leaves on the host and uploads for each use. It never changes a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Offload {
    /// The text encoders, if the model would not fit otherwise.
    Auto,
    None,
    TextEncoders,
}
