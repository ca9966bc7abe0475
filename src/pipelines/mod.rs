//! Model families. A pipeline says how to encode a prompt, shape a latent, predict a velocity and
//! decode; it has no loop and no sampler.

mod flux;
mod flux2;
mod flux_key_map;
mod generation_config;
mod geometry;
mod images;
mod index;
mod llm;
mod model;
mod qwen_image;
mod sd3;
mod text_encoder;
mod wan;

use serde::Serialize;
use sha2::{Digest, Sha256};

use crate::cache::{Calibration, Curve};
use crate::checkpoint::{Checkpoint, Class, DIFFUSERS_STEM};
use crate::error::{Result, invalid, require};
use crate::layers::ForwardContext;
use crate::lora::KeyMap;
pub use crate::models::denoisers::Conditions;
use crate::models::denoisers::Denoiser;
use crate::models::vae::Autoencoder;
use crate::samplers::schedule::Schedule;
use crate::weights::{Component, Plan};
pub use generation_config::DefaultLength;
pub use geometry::{Footprint, Geometry, MemoryCost};
pub use images::ImageInput;
use index::{Components, INDEX_FILE, Index};
pub use index::{EXPERTS, Selection, is_text_encoder};
pub use llm::LanguageModel;
pub use model::Model;

type Build = fn(&Components, &mut Plan) -> Result<Pipeline>;

/// Each family, by the class name in `model_index.json`.
const FAMILIES: [(&str, Build); 6] = [
    ("StableDiffusion3Pipeline", sd3::build),
    ("FluxPipeline", flux::build),
    ("Flux2KleinPipeline", flux2::build),
    ("QwenImagePipeline", qwen_image::build),
    ("WanPipeline", wan::build),
    ("WanImageToVideoPipeline", wan::build),
];

/// A checkpoint's own calibration, if it has been given one.
pub const CALIBRATION_FILE: &str = "teacache.json";

const TRANSFORMER: &str = EXPERTS[0];
const VAE: &str = "vae";

/// A component that diffusers saved.
fn component(name: &'static str, class: &'static Class) -> Component {
    Component { name, stem: DIFFUSERS_STEM, class, published_name: |name| Some(name.to_owned()) }
}

/// Requires two components to agree on a size. Each is given with the keys that it follows from.
fn require_equal([(keys, size), (other_keys, other_size)]: [(&str, usize); 2]) -> Result<()> {
    require!(size == other_size, "{keys} is {size}, but {other_keys} is {other_size}");
    Ok(())
}

pub struct Pipeline {
    /// Its class in `model_index.json`.
    pub architecture: String,
    pub defaults: Defaults,
    pub geometry: Geometry,
    pub guidance: Guidance,
    pub schedule: Schedule,
    /// Of its denoisers' attention.
    pub num_heads: usize,
    pub footprint: Footprint,
    /// What adapters call its layers.
    pub key_map: KeyMap,
    /// The names of the conditions, and one prompt's shape for each. `None` is the token axis.
    pub conditions: Vec<(&'static str, Vec<Option<usize>>)>,
    /// The denoisers, in the order that they take their turns.
    pub experts: Vec<Box<dyn Denoiser>>,
    pub calibration: Option<Calibration>,
    /// Without its components, what those are.
    prompter: std::result::Result<Box<dyn Prompter>, &'static str>,
    vae: Option<Box<dyn Autoencoder>>,
}

/// What a request gets unless it says otherwise, and how far it may go.
#[derive(Clone, Copy, Serialize)]
pub struct Defaults {
    pub width: usize,
    pub height: usize,
    pub frames: usize,
    /// Absent for a model that makes only still pictures.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fps: Option<usize>,
    pub steps: usize,
    pub cfg_scale: f64,
    /// Absent for a model that has none, as is the next.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub embedded_guidance: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boundary_ratio: Option<f64>,
    /// At the default size and steps. Absent where the checkpoint's schedule is more than a shift.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shift: Option<f64>,
    pub max_sequence_length: usize,
    /// What a request's `image` is taken for.
    pub image: ImageInput,
    #[serde(skip)]
    pub sequence_length_limit: usize,
    /// Rows of a prompt's conditions beyond `max_sequence_length`.
    #[serde(skip)]
    pub extra_tokens: usize,
}

impl Defaults {
    /// A square picture from 512 tokens. The shift is filled in from the schedule.
    fn picture(side: usize, steps: usize, cfg_scale: f64) -> Self {
        Self {
            width: side,
            height: side,
            frames: 1,
            fps: None,
            steps,
            cfg_scale,
            embedded_guidance: None,
            boundary_ratio: None,
            shift: None,
            max_sequence_length: 512,
            image: ImageInput::InitImage,
            sequence_length_limit: 512,
            extra_tokens: 0,
        }
    }
}

/// How a family's guidance departs from the plainest kind.
#[derive(Clone, Copy, Default)]
pub struct Guidance {
    /// The negative prompt when none is given.
    pub default_negative_prompt: &'static str,
    /// Whether the default scale applies only to requests that have a negative prompt.
    pub needs_negative_prompt: bool,
    /// The side of the patches that are rescaled to the conditional prediction's length.
    pub rescale_patch_size: Option<usize>,
    /// How many blocks skip-layer guidance can choose among.
    pub skippable_layers: usize,
    /// Whether other programs' `guidance_scale` is the embedded kind.
    pub scale_is_embedded: bool,
    /// Whether it was distilled to do without guidance, so that diffusers ignores `guidance_scale`.
    pub is_distilled: bool,
}

/// A family's text encoders.
trait Prompter: Send + Sync {
    fn components(&self) -> Vec<&'static str>;

