//! The options that an engine is loaded with. Each public field is a row of the table.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use rollflow_kernels::ComputeDtype;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::table::{MAX_THREADS, Spec};
use crate::checkpoint::component_paths;
use crate::error::{Error, Result, from_json, invalid, require};
use crate::parallel::{DistKey, ParallelConfig, Topology};
use crate::pipelines::Selection;
use crate::weights::{Precision, Quantization};

/// How a model is loaded. `rollflow serve --help` gives each option's default.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EngineOptions {
    /// `demo`, a folder in the layout of diffusers or transformers, a hub id, or a single file.
    pub model: String,
    /// A branch, tag or commit of a hub id.
    pub revision: Option<String>,
    /// Files or folders that stand in for the denoisers, each as `PATH[@EXPERT]`.
    #[serde(default)]
    pub transformer_path: Vec<String>,
    /// The same for any component, each as `NAME=PATH`.
    #[serde(default)]
    pub component_path: Vec<String>,
    pub device: Device,
    /// All cores by default. The count never changes a result.
    pub threads: Option<usize>,
    /// The type that weights are kept in; by default, the one that they are stored in. A GPU
    /// always keeps them in bf16.
    pub dtype: Option<Precision>,
    /// What the linear layers of the blocks are packed into, unless they are stored quantized.
    pub quantization: Option<Quantization>,
    /// What a CPU rounds the inputs of GEMMs and attention to; by default, f32. A GPU's is bf16.
    pub compute_dtype: Option<ComputeDtype>,
    /// The checkpoint's folders to load, such as `transformer` and `vae`; by default, all.
    pub components: Option<Vec<String>>,
    pub kernels: KernelChoice,
    pub attention_backend: AttentionBackend,
    pub offload: Offload,
    /// Whether a GPU replays denoising steps as CUDA graphs. It never changes a result.
    #[serde(rename = "disable_cuda_graph", with = "negated")]
    pub cuda_graphs: bool,
    /// A file from `rollflow calibrate`, in place of any coefficients that the model has.
    pub teacache_calibration: Option<PathBuf>,
    /// Skips the checkpoint's calibration, which may no longer fit the model.
    #[serde(default)]
    pub(crate) ignores_calibration: bool,
    /// Published adapters to load and activate, each as `[NAME=]PATH[@EXPERT][:SCALE]`.
    #[serde(default)]
    pub lora: Vec<String>,
    /// Accept adapters; a diffusion model then refuses full weights. `lora` implies it.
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
    /// The tokens that the KV cache holds. Neither this option nor the ones below change a result.
    pub max_total_tokens: Option<usize>,
    /// The share of the memory that the weights leave which a GPU's KV cache takes by default.
    pub mem_fraction_static: f64,
    /// The most tokens of prompts in a batch.
    pub chunked_prefill_size: Option<usize>,
    #[serde(rename = "disable_radix_cache", with = "negated")]
    pub prefix_cache: bool,
    /// The most sequences that are decoded as a CUDA graph.
    #[serde(default = "default_cuda_graph_max_bs_decode")]
    pub cuda_graph_max_bs_decode: usize,
    pub(crate) parallel: ParallelConfig,
}

/// The table leaves this option unset, so that giving it to a diffusion model can be warned of.
fn default_cuda_graph_max_bs_decode() -> usize {
    256
}

/// For a field that says the opposite of its option.
mod negated {
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(value: &bool, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bool(!value)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
        bool::deserialize(deserializer).map(|value| !value)
    }
}

/// The options that together make the [`ParallelConfig`].
#[derive(Deserialize)]
struct ParallelOptions {
    tp_size: Option<usize>,
    ep_size: usize,
    sp_size: usize,
    pp_size: usize,
    cfg_parallel: bool,
    num_gpus: Option<usize>,
    nnodes: usize,
    node_rank: usize,
    dist_init_addr: Option<String>,
    dist_key: Option<String>,
    api_key: Option<String>,
    dist_timeout: f64,
}

impl ParallelOptions {
    fn resolve(self) -> Result<ParallelConfig> {
        let Self { ep_size, sp_size, pp_size, nnodes, node_rank, .. } = self;
        let cfg_size = if self.cfg_parallel { 2 } else { 1 };
        let topology = Topology { tp_size: 1, ep_size, sp_size, pp_size, cfg_size, nnodes }
            .sized(self.tp_size, self.num_gpus)?;
        require!(node_rank < nnodes, "node_rank {node_rank} is not below nnodes {nnodes}");
        Ok(ParallelConfig {
            topology,
            rank: topology.ranks_on_node(node_rank).start,
            dist_init_addr: self.dist_init_addr,
            key: self.dist_key.or(self.api_key).as_deref().map(DistKey::new),
            timeout: Duration::from_secs_f64(self.dist_timeout),
        })
    }
}

