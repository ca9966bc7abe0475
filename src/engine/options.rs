//! What can be chosen when a model is loaded.

use std::path::PathBuf;
use std::str::FromStr;

use super::ranks::Team;
use crate::checkpoint::DEMO;
use crate::error::{Error, invalid};
use crate::parallel::Topology;
use crate::pipelines::Selection;
use crate::weights::Precision;

pub(super) const MOST_THREADS: usize = 1024;

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EngineOptions {
    /// `demo`, a folder in the layout of diffusers or transformers, or a hub id.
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
    /// A file from `rollflow calibrate`, in place of any coefficients that the model has.
    pub teacache_calibration: Option<PathBuf>,
    /// For making a new one, when the model's own may no longer fit it.
    pub(crate) ignores_calibration: bool,
    /// Published adapters to load and activate, each as `[NAME=]PATH[@EXPERT][:SCALE]`.
    pub lora: Vec<String>,
    /// Whether it takes adapters. A diffusion model then refuses full weights. `lora` implies it.
    pub enable_lora: bool,
    /// The endings of the names of the layers that may be adapted; by default, any linear layer.
    pub lora_target_modules: Option<Vec<String>>,
    pub lora_scaling: LoraScaling,
    pub max_loaded_loras: usize,
    pub max_lora_rank: Option<usize>,
    pub sleep_to: SleepTo,
    /// Where weights wait on disk; by default `TMPDIR`, or `/var/tmp`.
    pub state_dir: Option<PathBuf>,
    /// The most tokens in a language model's prompt and completion together; by default, its own.
    pub context_length: Option<usize>,
    /// The tokens that its KV cache holds. Neither this nor what follows changes a result.
    pub max_total_tokens: Option<usize>,
    /// The share of the memory that the weights leave which a GPU's KV cache takes by default.
    pub mem_fraction_static: f64,
    /// The most tokens of prompts in a batch.
    pub chunked_prefill_size: Option<usize>,
    pub prefix_cache: bool,
    /// The most sequences that are decoded as a CUDA graph.
    pub cuda_graph_max_bs_decode: usize,
    pub(crate) team: Team,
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
            teacache_calibration: None,
            ignores_calibration: false,
            lora: Vec::new(),
            enable_lora: false,
            lora_target_modules: None,
            lora_scaling: LoraScaling::Standard,
            max_loaded_loras: 64,
            max_lora_rank: None,
            sleep_to: SleepTo::Auto,
            state_dir: None,
            context_length: None,
            max_total_tokens: None,
            mem_fraction_static: 0.8,
            chunked_prefill_size: None,
            prefix_cache: true,
            cuda_graph_max_bs_decode: 256,
            team: Team::of(Topology::ALONE),
        }
    }

    pub(crate) fn takes_adapters(&self) -> bool {
        self.enable_lora || !self.lora.is_empty()
    }

    /// Unless it is given, a node's ranks divide its cores.
    pub(crate) fn thread_count(&self) -> usize {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        self.threads.unwrap_or((cores / self.team.topology.per_node()).clamp(1, MOST_THREADS))
    }

    /// `/tmp` is often memory itself.
    pub(crate) fn shelf_folder(&self) -> PathBuf {
        let usual = Some(PathBuf::from("/var/tmp"))
            .filter(|own| own.is_dir() && std::env::var_os("TMPDIR").is_none());
        self.state_dir.clone().or(usual).unwrap_or_else(std::env::temp_dir)
    }

    /// The named components, or else those that are needed. An adapter may need any.
    pub(crate) fn selection(&self, text_encoders: bool, vae: bool) -> Selection {
        let [text_encoders, vae] = [text_encoders, vae].map(|own| own || !self.lora.is_empty());
        self.components.clone().map_or(Selection::Needed { text_encoders, vae }, Selection::Named)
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

impl Device {
    /// Of the GPU, if it comes to one.
    pub(crate) fn ordinal(self) -> usize {
        if let Self::Cuda(ordinal) = self { ordinal } else { 0 }
    }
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
    /// As little as lets the model fit.
    Auto,
    None,
    TextEncoders,
    /// The text encoders, and whichever of two experts is not at work.
    IdleExpert,
}

/// Which of PEFT's ways to scale an adapter a trainer may use. Files carry their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LoraScaling {
    /// One alpha over one rank.
    Standard,
    /// Also rsLoRA, `rank_pattern` and `alpha_pattern`.
    Extended,
}

/// Where weights wait while the engine sleeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SleepTo {
    /// Pinned host memory for a GPU, and disk for a CPU.
    Auto,
    Disk,
}