    /// Adds to `warnings` what it cuts from the prompt.
    fn encode(
        &self,
        pass: ForwardContext,
        prompt: &str,
        length: usize,
        warnings: &mut Vec<String>,
    ) -> Result<Conditions>;
}

#[derive(Clone)]
pub struct EncodedPrompt {
    pub conditions: Conditions,
    /// What was cut from the prompt.
    pub warnings: Vec<String>,
}

fn build(checkpoint: &Checkpoint, selection: &Selection, plan: &mut Plan) -> Result<Pipeline> {
    let index: Index = checkpoint.config(INDEX_FILE)?;
    let components = index.select(checkpoint, selection)?;
    let mut pipeline = index.family()?(&components, plan)?;
    let is_built = |name: &str| plan.components.iter().any(|(built, _)| built.name == name);
    for name in components.passed_over(is_built) {
        tracing::warn!("{INDEX_FILE} lists {name:?}, which no request to this model uses");
    }
    let Defaults { width, height, frames, steps, .. } = pipeline.defaults;
    let tokens = pipeline
        .geometry
        .latent_shape(width, height, frames)
        .map_or(1, |shape| pipeline.geometry.num_tokens(&shape));
    let schedule = &pipeline.schedule;
    pipeline.defaults.shift = schedule.is_plain_shift().then(|| schedule.shift(tokens, steps));
    Ok(pipeline)
}

/// Stands for the names and shapes of the denoisers' tensors.
pub fn fingerprint(plan: &Plan) -> String {
    let denoisers = plan.components.iter().filter(|(own, _)| EXPERTS.contains(&own.name));
    let mut tensors: Vec<String> = denoisers
        .flat_map(|(component, all)| {
            all.iter().map(|own| format!("{}.{} {:?}\n", component.name, own.name, own.shape))
        })
        .collect();
    tensors.sort_unstable();
    format!("{:.16x}", Sha256::digest(tensors.concat()))
}

/// TeaCache's published coefficients, for the checkpoint that they were published for.
fn published(model: &str, threshold: f64, coefficients: [f64; 5]) -> Calibration {
    Calibration::new(model, "", threshold, vec![Curve::published(coefficients)])
}

impl Pipeline {
    /// Takes a calibration, if it is for this model.
    pub fn set_calibration(&mut self, calibration: Calibration, plan: &Plan) -> Result<()> {
        let is_ours = calibration.fingerprint == fingerprint(plan)
            && calibration.curves.len() == self.experts.len();
        require!(
            is_ours,
            "it was fitted on {}, whose denoiser differs from this model's; remove it, or make another with `rollflow calibrate`",
            calibration.model.escape_debug()
        );
        self.calibration = Some(calibration);
        Ok(())
    }

    pub fn calibration(&self) -> Result<&Calibration> {
        self.calibration.as_ref().ok_or_else(|| {
            invalid!("teacache has no coefficients for this model; fit them with `rollflow calibrate`, and load them with --teacache-calibration")
        })
    }

    fn prompter(&self) -> Result<&dyn Prompter> {
        self.prompter.as_deref().map_err(|needed| invalid!("prompts need {needed} to be loaded"))
    }

    /// The loaded text encoders, or why they are too few to encode a prompt.
    pub fn text_encoders(&self) -> Result<Vec<String>> {
        Ok(self.prompter()?.components().into_iter().map(str::to_owned).collect())
    }

    pub fn encode_prompt(
        &self,
        pass: ForwardContext,
        prompt: &str,
        max_sequence_length: usize,
    ) -> Result<EncodedPrompt> {
        let mut warnings = Vec::new();
        let conditions =
            self.prompter()?.encode(pass, prompt, max_sequence_length, &mut warnings)?;
        Ok(EncodedPrompt { conditions, warnings })
    }

    pub fn vae(&self) -> Result<&dyn Autoencoder> {
        self.vae
            .as_deref()
            .ok_or_else(|| invalid!("pixels need the vae component, which is not loaded"))
    }
}

#[cfg(test)]
mod tests;
