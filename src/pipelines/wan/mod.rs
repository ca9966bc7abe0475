//! WAN 2.1 and 2.2.

mod key_map;

use tokenizers::NormalizedString;

use super::index::{
    IMAGE_ENCODER, TEXT_ENCODER, TRANSFORMER, VAE, denoiser, diffusers_model, require_equal,
};
use super::text_encoder::{self, TextEncoder};
use super::{
    Components, Conditions, Defaults, EXPERTS, EncodedPrompt, Footprint, Geometry, Guidance,
    ImageInput, Pipeline, Prompt, PromptEncoder, VisionEncoder,
};
use crate::cache::Calibration;
use crate::error::{Computed, Result, invalid, require};
use crate::layers::ForwardContext;
use crate::models::denoisers::wan::{self, PATCH, Wan};
use crate::models::text::t5::T5;
use crate::models::vae::causal::{self, CausalVae};
use crate::samplers::schedule::ScheduleKind;
use crate::weights::{Component, Plan};

/// What the published image encoder makes of an image, for planning memory.
const CLIP_TOKENS: usize = 257;

pub fn build(components: &Components, plan: &mut Plan) -> Result<Pipeline> {
    let config: wan::Config = components.config(TRANSFORMER, &wan::CLASS)?;
    let vae_config: causal::Config = components.config(VAE, &causal::WAN)?;
    let num_experts = if components.has(EXPERTS[1]) { 2 } else { 1 };
    let boundary_ratio = components.setting::<f64>("boundary_ratio")?;
    require!(
        boundary_ratio.is_some() == (num_experts == 2),
        "model_index.json must have both transformer_2 and a boundary_ratio, or neither"
    );
    let is_in_range = boundary_ratio.is_none_or(|ratio| (0.0..=1.0).contains(&ratio));
    require!(is_in_range, "model_index.json's boundary_ratio must be from 0 to 1");
    if num_experts == 2 {
        check_experts_alike(components)?;
    }
    let image = image_input(components, &config, &vae_config)?;

    let text_dim = ("the transformer's text_dim", config.text_dim);
    require!(
        config.image_dim.is_none() || image == ImageInput::VideoCondition,
        "the transformer has an image_dim, but no in_channels for an image"
    );
    let t5 = components.if_selected(TEXT_ENCODER, || {
        TextEncoder::t5(components, TEXT_ENCODER, text_dim, plan)?.require_right_padding()
    })?;
    let clip = config.image_dim.filter(|_| components.has(IMAGE_ENCODER));
    let clip =
        clip.map(|image_dim| VisionEncoder::clip(components, image_dim, plan)).transpose()?;
    let prompt_encoder = match (t5, config.image_dim) {
        (Some(t5), image_dim) if image_dim.is_some() == clip.is_some() => {
            Ok(Box::new(Encoder { t5, clip }) as _)
        }
        (_, Some(_)) => Err("the text_encoder and image_encoder components"),
        (_, None) => Err("the text_encoder component"),
    };
    let mut conditions = vec![("embeds", vec![None, Some(config.text_dim)])];
    conditions.extend(config.image_dim.map(|dim| ("image_embeds", vec![None, Some(dim)])));
    let experts = EXPERTS[..num_experts].iter().map(|name| {
        let component = Component {
            published_name: wan::published_name,
            ..denoiser(name, &wan::CLASS, key_map::KEY_MAP)
        };
        Box::new(plan.component(component, |scope| Wan::new(scope, &config))) as _
    });
    let experts = experts.collect();
    let vae = diffusers_model(VAE, &causal::WAN);
    let vae = components.vae(vae, plan, |scope| CausalVae::new(scope, &vae_config, true));

    // The 5B model was trained only at 720p, and at a higher frame rate.
    let (width, height, frames, fps) =
        if image == ImageInput::FirstFrame { (1280, 704, 121, 24) } else { (832, 480, 81, 16) };
    let hidden_size = config.hidden_size();
    let num_images = match image {
        ImageInput::VideoCondition => 1..=1,
        ImageInput::FirstFrame => 0..=1,
        _ => 0..=0,
    };
    Ok(Pipeline {
        architecture: components.class_name(),
        defaults: Defaults {
            width,
            height,
            frames,
            fps: Some(fps),
            boundary_ratio,
            extra_tokens: config.image_dim.map_or(0, |_| CLIP_TOKENS),
            ..Defaults::square_image(0, 50, 5.0).with_images(image, num_images)
        },
        geometry: Geometry {
            max_tokens_per_axis: config.rope_max_seq_len,
            frames_per_latent: Some(vae_config.scale_factor_temporal()),
            ..Geometry::image(vae_config.z_dim, vae_config.scale_factor_spatial(), PATCH)
        },
        guidance: Guidance::default(),
        schedule: components.schedule(ScheduleKind::Wan)?,
        num_heads: config.num_attention_heads,
        footprint: Footprint {
            per_token: 5 * hidden_size + config.ffn_dim,
            per_prompt_token: 2 * config.num_layers * hidden_size,
            ..Footprint::new(hidden_size, 0)
        },
        key_map: key_map::KEY_MAP,
        conditions,
        experts,
        calibrations: match (num_experts, image) {
            (1, ImageInput::Unused) => calibrations(&config),
            _ => Vec::new(),
        },
        prompt_encoder,
        text_encoders: text_encoder::names(plan),
        vae,
    })
}

