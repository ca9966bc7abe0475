//! From options' values to the engine's own struct.

use std::time::Duration;

use serde_json::Value;

use crate::engine::ranks::Team;
use crate::engine::{EngineOptions, KernelChoice, LoraScaling, Offload, SleepTo};
use crate::error::{Result, from_json, require};
use crate::parallel::{Key, Topology};

/// The options that [`engine_options`] reads.
pub(super) const ENGINE_OPTIONS: &[&str] = &[
    "model",
    "revision",
    "device",
    "threads",
    "dtype",
    "components",
    "kernels",
    "offload",
    "disable_cuda_graph",
    "teacache_calibration",
    "lora",
    "enable_lora",
    "lora_target_modules",
    "lora_scaling",
    "max_loaded_loras",
    "max_lora_rank",
    "sleep_to",
    "state_dir",
    "context_length",
    "max_total_tokens",
    "mem_fraction_static",
    "chunked_prefill_size",
    "disable_radix_cache",
    "cuda_graph_max_bs_decode",
    "tp_size",
    "ep_size",
    "pp_size",
    "sp_size",
    "cfg_parallel",
    "num_gpus",
    "nnodes",
    "node_rank",
    "dist_init_addr",
    "dist_key",
    "dist_timeout",
    "api_key",
];

fn team(read: impl Fn(&str) -> Result<Value>) -> Result<Team> {
    let count = |name| from_json::<usize>(read(name)?);
    let unsized_topology = Topology {
        tensor: 1,
        experts: count("ep_size")?,
        sequence: count("sp_size")?,
        stages: count("pp_size")?,
        guidance: if read("cfg_parallel")? == true { 2 } else { 1 },
        nodes: count("nnodes")?,
    };
    let topology =
        unsized_topology.sized(from_json(read("tp_size")?)?, from_json(read("num_gpus")?)?)?;
    let node = count("node_rank")?;
    require!(node < topology.nodes, "node_rank {node} is not below nnodes {}", topology.nodes);
    let keys = [read("dist_key")?, read("api_key")?];
    Ok(Team {
        topology,
        rank: topology.on_node(node).start,
        address: from_json(read("dist_init_addr")?)?,
        key: keys.iter().find_map(Value::as_str).map(Key::new),
        patience: Duration::from_secs_f64(from_json(read("dist_timeout")?)?),
    })
}

pub(super) fn engine_options(read: impl Fn(&str) -> Result<Value>) -> Result<EngineOptions> {
    let dtype = read("dtype")?;
    Ok(EngineOptions {
        team: team(&read)?,
        model: from_json(read("model")?)?,
        revision: from_json(read("revision")?)?,
        device: from_json::<String>(read("device")?)?.parse()?,
        threads: from_json(read("threads")?)?,
        dtype: if dtype == "auto" { None } else { from_json(dtype)? },
        components: from_json(read("components")?)?,
        kernels: if read("kernels")? == "reference" {
            KernelChoice::Reference
        } else {
            KernelChoice::Fast
        },
        offload: match read("offload")?.as_str() {
            Some("none") => Offload::None,
            Some("text-encoders") => Offload::TextEncoders,
            Some("idle-expert") => Offload::IdleExpert,
            _ => Offload::Auto,
        },
        cuda_graphs: read("disable_cuda_graph")? != true,
        lora: from_json::<Option<_>>(read("lora")?)?.unwrap_or_default(),
        teacache_calibration: from_json(read("teacache_calibration")?)?,
        ignores_calibration: false,
        enable_lora: from_json(read("enable_lora")?)?,
        lora_target_modules: from_json(read("lora_target_modules")?)?,
        lora_scaling: match read("lora_scaling")?.as_str() {
            Some("extended") => LoraScaling::Extended,
            _ => LoraScaling::Standard,
        },
        max_loaded_loras: from_json(read("max_loaded_loras")?)?,
        max_lora_rank: from_json(read("max_lora_rank")?)?,
        sleep_to: if read("sleep_to")? == "disk" { SleepTo::Disk } else { SleepTo::Auto },
        state_dir: from_json(read("state_dir")?)?,
        context_length: from_json(read("context_length")?)?,
        max_total_tokens: from_json(read("max_total_tokens")?)?,
        mem_fraction_static: from_json(read("mem_fraction_static")?)?,
        chunked_prefill_size: from_json(read("chunked_prefill_size")?)?,
        prefix_cache: read("disable_radix_cache")? != true,
        cuda_graph_max_bs_decode: from_json::<Option<_>>(read("cuda_graph_max_bs_decode")?)?
            .unwrap_or(EngineOptions::default().cuda_graph_max_bs_decode),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tables_defaults_are_the_librarys() {
        let mut resolver = crate::config::Resolver::new();
        for step in ["hardware", "model", "parallelism", "kernels", "graphs"] {
            resolver.replace(step, |_| Ok(())).unwrap();
        }
        let resolved = resolver.resolve().unwrap().engine_options().unwrap();
        assert_eq!(format!("{resolved:?}"), format!("{:?}", EngineOptions::default()));
    }
}
