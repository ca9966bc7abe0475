//! A text encoder with its tokenizer.

use std::ops::Range;

use rollflow_kernels::Tensor;
use serde_json::{Map, json};

use super::index::{TEXT_ENCODER, is_text_encoder, require_equal};
use super::{Components, Conditions, MASK};
use crate::checkpoint::{ChatTemplate, Class, Tokenizer, TokenizerClass, Tokens};
use crate::error::{Result, invalid, require};
use crate::models::text::clip::{self, Clip};
use crate::models::text::decoder::{self, Decoder, Depth};
use crate::models::text::t5::{self, T5};
use crate::weights::{Component, Plan, Scope};

/// More than any prompt without images has, template included.
const MAX_PROMPT_TOKENS: usize = 2048;

pub struct TextEncoder<M> {
    pub name: &'static str,
    tokenizer: Tokenizer,
    vocab_size: usize,
    pub model: M,
}

/// The text encoders that have been declared in `plan`.
pub fn names(plan: &Plan) -> Vec<String> {
    let names = plan.components.iter().map(|(component, _)| component.name);
    names.filter(|name| is_text_encoder(name)).map(str::to_owned).collect()
}

/// For example, `tokenizer_2` for `text_encoder_2`.
pub fn tokenizer_folder(name: &str) -> String {
    name.replace("text_encoder", "tokenizer")
}

impl TextEncoder<Clip> {
    /// Also returns the configuration, which the caller checks against its denoiser's.
    pub fn clip(
        components: &Components,
        name: &'static str,
        class: &'static Class,
        plan: &mut Plan,
    ) -> Result<(Self, clip::Config)> {
        let config: clip::Config = components.config(name, class)?;
        let tokenizer = components.tokenizer(name, TokenizerClass::Clip)?;
        let has_projection = class.name == clip::WITH_PROJECTION.name;
        let build = if has_projection { Clip::with_projection } else { Clip::new };
        let component = Component::transformers(name, class, clip::published_name);
        let model = plan.component(component, |scope| build(scope, &config));
        Ok((Self { name, tokenizer, vocab_size: config.vocab_size, model }, config))
    }

    /// The length that prompts are padded to, given the fewest positions of the pipeline's CLIPs.
    pub fn max_length(&self, positions: usize) -> usize {
        self.tokenizer.model_max_length().unwrap_or(usize::MAX).min(positions)
    }
}

impl TextEncoder<T5> {
    /// `text_dim` is the size that the denoiser expects, with the key that sets it.
    pub fn t5(
        components: &Components,
        name: &'static str,
        text_dim: (&str, usize),
        plan: &mut Plan,
    ) -> Result<Self> {
        let class = components.class_of(name, &[&t5::CLASS, &t5::UMT5])?;
        let config: t5::Config = components.config(name, class)?;
        require_equal([(&format!("{name}'s d_model (hidden_size)"), config.d_model), text_dim])?;
        let tokenizer = components.tokenizer(name, TokenizerClass::T5)?;
        let component = Component::transformers(name, class, t5::published_name);
        let model = plan.component(component, |scope| T5::new(scope, &config));
        Ok(Self { name, tokenizer, vocab_size: config.vocab_size, model })
    }
}

/// How a family uses a language model as its text encoder.
pub struct DecoderSpec<'a> {
    pub class: &'static Class,
    /// The size that the denoiser expects, with the key that sets it.
    pub text_dim: (&'a str, usize),
    pub depth: Depth,
    /// It must leave out what `depth` does.
    pub published_name: fn(&str) -> Option<String>,
}

/// For an encoder that stops after `LAYERS` layers.
pub fn name_in_first_layers<const LAYERS: usize>(stored: &str) -> Option<String> {
    decoder::published_name(stored).filter(|name| {
        let rest = name.strip_prefix("model.layers.");
        let layer = rest.and_then(|rest| rest.split('.').next()?.parse().ok());
        name != "model.norm.weight" && layer < Some(LAYERS)
    })
}

impl TextEncoder<Decoder> {
    pub fn decoder(
        components: &Components,
        spec: DecoderSpec,
        tokenizer: Tokenizer,
        plan: &mut Plan,
    ) -> Result<Self> {
        Ok(Self::decoder_with(components, spec, tokenizer, plan, |_, _| ())?.0)
    }

