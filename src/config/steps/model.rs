//! The steps about the checkpoint.

use super::Draft;
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::options::Device;
use crate::progress::SILENT;
use crate::runner::ModelLoader;

pub fn source(draft: &mut Draft) -> Result<()> {
    let model: String = draft.read("model")?;
    if !crate::config::PLACEHOLDERS.contains(&model.as_str()) {
        // This finds a folder or checks an id's form, and fetches nothing.
        Checkpoint::open(&model, draft.get("revision")?.as_deref(), SILENT)?;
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
    let loader = ModelLoader::open(&options, options.selection(true, true), SILENT)?;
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
    let bytes = loader.plan.bf16_bytes();
    draft.set("weight_bytes", bytes, "two bytes for each parameter")
}
