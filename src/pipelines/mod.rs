//! Model families. A [`Pipeline`] is a family's prompt encoder, denoisers, VAE and defaults. It has
//! no loop and no sampler, and the engine has no branch for any family.
//!
//! `docs/design.md` has the steps for adding a family, and `qwen_image.rs` is the plainest example.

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
mod qwen_image21;
mod qwen_vl;
mod references;
mod sd3;
mod teacache;
mod text_encoder;
mod vision_encoder;
mod wan;
mod z_image;

use std::ops::RangeInclusive;

use serde::Serialize;

use crate::cache::Calibration;
use crate::error::{Result, invalid};
use crate::layers::ForwardContext;
use crate::lora::KeyMap;
pub use crate::models::denoisers::Conditions;
use crate::models::denoisers::Denoiser;
use crate::models::vae::Autoencoder;
pub use crate::models::vision::ImageFeatures;
use crate::samplers::schedule::Schedule;
use crate::weights::Plan;
pub use generation_config::{DefaultLength, GenerationConfig};
pub use geometry::{Footprint, Geometry, MAX_GRAPH_PROMPT_BYTES, MemoryCost};
pub use images::{ImageInput, MAX_IMAGES};
use index::Components;
pub use index::{EXPERTS, Selection, is_text_encoder};
pub use llm::LanguageModel;
pub use model::Model;
pub use references::Size;
pub use teacache::{CALIBRATION_FILE, fingerprint};
pub use vision_encoder::VisionEncoder;

/// The condition that says which of a prompt's tokens count.
pub const MASK: &str = "mask";

/// The condition that says which of a prompt's tokens stand for its images, whose latents a denoiser
/// puts in their place.
pub const IMAGE_MASK: &str = "image_mask";
pub use crate::models::denoisers::qwen_image21::TOKENS_PER_IMAGE_ROW;

type Build = fn(&Components, &mut Plan) -> Result<Pipeline>;

/// Each family, by the `_class_name` in `model_index.json`.
const FAMILIES: [(&str, Build); 13] = [
    ("StableDiffusion3Pipeline", sd3::build),
    ("FluxPipeline", flux::build),
    ("FluxKontextPipeline", flux::build_kontext),
    ("FluxFillPipeline", flux::build_fill),
    ("Flux2KleinPipeline", flux2::build_klein),
    ("Flux2Pipeline", flux2::build_dev),
    ("QwenImagePipeline", qwen_image::build),
    ("QwenImageEditPipeline", qwen_image::build_edit),
    ("QwenImageEditPlusPipeline", qwen_image::build_edit_plus),
    ("QwenImage21Pipeline", qwen_image21::build),
    ("ZImagePipeline", z_image::build),
    ("WanPipeline", wan::build),
    ("WanImageToVideoPipeline", wan::build),
];

pub struct Pipeline {
    /// The `_class_name` in `model_index.json`.
    pub architecture: String,
    pub defaults: Defaults,
    /// How pixels map to latents and tokens.
    pub geometry: Geometry,
    pub guidance: Guidance,
    /// The checkpoint's scheduler, driven as the family's pipeline in diffusers drives it.
    pub schedule: Schedule,
    /// The denoiser's attention heads, which the tensor and sequence parallel sizes must divide.
    pub num_heads: usize,
    /// The size of the denoiser's activations, for planning batches.
    pub footprint: Footprint,
    /// The names that LoRA files use for the layers, other than diffusers' names.
    pub key_map: KeyMap,
    /// The name and shape of each tensor that a prompt is encoded to. `None` is the token axis.
    pub conditions: Vec<(&'static str, Vec<Option<usize>>)>,
    /// One denoiser, or WAN 2.2's high-noise expert and then its low-noise one.
    pub experts: Vec<Box<dyn Denoiser>>,
    /// TeaCache's published or fitted coefficients: the default first, then any for its other mode.
    pub calibrations: Vec<Calibration>,
    /// The error names the components that were not loaded.
    prompt_encoder: Result<Box<dyn PromptEncoder>, &'static str>,
    /// The names of the loaded text encoders.
    text_encoders: Vec<String>,
    vae: Option<Box<dyn Autoencoder>>,
}

/// A request's defaults and limits, which `/model_info` shows.
#[derive(Clone, Copy, Serialize)]
pub struct Defaults {
    pub width: usize,
    pub height: usize,
    pub frames: usize,
    /// Only a video model has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fps: Option<usize>,
    pub steps: usize,
    pub cfg_scale: f64,
    /// Only a guidance-distilled model, such as FLUX.1-dev, has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub embedded_guidance: Option<f64>,
    /// Only a model with two experts has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boundary_ratio: Option<f64>,
    /// Filled in after `build`, for the default size and steps, if the schedule is a plain shift.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shift: Option<f64>,
    pub max_sequence_length: usize,
    pub image: ImageInput,
    /// How many input images a prompt may have.
    pub min_images: usize,
    pub max_images: usize,
    /// Only a model whose pipeline in diffusers resizes every reference has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reference_resolution: Option<usize>,
    /// Whether a reference is stretched to one of Kontext's sizes, and does not keep its aspect.
    #[serde(skip)]
    pub has_size_buckets: bool,
    /// The highest `max_sequence_length` that a request may ask for.
    #[serde(skip)]
    pub sequence_length_limit: usize,
    /// Tokens in a prompt's conditions beyond `max_sequence_length`, such as SD3's CLIP tokens.
    #[serde(skip)]
    pub extra_tokens: usize,
}

impl Defaults {
    /// For a square image and a prompt of 512 tokens.
    fn square_image(side: usize, steps: usize, cfg_scale: f64) -> Self {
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
            min_images: 0,
            max_images: 1,
            reference_resolution: None,
            has_size_buckets: false,
            sequence_length_limit: 512,
            extra_tokens: 0,
        }
    }

