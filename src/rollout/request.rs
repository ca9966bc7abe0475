//! A rollout request. The engine answers with the same type, its defaults filled in.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::json::{parse_directly, typed};
use super::{Array, Arrays, ElementType, Message};
use crate::error::{Result, invalid, require};
use crate::files;
use crate::memory::JsonSize;
use crate::weights::Precision;

/// What to roll out: G prompts with K samples each. `docs/rollouts.md` describes the fields.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Request {
    pub(crate) fields: Fields,
    pub(crate) tensors: Arrays,
}

/// Declares a JSON object whose fields are all optional, left out when absent, and closed.
macro_rules! optional_fields {
    ($name:ident { $($field:ident: $type:ty,)* }) => {
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
        #[serde(deny_unknown_fields, expecting = "an object")]
        pub struct $name {
            $(#[serde(skip_serializing_if = "Option::is_none")] pub $field: Option<$type>,)*
        }

        impl $name {
            #[allow(dead_code, reason = "errors blame only a request's outermost fields")]
            pub const NAMES: &[&str] = &[$(stringify!($field)),*];

            #[allow(dead_code, reason = "likewise")]
            pub fn given(&self) -> impl Iterator<Item = &'static str> {
                [$(self.$field.as_ref().map(|_| stringify!($field))),*].into_iter().flatten()
            }
        }
    };
}

optional_fields!(Fields {
    id: String,
    prompts: Vec<String>,
    negative_prompts: Vec<String>,
    samples_per_prompt: usize,
    width: usize,
    height: usize,
    frames: usize,
    steps: usize,
    max_sequence_length: usize,
    shift: f64,
    cfg_scale: f64,
    cfg_scale_2: f64,
    boundary_ratio: f64,
    embedded_guidance: f64,
    strength: f64,
    skip_layer_guidance: SkipLayerGuidance,
    sigmas: Vec<f32>,
    timesteps: Vec<f32>,
    solver: Solver,
    sde: Sde,
    latent_dtype: Precision,
    keep: Keep,
    seed: u64,
    seeds: Vec<u64>,
    shared_noise: bool,
    initial_seeds: Vec<u64>,
    step_seeds: Vec<Vec<u64>>,
    rng: Rng,
    lora: Vec<Lora>,
    teacache: f64,
    outputs: Vec<Output>,
    pixel_dtype: PixelType,
    // From here on, a language model's.
    input_ids: Vec<Vec<u32>>,
    messages: Vec<Vec<Value>>,
    chat: bool,
    chat_template_kwargs: BTreeMap<String, Value>,
    continue_final_message: bool,
    max_new_tokens: usize,
    min_new_tokens: usize,
    temperature: f64,
    top_k: i64,
    top_p: f64,
    min_p: f64,
    frequency_penalty: f64,
    presence_penalty: f64,
    repetition_penalty: f64,
    penalize_prompt: bool,
    logit_bias: BTreeMap<String, f64>,
    suppress_tokens: Vec<u32>,
    begin_suppress_tokens: Vec<u32>,
    stop: Vec<String>,
    stop_token_ids: Vec<u32>,
    ignore_eos: bool,
    no_stop_trim: bool,
    skip_special_tokens: bool,
});

/// The fields that both kinds of model take.
const SHARED: [&str; 6] = ["id", "prompts", "samples_per_prompt", "seed", "seeds", "lora"];

optional_fields!(Sde { rule: Rule, noise_level: f64, steps: Vec<usize>, constants: bool, });

optional_fields!(SkipLayerGuidance { layers: Vec<usize>, scale: f64, start: f64, stop: f64, });

/// An adapter to apply, and what to multiply its own scale by.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "an object with a name and a scale")]
pub struct Lora {
    pub name: String,
    #[serde(default = "one")]
    pub scale: f64,
}

fn one() -> f64 {
    1.0
}

/// Declares a choice that JSON and the command line spell the same way.
macro_rules! choice {
    ($name:ident: $($variant:ident),*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum, ToSchema)]
        #[serde(rename_all = "lowercase")]
        pub enum $name { $($variant),* }
    };
}

choice!(Solver: Euler, Dpm2, Unipc);
choice!(Rule: Flow, Dance, Cps);
choice!(Rng: Chacha, Torch);
choice!(Output: Pixels, Conditions, Means);
choice!(PixelType: U8, F32);
choice!(Every: All);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected \"all\" or a list of positions")]
pub enum Keep {
    Every(Every),
    Positions(Vec<usize>),
}

