//! WAN 2.1 and 2.2.

mod dialects;

use tokenizers::NormalizedString;

use super::text::{TextEncoder, on_host};
use super::{
    Components, Conditions, Defaults, EXPERTS, Footprint, Geometry, Guidance, PictureUse, Pipeline,
    Prompter, TRANSFORMER, VAE, published,
};
use crate::cache::Calibration;
use crate::checkpoint::Checkpoint;
use crate::error::{Computed, Result, require};
use crate::layers::Pass;
use crate::models::denoisers::wan::{self, PATCH, Wan};
use crate::models::text::t5::T5;
use crate::models::vae::causal::{self, Causal};
use crate::samplers::schedule::{Grid, Schedule};
use crate::weights::{Component, Plan};

pub fn build(
    checkpoint: &Checkpoint,
    components: &Components,
    plan: &mut Plan,
) -> Result<Pipeline> {
    let config: wan::Config = checkpoint.config("transformer/config.json")?;
    let vae: causal::Config = checkpoint.config("vae/config.json")?;
    let experts = &EXPERTS[..1 + usize::from(components.has(EXPERTS[1]))];
    let boundary_ratio = components.setting("boundary_ratio").as_f64();
    require!(
        boundary_ratio.is_some() == (experts.len() == 2),
        "model_index.json must have both transformer_2 and a boundary_ratio, or neither"
    );
    if experts.len() == 2 {
        require!(
            config == checkpoint.config("transformer_2/config.json")?,
            "the two transformers' configurations differ"
        );
    }
    let image = match components.setting("expand_timesteps") == true {
        _ if config.in_channels > config.out_channels => PictureUse::OpeningClip,
        true => PictureUse::FirstFrame,
        false => PictureUse::Unused,
    };
    let picture_channels =
        if image == PictureUse::OpeningClip { vae.frames_per_latent() + vae.z_dim } else { 0 };
    require!(
        [config.out_channels, config.in_channels] == [vae.z_dim, vae.z_dim + picture_channels],
        "the VAE's and the transformer's latent channels differ"
    );
    let encoder = components
        .has("text_encoder")
        .then(|| TextEncoder::t5(checkpoint, "text_encoder", config.text_dim, plan))
        .transpose()?;

    let expert = |&name: &&'static str| {
        let component = Component { name, published_name: wan::published_name, ..TRANSFORMER };
        Box::new(plan.component(component, |scope| Wan::new(scope, &config))) as _
    };
    // The 5B model has no size but 720p, and its own frame rate.
    let (width, height, frames, fps) =
        if image == PictureUse::FirstFrame { (1280, 704, 121, 24) } else { (832, 480, 81, 16) };
    let own = config.width();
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
            most_tokens: config.rope_max_seq_len,
            frames_per_latent: Some(vae.frames_per_latent()),
            ..Geometry::still(vae.z_dim, vae.upscale(), PATCH)
        },
        guidance: Guidance::default(),
        schedule: Schedule::new(Grid::Wan, checkpoint.config("scheduler/scheduler_config.json")?)?,
        heads: config.num_attention_heads,
        footprint: Footprint {
            width: own,
            in_block: 5 * own + config.ffn_dim,
            in_prompt: 2 * config.num_layers * own,
        },
        dialects: dialects::DIALECTS,
        conditions: vec![("embeds", vec![None, Some(config.text_dim)])],
        experts: experts.iter().map(expert).collect(),
        calibration: calibration(&config)
            .filter(|_| experts.len() == 1 && image == PictureUse::Unused),
        prompter: encoder
            .map(|own| Box::new(Encoder(own)) as _)
            .ok_or("the text_encoder component"),
        vae: components
            .has(VAE.name)
            .then(|| Box::new(plan.component(VAE, |scope| Causal::new(scope, &vae, true))) as _),
    })
}

fn calibration(config: &wan::Config) -> Option<Calibration> {
    match (config.num_layers, config.width()) {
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
        pass: Pass,
        prompt: &str,
        length: usize,
        warnings: &mut Vec<String>,
    ) -> Result<Conditions> {
        let tokens = self.0.tokenize(&cleaned(prompt), length, warnings)?;
        let states = self.0.model.forward(pass, &tokens.ids[..tokens.real]);
        let embeds =
            states.and_then(|own| on_host(pass, &own)?.pad_with_zeros(0, 0, length - tokens.real));
        Ok([("embeds", embeds.computed()?)].into())
    }
}
