//! Timings of single kernels, and of a full-size model with random weights.

use rollflow_kernels::{Isa, Kernels};
use serde::Serialize;
use serde_json::json;

use crate::checkpoint::Checkpoint;
use crate::engine::Engine;
use crate::error::{Computed, Result};
use crate::options::EngineOptions;
use crate::pipelines::Selection;
use crate::progress::Report;
use crate::request::{Array, RawRequest, values};

const SD35_MEDIUM: &str = include_str!("../../assets/random/sd3.5-medium.json");
const TEXT_TOKENS: usize = 77 + 256;

#[derive(Default, Serialize)]
pub struct Timing {
    pub name: String,
    pub seconds: f64,
    pub flops_per_second: Option<f64>,
    pub bytes_per_second: Option<f64>,
}

pub fn time_kernels(kernels: &Kernels) -> Result<Vec<Timing>> {
    let rates = rollflow_kernels::check::rates(kernels).computed()?.into_iter();
    let timings = rates.map(|rate| Timing {
        name: rate.name.to_owned(),
        seconds: rate.seconds,
        flops_per_second: rate.flops.map(|flops| flops / rate.seconds),
        bytes_per_second: rate.bytes.map(|bytes| bytes / rate.seconds),
    });
    Ok(timings.collect())
}

/// One prompt's group, unguided, through the whole loop. Each time is the best of three requests.
pub fn time_model(options: &EngineOptions, report: Report) -> Result<Vec<Timing>> {
    let checkpoint = Checkpoint::random("SD3.5-medium", SD35_MEDIUM, report)?;
    let selection = Selection::Needed { text_encoders: false, vae: true };
    let mut engine = super::start_engine(checkpoint, options, &selection)?;
    let (side, samples, steps) = if engine.is_on_gpu() { (512, 16, 10) } else { (256, 1, 1) };
    let fields = json!({
        "samples_per_prompt": samples, "width": side, "height": side, "steps": steps,
        "cfg_scale": 1, "sde": {}, "seed": 0,
    });
    let noise = |shape: &[usize]| {
        Array::from_f32(shape, &values(&Kernels::Fast(Isa::best()).noise(0, shape).computed()?)?)
    };
    let request = RawRequest::from_json(&fields.to_string())?
        .with_tensor("conditions.embeds", noise(&[1, TEXT_TOKENS, 4096])?)
        .with_tensor("conditions.pooled", noise(&[1, 2048])?);
    let best = |engine: &Engine| {
        (0..3).try_fold([f64::INFINITY; 2], |[step, decode], _| -> Result<_> {
            let timings = engine.rollout_reporting(&request, report)?.header.timings;
            let step = step.min(timings["denoise"] / steps as f64);
            Ok([step, decode.min(timings["decode"] / samples as f64)])
        })
    };
    let timing = |name, seconds| Timing { name, seconds, ..Timing::default() };

    let step_name = format!("SD3.5-medium step, {samples} × {side}²");
    engine.set_cuda_graphs(true)?;
    // The first request plans GEMMs and captures graphs, which the best of three would hide.
    let first = engine.rollout_reporting(&request, report)?.header.timings["denoise"];
    let [step, decode] = best(&engine)?;
    let mut timings = vec![timing(step_name.clone(), step)];
    if engine.is_on_gpu() {
        engine.set_cuda_graphs(false)?;
        timings.push(timing(format!("{step_name}, without graphs"), best(&engine)?[0]));
    }
    timings.push(timing(format!("SD3.5-medium decode, {side}²"), decode));
    timings.push(timing("all steps of the first request".to_owned(), first));
    Ok(timings)
}