    /// `beside` builds what else the component holds, such as a vision tower.
    pub fn decoder_with<T>(
        components: &Components,
        spec: DecoderSpec,
        tokenizer: Tokenizer,
        plan: &mut Plan,
        beside: impl FnOnce(&Scope, &decoder::Config) -> T,
    ) -> Result<(Self, T)> {
        let DecoderSpec { class, text_dim, depth, published_name } = spec;
        let name = TEXT_ENCODER;
        let config: decoder::Config = components.config(name, class)?;
        require_equal([("text_encoder's hidden_size", config.hidden_size), text_dim])?;
        require!(
            !matches!(depth, Depth::FirstLayers(layers) if layers >= config.num_hidden_layers),
            "text_encoder's num_hidden_layers is too few for this family"
        );
        require!(
            !config.has_dynamic_rope() || config.max_position_embeddings >= MAX_PROMPT_TOKENS,
            "text_encoder's dynamic rope_scaling needs a max_position_embeddings of {MAX_PROMPT_TOKENS}"
        );
        let component = Component::transformers(name, class, published_name);
        let (rope, _) = config.rope()?;
        let (model, other) = plan.component(component, |scope| {
            (Decoder::encoder(scope, &config, rope, depth), beside(scope, &config))
        });
        Ok((Self { name, tokenizer, vocab_size: config.vocab_size, model }, other))
    }
}

impl<M> TextEncoder<M> {
    /// For a pipeline that masks the padding and assumes that the text comes first.
    pub fn require_right_padding(self) -> Result<Self> {
        require!(
            !self.tokenizer.pads_on_the_left(),
            "{}'s padding_side is left, which is not supported for this family",
            tokenizer_folder(self.name)
        );
        Ok(self)
    }

    pub fn tokenize(
        &self,
        prompt: &str,
        length: usize,
        warnings: &mut Vec<String>,
    ) -> Result<Tokens> {
        self.check(self.tokenizer.encode(prompt, length)?, length, warnings)
    }

    /// The first `length` ids, unpadded, of a prompt that the tokenizer has truncated to `limit`.
    pub fn first_ids(
        &self,
        prompt: &str,
        limit: usize,
        length: usize,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<u32>> {
        let Tokens { ids, unpadded, dropped } = self.tokenizer.encode(prompt, limit)?;
        let kept = unpadded.len().min(length);
        let dropped = dropped + unpadded.len() - kept;
        let tokens = Tokens { ids: ids[unpadded][..kept].to_vec(), unpadded: 0..kept, dropped };
        Ok(self.check(tokens, length, warnings)?.ids)
    }

    /// A part of a template, which is never truncated.
    pub fn all_ids(&self, text: &str) -> Result<Vec<u32>> {
        let ids = self.tokenizer.all_ids(text)?;
        let tokens = Tokens { unpadded: 0..ids.len(), ids, dropped: 0 };
        Ok(self.check(tokens, 0, &mut Vec::new())?.ids)
    }

    fn check(&self, tokens: Tokens, length: usize, warnings: &mut Vec<String>) -> Result<Tokens> {
        let name = self.name;
        if let Some(&id) = tokens.ids.iter().find(|&&id| id as usize >= self.vocab_size) {
            return Err(invalid!(
                "{name} has no embedding for token {id} ({}); its vocab_size is {}",
                self.tokenizer.describe(id),
                self.vocab_size
            ));
        }
        if tokens.dropped > 0 {
            warnings.push(format!("{} tokens past the {length} that {name} reads", tokens.dropped));
        }
        Ok(tokens)
    }
}

/// These `rows` of hidden states on the host, with their mask. They are padded to `length` with zeros,
/// so that a prompt does not depend on the others in its request.
pub fn masked_conditions(
    hidden: &Tensor,
    rows: Range<usize>,
    length: usize,
) -> candle_core::Result<Conditions> {
    let embeds = hidden.narrow(0, rows.start, rows.len())?;
    let embeds = embeds.pad_with_zeros(0, 0, length - rows.len())?.contiguous()?;
    let mask = Tensor::vector((0..length).map(|token| f32::from(token < rows.len())))?;
    Ok([("embeds", embeds), (MASK, mask)].into())
}

/// The prompt as a user's turn in a chat.
pub fn user_turn(template: &ChatTemplate, prompt: &str, enable_thinking: bool) -> Result<String> {
    let variables = Map::from_iter([("enable_thinking".to_owned(), enable_thinking.into())]);
    template.render(&[json!({"role": "user", "content": prompt})], &variables)
}
