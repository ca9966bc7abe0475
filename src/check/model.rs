//! The checks of one model: accuracy, batch invariance and replay. An LLM's are in `llm`.

use std::collections::HashSet;

use image::{GrayImage, Luma, Rgb, RgbImage};
use rollflow_kernels::ComputeDtype;
use serde_json::json;

use super::distance::{BF16_LIMIT, Distance, F32_LIMIT};
use super::{Reporter, lifecycle, llm, start_engine};
use crate::checkpoint::Checkpoint;
use crate::engine::Engine;
use crate::error::{ErrorKind, Result};
use crate::options::{Device, EngineOptions, KernelChoice};
use crate::parallel::Topology;
use crate::pipelines::ImageInput;
use crate::request::{Array, CfgBranch, InputFiles, RawRequest, Trajectory, attach_images};

/// The reference runs on the CPU, however large the model is.
const MAX_SIDE: usize = 256;

/// A built-in model with a larger default runs at five tokens a side, since the emulator is slow.
const SMALL_SIDE: usize = 64;

type Open<'a, 'r> = &'a dyn Fn() -> Result<Checkpoint<'r>>;

/// Unless `is_small`, the reference is given the device's conditions and loads no text encoder.
pub fn run(
    open: Open,
    options: &EngineOptions,
    is_small: bool,
    checks: &mut Reporter,
) -> Result<()> {
    let load = |options: &EngineOptions, text_encoders| {
        let max_total_tokens = options.max_total_tokens.or(Some(1024));
        let options = EngineOptions { max_total_tokens, ..options.clone() };
        start_engine(open()?, &options, &options.selection(text_encoders, true))
    };
    let mut engine = match load(options, true) {
        Err(error) if error.kind() == ErrorKind::TooLarge => {
            checks.row("every check", Err(error));
            return Ok(());
        }
        engine => engine?,
    };
    let reference = EngineOptions {
        device: Device::Cpu,
        parallel: options.parallel.with_topology(Topology::SINGLE),
        kernels: KernelChoice::Reference,
        compute_dtype: None,
        dtype: if engine.is_on_gpu() { Some(crate::Precision::Bf16) } else { options.dtype },
        ..options.clone()
    };
    let is_bf16 = engine.is_on_gpu() || options.compute_dtype == Some(ComputeDtype::Bf16);
    let limit = if is_bf16 { BF16_LIMIT } else { F32_LIMIT };
    let Ok(pipeline) = engine.model().pipeline().cloned() else {
        let load = |options: &EngineOptions| load(options, true);
        return llm::run(engine, &load, [options, &reference], limit, checks);
    };

    let defaults = pipeline.defaults;
    let side = if is_small && defaults.width > SMALL_SIDE {
        5 * pipeline.geometry.size_multiple
    } else {
        defaults.width.min(MAX_SIDE)
    };
    let frames = pipeline.geometry.nearest_frames(2)[1];
    let [width, height] = [side as u32; 2];
    let image =
        RgbImage::from_fn(width, height, |x, y| Rgb([(5 * x) as u8, (7 * y) as u8, (x * y) as u8]));
    let mask = GrayImage::from_fn(width, height, |x, y| Luma([if x > y { 255 } else { 0 }]));
    let request = |mut fields: serde_json::Value| {
        for (name, value) in [("width", side), ("height", side), ("frames", frames), ("seed", 0)] {
            fields[name] = json!(value);
        }
        fields["pixel_dtype"] = json!("f32");
        let mut request = RawRequest::from_json(&fields.to_string())?;
        if pipeline.guidance.skippable_layers == 0 {
            request.fields.skip_layer_guidance = None;
        }
        request.fields.max_sequence_length =
            (is_small && defaults.max_sequence_length > 256).then_some(70);
        if defaults.image.is_condition() {
            request.fields.reference_resolution = defaults.reference_resolution.and(Some(0));
            let mask = (defaults.image == ImageInput::MaskedImage).then(|| mask.clone());
            let files = InputFiles { images: vec![image.clone().into()], mask };
            attach_images(&mut request, &pipeline, files)?;
        }
        crate::Result::Ok(request)
    };

    let single = request(json!({
        "prompts": ["a red circle"], "sigmas": [0.8, 0], "cfg_scale": 1,
        "outputs": ["pixels", "conditions"]}))?;
    let distance = engine.rollout(&single).and_then(|ours| {
        let given = ours.tensors().filter(|(name, _)| !is_small && CfgBranch::of(name).is_some());
        let request = given.fold(single, |request, (name, x)| request.with_tensor(name, x.clone()));
        largest_distance(&ours, &load(&reference, is_small)?.rollout(&request)?)
    });
    checks.near("one step and its image, against the reference", distance, limit);

    let groups = request(json!({
        "prompts": ["a red circle", "a large blue square on white"], "samples_per_prompt": 2,
        "steps": 3, "cfg_scale": 3, "shared_noise": true, "sde": {"steps": [0, 2]},
        "skip_layer_guidance": {"layers": [0], "start": 0.5, "stop": 1},
    }))?;
    let Some(batched) = checks.prerequisite("every check of exactness", engine.rollout(&groups))
    else {
        return Ok(());
    };
    let again = |engine: &Engine| reproduces(engine, &groups, &batched);
    checks.exact("the same request twice", again(&engine));
    checks.exact("2 × 2 groups: no two samples alike", Ok(are_distinct(&batched)));
    checks.exact("a sample alone and in a batch", same_alone(&engine, &batched));
    checks.exact("replay against rollout", replays_exactly(&engine, &batched));
    if engine.is_on_gpu() {
        engine.set_cuda_graphs(!options.cuda_graphs)?;
        checks.exact("graphs on against off", again(&engine));
        engine.set_cuda_graphs(options.cuda_graphs)?;
    }
    let step = request(
        json!({"prompts": ["a red circle"], "sigmas": [0.95, 0], "cfg_scale": 1, "outputs": [], "lora": []}),
    )?;
    lifecycle::run(&mut engine, step, &open()?, limit, checks);
    Ok(())
}

fn are_distinct(group: &Trajectory) -> bool {
    let pixels: HashSet<_> =
        (0..group.rows()).map(|row| group.tensors["pixels"].at(&[row])).collect();
    pixels.len() == group.rows()
}

pub fn same_tensors(ours: &Trajectory, expected: &Trajectory) -> bool {
    ours.tensors().eq(expected.tensors())
}

pub fn reproduces(engine: &Engine, request: &RawRequest, expected: &Trajectory) -> Result<bool> {
    Ok(same_tensors(&engine.rollout(request)?, expected))
}

pub fn replays_exactly(engine: &Engine, trajectory: &Trajectory) -> Result<bool> {
    Ok(engine.replay(trajectory)?.drift().max == 0.0)
}

pub fn same_alone(engine: &Engine, batched: &Trajectory) -> Result<bool> {
    [0, batched.rows() - 1].into_iter().try_fold(true, |same, row| {
        let slice = batched.select(&[row])?;
        Ok(same && reproduces(engine, &slice.request(), &slice)?)
    })
}

fn largest_distance(ours: &Trajectory, reference: &Trajectory) -> Result<Distance> {
    let mut largest = Distance::between_steps(ours, reference);
    let is_compared = |name: &str| name.starts_with("conditions.") || name == "pixels";
    for (name, _) in ours.tensors().filter(|(name, _)| is_compared(name)) {
        let values = |trajectory: &Trajectory| trajectory.required(name).map(Array::to_f32);
        largest = largest.max(Distance::between(&values(ours)?, &values(reference)?));
    }
    Ok(largest)
}
