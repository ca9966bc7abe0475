//! A language model's tokenizer, which also turns tokens back into text.

use serde_json::Value;
use tokenizers::ModelWrapper;

use super::assembly::{Assembled, Files};
use crate::checkpoint::Checkpoint;
use crate::error::{Result, failed, require};

pub struct LlmTokenizer(Assembled);

impl LlmTokenizer {
    pub fn open(checkpoint: &Checkpoint) -> Result<Self> {
        let config: Value = checkpoint.optional_json("config.json")?.unwrap_or_default();
        let files = Files::read(checkpoint)?;
        let class = files.class_for(&config)?;
        let assembled = files.assemble(class)?;
        let Assembled { inner, settings, .. } = &assembled;
        // The clean-up would take back text that a stream has sent. transformers skips it for a BPE.
        let is_bpe = matches!(inner.get_model(), ModelWrapper::BPE(_));
        require!(
            settings.clean_up_tokenization_spaces != Some(true)
                || (is_bpe && settings.cleans_up_bpe != Some(true)),
            "{}: clean_up_tokenization_spaces is not supported",
            checkpoint.place("tokenizer_config.json")
        );
        Ok(Self(assembled))
    }

    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let Assembled { prefix, suffix, .. } = &self.0;
        let ids = self.0.encode(text)?.get_ids().to_vec();
        Ok(if add_special_tokens { [&prefix[..], &ids, suffix].concat() } else { ids })
    }

    /// Ids beyond the tokenizer's vocabulary, which a padded embedding has, decode to nothing.
    pub fn decode(&self, ids: &[u32], skips_special: bool) -> Result<String> {
        let text = self.0.inner.decode(ids, skips_special);
        text.map_err(|error| failed!("cannot decode tokens: {error}"))
    }

    pub fn id(&self, token: &str) -> Option<u32> {
        self.0.inner.token_to_id(token)
    }

    /// The token's id, if it is a special token.
    pub fn special(&self, token: &str) -> Option<u32> {
        self.id(token).filter(|_| self.0.inner.get_added_vocabulary().is_special_token(token))
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.0.inner.id_to_token(id).is_some_and(|token| self.special(&token).is_some())
    }

    /// The bytes that each of the first `count` ids adds to a text. Unlike [`bytes`](Self::bytes),
    /// they keep the space that SentencePiece drops from the start of a text.
    pub fn vocabulary_bytes(&self, count: usize) -> Result<Vec<Vec<u8>>> {
        let mut ids = self.encode("a", false)?;
        let before = self.decode(&ids, false)?;
        let length = ids.len();
        let added = |id: u32| {
            ids.splice(length.., [id]);
            match self.decode(&ids, false)?.strip_prefix(&before) {
                Some(text) if !text.contains(char::REPLACEMENT_CHARACTER) => Ok(text.into()),
                _ => self.bytes(id),
            }
        };
        (0..count as u32).map(added).collect()
    }

    /// A token's own bytes, which may be part of a character.
    pub fn bytes(&self, id: u32) -> Result<Vec<u8>> {
        let text = self.decode(&[id], false)?;
        let token = self.0.inner.id_to_token(id).unwrap_or_default();
        if !text.contains(char::REPLACEMENT_CHARACTER) {
            return Ok(text.into_bytes());
        }
        let hex = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
        if let Some(byte) = hex.and_then(|hex| u8::from_str_radix(hex, 16).ok()) {
            return Ok(vec![byte]);
        }
        // A byte-level BPE writes the bytes that do not print as the letters from U+0100 on.
        let hidden: Vec<u8> = (0..=b' ').chain(0x7f..=0xa0).chain([0xad]).collect();
        let byte = |letter: char| {
            u8::try_from(letter).ok().or_else(|| hidden.get(letter as usize - 0x100).copied())
        };
        Ok(token.chars().map(byte).collect::<Option<_>>().unwrap_or(text.into_bytes()))
    }
}
