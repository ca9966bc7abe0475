//! The steps about the checkpoint.

use std::sync::Mutex;

use indicatif::HumanBytes;

use super::Draft;
use crate::checkpoint::{Checkpoint, WeightPath};
use crate::error::Result;
use crate::options::Device;
use crate::progress::{Progress, SILENT};
use crate::runner::ModelLoader;
use crate::sync::lock;

/// Smaller downloads are over before anyone wonders.
const LONG_DOWNLOAD_BYTES: u64 = 100 << 20;

pub fn source(draft: &mut Draft) -> Result<()> {
    let model: String = draft.read("model")?;
    if !crate::config::PLACEHOLDERS.contains(&model.as_str()) {
        // This finds a file or a folder or checks an id's form, and fetches nothing.
        let revision: Option<String> = draft.get("revision")?;
        if WeightPath::of_file(&model, revision.as_deref(), SILENT)?.is_none() {
            Checkpoint::open(&model, revision.as_deref(), SILENT)?;
        }
    }
    if draft.get("lora")?.is_some_and(|listed| !listed.is_empty()) {
        draft.set("enable_lora", "true", "lora implies it")?;
    }
    match draft.get("served_model_name")? {
        Some(_) => Ok(()),
        None => draft.set("served_model_name", &model, "the model's own name"),
    }
}

pub fn model(draft: &mut Draft) -> Result<()> {
    let mut options = draft.engine_options()?;
    options.device = Device::Cpu;
    // Only its header says how large a single file's weights are, so it is downloaded now.
    let announced = Mutex::new(String::new());
    let announce = |Progress { task, total, .. }: Progress| {
        if total >= LONG_DOWNLOAD_BYTES
            && std::mem::replace(&mut *lock(&announced), task.to_owned()) != task
        {
            tracing::info!("downloading {task} ({})", HumanBytes(total));
        }
    };
    let loader = ModelLoader::open(&options, options.selection(true, true), &announce)?;
    draft.set("architecture", loader.model.architecture(), "from the checkpoint")?;
    for name in
        ["context_length", "max_total_tokens", "chunked_prefill_size", "cuda_graph_max_bs_decode"]
    {
        if loader.model.pipeline().is_ok() && draft.get(name)?.is_some() {
            draft.warn(&format!("{name} has no effect on a diffusion model"));
        }
    }
    if options.components.is_none() {
        let names: Vec<&str> =
            loader.plan.components.iter().map(|(component, _)| component.name).collect();
        draft.set("components", names.join(","), "all that the checkpoint has")?;
    }
    if let Some(commit) = loader.checkpoint.commit() {
        draft.set("revision", commit, "the commit that the hub gave")?;
    }
    let bytes = loader.plan.bytes();
    draft.set("weight_bytes", bytes, "two bytes for each parameter that is not quantized")
}