impl Default for EngineOptions {
    fn default() -> Self {
        let defaults = Spec::of_engine().map(|spec| (spec.name().into(), spec.default_value()));
        Self::from_values(defaults.collect()).expect("the table's defaults are valid")
    }
}

impl EngineOptions {
    pub fn new(model: impl Into<String>) -> Self {
        Self { model: model.into(), ..Self::default() }
    }

    /// `values` has the options in canonical form, by name.
    pub(crate) fn from_values(mut values: Map<String, Value>) -> Result<Self> {
        let unset = [("dtype", "auto"), ("quantization", "none")];
        values.retain(|name, value| {
            !(value.is_null() || unset.iter().any(|unset| name == unset.0 && value == unset.1))
        });
        let mut values = Value::from(values);
        values["parallel"] = json!(from_json::<ParallelOptions>(values.clone())?.resolve()?);
        values["device"] = json!(from_json::<String>(values["device"].take())?.parse::<Device>()?);
        from_json(values)
    }

    /// Pairs of a component and what stands in for it.
    pub(crate) fn component_paths(&self) -> Result<Vec<(String, String)>> {
        component_paths(&self.transformer_path, &self.component_path)
    }

    pub(crate) fn takes_adapters(&self) -> bool {
        self.enable_lora || !self.lora.is_empty()
    }

    /// By default, the ranks of a node divide its cores.
    pub(crate) fn thread_count(&self) -> usize {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        self.threads
            .unwrap_or((cores / self.parallel.topology.ranks_per_node()).clamp(1, MAX_THREADS))
    }

    /// Where a sleeping engine's weights go. `/tmp` is avoided, since it is often in memory.
    pub(crate) fn swap_dir(&self) -> PathBuf {
        let var_tmp = Some(PathBuf::from("/var/tmp"))
            .filter(|path| path.is_dir() && std::env::var_os("TMPDIR").is_none());
        self.state_dir.clone().or(var_tmp).unwrap_or_else(std::env::temp_dir)
    }

    /// The named components, or else those that are needed. An adapter may need any.
    pub(crate) fn selection(&self, text_encoders: bool, vae: bool) -> Selection {
        let [text_encoders, vae] =
            [text_encoders, vae].map(|needed| needed || !self.lora.is_empty());
        self.components.clone().map_or(Selection::Needed { text_encoders, vae }, Selection::Named)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Device {
    /// The first GPU, if this build supports CUDA and there is one; otherwise the CPU.
    Auto,
    Cpu,
    Cuda(usize),
}

impl Device {
    /// The GPU's index, if a GPU is used.
    pub(crate) fn ordinal(self) -> usize {
        if let Self::Cuda(ordinal) = self { ordinal } else { 0 }
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let device = match text {
            "auto" => Some(Self::Auto),
            "cpu" => Some(Self::Cpu),
            "cuda" => Some(Self::Cuda(0)),
            _ => text.strip_prefix("cuda:").and_then(|index| index.parse().ok()).map(Self::Cuda),
        };
        device.ok_or_else(|| invalid!("a device is auto, cpu, cuda or cuda:N"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum KernelChoice {
    Fast,
    /// Plain candle operations on the CPU, for finding faults. Results then depend on their batch.
    Reference,
}

/// What computes a denoiser's attention on a GPU. The two differ by rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum AttentionBackend {
    /// cuDNN on Hopper and later, if it is installed and passes its proof.
    Auto,
    /// On any GPU. Loading fails if it cannot be used.
    Cudnn,
    Rollflow,
}

/// What a GPU leaves on the host and uploads for each use. It never changes a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Offload {
    /// As little as lets the model fit.
    Auto,
    None,
    TextEncoders,
    /// The text encoders, and whichever of two experts is not at work.
    IdleExpert,
    /// The text encoders, and the denoisers' blocks, each of which is copied while the one before runs.
    Layers,
}

/// Which of PEFT's ways to scale an adapter a trainer may use. Files carry their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum LoraScaling {
    /// One alpha over one rank.
    Standard,
    /// Also rsLoRA, `rank_pattern` and `alpha_pattern`.
    Extended,
}

/// Where weights wait while the engine sleeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum SleepTo {
    /// Pinned host memory for a GPU, and disk for a CPU.
    Auto,
    Disk,
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A misspelt `Option` would otherwise stay `None` whatever was given.
    #[test]
    fn every_field_is_a_row_of_the_table() {
        let Value::Object(fields) = json!(EngineOptions::default()) else { panic!() };
        let is_row = |field: &&String| Spec::of_engine().any(|spec| spec.name() == *field);
        let others = Vec::from_iter(fields.keys().filter(|field| !is_row(field)));
        assert_eq!(others, ["ignores_calibration", "parallel"]);
    }
}
