//! Requests for one end of a rollout: encoding prompts, or decoding latents. Each is checked as a
//! rollout with no steps, so that it takes the same path and gives the same bits.

use crate::error::{Result, invalid, require};
use crate::pipelines::{ImageInput, Pipeline};
use crate::request::fields::{Output, RequestFields};
use crate::request::raw::RawRequest;
use crate::request::tensor_names::{CfgBranch, IMAGES, check_values, is_image};
use crate::samplers::schedule::Solver;

/// Beside `id`, `priority` and `lora`. A size matters only to the images that are encoded.
const ENCODE_FIELDS: [&str; 6] =
    ["prompts", "max_sequence_length", "width", "height", "frames", "reference_resolution"];
const DECODE_FIELDS: [&str; 1] = ["pixel_dtype"];

fn without_steps(fields: RequestFields, output: Output) -> RequestFields {
    RequestFields {
        sigmas: Some(vec![1.0, 0.0]),
        solver: Some(Solver::Euler),
        cfg_scale: Some(1.0),
        outputs: Some(vec![output]),
        ..fields
    }
}

pub fn encoding(pipeline: &Pipeline, request: RawRequest) -> Result<RawRequest> {
    let RawRequest { mut fields, tensors, options } = request;
    fields.check_only(&ENCODE_FIELDS, "encoding")?;
    if let Some(name) = tensors.keys().find(|name| !is_image(name)) {
        return Err(invalid!(field = name, "encoding takes only images, not tensor {name}"));
    }
    if tensors.is_empty() {
        // The model's default size would count against the limits, though nothing has it.
        fields.width.get_or_insert(pipeline.geometry.size_multiple);
        fields.height.get_or_insert(pipeline.geometry.size_multiple);
        fields.frames.get_or_insert(1);
    }
    let fields = without_steps(fields, Output::Conditions);
    Ok(RawRequest { fields, tensors, options })
}

pub fn decoding(pipeline: &Pipeline, request: RawRequest) -> Result<RawRequest> {
    let RawRequest { mut fields, mut tensors, options } = request;
    fields.check_only(&DECODE_FIELDS, "decoding")?;
    let latents = tensors.remove("latents");
    let latents =
        latents.ok_or_else(|| invalid!(field = "latents", "decoding needs the tensor latents"))?;
    check_values("latents", &latents)?;
    let size = pipeline.geometry.size_of(latents.shape());
    let size = size.map_err(|error| error.within("tensor latents").for_field("latents"))?;
    [fields.width, fields.height, fields.frames] = size.map(Some);

    // A rollout's conditions may come along whole. Only an image that is the first frame is used.
    let is_condition = |name: &str| is_image(name) || CfgBranch::of(name).is_some();
    if let Some(name) = tensors.keys().find(|name| !is_condition(name)) {
        return Err(invalid!(field = name, "decoding does not take tensor {name}"));
    }
    let first_frame = [IMAGES[0].pixels, IMAGES[0].latent];
    let has_first_frame = pipeline.defaults.image == ImageInput::FirstFrame;
    tensors.retain(|name, _| has_first_frame && first_frame.contains(&name.as_str()));
    let num_samples = latents.shape()[0];
    let num_images = tensors.values().find_map(|image| image.shape().first().copied());
    let num_groups = num_images.unwrap_or(1);
    require!(
        field = "latents",
        num_samples.is_multiple_of(num_groups),
        "{num_samples} latents do not make a group for each of {num_groups} images"
    );
    fields.prompts = Some(vec![String::new(); num_groups]);
    fields.samples_per_prompt = Some(num_samples / num_groups);
    tensors.insert("initial_latents".to_owned(), latents);
    let fields = without_steps(fields, Output::Pixels);
    Ok(RawRequest { fields, tensors, options })
}
