//! Tokenizers, and the padding and truncation of a text encoder's prompt.

mod assembly;
mod classes;
mod llm;
mod settings;

use super::Checkpoint;
use crate::error::{Result, invalid, require};
use assembly::{Assembled, Files};
pub use classes::{QWEN_WORDS, TokenizerClass};
pub use llm::LlmTokenizer;
use settings::Side;

pub struct Tokenizer {
    assembled: Assembled,
    pad: u32,
}

pub struct Tokens {
    pub ids: Vec<u32>,
    /// The positions that are not padding.
    pub unpadded: std::ops::Range<usize>,
    /// How many tokens did not fit.
    pub dropped: usize,
}

impl Tokenizer {
    /// `folder` has the tokenizer's files and nothing else.
    pub fn open(folder: &Checkpoint, class: TokenizerClass) -> Result<Self> {
        Self::new(folder, Files::read(folder)?.assemble(class)?)
    }

    /// The tokenizer of a processor whose chat template writes the special tokens itself. Its class
    /// is the one that its files name.
    pub fn of_processor(folder: &Checkpoint) -> Result<Self> {
        let files = Files::read(folder)?;
        let declared = files.settings.tokenizer_class.as_deref().unwrap_or_default();
        let default_side = declared.starts_with("LlamaTokenizer").then_some(Side::Left);
        let class = files.class_for(&serde_json::Value::Null)?;
        let mut assembled = files.assemble(class)?;
        assembled.settings.padding_side = assembled.settings.padding_side.or(default_side);
        Self::new(folder, Assembled { prefix: Vec::new(), suffix: Vec::new(), ..assembled })
    }

    fn new(folder: &Checkpoint, assembled: Assembled) -> Result<Self> {
        let unset = || invalid!("{}: pad_token is not set", folder.place(settings::FILE));
        Ok(Self { pad: assembled.pad.ok_or_else(unset)?, assembled })
    }

    /// The length that the checkpoint pads to, if it names one.
    pub fn model_max_length(&self) -> Option<usize> {
        let settings = &self.assembled.settings;
        settings.model_max_length.or(settings.max_len).map(|length| length as usize)
    }

    pub fn pads_on_the_left(&self) -> bool {
        self.assembled.settings.padding_side == Some(Side::Left)
    }

    /// A token's text and where it comes from, for an error.
    pub fn describe(&self, id: u32) -> String {
        let token = self.assembled.inner.id_to_token(id).unwrap_or_default();
        format!("{token:?}, from the tokenizer's {}", self.assembled.settings.key_of(&token))
    }

    /// A text's own tokens, however many.
    pub fn all_ids(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.assembled.encode(text)?.get_ids().to_vec())
    }

    /// Returns exactly `length` ids, truncated or padded, and always with the special tokens.
    pub fn encode(&self, text: &str, length: usize) -> Result<Tokens> {
        let Assembled { settings, prefix, suffix, .. } = &self.assembled;
        let special = prefix.len() + suffix.len();
        require!(length >= special, "a sequence of {length} tokens has no room for its markers");
        let encoding = self.assembled.encode(text)?;
        let kept = encoding.len().min(length - special);
        let dropped = encoding.len() - kept;
        let first = if settings.truncation_side == Some(Side::Left) { dropped } else { 0 };
        let padding = if self.pads_on_the_left() { length - special - kept } else { 0 };
        let mut ids = vec![self.pad; padding];
        ids.extend(prefix.iter().chain(&encoding.get_ids()[first..][..kept]).chain(suffix));
        let unpadded = padding..ids.len();
        ids.resize(length, self.pad);
        Ok(Tokens { ids, unpadded, dropped })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde::Deserialize;

    use super::*;
    use crate::testing;

    #[derive(Deserialize)]
    struct Case {
        text: String,
        ids: Vec<u32>,
        dropped: usize,
    }

    fn compare_with_transformers(checkpoint: &Checkpoint, record: &str, class: TokenizerClass) {
        let tokenizer = Tokenizer::open(&checkpoint.folder(record), class).unwrap();
        let mut records: BTreeMap<String, Vec<Case>> = testing::json("tokens.json");
        for case in records.remove(record).unwrap() {
            let tokens = tokenizer.encode(&case.text, case.ids.len()).unwrap();
            assert_eq!(tokens.ids, case.ids, "{record}: {:?}", case.text);
            assert_eq!(tokens.dropped, case.dropped, "{record}: {:?}", case.text);
        }
    }

    #[test]
    fn the_real_clip_vocabulary_gives_the_ids_of_transformers() {
        let Some(checkpoint) = testing::real_tokenizers() else { return };
        for name in ["tokenizer", "tokenizer_2"] {
            compare_with_transformers(&checkpoint, name, TokenizerClass::Clip);
        }
    }

    #[test]
    fn the_real_qwen_vocabulary_gives_the_ids_of_transformers() {
        let Some(checkpoint) = testing::real_tokenizers() else { return };
        compare_with_transformers(&checkpoint, "qwen", TokenizerClass::Qwen2);
    }

    #[test]
    fn the_real_t5_vocabulary_gives_the_ids_of_transformers() {
        let Some((_folder, checkpoint)) = testing::flan_t5() else { return };
        compare_with_transformers(&checkpoint, "t5", TokenizerClass::T5);
    }
}
