//! Qwen-Image.

use rollflow_kernels::Tensor;

use super::text_encoder::{TextEncoder, on_host};
use super::{
    Components, Conditions, Defaults, Footprint, Geometry, Guidance, Pipeline, Prompter,
    TRANSFORMER, VAE, component, published, require_equal,
};
use crate::error::{Computed, Result, require};
use crate::layers::ForwardContext;
use crate::lora::KeyMap;
use crate::models::denoisers::qwen_image::{self, QwenImage};
use crate::models::text::decoder::classes::QWEN2_5_VL;
use crate::models::text::decoder::{self, Decoder};
use crate::models::vae::causal::{self, CausalVae};
use crate::rollout::request::MASK;
use crate::samplers::schedule::Family;
use crate::weights::Plan;

/// What the model was trained with before every prompt.
pub(super) const PREFIX: &str = "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, \
    quantity, text, spatial relationships of the objects and background:<|im_end|>\n<|im_start|>user\n";

/// Its length in the published vocabulary. The denoiser does not see these rows.
pub(super) const PREFIX_TOKENS: usize = 34;

const LONGEST_SEQUENCE: usize = 1024;

pub fn build(components: &Components, plan: &mut Plan) -> Result<Pipeline> {
    let config: qwen_image::Config = components.config(TRANSFORMER, &qwen_image::CLASS)?;
    let vae: causal::Config = components.config(VAE, &causal::QWEN_IMAGE)?;
    require_equal([
        ("the VAE's z_dim", vae.z_dim),
        ("the transformer's out_channels", config.out_channels),
    ])?;
    let width = config.joint_attention_dim;
    let encoder = components
        .has(TextEncoder::NAME)
        .then(|| {
            let width = ("the transformer's joint_attention_dim", width);
            TextEncoder::qwen(components, &QWEN2_5_VL, width, None, decoder::published_name, plan)
        })
        .transpose()?;

    let is_full_size = (config.num_layers, config.hidden_size()) == (60, 3072);
    Ok(Pipeline {
        architecture: components.class(),
        defaults: Defaults {
            sequence_length_limit: LONGEST_SEQUENCE,
            ..Defaults::picture(128 * vae.scale_factor_spatial(), 50, 4.0)
        },
        geometry: Geometry::still(vae.z_dim, vae.scale_factor_spatial(), config.patch_size),
        guidance: Guidance {
            default_negative_prompt: " ",
            needs_negative_prompt: true,
            rescale_patch_size: Some(config.patch_size),
            ..Guidance::default()
        },
        schedule: components.schedule(Family::QwenImage)?,
        num_heads: config.num_attention_heads,
        footprint: Footprint::new(config.hidden_size(), 9),
        key_map: KeyMap::NONE,
        conditions: vec![("embeds", vec![None, Some(width)]), (MASK, vec![None])],
        experts: vec![Box::new(
            plan.component(component(TRANSFORMER, &qwen_image::CLASS), |scope| {
                QwenImage::new(scope, &config)
            }),
        )],
        calibration: is_full_size
            .then(|| published("Qwen-Image", 0.2, [-450.0, 280.0, -45.0, 3.2, -0.02])),
        prompter: encoder
            .map(|own| Box::new(Encoder(own)) as _)
            .ok_or("the text_encoder component"),
        vae: components.has(VAE).then(|| {
            Box::new(plan.component(component(VAE, &causal::QWEN_IMAGE), |scope| {
                CausalVae::new(scope, &vae, false)
            })) as _
        }),
    })
}

struct Encoder(TextEncoder<Decoder>);

impl Prompter for Encoder {
    fn components(&self) -> Vec<&'static str> {
        vec![self.0.name]
    }

    /// Padded to `length` with zeros, whatever else is in the request.
    fn encode(
        &self,
        pass: ForwardContext,
        prompt: &str,
        length: usize,
        warnings: &mut Vec<String>,
    ) -> Result<Conditions> {
        let chat = format!("{PREFIX}{prompt}<|im_end|>\n<|im_start|>assistant\n");
        let limit = PREFIX_TOKENS + LONGEST_SEQUENCE;
        let ids = self.0.first_ids(&chat, limit, PREFIX_TOKENS + length, warnings)?;
        require!(
            ids.len() > PREFIX_TOKENS,
            "the tokenizer is not Qwen's: it makes too few tokens of the template"
        );
        let (model, kept) = (&self.0.model, ids.len() - PREFIX_TOKENS);
        let encode = || {
            let states = model.hidden_states(pass, &ids, ids.len(), &[model.num_layers()])?;
            let embeds = on_host(pass, &states[0])?
                .narrow(0, PREFIX_TOKENS, kept)?
                .pad_with_zeros(0, 0, length - kept)?;
            let mask = Tensor::vector((0..length).map(|row| f32::from(row < kept)))?;
            Ok([("embeds", embeds.contiguous()?), (MASK, mask)].into())
        };
        encode().computed()
    }
}
