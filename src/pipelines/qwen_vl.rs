//! Qwen's vision-language models as prompt encoders: the input images come before the prompt in a chat.

use rollflow_kernels::Tensor;

use super::index::{TEXT_ENCODER, require_equal};
use super::text_encoder::{DecoderSpec, TextEncoder, masked_conditions};
use super::vision_encoder::Processor;
use super::{Components, EncodedPrompt, IMAGE_MASK, Prompt, PromptEncoder, VisionEncoder};
use crate::checkpoint::{Class, Tokenizer, TokenizerClass};
use crate::error::{Computed, Result, require};
use crate::layers::ForwardContext;
use crate::models::text::decoder::Decoder;
use crate::models::vision::qwen::{self, QwenVision};
use crate::weights::Plan;

/// Both the default and the limit of `max_sequence_length`, since diffusers truncates nothing here.
pub const MAX_TEXT_TOKENS: usize = 1024;

/// More than the template's tokens around the images, which `max_sequence_length` does not count.
pub const TEMPLATE_TOKENS: usize = 64;

/// The chat that a model was trained with.
pub struct Template {
    pub system: &'static str,
    /// What comes before the image that has this number, from 1.
    pub label: fn(usize) -> String,
    /// The first tokens, which the denoiser does not see. By default they are the system's turn.
    pub dropped_tokens: Option<usize>,
    pub empty_prompt: &'static str,
    /// The resolution at which the tower sees an image, if that is not the VAE's.
    pub vision_resolution: Option<usize>,
    pub has_image_mask: bool,
}

impl Template {
    pub(super) fn system_turn(&self) -> String {
        format!("<|im_start|>system\n{}<|im_end|>\n", self.system)
    }

    /// The chat's text before, between and after the images' own tokens. Each part ends at a special
    /// token, so the parts' tokens are the whole's. The first and the last are never one part.
    pub(super) fn parts(&self, prompt: &str, num_images: usize) -> Vec<String> {
        let mut parts = vec![self.system_turn() + "<|im_start|>"];
        let mut part = "user\n".to_owned();
        for number in 1..=num_images {
            parts.push(format!("{part}{}<|vision_start|>", (self.label)(number)));
            part = "<|vision_end|>".to_owned();
        }
        let prompt = if prompt.is_empty() { self.empty_prompt } else { prompt };
        parts.push(format!("{part}{prompt}<|im_end|>\n<|im_start|>assistant\n"));
        parts
    }
}

pub struct Encoder {
    decoder: TextEncoder<Decoder>,
    vision: VisionEncoder,
    mrope_axes: Vec<usize>,
    template: &'static Template,
    dropped_tokens: usize,
}

impl Encoder {
    pub fn new(
        components: &Components,
        spec: DecoderSpec,
        tower_class: &Class,
        template: &'static Template,
        plan: &mut Plan,
    ) -> Result<Self> {
        let config: qwen::Config = components
            .checkpoint
            .config_folder(TEXT_ENCODER)?
            .config_of("config.json", tower_class)?;
        require_equal([
            ("vision_config's out_hidden_size", config.out_hidden_size),
            spec.text_dim,
        ])?;
        let folder = components.checkpoint.folder("processor");
        let processor = Processor::for_qwen(&folder, &config)?;
        let tokenizer = Tokenizer::open(&folder, TokenizerClass::Qwen2)?;
        let (decoder, (tower, mrope_axes)) =
            TextEncoder::decoder_with(components, spec, tokenizer, plan, |scope, text_config| {
                (QwenVision::new(scope, &config), text_config.mrope_axes())
            })?;
        let system_tokens = decoder.all_ids(&template.system_turn())?.len();
        Ok(Self {
            decoder,
            vision: VisionEncoder::qwen(tower, processor, template.vision_resolution),
            mrope_axes: mrope_axes?,
            template,
            dropped_tokens: template.dropped_tokens.unwrap_or(system_tokens),
        })
    }
}

impl PromptEncoder for Encoder {
    /// `length` counts the tokens after the last image.
    fn encode(&self, ctx: ForwardContext, prompt: Prompt) -> Result<EncodedPrompt> {
        let Prompt { text, length, images } = prompt;
        let mut warnings = Vec::new();
        let parts = self.template.parts(text, images.len());
        let (last, others) = parts.split_last().expect("a chat has parts");
        let mut texts =
            others.iter().map(|part| self.decoder.all_ids(part)).collect::<Result<Vec<_>>>()?;
        texts.push(self.decoder.first_ids(last, length, length, &mut warnings)?);
        let padding = length - texts[texts.len() - 1].len();
        // No image comes between the first two.
        let opening = texts.remove(0);
        texts[0].splice(..0, opening);

        let mut is_image = Vec::new();
        for (index, text) in texts.iter().enumerate() {
            let image_tokens = images.get(index).map_or(0, |image| image.grid.0 * image.grid.1);
            is_image.extend([vec![0f32; text.len()], vec![1.0; image_tokens]].concat());
        }
        let rows = self.dropped_tokens..is_image.len();
        require!(
            !rows.is_empty() && texts.iter().all(|text| !text.is_empty()),
            "the processor's tokenizer is not Qwen's, or max_sequence_length is too low: the template has too few tokens"
        );
        let texts = Vec::from_iter(texts.iter().map(Vec::as_slice));
        let encode = || {
            let model = &self.decoder.model;
            let hidden = model.hidden_states_with_images(ctx, &texts, images, &self.mrope_axes)?;
            let mut conditions =
                masked_conditions(&ctx.to_host(&hidden)?, rows.clone(), rows.len() + padding)?;
            if self.template.has_image_mask {
                let marks = Tensor::vector(is_image[rows].iter().copied())?;
                conditions.insert(IMAGE_MASK, marks.pad_with_zeros(0, 0, padding)?);
            }
            Ok(conditions)
        };
        Ok(EncodedPrompt { conditions: encode().computed()?, warnings })
    }

    fn vision(&self) -> Option<&VisionEncoder> {
        Some(&self.vision)
    }
}
