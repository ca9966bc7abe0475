//! Every option, declared once.

use Group::{Derived, Engine, Process, ServedEngine, Server};
use Kind::*;
use serde_json::Value;

use super::value::Kind;

/// Which commands take an option, and which struct receives it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Group {
    /// Every command that loads a model takes it, into `EngineOptions`.
    Engine,
    /// Only `serve` takes it, into `EngineOptions`. `ServerOptions` may have it too.
    ServedEngine,
    /// Only `serve` takes it, into `ServerOptions`.
    Server,
    /// Every command that loads a model takes it, for its log or for reading the other options.
    Process,
    /// A step of `config` computes it, and it cannot be given.
    Derived,
}

impl Group {
    pub fn is_for_every_command(self) -> bool {
        matches!(self, Engine | Process)
    }
}

pub struct Spec {
    /// Our name, then SGLang's spellings.
    pub names: &'static [&'static str],
    pub group: Group,
    pub kind: Kind,
    /// As it would be typed. Empty for an option that is unset, or that a step fills in.
    pub default: &'static str,
    pub help: &'static str,
}

impl Spec {
    pub fn name(&self) -> &'static str {
        self.names[0]
    }

    /// Null for an option that has no default.
    pub fn default_value(&self) -> Value {
        let default = (!self.default.is_empty()).then(|| self.kind.read(&self.default.into()));
        default.and_then(Result::ok).unwrap_or_default()
    }

    pub fn is_secret(&self) -> bool {
        matches!(self.name(), "api_key" | "dist_key")
    }

    pub fn find(name: &str) -> Option<&'static Self> {
        OPTIONS.iter().find(|spec| spec.names.contains(&name))
    }

    /// The options that go into `EngineOptions`.
    pub fn of_engine() -> impl Iterator<Item = &'static Self> {
        OPTIONS.iter().filter(|spec| matches!(spec.group, Engine | ServedEngine))
    }
}

pub const MAX_COUNT: u64 = 1 << 20;
pub const MAX_THREADS: usize = 1024;
const RANKS: Kind = Count(1, 128);

const fn option(
    group: Group,
    names: &'static [&'static str],
    kind: Kind,
    default: &'static str,
    help: &'static str,
) -> Spec {
    Spec { names, group, kind, default, help }
}

