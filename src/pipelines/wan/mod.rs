//! WAN 2.1 and 2.2.

mod key_map;

use tokenizers::NormalizedString;

use super::text_encoder::{TextEncoder, on_host};
use super::{
    Components, Conditions, Defaults, EXPERTS, Footprint, Geometry, Guidance, ImageInput, Pipeline,
    Prompter, TRANSFORMER, VAE, component, published, require_equal,
};
use crate::cache::Calibration;
use crate::error::{Computed, Result, invalid, require};
use crate::layers::ForwardContext;
use crate::models::denoisers::wan::{self, PATCH, Wan};
use crate::models::text::t5::T5;
use crate::models::vae::causal::{self, CausalVae};
use crate::samplers::schedule::Family;
use crate::weights::{Component, Plan};

pub fn build(components: &Components, plan: &mut Plan) -> Result<Pipeline> {
    let config: wan::Config = components.config(TRANSFORMER, &wan::CLASS)?;
    let vae: causal::Config = components.config(VAE, &causal::WAN)?;
    let experts = &EXPERTS[..1 + usize::from(components.has(EXPERTS[1]))];
    let boundary_ratio = components.setting::<f64>("boundary_ratio")?;
    require!(
        boundary_ratio.is_some() == (experts.len() == 2),
        "model_index.json must have both transformer_2 and a boundary_ratio, or neither"
    );
    require!(
        boundary_ratio.is_none_or(|ratio| (0.0..=1.0).contains(&ratio)),
        "model_index.json's boundary_ratio must be from 0 to 1"
    );
    if experts.len() == 2 {
        check_experts_alike(components)?;
    }
    let expands_timesteps = components.setting("expand_timesteps")? == Some(true);
    require!(
        !expands_timesteps || config.in_channels == config.out_channels,
        "expand_timesteps needs a transformer whose in_channels equal its out_channels"
    );
    let image = match expands_timesteps {
        _ if config.in_channels > config.out_channels => ImageInput::VideoCondition,
        true => ImageInput::FirstFrame,
        false => ImageInput::Unused,
    };
    let picture_channels = if image == ImageInput::VideoCondition {
        vae.scale_factor_temporal() + vae.z_dim
    } else {
        0
    };
    require_equal([
        ("the VAE's z_dim", vae.z_dim),
        ("the transformer's out_channels", config.out_channels),
    ])?;
    require_equal([
        ("the VAE's z_dim, with an image's channels", vae.z_dim + picture_channels),
        ("the transformer's in_channels", config.in_channels),
    ])?;
    let text_width = ("the transformer's text_dim", config.text_dim);
    let encoder = components
        .has("text_encoder")
        .then(|| {
            TextEncoder::t5(components, "text_encoder", text_width, plan)?.padded_on_the_right()
        })
        .transpose()?;

    let expert = |&name: &&'static str| {
        let component =
            Component { published_name: wan::published_name, ..component(name, &wan::CLASS) };
        Box::new(plan.component(component, |scope| Wan::new(scope, &config))) as _
    };
    // The 5B model has no size but 720p, and its own frame rate.
    let (width, height, frames, fps) =
        if image == ImageInput::FirstFrame { (1280, 704, 121, 24) } else { (832, 480, 81, 16) };
    let own = config.hidden_size();
    Ok(Pipeline {
        architecture: components.class(),
        defaults: Defaults {
            width,
            height,
            frames,
            fps: Some(fps),
            boundary_ratio,
            image,
            ..Defaults::picture(0, 50, 5.0)
        },
        geometry: Geometry {
            max_tokens_per_axis: config.rope_max_seq_len,
            frames_per_latent: Some(vae.scale_factor_temporal()),
            ..Geometry::still(vae.z_dim, vae.scale_factor_spatial(), PATCH)
        },
        guidance: Guidance::default(),
        schedule: components.schedule(Family::Wan)?,
        num_heads: config.num_attention_heads,
        footprint: Footprint {
            width: own,
            in_block: 5 * own + config.ffn_dim,
            in_prompt: 2 * config.num_layers * own,
        },
        key_map: key_map::KEY_MAP,
        conditions: vec![("embeds", vec![None, Some(config.text_dim)])],
        experts: experts.iter().map(expert).collect(),
        calibration: calibration(&config)
            .filter(|_| experts.len() == 1 && image == ImageInput::Unused),
        prompter: encoder
            .map(|own| Box::new(Encoder(own)) as _)
            .ok_or("the text_encoder component"),
        vae: components.has(VAE).then(|| {
            Box::new(
                plan.component(component(VAE, &causal::WAN), |scope| {
                    CausalVae::new(scope, &vae, true)
                }),
            ) as _
        }),
    })
}

