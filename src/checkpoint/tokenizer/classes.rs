//! transformers' classes of tokenizer. All but the generic one take only the vocabulary from
//! `tokenizer.json`, and have their own rules for normalising and splitting a text.

use serde_json::{Value, json};

use super::settings::Settings;
use crate::error::{Result, invalid};

const CLIP_WORDS: &str =
    r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+";
pub const QWEN_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const END: &str = "<|endoftext|>";

#[derive(Clone, Copy, PartialEq)]
pub enum TokenizerClass {
    /// `tokenizer.json` as it is.
    Generic,
    Clip,
    Gpt2,
    Llama,
    Qwen2,
    T5,
}

const NAMES: [(&str, TokenizerClass); 7] = [
    ("TokenizersBackend", TokenizerClass::Generic),
    ("PreTrainedTokenizer", TokenizerClass::Generic),
    ("CLIPTokenizer", TokenizerClass::Clip),
    ("GPT2Tokenizer", TokenizerClass::Gpt2),
    ("LlamaTokenizer", TokenizerClass::Llama),
    ("Qwen2Tokenizer", TokenizerClass::Qwen2),
    ("T5Tokenizer", TokenizerClass::T5),
];

impl TokenizerClass {
    pub fn named(name: &str) -> Result<Self> {
        let known = NAMES.iter().find(|(known, _)| *known == name.trim_end_matches("Fast"));
        known.map(|(_, class)| *class).ok_or_else(|| {
            let names = NAMES.map(|(name, _)| name).join(", ");
            invalid!("{} is not supported; rollflow has {names}", name.escape_debug())
        })
    }

    /// Whether `vocab.json` and `merges.txt` can stand in for `tokenizer.json`.
    pub(super) fn reads_merges_txt(self) -> bool {
        matches!(self, Self::Clip | Self::Gpt2 | Self::Qwen2)
    }

    pub(super) fn default_tokens(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Generic => &[],
            Self::Clip => &[
                ("bos_token", "<|startoftext|>"),
                ("eos_token", END),
                ("unk_token", END),
                ("pad_token", END),
            ],
            Self::Gpt2 => &[("bos_token", END), ("eos_token", END), ("unk_token", END)],
            Self::Llama => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
            Self::Qwen2 => &[("eos_token", END), ("unk_token", END), ("pad_token", END)],
            Self::T5 => &[("eos_token", "</s>"), ("unk_token", "<unk>"), ("pad_token", "<pad>")],
        }
    }

    /// Turns a `tokenizer.json` into the one that this class builds from it.
    pub(super) fn rebuild(self, mut file: Value, settings: &Settings) -> Result<Value> {
        let byte_level = |add_prefix_space: bool, use_regex: bool| {
            json!({
                "type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": true,
                "use_regex": use_regex,
            })
        };
        let in_turn = |steps: [Value; 2]| json!({"type": "Sequence", "pretokenizers": steps});
        let adds_space = settings.add_prefix_space.unwrap_or(self == Self::Llama);
        let mut rebuilt = match self {
            Self::Generic => return Ok(file),
            Self::Clip => json!({
                "normalizer": {"type": "Sequence", "normalizers": [
                    {"type": "NFC"},
                    {"type": "Replace", "pattern": {"Regex": r"\s+"}, "content": " "},
                    {"type": "Lowercase"},
                ]},
                "pre_tokenizer": in_turn([
                    json!({"type": "Split", "pattern": {"Regex": CLIP_WORDS}, "behavior": "Removed", "invert": true}),
                    byte_level(false, true),
                ]),
                "model": {
                    "type": "BPE", "end_of_word_suffix": "</w>",
                    "unk_token": settings.named("unk_token")?.map(|token| token.content),
                },
            }),
            Self::Gpt2 => json!({
                "pre_tokenizer": byte_level(adds_space, true),
                "decoder": byte_level(true, true),
                "model": {"type": "BPE"},
            }),
            Self::Llama => {
                let scheme = match (adds_space, settings.legacy == Some(true)) {
                    (false, _) => "never",
                    (true, true) => "always",
                    (true, false) => "first",
                };
                json!({
                    "pre_tokenizer": metaspace(scheme, false),
                    "decoder": {"type": "Sequence", "decoders": [
                        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                        {"type": "ByteFallback"},
                        {"type": "Fuse"},
                        {"type": "Strip", "content": " ", "start": usize::from(adds_space), "stop": 0},
                    ]},
                    "model": {"type": "BPE", "fuse_unk": true, "byte_fallback": true},
                })
            }
            Self::Qwen2 => json!({
                "normalizer": {"type": "NFC"},
                "pre_tokenizer": in_turn([
                    json!({"type": "Split", "pattern": {"Regex": QWEN_WORDS}, "behavior": "Isolated", "invert": false}),
                    byte_level(adds_space, false),
                ]),
                "decoder": byte_level(true, true),
                "model": {"type": "BPE"},
            }),
            Self::T5 => {
                let normalizer = &file["normalizer"];
                let mut steps =
                    normalizer["normalizers"].as_array().into_iter().flatten().chain([normalizer]);
                json!({
                    "normalizer": steps.find(|step| step["type"] == "Precompiled"),
                    "pre_tokenizer": in_turn([json!({"type": "WhitespaceSplit"}), metaspace("always", true)]),
                    "decoder": metaspace("always", true),
                    "model": {"type": "Unigram", "unk_id": 2},
                })
            }
        };
        for part in ["vocab", "merges"] {
            if let Some(value) = file.get_mut("model").and_then(|model| model.get_mut(part)) {
                rebuilt["model"][part] = value.take();
            }
        }
        // The CLIP and T5 classes add their own special tokens, whatever the file says.
        if !matches!(self, Self::Clip | Self::T5) {
            rebuilt["post_processor"] = file["post_processor"].clone();
        }
        Ok(rebuilt)
    }
}

fn metaspace(prepend_scheme: &str, split: bool) -> Value {
    json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend_scheme, "split": split})
}
