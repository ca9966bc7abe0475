//! The sampling flags that several commands share.

use std::path::PathBuf;

use clap::Args;
use image::RgbImage;

use crate::error::Result;
use crate::media::decode_image;
use crate::rollout::request::{Fields, Rng, SkipLayerGuidance, Solver, parse_size};

#[derive(Args)]
#[command(next_help_heading = "Sampling")]
pub struct SamplingFlags {
    /// Samples for each prompt [default: 1]
    #[arg(short = 'n', long, value_name = "K")]
    samples_per_prompt: Option<usize>,
    /// Width and height, such as 1024x768 [default: the model's]
    #[arg(long, value_name = "WxH", value_parser = parse_size)]
    size: Option<(usize, usize)>,
    /// Frames; 1 for an image [default: the model's]
    #[arg(long)]
    frames: Option<usize>,
    /// Denoising steps [default: the model's]
    #[arg(long, allow_negative_numbers = true)]
    steps: Option<usize>,
    /// Classifier-free guidance, on above 1 [default: the model's]
    #[arg(long, allow_negative_numbers = true)]
    cfg_scale: Option<f64>,
    /// FLUX.1-dev's distilled guidance [default: 3.5]
    #[arg(long, allow_negative_numbers = true)]
    embedded_guidance: Option<f64>,
    /// The second expert's guidance [default: the first's]
    #[arg(long = "cfg-scale-2", allow_negative_numbers = true)]
    cfg_scale_2: Option<f64>,
    /// The sigma below which the second expert takes over [default: the model's]
    #[arg(long, allow_negative_numbers = true)]
    boundary_ratio: Option<f64>,
    /// An image to start from, to edit or to animate; repeat it for more references
    #[arg(long, value_name = "FILE")]
    pub image: Vec<PathBuf>,
    /// How much of that image is made anew, up to 1 [default: 0.6, or 1 for a model that edits]
    #[arg(long, allow_negative_numbers = true)]
    strength: Option<f64>,
    /// Skip the denoiser's blocks while their estimated change stays below this
    #[arg(long, value_name = "THRESHOLD", allow_negative_numbers = true)]
    teacache: Option<f64>,
    #[arg(long, hide = true, value_parser = |_: &str| Err::<f64, _>("it is ambiguous between model families; use --cfg-scale"))]
    guidance_scale: Option<f64>,
    /// What guidance steers away from
    #[arg(long, value_name = "TEXT")]
    pub negative: Option<String>,
    /// Turn on skip-layer guidance for these blocks, such as 7,8,9
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    skip_layers: Option<Vec<usize>>,
    /// The first sample's seed, from which the others follow [default: drawn]
    #[arg(long, allow_negative_numbers = true)]
    seed: Option<u64>,
    /// `torch` gives the image that diffusers gives for the seed [default: chacha]
    #[arg(long)]
    rng: Option<Rng>,
    /// The rule of deterministic steps [default: the model's]
    #[arg(long)]
    solver: Option<Solver>,
    /// The schedule's shift [default: the model's]
    #[arg(long, allow_negative_numbers = true)]
    shift: Option<f64>,
    /// Tokens of the prompt that are read [default: the model's]
    #[arg(long, value_name = "N")]
    max_sequence_length: Option<usize>,
    #[command(flatten)]
    text: TextFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Language models")]
struct TextFlags {
    /// Put each prompt in the chat template, as the user's turn [default: for generate, if there is one]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    chat: Option<bool>,
    /// The most tokens in a completion [default: 128, or 1024 for generate]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    max_new_tokens: Option<usize>,
    /// 0 takes the likeliest token [default: 1, or for generate the model's]
    #[arg(long, allow_negative_numbers = true)]
    temperature: Option<f64>,
    /// Choose among this many of the likeliest tokens
    #[arg(long, value_name = "K", allow_negative_numbers = true)]
    top_k: Option<i64>,
    /// Choose among the likeliest tokens that hold this much probability
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f64>,
    /// Choose among the tokens with this share of the likeliest's probability
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    min_p: Option<f64>,
    /// End a completion at this text; repeat it for more
    #[arg(long, value_name = "TEXT")]
    stop: Option<Vec<String>>,
}

/// Replaces `field` if its flag was given.
pub fn set<T: Clone>(field: &mut Option<T>, flag: &Option<T>) {
    if flag.is_some() {
        field.clone_from(flag);
    }
}

impl SamplingFlags {
    pub fn pictures(&self) -> Result<Vec<RgbImage>> {
        let read = |path: &PathBuf| {
            decode_image(&super::read(path)?).map_err(|error| error.within(path.display()))
        };
        self.image.iter().map(read).collect()
    }

    /// Overrides the fields that have a flag. `groups` is how many prompts there are.
    pub fn apply(&self, request: &mut Fields, groups: usize) {
        set(&mut request.samples_per_prompt, &self.samples_per_prompt);
        set(&mut request.width, &self.size.map(|size| size.0));
        set(&mut request.height, &self.size.map(|size| size.1));
        set(&mut request.frames, &self.frames);
        set(&mut request.steps, &self.steps);
        set(&mut request.cfg_scale, &self.cfg_scale);
        set(&mut request.negative_prompts, &self.negative.clone().map(|text| vec![text; groups]));
        set(&mut request.embedded_guidance, &self.embedded_guidance);
        set(&mut request.cfg_scale_2, &self.cfg_scale_2);
        set(&mut request.boundary_ratio, &self.boundary_ratio);
        set(&mut request.strength, &self.strength);
        set(&mut request.teacache, &self.teacache);
        set(&mut request.rng, &self.rng);
        set(&mut request.solver, &self.solver);
        set(&mut request.shift, &self.shift);
        set(&mut request.max_sequence_length, &self.max_sequence_length);
        set(&mut request.chat, &self.text.chat);
        set(&mut request.max_new_tokens, &self.text.max_new_tokens);
        set(&mut request.temperature, &self.text.temperature);
        set(&mut request.top_k, &self.text.top_k);
        set(&mut request.top_p, &self.text.top_p);
        set(&mut request.min_p, &self.text.min_p);
        set(&mut request.stop, &self.text.stop);
        if self.skip_layers.is_some() {
            let skip: &mut SkipLayerGuidance = request.skip_layer_guidance.get_or_insert_default();
            skip.layers.clone_from(&self.skip_layers);
        }
        if self.seed.is_some() {
            // Lists of seeds in a request file would win over it.
            (request.seed, request.seeds, request.initial_seeds, request.step_seeds) =
                (self.seed, None, None, None);
        }
    }
}