#[rustfmt::skip]
pub const OPTIONS: &[Spec] = &[
    option(Engine, &["model", "model_path"], Text, "demo",
        "A hub id, a folder saved by diffusers or transformers, a single file, or the built-in `demo`"),
    option(Engine, &["revision"], Text, "", "A branch, tag or commit of a hub id"),
    option(Engine, &["transformer_path", "transformer_weights_path"], Paths("PATH[@EXPERT]"), "",
        "The denoiser's safetensors file, GGUF or folder, here or on the hub; model gives the rest"),
    option(Engine, &["component_path", "component_paths"], Paths("NAME=PATH"), "",
        "The same for an encoder or the VAE, such as text_encoder_2=FILE; repeat it for several"),
    option(Engine, &["device"], Device, "auto", "auto (a GPU if there is one), cpu or cuda[:N]"),
    option(Engine, &["threads"], Count(1, MAX_THREADS as u64), "",
        "CPU threads for each rank, by default its share of the cores; never changes a result"),
    option(Engine, &["dtype"], Choice(&["auto", "bf16", "f16", "f32"]), "auto",
        "The type that weights are kept in; auto is as stored, or bf16 on a GPU"),
    option(Engine, &["quantization"], Choice(&["none", "fp8", "int8"]), "none",
        "Pack the linear layers of the blocks as they are loaded or synced, with a scale for each row"),
    option(Engine, &["compute_dtype"], Choice(&["f32", "bf16"]), "",
        "What a CPU rounds the inputs of GEMMs and attention to, by default f32; bf16 is faster with AVX512-BF16"),
    option(Engine, &["components"], List, "",
        "The folders to load, such as transformer,vae; by default, those that are needed"),
    option(Engine, &["kernels"], Choice(&["fast", "reference"]), "fast",
        "`reference` runs plain, slow operations whose results depend on the batch"),
    option(Engine, &["attention_backend"], Choice(&["auto", "cudnn", "rollflow"]), "auto",
        "A denoiser's attention on a GPU; auto is cudnn on Hopper and later, if it is installed"),
    option(Engine, &["offload"], Choice(&["auto", "none", "text-encoders", "idle-expert", "layers"]), "auto",
        "What a GPU leaves on the host between uses; never changes a result"),
    option(Engine, &["disable_cuda_graph"], Switch, "false",
        "Launch a GPU's kernels one by one; never changes a result"),
    option(Engine, &["lora", "lora_path", "lora_paths"], Paths("[NAME=]PATH[@EXPERT][:SCALE]"), "",
        "An adapter to apply: a file, a folder or a hub id; repeat it to stack several"),
    option(Engine, &["lora_target_modules"], List, "",
        "The endings of the names of the layers that may be adapted; by default, any linear layer"),
    option(Engine, &["teacache_calibration"], Text, "",
        "A file from `rollflow calibrate`, in place of any coefficients that the model has"),
    option(Engine, &["context_length"], Count(1, 1 << 24), "",
        "The most tokens in a language model's prompt and completion; by default, its own"),
    option(Engine, &["max_total_tokens"], Count(1, 1 << 31), "",
        "The tokens that its KV cache holds; by default, by the free memory"),
    option(Engine, &["chunked_prefill_size"], Count(1, MAX_COUNT), "",
        "The most tokens of prompts in a batch; never changes a result"),
    option(Engine, &["disable_radix_cache"], Switch, "false",
        "Keep no prompt's keys and values for later requests; never changes a result"),
    option(Engine, &["tp_size", "tensor_parallel_size", "tp"], RANKS, "",
        "Ranks that divide each layer; by default, what the other sizes leave of num_gpus, or 1"),
    option(Engine, &["ep_size", "expert_parallel_size", "ep"], RANKS, "1",
        "Groups of those ranks that each hold different experts"),
    option(Engine, &["pp_size", "pipeline_parallel_size", "pp"], RANKS, "1",
        "Stages that divide a language model's layers"),
    option(Engine, &["sp_size", "sp_degree", "ulysses_degree"], RANKS, "1",
        "Ranks that divide a video's tokens"),
    option(Engine, &["cfg_parallel", "enable_cfg_parallel"], Switch, "false",
        "Run the two branches of guidance on ranks of their own"),
    option(Engine, &["num_gpus"], RANKS, "", "All of this engine's ranks, on all its nodes"),
    option(Engine, &["dist_timeout"], Seconds, "1800",
        "Seconds that a rank waits for another that is alive: to arrive, download, load or compute"),
    option(Process, &["log_level"], Choice(&["error", "warning", "info", "debug"]), "info",
        "The least important lines that are logged on standard error"),
    option(Process, &["log_format"], Choice(&["text", "json"]), "text", "`json` is one object a line"),
    option(Process, &["strict_config"], Switch, "false",
        "Make an unknown key in the configuration file an error, not a warning"),

    option(Server, &["host"], Text, "127.0.0.1", "The address to listen on"),
    option(Server, &["port"], Count(0, 65535), "30000", "The port to listen on; 0 takes a free one"),
    option(ServedEngine, &["api_key"], Text, "", "The bearer token that all routes but health then need"),
    option(Server, &["allow_unauthenticated_control"], Switch, "false",
        "Off loopback and without a key, let anyone pause, abort, sleep and update"),
    option(Server, &["allowed_hosts"], List, "",
        "Names beside localhost that a server on loopback without a key answers to"),
    option(Server, &["served_model_name"], Text, "", "The name that clients know the model by"),
    option(Server, &["default_num_inference_steps", "default_steps"], Count(1, 10_000), "",
        "The steps of a request for an image or a video that gives none; by default, the model's"),
    option(Server, &["default_size"], Size, "", "Its size, unless it has an input image"),
    option(Server, &["default_guidance_scale"], Scale, "", "Its guidance_scale"),
    option(Server, &["default_flow_shift", "default_shift"], Scale, "", "Its flow_shift"),
    option(Server, &["default_negative_prompt"], Prompt, "", "Its negative_prompt"),
    option(Server, &["default_lora"], List, "",
        "Which of the adapters in lora start as the active ones, or `none`; by default, all"),
    option(Server, &["tool_call_parser"], Choice(&["auto", "qwen", "llama3", "none"]), "auto",
        "How a language model writes its tool calls; auto goes by its chat template"),
    option(Server, &["reasoning_parser"], Choice(&["auto", "qwen3", "none"]), "auto",
        "Whether a chat's <think> block becomes reasoning_content; auto goes by the chat template"),
    option(Server, &["max_body_bytes"], Bytes, "16GiB",
        "The most that request bodies may hold, alone or all together"),
    option(Server, &["max_reply_bytes"], Bytes, "64GiB", "The most that a reply's tensors may hold"),
    option(Server, &["max_prompt_bytes"], Bytes, "32KiB", "The longest prompt, before it is truncated"),
    option(Server, &["max_pixels"], Count(1, 1 << 40), "67108864", "The most pixels in a frame"),
    option(Server, &["max_frames"], Count(1, MAX_COUNT), "1024", "The most frames in a sample"),
    option(Server, &["max_steps"], Count(1, 10_000), "1000", "The most steps in a request"),
    option(Server, &["max_rows"], Count(1, MAX_COUNT), "16384", "The most samples in a request"),
    option(Server, &["max_queued_requests"], Count(1, MAX_COUNT), "1024",
        "Requests that are accepted at once, running or waiting"),
    option(Server, &["max_running_requests"], Count(1, MAX_COUNT), "256", "Requests that run at once"),
    option(Server, &["max_connections"], Count(1, MAX_COUNT), "4096", "Connections that are open at once"),
    option(Server, &["request_timeout"], Seconds, "21600",
        "Seconds that a request may wait and run for"),
    option(Server, &["client_timeout"], Seconds, "60",
        "Seconds that a client may stall, or fall behind 16 KiB a second, before it is dropped"),
    option(Server, &["drain_timeout"], Seconds, "30",
        "Seconds that accepted requests get to finish after SIGTERM"),
    option(Server, &["image_store_bytes"], Bytes, "512MiB", "Room for images that URLs point to"),
    option(Server, &["video_store_bytes"], Bytes, "2GiB", "Room for videos that have been made"),
    option(ServedEngine, &["mem_fraction_static", "mem_fraction"], Fraction, "0.8",
        "The share of the memory left after loading that requests and their replies may hold"),
    option(Server, &["memory_budget_bytes"], Bytes, "", "That amount itself, in place of the share"),
    option(Server, &["base_gpu_id"], Count(0, 1024), "", "The first GPU to use, like --device cuda:N"),
    option(ServedEngine, &["cuda_graph_max_bs_decode"], Count(1, MAX_COUNT), "",
        "The most sequences that a language model decodes as a graph; by default, 256"),
    option(Server, &["incremental_streaming_output"], Switch, "false",
        "Let each event from /generate hold only what is new"),
    option(Server, &["enable_metrics"], Switch, "true", "Serve /metrics"),
    option(ServedEngine, &["enable_lora"], Switch, "false",
        "Take adapters; a diffusion model then refuses full weights"),
    option(ServedEngine, &["lora_scaling"], Choice(&["standard", "extended"]), "standard",
        "`extended` lets a trainer send rsLoRA, and ranks and alphas for single layers"),
    option(Server, &["lora_merge_mode"], Choice(&["auto", "dynamic"]), "auto",
        "Both mean the same: adapters are never merged"),
    option(ServedEngine, &["max_loaded_loras", "max_host_loras"], Count(1, 4096), "64",
        "Adapters that are resident at once"),
    option(ServedEngine, &["max_lora_rank"], Count(1, MAX_COUNT), "", "The highest rank that an adapter may have"),
    option(Server, &["weight_update_timeout"], Seconds, "300",
        "Seconds that an update or a sleep waits for requests, and an open update for its sender"),
    option(ServedEngine, &["sleep_to"], Choice(&["auto", "disk"]), "auto",
        "Where weights wait while asleep; auto is pinned host memory for a GPU, disk for a CPU"),
    option(ServedEngine, &["state_dir"], Text, "", "The folder for that; by default TMPDIR, or /var/tmp"),
    option(Server, &["enable_memory_saver"], Switch, "false", "Has no effect: sleep is always there"),
    option(Server, &["enable_weights_cpu_backup"], Switch, "false",
        "Has no effect: weights always outlast a sleep at level 1"),
    option(Server, &["dp_size", "data_parallel_size", "dp", "attn_dp_size"], One, "1", "Must be 1"),
    option(ServedEngine, &["nnodes"], RANKS, "1", "The machines that the ranks are spread over"),
    option(ServedEngine, &["node_rank"], Count(0, 127), "0", "This one's number; only node 0 serves the API"),
    option(ServedEngine, &["dist_init_addr", "nccl_init_addr"], Text, "", "HOST:PORT of node 0, where the nodes meet"),
    option(ServedEngine, &["dist_key"], Text, "", "The secret that nodes know each other by; by default, api_key"),

    option(Derived, &["address"], Text, "", "The host and port, resolved"),
    option(Derived, &["architecture"], Text, "", "The checkpoint's pipeline or model class"),
    option(Derived, &["weight_bytes"], Bytes, "", "The size of the weights, at 16 bits where they are not quantized"),
];

const RETIRED: [(&str, &str); 1] = [("cuda_graph_max_bs", "cuda_graph_max_bs_decode")];

pub fn successor(name: &str) -> Option<&'static str> {
    RETIRED.iter().find(|(old, _)| *old == name).map(|(_, new)| *new)
}

/// What was probably meant by a name that is not an option.
pub fn hint(name: &str) -> Option<String> {
    let names = OPTIONS.iter().filter(|spec| spec.group != Derived).map(Spec::name);
    let scored = names.map(|known| (strsim::jaro_winkler(name, known), known));
    let nearest = scored.max_by(|a, b| a.0.total_cmp(&b.0)).filter(|(score, _)| *score > 0.85);
    let retired = successor(name).map(|new| format!("`{name}` is retired; use `{new}`"));
    retired
        .or(nearest.map(|(_, known)| format!("`{name}` is not an option; did you mean `{known}`?")))
}

pub fn unknown(name: &str) -> String {
    hint(name).unwrap_or_else(|| format!("`{name}` is not an option"))
}
