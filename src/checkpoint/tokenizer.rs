//! CLIP's, T5's and Qwen's tokenizers, assembled from a checkpoint's files as transformers does it.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::AddedToken;

use super::Checkpoint;
use crate::error::{Result, invalid, require};

const CLIP_START: &str = "<|startoftext|>";
const CLIP_END: &str = "<|endoftext|>";
const CLIP_WORDS: &str =
    r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+";

const QWEN_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

pub struct Tokenizer {
    pub(super) inner: tokenizers::Tokenizer,
    start: Option<u32>,
    end: Option<u32>,
    pad: u32,
    longest: Option<usize>,
}

pub struct Tokens {
    pub ids: Vec<u32>,
    /// How many of them are not padding.
    pub real: usize,
    /// How many tokens did not fit.
    pub dropped: usize,
}

/// `tokenizer_config.json`, or the older `special_tokens_map.json`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Settings {
    added_tokens_decoder: BTreeMap<u32, Added>,
    pad_token: Option<Named>,
    /// "No limit" is written as 1e30.
    model_max_length: Option<f64>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Named {
    Plain(String),
    Described { content: String },
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Added {
    content: String,
    lstrip: bool,
    rstrip: bool,
    single_word: bool,
    normalized: bool,
    special: bool,
}

fn within(folder: &str, file: &str) -> String {
    if folder.is_empty() { file.to_owned() } else { format!("{folder}/{file}") }
}

/// A BPE's vocabulary, merges and added tokens: from `vocab.json` and `merges.txt`, which are all that
/// some checkpoints ship, or else from `tokenizer.json`.
fn pairs(checkpoint: &Checkpoint, folder: &str) -> Result<(Value, Value, Value)> {
    let file = |name: &str| within(folder, name);
    if let Some(vocab) = checkpoint.optional_json::<Option<Value>>(&file("vocab.json"))?.flatten() {
        let name = file("merges.txt");
        let merges = checkpoint.text(&name)?.ok_or_else(|| checkpoint.missing(&name))?;
        let merges =
            merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version"));
        return Ok((vocab, merges.collect(), json!([])));
    }
    let whole = checkpoint.optional_json::<Value>(&file("tokenizer.json"))?;
    let whole = whole.ok_or_else(|| checkpoint.missing(&file("vocab.json")))?;
    Ok((
        whole["model"]["vocab"].clone(),
        whole["model"]["merges"].clone(),
        whole["added_tokens"].clone(),
    ))
}

impl Tokenizer {
    /// It marks neither end of a text.
    pub fn qwen(checkpoint: &Checkpoint, folder: &str) -> Result<Self> {
        let (vocab, merges, added) = pairs(checkpoint, folder)?;
        let description = json!({
            "added_tokens": added,
            "normalizer": {"type": "NFC"},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
                {"type": "Split", "pattern": {"Regex": QWEN_WORDS}, "behavior": "Isolated", "invert": false},
                {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false},
            ]},
            "decoder": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false},
            "model": {"type": "BPE", "vocab": vocab, "merges": merges},
        });
        let tokenizer =
            Self::assemble(checkpoint, folder, &description, None, None, "<|endoftext|>")?;
        let knows_turns = ["<|im_start|>", "<|im_end|>"]
            .iter()
            .all(|token| tokenizer.inner.token_to_id(token).is_some());
        require!(
            knows_turns,
            "{} has no `<|im_start|>` or `<|im_end|>` token",
            checkpoint.place(folder)
        );
        Ok(tokenizer)
    }

    pub fn clip(checkpoint: &Checkpoint, folder: &str) -> Result<Self> {
        let (vocab, merges, added) = pairs(checkpoint, folder)?;
        let description = json!({
            "added_tokens": added,
            "normalizer": {"type": "Sequence", "normalizers": [
                {"type": "NFC"},
                {"type": "Replace", "pattern": {"Regex": r"\s+"}, "content": " "},
                {"type": "Lowercase"},
            ]},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
                {"type": "Split", "pattern": {"Regex": CLIP_WORDS}, "behavior": "Removed", "invert": true},
                {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true},
            ]},
            "model": {
                "type": "BPE", "vocab": vocab, "merges": merges,
                "unk_token": CLIP_END, "end_of_word_suffix": "</w>",
            },
        });
        Self::assemble(checkpoint, folder, &description, Some(CLIP_START), Some(CLIP_END), CLIP_END)
    }

    /// Takes the vocabulary and character map from `tokenizer.json`. Like transformers, it sets
    /// aside that file's own rules for whitespace.
    pub fn t5(checkpoint: &Checkpoint, folder: &str) -> Result<Self> {
        let file = format!("{folder}/tokenizer.json");
        let whole =
            checkpoint.optional_json::<Value>(&file)?.ok_or_else(|| checkpoint.missing(&file))?;
        let normalizer = &whole["normalizer"];
        let mut normalizers =
            normalizer["normalizers"].as_array().into_iter().flatten().chain([normalizer]);
        let description = json!({
            "added_tokens": whole["added_tokens"],
            "normalizer": normalizers.find(|normalizer| normalizer["type"] == "Precompiled"),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
                {"type": "WhitespaceSplit"},
                {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": true},
            ]},
            "model": whole["model"],
        });
        Self::assemble(checkpoint, folder, &description, None, Some("</s>"), "<pad>")
    }

    fn assemble(
        checkpoint: &Checkpoint,
        folder: &str,
        description: &Value,
        start: Option<&str>,
        end: Option<&str>,
        default_pad: &str,
    ) -> Result<Self> {
        let broken =
            |error| invalid!("{} is not a usable tokenizer: {error}", checkpoint.place(folder));
        let mut inner: tokenizers::Tokenizer = description.to_string().parse().map_err(broken)?;
        let read = |name| -> Result<Settings> {
            Ok(checkpoint.optional_json(&within(folder, name))?.unwrap_or_default())
        };
        let mut settings = read("tokenizer_config.json")?;
        if settings.added_tokens_decoder.is_empty() {
            settings.pad_token = read("special_tokens_map.json")?.pad_token.or(settings.pad_token);
        }
        let pad = match &settings.pad_token {
            Some(Named::Plain(content) | Named::Described { content }) => content,
            None => default_pad,
        };

        // The padding token is special too, which is why CLIP-G reads `!` in a prompt as id 0.
        let special =
            start.into_iter().chain(end).chain([pad]).map(|token| AddedToken::from(token, true));
        let listed = settings.added_tokens_decoder.values().map(|token| {
            let added =
                AddedToken::from(&token.content, token.special).normalized(token.normalized);
            added.lstrip(token.lstrip).rstrip(token.rstrip).single_word(token.single_word)
        });
        let tokens: Vec<AddedToken> = listed.collect();
        let unlisted =
            special.filter(|token| tokens.iter().all(|known| known.content != token.content));
        let id = |inner: &tokenizers::Tokenizer, token: &str| {
            let id = inner.token_to_id(token);
            id.ok_or_else(|| invalid!("{} has no `{token}` token", checkpoint.place(folder)))
        };
        let unlisted: Vec<AddedToken> = unlisted.collect();
        inner.add_tokens(tokens).map_err(broken)?;
        for (&listed, Added { content, .. }) in &settings.added_tokens_decoder {
            let found = id(&inner, content)?;
            require!(
                found == listed,
                "{} lists `{content}` as token {listed}, but its vocabulary makes it {found}",
                checkpoint.place(folder)
            );
        }
        let marker = |token: Option<&str>| token.map(|token| id(&inner, token)).transpose();
        let ids = (marker(start)?, marker(end)?, id(&inner, pad)?);
        inner.add_tokens(unlisted).map_err(broken)?;
        let longest = settings.model_max_length.map(|length| length as usize);
        Ok(Self { inner, start: ids.0, end: ids.1, pad: ids.2, longest })
    }

    /// The length that the checkpoint pads to, if it names one.
    pub fn longest(&self) -> Option<usize> {
        self.longest
    }

    /// Returns exactly `length` ids: cut or padded on the right, and always with any end token.
    pub fn encode(&self, text: &str, length: usize) -> Result<Tokens> {
        let markers = self.start.iter().chain(&self.end).count();
        require!(length >= markers, "a sequence of {length} tokens has no room for its markers");
        let encoding = self.inner.encode_fast(text, false);
        let encoding = encoding.map_err(|error| invalid!("cannot tokenize a prompt: {error}"))?;
        let (kept, dropped) = encoding.get_ids().split_at(encoding.len().min(length - markers));
        let mut ids: Vec<u32> = self.start.iter().chain(kept).chain(&self.end).copied().collect();
        let real = ids.len();
        ids.resize(length, self.pad);
        Ok(Tokens { ids, real, dropped: dropped.len() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    use crate::testing;

    #[derive(Deserialize)]
    struct Case {
        text: String,
        ids: Vec<u32>,
        dropped: usize,
    }

    fn hold_against_transformers(tokenizer: &Tokenizer, record: &str) {
        let mut records: BTreeMap<String, Vec<Case>> = testing::json("tokens.json");
        for case in records.remove(record).unwrap() {
            let tokens = tokenizer.encode(&case.text, case.ids.len()).unwrap();
            assert_eq!(
                (tokens.ids, tokens.dropped),
                (case.ids, case.dropped),
                "{record}: {:?}",
                case.text
            );
        }
    }

    #[test]
    fn the_real_clip_vocabulary_gives_the_ids_of_transformers() {
        let Some(checkpoint) = testing::real_tokenizers() else { return };
        for name in ["tokenizer", "tokenizer_2"] {
            hold_against_transformers(&Tokenizer::clip(&checkpoint, name).unwrap(), name);
        }
    }

    #[test]
    fn the_real_qwen_vocabulary_gives_the_ids_of_transformers() {
        let Some(checkpoint) = testing::real_tokenizers() else { return };
        hold_against_transformers(&Tokenizer::qwen(&checkpoint, "qwen").unwrap(), "qwen");
    }

    #[test]
    fn the_real_t5_vocabulary_gives_the_ids_of_transformers() {
        let Some((_folder, checkpoint)) = testing::flan_t5() else { return };
        hold_against_transformers(&Tokenizer::t5(&checkpoint, "t5").unwrap(), "t5");
    }
}
