//! The sampling fields that SGLang's and vLLM-Omni's routes have in common.

use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::models::named_adapters;
use crate::options::value::parse_size;
use crate::pipelines::Pipeline;
use crate::request::json::typed;
use crate::request::{Lora, RequestFields};
use crate::samplers::noise::{Rng, random_seed};
use crate::server::{App, Failure, check_field};

/// A rollout's fields, with the names that these routes give them in errors.
pub const NAMES: [(&str, &str); 14] = [
    ("id", "rid"),
    ("prompts", "prompt"),
    ("negative_prompts", "negative_prompt"),
    ("frames", "num_frames"),
    ("steps", "num_inference_steps"),
    ("shift", "flow_shift"),
    ("cfg_scale", "guidance_scale"),
    ("cfg_scale_2", "guidance_scale_2"),
    ("embedded_guidance", "guidance_scale"),
    ("seeds", "seed"),
    ("teacache", "enable_teacache"),
    ("keep", "rollout_return_step_indices"),
    ("sde.steps", "rollout_sde_step_indices"),
    ("sde.noise_level", "rollout_noise_level"),
];

/// The same for OpenAI's routes, which have one field for the size.
pub fn with_openai_names(failure: Failure) -> Failure {
    failure.renaming(&NAMES).renaming(&[("width", "size"), ("height", "size")])
}

/// Fields that cannot change a result here.
const WITHOUT_EFFECT: [&str; 13] = [
    "safety_identifier",
    "metadata",
    "input_fidelity",
    "quality",
    "style",
    "user",
    "moderation",
    "vae_use_slicing",
    "vae_use_tiling",
    "allow_dynamic_batching",
    "suppress_logs",
    "fps",
    "save_output",
];

/// Fields for features that we lack. They pass only when they ask for nothing.
const UNSUPPORTED: [&str; 14] = [
    "rollout_extra_streams",
    "rollout_extra_stream_sde_args",
    "rollout_return_outputs_via_store",
    "mask_image",
    "video_url",
    "mask",
    "image",
    "image_path",
    "enable_frame_interpolation",
    "enable_upscaling",
    "enhance_prompt",
    "diffusers_kwargs",
    "extra_params",
    "task_type",
];

const TASKS: [&str; 6] = ["t2i", "i2i", "ti2i", "t2v", "i2v", "ti2v"];

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "a seed or a list of seeds, each a whole number from 0; or -1")]
pub enum Seeds {
    /// Sample i takes this plus i, as in SGLang.
    First(u64),
    Each(Vec<u64>),
    Fresh(FreshSeed),
}

/// -1, which many clients send for "any seed".
#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(try_from = "i64")]
#[schema(value_type = i64)]
pub struct FreshSeed(());

impl TryFrom<i64> for FreshSeed {
    type Error = &'static str;

    fn try_from(seed: i64) -> Result<Self, Self::Error> {
        if seed == -1 { Ok(Self(())) } else { Err("the only seed below 0 is -1") }
    }
}

pub const DISTILLED_WARNING: &str = "guidance_scale is ignored, as in diffusers, because this model is distilled; true_cfg_scale would guide it";

