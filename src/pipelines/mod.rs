//! Model families. A pipeline says how to encode a prompt, shape a latent, predict a velocity and
//! decode; it has no loop and no sampler.

mod sd3;

use std::collections::BTreeMap;

use candle_core::Tensor;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::checkpoint::{Checkpoint, Config};
use crate::error::{Result, invalid, require};
use crate::layers::Pass;
use crate::lora::Dialects;
use crate::models::denoisers::{Moment, Prompt, Sample};
use crate::weights::Plan;

type Build = fn(&Checkpoint, &Components, &mut Plan) -> Result<Box<dyn Pipeline>>;

/// Each family, by the class name in `model_index.json`.
const FAMILIES: [(&str, Build); 1] = [(sd3::CLASS, sd3::build)];

pub trait Pipeline: Send + Sync {
    /// Its class in `model_index.json`.
    fn architecture(&self) -> &'static str;

    fn defaults(&self) -> Defaults;

    /// What adapters call its layers.
    fn dialects(&self) -> Dialects;

    /// The shape of one sample's latent, or why the size cannot be made.
    fn latent_shape(&self, width: usize, height: usize, frames: usize) -> Result<Vec<usize>>;

    /// The checkpoint's `steps + 1` sigmas.
    fn sigmas(&self, steps: usize, shift: f64) -> Vec<f32>;

    /// The names of the conditions, and one prompt's shape for each. `None` is the token axis.
    fn condition_shapes(&self) -> Vec<(&'static str, Vec<Option<usize>>)>;

    /// The loaded text encoders, or why they are too few to encode a prompt.
    fn text_encoders(&self) -> Result<Vec<String>>;

    /// Why pixels cannot be made, if they cannot.
    fn check_decoder(&self) -> Result<()>;

    fn cost(&self, latent_shape: &[usize], text_tokens: usize, on_gpu: bool) -> Cost;

    fn encode(&self, pass: Pass, prompt: &str, max_sequence_length: usize) -> Result<Encoded>;

    fn prepare(&self, pass: Pass, conditions: &Conditions) -> Result<Prompt>;

    /// The row that stands for a timestep from 0 to 1000, on the host.
    fn time_features(&self, timestep: f32) -> candle_core::Result<Tensor>;

    /// This and `predict` are captured as graphs, so they may neither upload nor download.
    fn steer(&self, pass: Pass, moments: &[Moment]) -> candle_core::Result<Vec<Tensor>>;

    fn predict(
        &self,
        pass: Pass,
        batch: &[Sample],
        skipped_layers: &[usize],
    ) -> candle_core::Result<Vec<Tensor>>;

    /// Returns `[frames, height, width, 3]`, near ±1 but not clamped.
    fn decode(&self, pass: Pass, latent: &Tensor) -> Result<Tensor>;
}

/// What a request gets unless it says otherwise, and how far it may go.
#[derive(Clone, Copy, Serialize)]
pub struct Defaults {
    pub width: usize,
    pub height: usize,
    pub steps: usize,
    pub cfg_scale: f64,
    pub shift: f64,
    pub max_sequence_length: usize,
    #[serde(skip)]
    pub longest_sequence: usize,
    /// Rows of a prompt's conditions beyond `max_sequence_length`.
    #[serde(skip)]
    pub extra_tokens: usize,
    #[serde(skip)]
    pub layers: usize,
}

/// Working memory in bytes, for planning batches and for refusing what cannot fit.
pub struct Cost {
    /// Of a sample in flight: its latent, its history and up to three predictions.
    pub latent: f64,
    pub evaluation: f64,
    pub decode: f64,
}

/// One prompt's conditions, by name. They are f32 and on the host, whatever the device.
pub type Conditions = BTreeMap<&'static str, Tensor>;

#[derive(Clone)]
pub struct Encoded {
    pub conditions: Conditions,
    /// What was cut from the prompt.
    pub warnings: Vec<String>,
}

/// Which of a checkpoint's components to load.
#[derive(Clone, Debug)]
pub enum Selection {
    Named(Vec<String>),
    /// The denoiser, and these if the checkpoint has them.
    Needed {
        text_encoders: bool,
        decoder: bool,
    },
}

/// The components that a pipeline is to load.
pub struct Components(Vec<String>);

impl Components {
    fn has(&self, name: &str) -> bool {
        self.0.iter().any(|known| known == name)
    }
}

/// `model_index.json`, which mixes settings, components and `[null, null]` for absent ones.
#[derive(Deserialize)]
struct Index {
    #[serde(rename = "_class_name")]
    class: String,
    #[serde(flatten)]
    entries: BTreeMap<String, Value>,
}

impl Config for Index {
    fn check(&self) -> Result<()> {
        self.family().map(drop)
    }
}

impl Index {
    fn family(&self) -> Result<Build> {
        let family = FAMILIES.iter().find(|(class, _)| *class == self.class);
        let known = FAMILIES.map(|(class, _)| class).join(", ");
        Ok(family
            .ok_or_else(|| invalid!("{} is not supported; rollflow runs {known}", self.class))?
            .1)
    }

    fn select(&self, selection: &Selection) -> Result<Components> {
        let present = self
            .entries
            .iter()
            .filter(|(_, entry)| entry[1].is_string())
            .map(|(name, _)| name.as_str());
        let present: Vec<&str> = present
            .filter(|&name| is_text_encoder(name) || ["transformer", "vae"].contains(&name))
            .collect();
        let chosen = match *selection {
            Selection::Named(ref names) => names.clone(),
            Selection::Needed { text_encoders, decoder } => {
                let needed = |name: &&str| {
                    if is_text_encoder(name) { text_encoders } else { decoder || *name != "vae" }
                };
                present.iter().copied().filter(needed).map(str::to_owned).collect()
            }
        };
        for name in &chosen {
            require!(
                present.contains(&name.as_str()),
                "there is no component `{name}`; the model has {}",
                present.join(", ")
            );
        }
        let components = Components(chosen);
        require!(components.has("transformer"), "the components must include transformer");
        Ok(components)
    }
}

pub fn is_text_encoder(component: &str) -> bool {
    component.starts_with("text_encoder")
}

/// Reads a checkpoint's configurations and tokenizers, and declares its weights in `plan`.
pub fn build(
    checkpoint: &Checkpoint,
    selection: &Selection,
    plan: &mut Plan,
) -> Result<Box<dyn Pipeline>> {
    let index: Index = checkpoint.config("model_index.json")?;
    index.family()?(checkpoint, &index.select(selection)?, plan)
}

/// Checks that both sides are multiples of `multiple` up to `largest`, or names the nearest that are.
fn check_size(width: usize, height: usize, multiple: usize, largest: usize) -> Result<()> {
    let nearest =
        |side: usize| (side.clamp(multiple, largest) + multiple / 2) / multiple * multiple;
    let (near_width, near_height) = (nearest(width), nearest(height));
    require!(
        (near_width, near_height) == (width, height),
        "this model cannot make {width}x{height}: sides are multiples of {multiple} up to {largest}; \
         the nearest size is {near_width}x{near_height}"
    );
    Ok(())
}