/// The condition that says which of a prompt's rows count.
pub const MASK: &str = "mask";

/// The tensors of a group's pictures, and those of their latents, which win over them.
pub const PICTURES: [[&str; 2]; 6] = [
    ["image", "conditions.image_latent"],
    ["image_2", "conditions.image_latent_2"],
    ["image_3", "conditions.image_latent_3"],
    ["image_4", "conditions.image_latent_4"],
    ["image_5", "conditions.image_latent_5"],
    ["image_6", "conditions.image_latent_6"],
];

pub fn is_picture(tensor: &str) -> bool {
    PICTURES.as_flattened().contains(&tensor)
}

/// Whether a picture must be encoded.
pub fn has_raw_picture(tensors: &Arrays) -> bool {
    PICTURES
        .iter()
        .any(|[picture, latent]| tensors.contains_key(*picture) && !tensors.contains_key(*latent))
}

/// Only masks and pictures may hold whole numbers.
pub fn check_values(name: &str, array: &Array) -> Result<()> {
    let is_mask = Side::of(name).is_some_and(|(_, condition)| condition == MASK);
    let is_raw = PICTURES.iter().any(|[picture, _]| *picture == name);
    if is_mask {
        require!(
            array.to_f32().iter().all(|flag| [0.0, 1.0].contains(flag)),
            "tensor {name} must hold only 0 and 1"
        );
    } else if !(is_raw && array.element_type() == ElementType::U8) {
        array.check_finite(name)?;
        require!(
            !is_raw || array.to_f32().iter().all(|value| (0.0..=1.0).contains(value)),
            "tensor {name} must be u8, or lie between 0 and 1"
        );
    }
    Ok(())
}

/// Which of a group's two prompts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Positive,
    Negative,
}

impl Side {
    /// The name of the tensor that holds this side's `condition`.
    pub fn tensor(self, condition: &str) -> String {
        match self {
            Self::Positive => format!("conditions.{condition}"),
            Self::Negative => format!("negative.{condition}"),
        }
    }

    /// The side and condition that a tensor holds, if it holds one of a prompt's.
    pub fn of(tensor: &str) -> Option<(Self, &str)> {
        [Self::Positive, Self::Negative]
            .into_iter()
            .find_map(|side| Some((side, tensor.strip_prefix(&side.tensor(""))?)))
            .filter(|_| !is_picture(tensor))
    }

    pub fn is_given(self, tensors: &Arrays) -> bool {
        tensors.keys().any(|name| self.owns(name))
    }

    fn owns(self, tensor: &str) -> bool {
        Self::of(tensor).is_some_and(|(side, _)| side == self)
    }
}

impl Request {
    pub fn from_json(json: &str) -> Result<Self> {
        let fields =
            parse_directly(json).map_or_else(|| Fields::parse(files::parse_json(json)?), Ok)?;
        Ok(Self { fields, tensors: Arrays::new() })
    }

    /// Reads a tensor message, or JSON in UTF-8 or UTF-16.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        if Message::starts(bytes) {
            return Self::from_message(Message::parse(bytes)?);
        }
        let is_pickle = bytes.starts_with(b"\x80") || bytes.starts_with(b"PK\x03\x04");
        require!(!is_pickle, "pickles are never read; send JSON or a tensor message (safetensors)");
        Self::from_json(&files::decode_text(bytes)?)
    }

    pub(crate) fn from_message(Message { json, tensors }: Message) -> Result<Self> {
        Ok(Self { fields: Fields::parse(json)?, tensors })
    }

    /// Adds a request tensor, such as `initial_latents` or `conditions.embeds`.
    pub fn with_tensor(mut self, name: &str, tensor: Array) -> Self {
        self.tensors.insert(name.to_owned(), tensor);
        self
    }
}

impl Fields {
    fn parse(json: Value) -> Result<Self> {
        let Value::Object(mut fields) = json else {
            return Err(invalid!(
                "a request is a JSON object, such as {{\"prompts\": [\"a red circle\"]}}"
            ));
        };
        require!(
            fields.shift_remove("guidance_scale").is_none_or(|value| value.is_null()),
            "`guidance_scale` is ambiguous between model families; use `cfg_scale` for classifier-free guidance \
             (`embedded_guidance` is FLUX.1's distilled kind)"
        );
        typed(Value::Object(fields))
    }