    fn with_images(self, image: ImageInput, count: RangeInclusive<usize>) -> Self {
        Self { image, min_images: *count.start(), max_images: *count.end(), ..self }
    }

    /// For references that are resized, as most editing pipelines' are.
    fn with_references(self, count: RangeInclusive<usize>) -> Self {
        let reference_resolution = Some(references::REFERENCE_RESOLUTION);
        Self { reference_resolution, ..self.with_images(ImageInput::Reference, count) }
    }
}

/// How a family departs from plain classifier-free guidance, which is the `Default`.
#[derive(Clone, Copy, Default)]
pub struct Guidance {
    pub default_negative_prompt: &'static str,
    /// Whether the default `cfg_scale` applies only to requests that have a negative prompt.
    pub needs_negative_prompt: bool,
    /// If set, each patch of the guided prediction is rescaled to the conditional one's norm.
    pub rescale_patch_size: Option<usize>,
    /// How many blocks skip-layer guidance can choose among.
    pub skippable_layers: usize,
    /// Whether `guidance_scale` in other programs' APIs means the embedded guidance.
    pub scale_is_embedded: bool,
    /// Whether `guidance_scale` in other programs' APIs is one less than `cfg_scale`, as for Z-Image.
    pub scale_counts_from_zero: bool,
    /// Whether the model was distilled to need no guidance, so diffusers ignores `guidance_scale`.
    pub is_distilled: bool,
}

#[derive(Clone, Copy)]
pub struct Prompt<'a> {
    pub text: &'a str,
    /// The request's `max_sequence_length`.
    pub length: usize,
    /// Empty unless the family has a vision encoder.
    pub images: &'a [ImageFeatures],
}

/// A family's text encoders: what diffusers does in `encode_prompt`.
trait PromptEncoder: Send + Sync {
    /// Returns host tensors that match [`Pipeline::conditions`].
    fn encode(&self, ctx: ForwardContext, prompt: Prompt) -> Result<EncodedPrompt>;

    fn vision(&self) -> Option<&VisionEncoder> {
        None
    }
}

#[derive(Clone)]
pub struct EncodedPrompt {
    pub conditions: Conditions,
    /// One for each text encoder that truncated the prompt.
    pub warnings: Vec<String>,
}

impl Pipeline {
    pub fn default_cfg_scale(&self, has_negative_prompt: bool) -> f64 {
        let is_off = self.guidance.needs_negative_prompt && !has_negative_prompt;
        if is_off { 1.0 } else { self.defaults.cfg_scale }
    }

    fn prompt_encoder(&self) -> Result<&dyn PromptEncoder> {
        let encoder = self.prompt_encoder.as_deref();
        encoder.map_err(|missing| invalid!("prompts need {missing} to be loaded"))
    }

    /// The loaded text encoders, or an error if they are too few to encode a prompt.
    pub fn text_encoders(&self) -> Result<Vec<String>> {
        self.prompt_encoder().map(|_| self.text_encoders.clone())
    }

    pub fn encode_prompt(&self, ctx: ForwardContext, prompt: Prompt) -> Result<EncodedPrompt> {
        self.prompt_encoder()?.encode(ctx, prompt)
    }

    /// What a prompt's encoding sees its images through, if the family has that and it is loaded.
    pub fn vision_encoder(&self) -> Option<&VisionEncoder> {
        self.prompt_encoder.as_ref().ok()?.vision()
    }

    pub fn vae(&self) -> Result<&dyn Autoencoder> {
        let vae = self.vae.as_deref();
        vae.ok_or_else(|| invalid!("pixels need the vae component, which is not loaded"))
    }
}

#[cfg(test)]
mod tests;
