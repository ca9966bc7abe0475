//! The JSON that a trajectory stores beside its tensors.

use std::collections::BTreeMap;

use rollflow_kernels::ComputeDtype;
use serde::{Deserialize, Serialize};

use super::fields::{Lora, RequestFields};
use crate::pipelines::EXPERTS;
use crate::weights::{LANGUAGE_MODEL, Precision, Quantization, WeightFile};

pub const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub format: u32,
    pub request: RequestFields,
    #[serde(flatten)]
    pub provenance: Provenance,
    /// The text encoders behind the prompts' conditions. Without T5 a prompt means something else.
    pub text_encoders: Vec<String>,
    /// The names of the tensors that came with the request.
    pub given: Vec<String>,
    /// The calibration that chose which steps to skip.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub teacache_calibration: Option<serde_json::Value>,
    /// A language model's, one for each sample.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub completions: Option<Vec<Completion>>,
    /// The tokens that `min_new_tokens` banned, some of which only the tokenizer names.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stop_tokens: Option<Vec<u32>>,
    pub denoiser_evaluations: u64,
    pub warnings: Vec<String>,
    /// Seconds, by stage.
    pub timings: BTreeMap<String, f64>,
}

impl Header {
    pub fn is_text(&self) -> bool {
        self.completions.is_some()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Completion {
    pub text: String,
    pub finish_reason: FinishReason,
}

/// In SGLang's shape.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum FinishReason {
    Stop { matched: serde_json::Value },
    Length { length: usize },
    Abort { message: String },
}

/// What produced a result.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Provenance {
    pub model: String,
    /// The hub commit, for a model from the hub.
    pub revision: Option<String>,
    /// The files and folders that stood in for the model's own as it was loaded, by component.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub weight_files: BTreeMap<String, WeightFile>,
    pub engine: EngineInfo,
    pub weight_version: String,
    pub adapters: Vec<AdapterInfo>,
}

impl Provenance {
    /// Why a replay with this model of a rollout by `origin` will drift, if it will. A replay may leave
    /// out encoders and the VAE, so those count only if both name a file.
    pub fn cause_of_drift(&self, origin: &Self) -> Option<String> {
        let names = self.weight_files.keys().chain(origin.weight_files.keys());
        // After an update, the files no longer say what the weights are.
        let is_as_loaded = self.is_as_loaded() && origin.is_as_loaded();
        let other_file = names.filter(|_| is_as_loaded).find_map(|name| {
            let files = [origin, self].map(|side| side.weight_files.get(name));
            let [then, now] = files.map(|file| file.map_or("the model's own", |file| &file.path));
            let differ = match files {
                [Some(then), Some(now)] => {
                    (&then.sample_hash, &then.types) != (&now.sample_hash, &now.types)
                }
                _ => EXPERTS.contains(&name.as_str()) || name == LANGUAGE_MODEL,
            };
            differ.then(|| {
                format!("the rollout's {name} came from {then}, and the replay's, from {now}, has other weights")
            })
        });
        other_file.or_else(|| self.engine.cause_of_drift(&origin.engine))
    }

    /// Whether nothing shows that the base weights were updated. An adapter has a version of its own.
    pub fn is_as_loaded(&self) -> bool {
        self.weight_version == "0" || !self.adapters.is_empty()
    }

    /// The adapters, as a request names them.
    pub fn loras(&self) -> Vec<Lora> {
        let lora = |used: &AdapterInfo| Lora { name: used.name.clone(), scale: used.scale };
        self.adapters.iter().map(lora).collect()
    }

    /// An adapter to replay with. Without a scale, it has the one that it had in the rollout.
    pub fn lora(&self, name: &str, scale: Option<f64>) -> Lora {
        let used = self.adapters.iter().find(|used| used.name == name);
        Lora { name: name.to_owned(), scale: scale.or(used.map(|used| used.scale)).unwrap_or(1.0) }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AdapterInfo {
    pub name: String,
    pub scale: f64,
    pub checksum: String,
    /// Each distinct alpha over rank among the adapter's layers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub layer_scales: Vec<f64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EngineInfo {
    pub version: String,
    pub device: String,
    pub kernels: String,
    /// The type that weights were converted to, if any.
    pub dtype: Option<Precision>,
    /// What plain weights were packed into as they were loaded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quantization: Option<Quantization>,
    /// A CPU's, unless it is f32.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub compute_dtype: Option<ComputeDtype>,
    /// On a GPU, results depend on the versions of these two libraries.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cublaslt: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nvrtc: Option<String>,
    /// For a diffusion model on a GPU: `cudnn` or `rollflow`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attention_backend: Option<String>,
    /// Its version, if it is the attention backend.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cudnn: Option<String>,
}

impl EngineInfo {
    pub(crate) fn compute_dtype(&self) -> ComputeDtype {
        self.compute_dtype.unwrap_or_default()
    }

    pub(crate) fn set_compute_dtype(&mut self, dtype: ComputeDtype) {
        self.compute_dtype = (dtype != ComputeDtype::F32).then_some(dtype);
    }

    /// Names the denoiser's attention: this version of cuDNN, or else our kernel.
    pub(crate) fn set_attention(&mut self, cudnn: Option<String>) {
        let backend = if cudnn.is_some() { "cudnn" } else { "rollflow" };
        self.attention_backend = Some(backend.to_owned());
        self.cudnn = cudnn;
    }

    /// Why a replay by this engine of a rollout by `origin` will drift, if it will.
    fn cause_of_drift(&self, origin: &Self) -> Option<String> {
        let quantization =
            |engine: &Self| engine.quantization.map_or("none", Quantization::name).to_owned();
        let attention = |engine: &Self| match &engine.cudnn {
            Some(version) => format!("cuDNN {version}"),
            None => "rollflow's attention kernel".to_owned(),
        };
        let pairs = [
            ("on", Some(&origin.device), Some(&self.device)),
            ("with quantization", Some(&quantization(origin)), Some(&quantization(self))),
            ("with cuBLASLt", origin.cublaslt.as_ref(), self.cublaslt.as_ref()),
            ("with NVRTC", origin.nvrtc.as_ref(), self.nvrtc.as_ref()),
            ("with", Some(&attention(origin)), Some(&attention(self))),
        ];
        pairs.into_iter().find_map(|(what, then, now)| {
            let (then, now) = then.zip(now).filter(|(then, now)| then != now)?;
            Some(format!("a rollout {what} {then} drifts when replayed {what} {now}"))
        })
    }
}