    /// Refuses the other kind of model's fields.
    pub fn check_kind(&self, is_language: bool) -> Result<()> {
        let is_for_text = |name: &str| {
            Self::NAMES.iter().skip_while(|own| **own != "input_ids").any(|own| *own == name)
        };
        let Some(name) =
            self.given().find(|name| !SHARED.contains(name) && is_for_text(name) != is_language)
        else {
            return Ok(());
        };
        Err(invalid!(
            "`{name}` applies only to a {} model",
            if is_language { "diffusion" } else { "language" }
        ))
    }

    /// About what it takes in memory.
    pub fn heap_bytes(&self) -> f64 {
        let trees = JsonSize::of_value(&(&self.messages, &self.chat_template_kwargs));
        size_of::<Self>() as f64 + JsonSize::of_value(self).typed_bytes() + trees.untyped_bytes()
    }

    /// What echoing it takes: a copy in the trajectory, that copy's JSON, and the header around the JSON.
    pub fn echo_bytes(&self) -> f64 {
        3.0 * self.heap_bytes()
    }

    pub fn wants(&self, output: Output) -> bool {
        self.outputs.as_ref().map_or(output == Output::Pixels, |outputs| outputs.contains(&output))
    }

    /// Whether a prompt must be encoded. Guidance is taken to be on unless it is turned off.
    pub fn needs_text_encoders(&self, tensors: &Arrays) -> bool {
        let guided = self.cfg_scale.is_none_or(|scale| scale > 1.0) || self.cfg_scale_2 > Some(1.0);
        !Side::Positive.is_given(tensors) || (guided && !Side::Negative.is_given(tensors))
    }

    /// The number of prompts, whether they come as text or as conditions.
    pub fn groups(&self, tensors: &Arrays) -> usize {
        let given = tensors.iter().find(|(name, _)| Side::Positive.owns(name));
        let given = given.and_then(|(_, array)| array.shape().first().copied());
        self.prompts.as_ref().map(Vec::len).or(given).unwrap_or(0)
    }

    /// Its prompts of both sides, and its id.
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        let prompts = self.prompts.iter().chain(&self.negative_prompts).flatten();
        prompts.chain(&self.id).map(String::as_str)
    }

    pub fn latent_type(&self) -> ElementType {
        self.latent_dtype.map_or(ElementType::F32, ElementType::from)
    }

    pub fn pixel_type(&self) -> ElementType {
        if self.pixel_dtype == Some(PixelType::F32) { ElementType::F32 } else { ElementType::U8 }
    }

    pub fn group_size(&self) -> usize {
        self.samples_per_prompt.unwrap_or(1)
    }

    /// The stochastic steps of a resolved request.
    pub fn sde_steps(&self) -> &[usize] {
        self.sde.as_ref().and_then(|sde| sde.steps.as_deref()).unwrap_or_default()
    }

    /// The step that a resolved request starts at. As in diffusers, strength leaves out the earliest.
    pub fn first_step(&self) -> usize {
        let steps = self.steps.unwrap_or(0);
        let left_out = steps as f64 - steps as f64 * self.strength.unwrap_or(1.0);
        (left_out as usize).min(steps.saturating_sub(1))
    }

    /// How many prompts each sample of a resolved request is denoised with.
    pub fn branches(&self) -> usize {
        1 + usize::from(self.cfg_scale > Some(1.0) || self.cfg_scale_2 > Some(1.0))
    }

    /// The positions that a resolved request keeps, in order.
    pub fn positions(&self) -> Vec<usize> {
        let last = self.steps.unwrap_or(0);
        let Some(Keep::Positions(asked)) = &self.keep else {
            return (self.first_step()..=last).collect();
        };
        let ends = self.sde_steps().iter().flat_map(|&step| [step, step.saturating_add(1)]);
        let mut positions: Vec<usize> = asked.iter().copied().chain(ends).chain([last]).collect();
        positions.sort_unstable();
        positions.dedup();
        positions
    }
}

pub fn parse_size(text: &str) -> Result<(usize, usize), String> {
    let (width, height) = text.split_once(['x', 'X', '×']).unwrap_or((text, text));
    let size = width.trim().parse().ok().zip(height.trim().parse().ok());
    size.ok_or_else(|| "a size is WIDTHxHEIGHT in pixels, such as 1024x768".to_owned())
}
