//! The JSON fields of a request, which `docs/rollouts.md` describes.
//!
//! A new field is a row of the table here, a check in `diffusion/` or `sampling.rs` that puts it in
//! the checked parameters, and the code that uses it. The native routes, trajectories, OpenAPI and
//! Python then have it, and so does the command line if its row has a `flag`.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::array::{Arrays, ElementType};
use super::tensor_names::CfgBranch;
use crate::error::{Result, invalid, require_field};
use crate::memory::JsonSize;
use crate::samplers::noise::Rng;
use crate::samplers::rules::Rule;
use crate::samplers::schedule::Solver;
use crate::weights::Precision;

/// The kind of model that a field applies to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ModelKind {
    Any,
    Diffusion,
    Language,
}

impl ModelKind {
    fn help_heading(self) -> &'static str {
        if self == Self::Language { "Language models" } else { "Sampling" }
    }
}

/// Each row is one line of help, the kind of model, the name and type, and any settings for clap.
macro_rules! request_fields {
    ($(#[doc = $help:literal] $kind:ident $field:ident: $type:ty $(, flag($($flag:tt)*))?;)*) => {
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
        #[serde(deny_unknown_fields, expecting = "an object")]
        pub struct RequestFields {
            $(
                #[doc = $help]
                #[serde(skip_serializing_if = "Option::is_none")]
                pub $field: Option<$type>,
            )*
        }

        impl RequestFields {
            fn given(&self) -> impl Iterator<Item = (&'static str, ModelKind)> {
                let fields = [$((self.$field.is_some(), stringify!($field), ModelKind::$kind)),*];
                fields.into_iter().filter_map(|(is_given, name, kind)| is_given.then_some((name, kind)))
            }
        }

        #[derive(clap::Args)]
        pub struct FieldFlags {
            $($(
                #[arg(long, help = $help.trim(), help_heading = ModelKind::$kind.help_heading(), $($flag)*)]
                pub $field: Option<$type>,
            )?)*
        }

        impl FieldFlags {
            /// Overrides the fields whose flags were given.
            pub fn apply(&self, fields: &mut RequestFields) {
                $($(
                    let _settings = stringify!($($flag)*);
                    if self.$field.is_some() {
                        fields.$field.clone_from(&self.$field);
                    }
                )?)*
            }
        }
    };
}

// Trajectories and PNGs list the fields in this order.
request_fields! {
    /// Names the request in logs and for an abort [default: random]
    Any id: String;
    /// Higher goes first [default: 0]
    Any priority: i64;
    /// Send each prompt's group as soon as it is done
    Any stream: bool;
    /// One for each group of samples
    Any prompts: Vec<String>;
    /// What guidance steers away from, one for each prompt
    Diffusion negative_prompts: Vec<String>;
    /// Samples for each prompt [default: 1]
    Any samples_per_prompt: usize, flag(short = 'n', value_name = "K");
    /// In pixels [default: the image's, or the model's]
    Diffusion width: usize;
    /// In pixels [default: the image's, or the model's]
    Diffusion height: usize;
    /// Frames; 1 for an image [default: the model's]
    Diffusion frames: usize, flag();
    /// Denoising steps [default: the model's]
    Diffusion steps: usize, flag(allow_negative_numbers = true);
    /// Tokens of the prompt that are read [default: the model's]
    Diffusion max_sequence_length: usize, flag(value_name = "N");
    /// The schedule's shift [default: the model's]
    Diffusion shift: f64, flag(allow_negative_numbers = true);
    /// Classifier-free guidance, on above 1 [default: the model's]
    Diffusion cfg_scale: f64, flag(allow_negative_numbers = true);
    /// The second expert's guidance [default: the first's]
    Diffusion cfg_scale_2: f64, flag(allow_negative_numbers = true);
    /// The sigma below which the second expert takes over [default: the model's]
    Diffusion boundary_ratio: f64, flag(allow_negative_numbers = true);
    /// The distilled guidance of FLUX's dev models [default: the model's]
    Diffusion embedded_guidance: f64, flag(allow_negative_numbers = true);
    /// How much of the input image is made anew, up to 1 [default: 0.6 for an image file, or 1 with a mask or for a model that edits]
    Diffusion strength: f64, flag(allow_negative_numbers = true);
    /// Reference images are resized to the area of a square with this side; 0 keeps their sizes [default: 1024]
    Diffusion reference_resolution: usize, flag(value_name = "PIXELS");
    /// SD3's skip-layer guidance
    Diffusion skip_layer_guidance: SkipLayerGuidance;
    /// The schedule, used as given: one more than the steps
    Diffusion sigmas: Vec<f32>;
    /// What the denoiser is told at each step [default: 1000 times the sigmas]
    Diffusion timesteps: Vec<f32>;
    /// The first step that runs. `initial_latents` are then the latents before it
    Diffusion start_step: usize;
    /// The first step that does not run [default: the number of steps]
    Diffusion stop_step: usize;
    /// The rule of deterministic steps [default: the model's]
    Diffusion solver: Solver, flag();
    /// Take stochastic steps, and record their log-probabilities
    Diffusion sde: Sde;
    /// The type that latents are rounded to and stored in [default: f32]
    Diffusion latent_dtype: Precision;
    /// The latents to keep, beside the last and those that replay needs [default: all]
    Diffusion keep: Keep;
    /// The first sample's seed, from which the others follow [default: random]
    Any seed: u64, flag(allow_negative_numbers = true);
    /// One for each sample
    Any seeds: Vec<u64>;
    /// Start a prompt's samples from the same noise
    Diffusion shared_noise: bool;
    /// The seed of each sample's initial noise
    Diffusion initial_seeds: Vec<u64>;
    /// The seed of each sample's noise at each stochastic step
    Diffusion step_seeds: Vec<Vec<u64>>;
    /// `torch` gives the image that diffusers gives for the seed [default: chacha]
    Diffusion rng: Rng, flag();
    /// The adapters to run with [default: the active ones]
    Any lora: Vec<Lora>;
    /// Skip the denoiser's blocks while their estimated change stays below this
    Diffusion teacache: f64, flag(value_name = "THRESHOLD", allow_negative_numbers = true);
    /// The share of the steps, from the first on, that TeaCache never skips [default: the calibration's]
    Diffusion teacache_warmup: f64, flag(value_name = "SHARE", allow_negative_numbers = true);
    /// The degree of TeaCache's extrapolation, up to 3; 0 reuses the last residual [default: the calibration's]
    Diffusion teacache_order: usize, flag(value_name = "N", allow_negative_numbers = true);
    /// WAN's "ret" mode of TeaCache [default: the calibration's]
    Diffusion use_ret_steps: bool, flag(value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true");
    /// What to return beside latents and log-probabilities [default: pixels]
    Diffusion outputs: Vec<Output>;
    /// The type of the pixels [default: u8]
    Diffusion pixel_dtype: PixelType;
    /// The prompts as token ids
    Language input_ids: Vec<Vec<u32>>;
    /// The prompts as conversations
    Language messages: Vec<Vec<Value>>;
    /// Put each prompt in the chat template, as the user's turn [default: for generate, if there is one]
    Language chat: bool, flag(value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true");
    /// Variables for the chat template
    Language chat_template_kwargs: BTreeMap<String, Value>;
    /// Continue the last message instead of answering it
    Language continue_final_message: bool;
    /// The most tokens in a completion [default: 128, or 1024 for generate]
    Language max_new_tokens: usize, flag(value_name = "N", allow_negative_numbers = true);
    /// Stop tokens are banned until a completion has this many tokens
    Language min_new_tokens: usize;
    /// 0 takes the likeliest token [default: 1, or for generate the model's]
    Language temperature: f64, flag(allow_negative_numbers = true);
    /// Choose among this many of the likeliest tokens
    Language top_k: i64, flag(value_name = "K", allow_negative_numbers = true);
    /// Choose among the likeliest tokens that hold this much probability
    Language top_p: f64, flag(value_name = "P", allow_negative_numbers = true);
    /// Choose among the tokens with this share of the likeliest's probability
    Language min_p: f64, flag(value_name = "P", allow_negative_numbers = true);
    /// Taken from a token's logit for each time that it is in the completion
    Language frequency_penalty: f64;
    /// Taken from the logit of each token that is in the completion
    Language presence_penalty: f64;
    /// As in transformers; 1 is off
    Language repetition_penalty: f64;
    /// Whether `repetition_penalty` counts the prompt's tokens too [default: true]
    Language penalize_prompt: bool;
    /// Added to the logits of these token ids
    Language logit_bias: BTreeMap<String, f64>;
    /// Tokens that are never sampled [default: the model's]
    Language suppress_tokens: Vec<u32>;
    /// Tokens that never start a completion [default: the model's]
    Language begin_suppress_tokens: Vec<u32>;
    /// End a completion at this text; there may be several
    Language stop: Vec<String>, flag(value_name = "TEXT");
    /// End a completion at these tokens, as well as at the model's
    Language stop_token_ids: Vec<u32>;
    /// Go on past stop tokens
    Language ignore_eos: bool;
    /// Keep the stop string or token in the text
    Language no_stop_trim: bool;
    /// Leave special tokens out of the text [default: true]
    Language skip_special_tokens: bool;
    /// A JSON schema that each completion must satisfy, as text and not a path
    Language json_schema: JsonSchema, flag(value_name = "JSON");
    /// A regular expression that each completion must match whole
    Language regex: String, flag(value_name = "PATTERN");
    /// A grammar in llama.cpp's GBNF that each completion must follow, as text and not a path
    Language ebnf: String, flag(value_name = "GRAMMAR");
}

/// Declares a nested object whose fields are all optional.
macro_rules! optional_fields {
    ($name:ident { $($field:ident: $type:ty),* }) => {
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
        #[serde(deny_unknown_fields, expecting = "an object")]
        pub struct $name {
            $(#[serde(skip_serializing_if = "Option::is_none")] pub $field: Option<$type>,)*
        }
    };
}

optional_fields!(Sde { rule: Rule, noise_level: f64, steps: SdeSteps, constants: bool });
optional_fields!(SkipLayerGuidance { layers: Vec<usize>, scale: f64, start: f64, stop: f64 });

/// The stochastic steps. One list of them is a window.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a list of steps from 0, or such a list for each prompt")]
pub enum SdeSteps {
    Shared(Vec<usize>),
    PerPrompt(Vec<Vec<usize>>),
}

impl SdeSteps {
    pub fn windows(&self) -> &[Vec<usize>] {
        match self {
            Self::Shared(window) => std::slice::from_ref(window),
            Self::PerPrompt(windows) => windows,
        }
    }
}

/// A schema as JSON text, which keeps the order of its properties. It may also be sent as an object.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(from = "Value")]
#[schema(value_type = Value)]
pub struct JsonSchema(pub String);

impl From<Value> for JsonSchema {
    fn from(schema: Value) -> Self {
        Self(if let Value::String(text) = schema { text } else { schema.to_string() })
    }
}

impl From<String> for JsonSchema {
    fn from(text: String) -> Self {
        Self(text)
    }
}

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Output {
    Pixels,
    Conditions,
    Means,
    Velocities,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum PixelType {
    U8,
    F32,
}

/// Which latents a trajectory keeps. Position `i` is the latent before step `i`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected \"all\" or a list of positions")]
pub enum Keep {
    Positions(Vec<usize>),
    Every(Every),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Every {
    All,
}

impl RequestFields {
    /// Refuses the fields of the other kind of model.
    pub fn check_kind(&self, model: ModelKind) -> Result<()> {
        let foreign = self.given().find(|&(_, kind)| kind != model && kind != ModelKind::Any);
        let Some((name, kind)) = foreign else { return Ok(()) };
        let kind = if kind == ModelKind::Language { "language" } else { "diffusion" };
        Err(invalid!(field = name, "`{name}` applies only to a {kind} model"))
    }

    /// Refuses all but these fields and those that any request has. `task` is for the message.
    pub fn check_only(&self, allowed: &[&str], task: &str) -> Result<()> {
        let applies = |name| allowed.contains(&name) || ["id", "priority", "lora"].contains(&name);
        let Some((name, _)) = self.given().find(|&(name, _)| !applies(name)) else { return Ok(()) };
        Err(invalid!(field = name, "`{name}` does not apply to {task}"))
    }

    /// About what the fields take in memory.
    pub fn heap_bytes(&self) -> f64 {
        let trees = JsonSize::of_value(&(&self.messages, &self.chat_template_kwargs));
        size_of::<Self>() as f64 + JsonSize::of_value(self).typed_bytes() + trees.untyped_bytes()
    }

    /// What repeating the fields in a reply takes: a copy, its JSON, and the header around the JSON.
    pub fn echo_bytes(&self) -> f64 {
        3.0 * self.heap_bytes()
    }

    pub fn wants(&self, output: Output) -> bool {
        self.outputs.as_ref().map_or(output == Output::Pixels, |outputs| outputs.contains(&output))
    }

    /// Whether a prompt must be encoded. Guidance is taken to be on unless it is turned off.
    pub fn needs_text_encoders(&self, tensors: &Arrays) -> bool {
        let guided = self.cfg_scale.is_none_or(|scale| scale > 1.0) || self.cfg_scale_2 > Some(1.0);
        !CfgBranch::Positive.is_given(tensors) || (guided && !CfgBranch::Negative.is_given(tensors))
    }

    /// Prompts may come as text or as conditions.
    pub fn num_prompts(&self, tensors: &Arrays) -> usize {
        let condition = tensors.iter().find(|(name, _)| CfgBranch::Positive.owns(name));
        let given = condition.and_then(|(_, array)| array.shape().first().copied());
        self.prompts.as_ref().map(Vec::len).or(given).unwrap_or(0)
    }

    /// The prompts, the negative prompts and the id.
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

    /// The number of steps, or the number that the sigmas or the timesteps imply.
    pub fn asked_steps(&self) -> Option<usize> {
        let by_sigmas = self.sigmas.as_ref().map(|sigmas| sigmas.len().saturating_sub(1));
        self.steps.or(by_sigmas).or(self.timesteps.as_ref().map(Vec::len))
    }

    pub fn group_size(&self) -> usize {
        self.samples_per_prompt.unwrap_or(1)
    }

    // The methods below are for fields that have been checked, such as a trajectory's.

    /// One for each sample.
    pub fn sample_seeds(&self) -> &[u64] {
        self.seeds.as_deref().unwrap_or_default()
    }

    pub fn prompt_ids(&self) -> &[Vec<u32>] {
        self.input_ids.as_deref().unwrap_or_default()
    }

    pub fn longest_prompt(&self) -> usize {
        self.prompt_ids().iter().map(Vec::len).max().unwrap_or(0)
    }

    /// The prompts that each sample is denoised with.
    pub fn cfg_branches(&self) -> &'static [CfgBranch] {
        let is_guided = self.cfg_scale > Some(1.0) || self.cfg_scale_2 > Some(1.0);
        &CfgBranch::BOTH[..1 + usize::from(is_guided)]
    }
}

/// Returns a field's value if it is within `range`.
pub fn in_range<T: PartialOrd + Display>(
    field: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<T> {
    let [low, high] = [range.start(), range.end()];
    require_field!(field, range.contains(&value), "must be from {low} to {high}, not {value}");
    Ok(value)
}
