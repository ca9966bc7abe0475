//! A language model's tokenizer, which also turns tokens back into text.

use super::{Checkpoint, Tokenizer};
use crate::error::{Result, failed, invalid};

pub struct Vocabulary(tokenizers::Tokenizer);

impl Vocabulary {
    /// From `tokenizer.json`, or else from the `vocab.json` and `merges.txt` of a Qwen.
    pub fn open(checkpoint: &Checkpoint) -> Result<Self> {
        const FILE: &str = "tokenizer.json";
        let broken =
            |error| invalid!("{} is not a usable tokenizer: {error}", checkpoint.place(FILE));
        let mut inner: tokenizers::Tokenizer = match checkpoint.text(FILE)? {
            Some(text) => text.parse().map_err(broken)?,
            None if checkpoint.find("vocab.json")?.is_some() => {
                Tokenizer::qwen(checkpoint, "")?.inner
            }
            None => return Err(checkpoint.missing(FILE)),
        };
        // A trainer's settings are often saved with it.
        inner.with_padding(None).with_truncation(None).map_err(broken)?;
        Ok(Self(inner))
    }

    /// `marks` adds what the tokenizer puts around a text, such as Llama's first token.
    pub fn encode(&self, text: &str, marks: bool) -> Result<Vec<u32>> {
        let encoding = self
            .0
            .encode_fast(text, marks)
            .map_err(|error| invalid!("cannot tokenize a prompt: {error}"))?;
        Ok(encoding.get_ids().to_vec())
    }

    /// A model may have more rows than there are tokens, and those have no text.
    pub fn decode(&self, ids: &[u32], skips_special: bool) -> Result<String> {
        self.0.decode(ids, skips_special).map_err(|error| failed!("cannot decode tokens: {error}"))
    }

    pub fn id(&self, token: &str) -> Option<u32> {
        self.0.token_to_id(token)
    }

    /// Its id, if it is a special token.
    pub fn special(&self, token: &str) -> Option<u32> {
        self.id(token).filter(|_| self.0.get_added_vocabulary().is_special_token(token))
    }

    /// A token's own bytes, which may be part of a character.
    pub fn bytes(&self, id: u32) -> Result<Vec<u8>> {
        let (text, token) =
            (self.decode(&[id], false)?, self.0.id_to_token(id).unwrap_or_default());
        if !text.contains(char::REPLACEMENT_CHARACTER) {
            return Ok(text.into_bytes());
        }
        if let Some(byte) = token
            .strip_prefix("<0x")
            .and_then(|own| u8::from_str_radix(own.strip_suffix('>')?, 16).ok())
        {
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