fn check_experts_alike(components: &Components) -> Result<()> {
    components.config::<wan::Config>(EXPERTS[1], &wan::CLASS)?;
    let [first, second] = EXPERTS
        .map(|name| components.checkpoint.resolved(&format!("{name}/config.json"), &wan::CLASS));
    let alike = wan::CLASS.check_alike(&first?, &second?);
    alike.map_err(|error| {
        invalid!("transformer_2's {error} as in transformer; the two must be alike")
    })
}

fn calibration(config: &wan::Config) -> Option<Calibration> {
    match (config.num_layers, config.hidden_size()) {
        (30, 1536) => Some(published(
            "Wan2.1-T2V-1.3B",
            0.08,
            [2396.76752, -1311.10545, 201.331979, -8.29855975, 0.137887774],
        )),
        (40, 5120) => Some(published(
            "Wan2.1-T2V-14B",
            0.2,
            [-5784.54975374, 5449.50911966, -1811.16591783, 256.27178429, -13.02252404],
        )),
        _ => None,
    }
}

/// As diffusers cleans a prompt, but for ftfy's guesses at text that was decoded wrongly.
pub(super) fn cleaned(prompt: &str) -> String {
    let plain = |own: char| match own {
        '\u{2018}'..='\u{201b}' | '\u{2bc}' => "'".to_owned(),
        '\u{201c}'..='\u{201f}' => "\"".to_owned(),
        '\0'..='\x08'
        | '\x0b'
        | '\x0e'..='\x1f'
        | '\x7f'
        | '\u{206a}'..='\u{206f}'
        | '\u{feff}'
        | '\u{fff9}'..='\u{fffc}' => String::new(),
        // Ligatures, and full-width and half-width forms.
        '\u{fb00}'..='\u{fb06}' | '\u{ff01}'..='\u{ffef}' => {
            NormalizedString::from(own.to_string()).nfkc().get().to_owned()
        }
        _ => own.to_string(),
    };
    let text: String = htmlize::unescape(htmlize::unescape(prompt)).chars().map(plain).collect();
    NormalizedString::from(text).nfc().get().split_whitespace().collect::<Vec<_>>().join(" ")
}

struct Encoder(TextEncoder<T5>);

impl Prompter for Encoder {
    fn components(&self) -> Vec<&'static str> {
        vec![self.0.name]
    }

    /// Padding is masked in the encoder and zero after it, so it is never computed.
    fn encode(
        &self,
        pass: ForwardContext,
        prompt: &str,
        length: usize,
        warnings: &mut Vec<String>,
    ) -> Result<Conditions> {
        let tokens = self.0.tokenize(&cleaned(prompt), length, warnings)?;
        require!(!tokens.real.is_empty(), "the tokenizer makes no token of this prompt");
        let states = self.0.model.forward(pass, &tokens.ids[tokens.real.clone()]);
        let embeds = states
            .and_then(|own| on_host(pass, &own)?.pad_with_zeros(0, 0, length - tokens.real.end));
        Ok([("embeds", embeds.computed()?)].into())
    }
}
