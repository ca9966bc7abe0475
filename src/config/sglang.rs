//! SGLang's server options that rollflow lacks. One that cannot change a result is accepted and
//! dropped, and one that could is refused by name.

use serde_json::Value;

use crate::error::{Result, invalid, require};
use crate::options::value::Kind;

/// What follows an option on the command line.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arity {
    Switch,
    One,
    Many,
}

/// These choose kernels, placement, scheduling or logging. No code from a checkpoint is ever run, so
/// `trust_remote_code` is among them.
#[rustfmt::skip]
const IGNORED: [(Arity, &[&str]); 3] = [
    (Arity::Switch, &[
        "trust_remote_code", "skip_server_warmup", "warmup", "log_requests", "show_time_cost",
        "enable_cache_report", "enable_request_time_stats_logging", "collect_tokens_histogram",
        "enable_metrics_for_all_schedulers", "enable_deterministic_inference", "sleep_on_idle",
        "enable_torch_compile", "enable_mixed_chunk", "disable_overlap_schedule",
        "disable_cuda_graph_padding", "disable_decode_cuda_graph", "disable_prefill_cuda_graph",
        "disable_piecewise_cuda_graph", "enable_piecewise_cuda_graph", "disable_custom_all_reduce",
        "enable_p2p_check", "enable_nccl_nvls", "enable_symm_mem", "enable_dp_attention",
        "enable_dp_lm_head", "enable_flashinfer_allreduce_fusion", "disable_flashinfer_autotune",
        "disable_shared_experts_fusion", "disable_chunked_prefix_cache", "enable_nan_detection",
        "enable_tokenizer_batch_encode", "enable_draft_weights_cpu_backup",
        "weight_loader_disable_mmap", "enable_hierarchical_cache", "disable_autocast",
        "dit_cpu_offload", "dit_layerwise_offload", "text_encoder_cpu_offload",
        "image_encoder_cpu_offload", "vae_cpu_offload", "pin_cpu_memory", "use_fsdp_inference",
    ]),
    (Arity::One, &[
        "prefill_attention_backend", "decode_attention_backend",
        "mm_attention_backend", "sampling_backend", "grammar_backend", "lora_backend",
        "moe_runner_backend", "moe_a2a_backend", "moe_dense_tp_size", "deepep_mode",
        "schedule_policy", "schedule_conservativeness", "max_prefill_tokens", "page_size",
        "radix_eviction_policy", "hicache_ratio", "hicache_size", "num_continuous_decode_steps",
        "stream_interval", "torch_compile_max_bs", "max_loras_per_batch", "max_device_loras",
        "lora_eviction_policy", "tokenizer_worker_num", "load_balance_method", "cpu_offload_gb",
        "model_loader_extra_config", "watchdog_timeout", "log_level_http", "log_requests_level",
        "decode_log_interval", "nccl_port", "master_port", "scheduler_port", "warmups",
        "warmup_steps",
    ]),
    (Arity::Many, &["cuda_graph_bs", "cuda_graph_bs_decode", "warmup_resolutions"]),
];

/// Dropped with a warning, since its user may expect it to seed requests that have no seed.
const SEED: &str = "random_seed";

/// Options that are accepted only with the listed values, which ask for what we do anyway.
const DEFAULT_ONLY: [(&str, &[&str]); 7] = [
    ("load_format", &["auto", "safetensors"]),
    ("tokenizer_mode", &["auto"]),
    ("model_impl", &["auto", "sglang"]),
    ("kv_cache_dtype", &["auto"]),
    ("disaggregation_mode", &["null"]),
    ("gpu_id_step", &["1"]),
    ("ring_degree", &["1"]),
];

/// Features that we lack and whose absence would matter, by how their options' names start.
#[rustfmt::skip]
const UNSUPPORTED: [(&[&str], &str); 10] = [
    (&["speculative"], "speculative decoding is not supported"),
    (&["quantization_param", "kv_cache_dtype"], "the KV cache is not quantized"),
    (&["torchao"], "use quantization fp8 or int8"),
    (&["vae_path"], "use component_path vae=PATH"),
    (&["disaggregation"], "disaggregation is not supported"),
    (&["ssl", "tls"], "TLS is not supported; put a reverse proxy in front"),
    (&["chat_template", "completion_template", "tokenizer_path", "skip_tokenizer_init",
        "json_model_override_args"],
        "templates, tokenizers and configurations come from the model's folder"),
    (&["allow_auto_truncate", "preferred_sampling_params", "enable_custom_logit_processor"],
        "a request is run as it is given"),
    (&["enable_return_routed_experts", "enable_return_hidden_states", "is_embedding"],
        "only tokens and their log-probabilities are returned"),
    (&["admin_api_key"], "api_key is the only key"),
];

/// The options that the command line takes beside ours.
pub fn accepted() -> impl Iterator<Item = (&'static str, Arity)> {
    let inert =
        IGNORED.iter().flat_map(|&(arity, names)| names.iter().map(move |&name| (name, arity)));
    let limited = DEFAULT_ONLY.iter().map(|&(name, _)| name);
    inert.chain(limited.chain([SEED]).map(|name| (name, Arity::One)))
}

pub fn why_unsupported(name: &str) -> Option<&'static str> {
    let known =
        UNSUPPORTED.iter().find(|(starts, _)| starts.iter().any(|start| name.starts_with(start)));
    known.map(|(_, why)| *why)
}

fn word(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_lowercase)
}

/// Whether a value is one of the ways in which launchers write that a feature is off.
pub fn is_off(value: &Value) -> bool {
    ["", "null", "none", "auto", "false", "[]", "{}"].contains(&&*word(value))
}

/// Whether the option is one to drop. A value that would change a result is an error.
pub fn is_dropped(name: &str, value: &Value) -> Result<bool> {
    let (word, asks_for_nothing) = (word(value), is_off(value));
    if let Some((_, allowed)) = DEFAULT_ONLY.iter().find(|(known, _)| *known == name) {
        let only = format!("only {} is supported", allowed.join(" or "));
        let why = why_unsupported(name).unwrap_or(&only);
        require!(asks_for_nothing || allowed.contains(&&*word), "`{name}` is refused: {why}");
        return Ok(true);
    }
    if let Some(why) = why_unsupported(name) {
        require!(asks_for_nothing, "`{name}` is refused: {why}");
        return Ok(true);
    }
    match accepted().find(|(known, _)| *known == name) {
        // Otherwise a model's name after a switch would be taken for its value, and the demo served.
        Some((_, Arity::Switch)) => Kind::Switch
            .read(value)
            .map(|_| true)
            .map_err(|wanted| invalid!("{name} must be {wanted}, not {value}")),
        known => Ok(known.is_some()),
    }
}

/// What to tell the user of an option that was dropped, if anything.
pub fn warning(name: &str) -> Option<String> {
    let is_backend = name.ends_with("_backend") && accepted().any(|(known, _)| known == name);
    match name {
        SEED => Some(format!("`{SEED}` has no effect; give each request its seed")),
        _ => is_backend.then(|| format!("`{name}` has no effect; rollflow runs its own kernels")),
    }
}