/// Declares a route's body, with the common fields after its own. They are not flattened in, as
/// serde could then not say which one is wrong.
macro_rules! compat_body {
    ($name:ident { $($fields:tt)* }) => {
        #[derive(serde::Deserialize, utoipa::ToSchema)]
        pub struct $name {
            $($fields)*
            prompt: String,
            /// The served model's name, or a loaded adapter's from `/v1/models`.
            model: Option<String>,
            /// For `/abort_request`.
            rid: Option<String>,
            negative_prompt: Option<String>,
            width: Option<usize>,
            height: Option<usize>,
            num_frames: Option<usize>,
            num_inference_steps: Option<usize>,
            /// As in the family's diffusers pipeline: embedded guidance for FLUX's dev models, and else classifier-free.
            guidance_scale: Option<f64>,
            true_cfg_scale: Option<f64>,
            guidance_scale_2: Option<f64>,
            boundary_ratio: Option<f64>,
            strength: Option<f64>,
            reference_resolution: Option<usize>,
            /// At the threshold that the model's calibration recommends.
            enable_teacache: Option<bool>,
            flow_shift: Option<f64>,
            max_sequence_length: Option<usize>,
            seed: Option<super::compat::Seeds>,
            /// `cpu` gives the noise of PyTorch's CPU generator.
            generator_device: Option<String>,
            /// A loaded adapter as `{name, scale}`, or a list of them.
            #[schema(value_type = Option<Vec<crate::request::Lora>>)]
            lora: Option<serde_json::Value>,
            #[serde(flatten)]
            #[schema(ignore)]
            rest: serde_json::Map<String, serde_json::Value>,
        }

        impl $name {
            /// A rollout of `count` samples of the prompt.
            fn raw_request(&self, app: &crate::server::App, count: usize) -> Result<crate::request::RawRequest, Failure> {
                use super::compat::*;
                let lora = chosen_adapters(app, self.model.as_deref(), self.lora.as_ref())?;
                check_rest(&self.rest)?;
                let pipeline = app.pipeline()?;
                let (cfg_scale, embedded_guidance) = guidance(pipeline, self.guidance_scale, self.true_cfg_scale)?;
                let teacache = (self.enable_teacache == Some(true)).then(|| pipeline.calibration(None).map(|calibration| calibration.threshold));
                let fields = crate::request::RequestFields {
                    id: self.rid.clone(),
                    prompts: Some(vec![self.prompt.clone()]),
                    negative_prompts: self.negative_prompt.clone().map(|text| vec![text]),
                    width: self.width,
                    height: self.height,
                    frames: self.num_frames,
                    steps: self.num_inference_steps,
                    cfg_scale,
                    embedded_guidance,
                    cfg_scale_2: self.guidance_scale_2,
                    boundary_ratio: self.boundary_ratio,
                    strength: self.strength,
                    reference_resolution: self.reference_resolution,
                    teacache: teacache.transpose().map_err(|error| Failure::from(error).for_field("enable_teacache"))?,
                    shift: self.flow_shift,
                    max_sequence_length: self.max_sequence_length,
                    rng: Some(rng(self.generator_device.as_deref())?),
                    lora,
                    ..Default::default()
                };
                let mut request = crate::request::RawRequest::from(seeded(app, fields, self.seed.as_ref(), count)?);
                if pipeline.guidance.is_distilled && self.guidance_scale > Some(1.0) {
                    request.options.warnings.push(DISTILLED_WARNING.to_owned());
                }
                Ok(request)
            }
        }
    };
}
pub(super) use compat_body;

/// The adapters that a request's `model` and `lora` choose. `None` stands for the active ones.
pub fn chosen_adapters(
    app: &App,
    model: Option<&str>,
    lora: Option<&Value>,
) -> Result<Option<Vec<Lora>>, Failure> {
    match (named_adapters(app, model)?, adapters(lora)?) {
        (Some(_), Some(_)) => {
            Err(Failure::of_field("lora", "cannot be given when model names an adapter"))
        }
        (named, listed) => Ok(named.or(listed)),
    }
}

/// Lists that are read on the threads that answer requests must be short.
pub fn check_length(field: &str, length: usize) -> Result<(), Failure> {
    const MAX_ENTRIES: usize = 4096;
    check_field(field, length <= MAX_ENTRIES, format!("has more than {MAX_ENTRIES} entries"))
}

pub fn asks_for_nothing(value: &Value) -> bool {
    value.is_null()
        || *value == false
        || *value == ""
        || value.as_array().is_some_and(Vec::is_empty)
        || value.as_object().is_some_and(Map::is_empty)
}

pub fn check_rest(rest: &Map<String, Value>) -> Result<(), Failure> {
    check_length("body", rest.len())?;
    let has_effect =
        |name: &str, value: &Value| !value.is_null() && !WITHOUT_EFFECT.contains(&name);
    for (name, value) in rest.iter().filter(|(name, value)| has_effect(name, value)) {
        check_field(name, UNSUPPORTED.contains(&name.as_str()), "is not a field of this route")?;
        let is_known = |task: &str| TASKS.contains(&task.to_lowercase().as_str());
        let is_our_task = name == "task_type" && value.as_str().is_some_and(is_known);
        let advice = "; images go to /v1/images/edits, /v1/videos or /v1/rollouts";
        let is_file = name.starts_with("image") || name.starts_with("mask");
        let why = format!("is not supported{}", if is_file { advice } else { "" });
        check_field(name, asks_for_nothing(value) || is_our_task, why)?;
    }
    Ok(())
}

