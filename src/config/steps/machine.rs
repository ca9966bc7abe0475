//! The steps about the machine that the model runs on.

use super::{Draft, Step};
use crate::config::resolved::{ENGINE_OPTIONS, engine_options};
use crate::engine::{Device, Hardware};
use crate::error::{Result, require};
use crate::memory;

pub const HARDWARE: Step = Step {
    name: "hardware",
    reads: ENGINE_OPTIONS,
    sets: &["device", "base_gpu_id"],
    needs_model: false,
    run: hardware,
};

fn hardware(draft: &mut Draft) -> Result<()> {
    let mut options = engine_options(|name| draft.read(name))?;
    if let Some(ordinal) = draft.read("base_gpu_id")? {
        let device: String = draft.read("device")?;
        let agrees =
            ["auto", "cuda"].contains(&device.as_str()) || options.device == Device::Cuda(ordinal);
        require!(agrees, "base_gpu_id {ordinal} disagrees with device {device}");
        options.device = Device::Cuda(ordinal);
    }
    let Hardware { kernels, fallback } = Hardware::open(&options)?;
    fallback.iter().for_each(|why| draft.warn(why));
    match options.device {
        Device::Cuda(ordinal) => {
            draft.set("device", &format!("cuda:{ordinal}"), &kernels.device_name())
        }
        _ if kernels.is_gpu() => draft.set("device", "cuda:0", &kernels.device_name()),
        _ => draft.set("device", "cpu", fallback.as_deref().unwrap_or("no GPU can be used")),
    }
}

fn is_on_gpu(draft: &Draft) -> Result<bool> {
    Ok(draft.read::<String>("device")?.starts_with("cuda"))
}

pub const PARALLELISM: Step = Step {
    name: "parallelism",
    reads: &[],
    sets: &["threads"],
    needs_model: true,
    run: parallelism,
};

fn parallelism(draft: &mut Draft) -> Result<()> {
    if draft.get("threads")?.is_some() {
        return Ok(());
    }
    let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get().min(1024));
    draft.set("threads", &cores.to_string(), "one for each core")
}

pub const KERNELS: Step = Step {
    name: "kernels",
    reads: &["kernels", "device"],
    sets: &["dtype"],
    needs_model: true,
    run: kernels,
};

fn kernels(draft: &mut Draft) -> Result<()> {
    if draft.read::<String>("kernels")? == "reference" {
        draft.warn("with the reference kernels, a sample depends on the requests beside it");
    }
    if is_on_gpu(draft)? { draft.set("dtype", "bf16", "a GPU's only type") } else { Ok(()) }
}

pub const GRAPHS: Step = Step {
    name: "graphs",
    reads: &["device"],
    sets: &["disable_cuda_graph"],
    needs_model: true,
    run: graphs,
};

fn graphs(draft: &mut Draft) -> Result<()> {
    if is_on_gpu(draft)? {
        Ok(())
    } else {
        draft.set("disable_cuda_graph", "true", "a CPU has no graphs")
    }
}

pub const MEMORY: Step = Step {
    name: "memory",
    reads: &["device", "dtype", "weight_bytes", "mem_fraction_static"],
    sets: &["memory_budget_bytes"],
    needs_model: true,
    run: memory,
};

/// The budget is the host's, where results gather whatever the device.
fn memory(draft: &mut Draft) -> Result<()> {
    let (None, Some(available)) = (draft.get("memory_budget_bytes")?, memory::available()) else {
        return Ok(());
    };
    let widening = if draft.read::<String>("dtype")? == "f32" { 2.0 } else { 1.0 };
    let weights =
        if is_on_gpu(draft)? { None } else { draft.read::<Option<f64>>("weight_bytes")? };
    let left = available as f64 - widening * weights.unwrap_or(0.0);
    let budget = (draft.read::<f64>("mem_fraction_static")? * left).floor().max(1.0);
    draft.set(
        "memory_budget_bytes",
        &budget.to_string(),
        "mem_fraction_static of what the weights leave",
    )
}