/// Tells T2V, I2V and TI2V apart, and checks that the channels of the VAE and the denoiser fit.
fn image_input(
    components: &Components,
    config: &wan::Config,
    vae: &causal::Config,
) -> Result<ImageInput> {
    let expands_timesteps = components.setting("expand_timesteps")? == Some(true);
    require!(
        !expands_timesteps || config.in_channels == config.out_channels,
        "expand_timesteps needs a transformer whose in_channels equal its out_channels"
    );
    let is_i2v = config.in_channels > config.out_channels;
    let image_channels = if is_i2v { vae.scale_factor_temporal() + vae.z_dim } else { 0 };
    require_equal([
        ("the VAE's z_dim", vae.z_dim),
        ("the transformer's out_channels", config.out_channels),
    ])?;
    require_equal([
        ("the VAE's z_dim, with an image's channels", vae.z_dim + image_channels),
        ("the transformer's in_channels", config.in_channels),
    ])?;
    Ok(match expands_timesteps {
        _ if is_i2v => ImageInput::VideoCondition,
        true => ImageInput::FirstFrame,
        false => ImageInput::Unused,
    })
}

fn check_experts_alike(components: &Components) -> Result<()> {
    components.config::<wan::Config>(EXPERTS[1], &wan::CLASS)?;
    let [first, second] = EXPERTS
        .map(|name| components.checkpoint.resolved(&format!("{name}/config.json"), &wan::CLASS));
    wan::CLASS.check_alike(&first?, &second?).map_err(|error| {
        invalid!("transformer_2's {error} as in transformer; the two must be alike")
    })
}

fn calibrations(config: &wan::Config) -> Vec<Calibration> {
    const FOR_1_3B: [f64; 5] = [2396.76752, -1311.10545, 201.331979, -8.29855975, 0.137887774];
    const RET_1_3B: [f64; 5] = [-52186.2437, 9230.41404, -528.275948, 13.6987616, -0.0499875664];
    const FOR_14B: [f64; 5] =
        [-5784.54975374, 5449.50911966, -1811.16591783, 256.27178429, -13.02252404];
    const RET_14B: [f64; 5] = [-303318.725, 49053.7029, -2655.30556, 58.7365115, -0.315583525];
    let (model, threshold, coefficients) = match (config.num_layers, config.hidden_size()) {
        (30, 1536) => ("Wan2.1-T2V-1.3B", 0.08, [FOR_1_3B, RET_1_3B]),
        (40, 5120) => ("Wan2.1-T2V-14B", 0.2, [FOR_14B, RET_14B]),
        _ => return Vec::new(),
    };
    let [plain, mut ret] =
        coefficients.map(|terms| Calibration::published(model, threshold, terms));
    ret.use_ret_steps = true;
    vec![plain, ret]
}

/// diffusers' `prompt_clean`, without ftfy's guesses at text that was decoded wrongly.
pub(super) fn clean_prompt(prompt: &str) -> String {
    let fix = |character: char| match character {
        '\u{2018}'..='\u{201b}' | '\u{2bc}' => "'".to_owned(),
        '\u{201c}'..='\u{201f}' => "\"".to_owned(),
        // Control characters, and invisible formatting.
        '\0'..='\x08' | '\x0b' | '\x0e'..='\x1f' | '\x7f' => String::new(),
        '\u{206a}'..='\u{206f}' | '\u{feff}' | '\u{fff9}'..='\u{fffc}' => String::new(),
        // Ligatures, and full-width and half-width forms.
        '\u{fb00}'..='\u{fb06}' | '\u{ff01}'..='\u{ffef}' => {
            NormalizedString::from(character.to_string()).nfkc().get().to_owned()
        }
        _ => character.to_string(),
    };
    let text: String = htmlize::unescape(htmlize::unescape(prompt)).chars().map(fix).collect();
    NormalizedString::from(text).nfc().get().split_whitespace().collect::<Vec<_>>().join(" ")
}

struct Encoder {
    t5: TextEncoder<T5>,
    /// WAN 2.1's image to video has it.
    clip: Option<VisionEncoder>,
}

impl PromptEncoder for Encoder {
    /// diffusers masks the padding in the encoder and zeroes it after, so it is never computed.
    fn encode(&self, ctx: ForwardContext, prompt: Prompt) -> Result<EncodedPrompt> {
        let Prompt { text: prompt, length, images } = prompt;
        let mut warnings = Vec::new();
        let tokens = self.t5.tokenize(&clean_prompt(prompt), length, &mut warnings)?;
        require!(!tokens.unpadded.is_empty(), "the tokenizer makes no token of this prompt");
        let padding = length - tokens.unpadded.end;
        let hidden = self.t5.model.forward(ctx, &tokens.ids[tokens.unpadded]);
        let embeds = hidden.and_then(|hidden| ctx.to_host(&hidden)?.pad_with_zeros(0, 0, padding));
        let mut conditions = Conditions::from([("embeds", embeds.computed()?)]);
        conditions.extend(images.first().map(|image| ("image_embeds", image.levels[0].clone())));
        Ok(EncodedPrompt { conditions, warnings })
    }

    fn vision(&self) -> Option<&VisionEncoder> {
        self.clip.as_ref()
    }
}