/// Anyone may call these routes, so they take no path.
pub fn adapters(lora: Option<&Value>) -> Result<Option<Vec<Lora>>, Failure> {
    let is_switch = lora.is_some_and(Value::is_boolean);
    check_field("lora", !is_switch, "is a list of adapters, or [] for the base model")?;
    let listed = match lora {
        None => return Ok(None),
        Some(Value::Object(fields)) if fields.is_empty() => return Ok(None),
        Some(Value::Array(listed)) => listed.as_slice(),
        Some(entry) => std::slice::from_ref(entry),
    };
    check_length("lora", listed.len())?;
    let parse = |entry: &Value| {
        let given = entry.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        let given: Map<_, _> = given.map(|(name, value)| (name.clone(), value.clone())).collect();
        let why = "takes no path; load it with /load_lora_adapter, then name it";
        check_field("lora", !given.contains_key("path"), why)?;
        typed(given.into()).map_err(|error| Failure::from(error.within("lora")).for_field("lora"))
    };
    listed.iter().map(parse).collect::<Result<_, _>>().map(Some)
}

/// Returns the classifier-free scale and the embedded one. Most families have only the first, which
/// clients name either way, often with 1 in the other field.
pub fn guidance(
    pipeline: &Pipeline,
    guidance_scale: Option<f64>,
    true_cfg_scale: Option<f64>,
) -> Result<(Option<f64>, Option<f64>), Failure> {
    let counts_from_zero = pipeline.guidance.scale_counts_from_zero;
    check_field(
        "guidance_scale",
        !counts_from_zero || guidance_scale.unwrap_or(0.0) >= 0.0,
        "must be 0 or more",
    )?;
    let guidance_scale = guidance_scale.map(|scale| scale + f64::from(counts_from_zero));
    let is_separate = pipeline.guidance.scale_is_embedded || pipeline.guidance.is_distilled;
    let used = true_cfg_scale.filter(|_| is_separate || guidance_scale.is_none());
    check_field("true_cfg_scale", used.unwrap_or(0.0) >= 0.0, "must be 0 or more")?;
    match (guidance_scale, true_cfg_scale) {
        // As in diffusers, FLUX.1-schnell ignores `guidance_scale`.
        _ if pipeline.guidance.scale_is_embedded => {
            Ok((true_cfg_scale, pipeline.defaults.embedded_guidance.and(guidance_scale)))
        }
        _ if pipeline.guidance.is_distilled => Ok((true_cfg_scale, None)),
        (Some(scale), Some(true_scale)) => {
            let agrees = scale == true_scale || scale.min(true_scale) <= 1.0;
            let why = "disagrees with guidance_scale, which for this model is the same thing";
            check_field("true_cfg_scale", agrees, why)?;
            Ok((Some(scale.max(true_scale)), None))
        }
        _ => Ok((guidance_scale.or(true_cfg_scale), None)),
    }
}

/// As in SGLang, `width` and `height` win over `size`.
pub fn set_size(fields: &mut RequestFields, size: Option<&str>) -> Result<(), Failure> {
    if let Some(size) = size.filter(|&size| size != "auto") {
        let (width, height) = parse_size(size)
            .map_err(|_| Failure::of_field("size", "must be auto or WIDTHxHEIGHT"))?;
        fields.width.get_or_insert(width);
        fields.height.get_or_insert(height);
    }
    Ok(())
}

pub fn now() -> u64 {
    std::time::SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}

/// Without a key, a URL's only protection is that it cannot be guessed.
pub fn unguessable_id() -> crate::Result<String> {
    Ok(format!("{:014x}{:014x}", random_seed()?, random_seed()?))
}

/// PyTorch's CUDA noise depends on the GPU, so there is nothing there to match.
pub fn rng(generator_device: Option<&str>) -> Result<Rng, Failure> {
    match generator_device {
        Some("cpu") => Ok(Rng::Torch),
        None | Some("cuda") => Ok(Rng::Chacha),
        Some(_) => Err(Failure::of_field("generator_device", "must be cpu or cuda")),
    }
}

pub fn seeded(
    app: &App,
    fields: RequestFields,
    seeds: Option<&Seeds>,
    count: usize,
) -> Result<RequestFields, Failure> {
    crate::memory::within_limit("samples", count as f64, "max_rows", app.options.max_rows as f64)?;
    let from = |first: u64| (0..count as u64).map(|row| first.saturating_add(row)).collect();
    let seeds = match seeds {
        Some(Seeds::Each(seeds)) => {
            let why = format!("must list {count} seeds, one for each sample");
            check_field("seed", seeds.len() == count, why)?;
            seeds.clone()
        }
        Some(Seeds::First(first)) => from(*first),
        // Halved, so that the last seed still fits in 53 bits.
        None | Some(Seeds::Fresh(_)) => from(random_seed()? / 2),
    };
    Ok(RequestFields { samples_per_prompt: Some(count), seeds: Some(seeds), ..fields })
}
