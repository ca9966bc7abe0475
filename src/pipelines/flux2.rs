//! FLUX.2 Klein, base and distilled.

use serde_json::{Map, json};

use super::text_encoder::{TextEncoder, on_host, tokenizer_folder};
use super::{
    Components, Conditions, Defaults, Footprint, Geometry, Guidance, ImageInput, Pipeline,
    Prompter, TRANSFORMER, VAE, component, flux_key_map, require_equal,
};
use crate::checkpoint::ChatTemplate;
use crate::error::{Computed, Result, require};
use crate::layers::ForwardContext;
use crate::models::denoisers::flux2::{self, Flux2};
use crate::models::text::decoder::{self, Decoder};
use crate::models::vae::kl::{self, AutoencoderKl};
use crate::samplers::schedule::Family;
use crate::weights::{Component, Plan};

/// The denoiser reads these layers' states, side by side. Later layers are never loaded.
const TAPPED: [usize; 3] = [9, 18, 27];

fn published_name(stored: &str) -> Option<String> {
    decoder::published_name(stored).filter(|name| {
        let layer = name
            .strip_prefix("model.layers.")
            .and_then(|rest| rest.split('.').next()?.parse().ok());
        name != "model.norm.weight" && layer < Some(TAPPED[2])
    })
}

pub fn build(components: &Components, plan: &mut Plan) -> Result<Pipeline> {
    let config: flux2::Config = components.config(TRANSFORMER, &flux2::CLASS)?;
    let vae: kl::Config = components.config(VAE, &kl::FLUX2)?;
    require_equal([
        ("four times the VAE's latent_channels", vae.channels()),
        ("the transformer's in_channels", config.in_channels),
    ])?;
    let width = config.joint_attention_dim;
    require!(
        width.is_multiple_of(TAPPED.len()),
        "joint_attention_dim must be three times the text encoder's width"
    );
    let encoder = components
        .has(TextEncoder::NAME)
        .then(|| Encoder::new(components, width / TAPPED.len(), plan))
        .transpose()?;

    let is_distilled = components.setting("is_distilled")? == Some(true);
    let (steps, cfg_scale) = if is_distilled { (4, 1.0) } else { (50, 4.0) };
    let autoencoder =
        Component { published_name: kl::published_name, ..component(VAE, &kl::FLUX2) };
    Ok(Pipeline {
        architecture: components.class(),
        defaults: Defaults {
            image: ImageInput::Reference,
            ..Defaults::picture(64 * vae.scale_factor_spatial(), steps, cfg_scale)
        },
        geometry: Geometry::still(vae.channels(), vae.scale_factor_spatial(), 1),
        guidance: Guidance { is_distilled, ..Guidance::default() },
        schedule: components.schedule(Family::Flux2)?,
        num_heads: config.num_attention_heads,
        footprint: Footprint::new(config.hidden_size(), 16),
        key_map: flux_key_map::KEY_MAP,
        conditions: vec![("embeds", vec![None, Some(width)])],
        experts: vec![Box::new(
            plan.component(component(TRANSFORMER, &flux2::CLASS), |scope| {
                Flux2::new(scope, &config)
            }),
        )],
        calibration: None,
        prompter: encoder.map(|encoder| Box::new(encoder) as _).ok_or("the text_encoder component"),
        vae: components.has(VAE).then(|| {
            Box::new(plan.component(autoencoder, |scope| AutoencoderKl::new(scope, &vae))) as _
        }),
    })
}

struct Encoder {
    qwen: TextEncoder<Decoder>,
    template: ChatTemplate,
}

impl Encoder {
    fn new(components: &Components, width: usize, plan: &mut Plan) -> Result<Self> {
        let width = ("a third of the transformer's joint_attention_dim", width);
        let class = &decoder::classes::QWEN3;
        let qwen =
            TextEncoder::qwen(components, class, width, Some(TAPPED[2]), published_name, plan)?;
        let folder = components.checkpoint.folder(&tokenizer_folder(qwen.name));
        let encoder =
            Self { qwen: qwen.padded_on_the_right()?, template: ChatTemplate::open(&folder)? };
        encoder.chat("").map_err(|error| error.within(folder.place("chat_template.jinja")))?;
        Ok(encoder)
    }

    /// One turn of a user's, to be answered without thinking.
    fn chat(&self, prompt: &str) -> Result<String> {
        let variables = Map::from_iter([("enable_thinking".to_owned(), false.into())]);
        self.template.render(&[json!({"role": "user", "content": prompt})], &variables)
    }
}

impl Prompter for Encoder {
    fn components(&self) -> Vec<&'static str> {
        vec![self.qwen.name]
    }

    /// The padding's rows reach the denoiser too, so they are computed.
    fn encode(
        &self,
        pass: ForwardContext,
        prompt: &str,
        length: usize,
        warnings: &mut Vec<String>,
    ) -> Result<Conditions> {
        let tokens = self.qwen.tokenize(&self.chat(prompt)?, length, warnings)?;
        require!(!tokens.real.is_empty(), "the chat_template makes no token of this prompt");
        let states = self.qwen.model.hidden_states(pass, &tokens.ids, tokens.real.end, &TAPPED);
        Ok([(
            "embeds",
            states
                .and_then(|states| on_host(pass, &pass.kernels.concat(&states, 1)?))
                .computed()?,
        )]
        .into())
    }
}
