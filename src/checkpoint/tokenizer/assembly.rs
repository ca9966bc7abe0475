//! Putting a tokenizer together from a folder's files, as transformers does.

use std::collections::{BTreeMap, HashSet};

use serde_json::{Map, Value, json};
use tokenizers::normalizers::Precompiled;
use tokenizers::{Encoding, Token};

use super::TokenizerClass;
use super::settings::{self, Added, Settings};
use crate::checkpoint::Checkpoint;
use crate::error::{Result, from_json, invalid, require};

const FILE: &str = "tokenizer.json";

/// A folder's tokenizer files, before a class has been chosen for them.
pub struct Files<'a> {
    checkpoint: &'a Checkpoint<'a>,
    pub settings: Settings,
    tokenizer_json: Option<Value>,
}

pub struct Assembled {
    /// Never asked to pad, truncate or add special tokens.
    pub inner: tokenizers::Tokenizer,
    pub settings: Settings,
    /// The special tokens before and after a text.
    pub prefix: Vec<u32>,
    pub suffix: Vec<u32>,
    pub pad: Option<u32>,
}

impl Assembled {
    /// The text's own tokens, without `prefix` and `suffix`.
    pub fn encode(&self, text: &str) -> Result<Encoding> {
        let encoding = self.inner.encode_fast(text, false);
        encoding.map_err(|error| invalid!("cannot tokenize a prompt: {error}"))
    }
}

impl<'a> Files<'a> {
    pub fn read(checkpoint: &'a Checkpoint<'a>) -> Result<Self> {
        let tokenizer_json = checkpoint.optional_json::<Map<String, Value>>(FILE)?.map(Value::from);
        Ok(Self { checkpoint, settings: Settings::read(checkpoint)?, tokenizer_json })
    }

    /// The class that `AutoTokenizer` takes beside a language model's `config.json`.
    pub fn class_for(&self, config: &Value) -> Result<TokenizerClass> {
        let model_type = config["model_type"].as_str().unwrap_or_default();
        let declared =
            self.settings.tokenizer_class.as_deref().or(config["tokenizer_class"].as_str());
        let class = match (model_type, declared) {
            // Models that were distilled into a Qwen2 often name their teacher's class.
            ("qwen2", _) | ("qwen3" | "qwen3_moe", None) => TokenizerClass::Qwen2,
            (_, None) => TokenizerClass::Generic,
            (_, Some(name)) => TokenizerClass::named(name).map_err(|error| {
                error.within(format!("{}: tokenizer_class", self.checkpoint.place(settings::FILE)))
            })?,
        };
        // Llama 3's descendants often name Llama 2's class, which would mangle their vocabulary.
        let is_byte_level = self.tokenizer_json.iter().any(|file| {
            let parts = ["normalizer", "pre_tokenizer", "post_processor", "decoder"];
            parts.iter().any(|part| file[part].to_string().contains("\"ByteLevel\""))
        });
        let is_mistaken = class == TokenizerClass::Llama && is_byte_level;
        Ok(if is_mistaken { TokenizerClass::Generic } else { class })
    }

    pub fn assemble(self, class: TokenizerClass) -> Result<Assembled> {
        let Self { checkpoint, mut settings, tokenizer_json } = self;
        let has_file = tokenizer_json.is_some();
        let file = match tokenizer_json {
            Some(file) => file,
            None if class.reads_merges_txt() => from_merges_txt(checkpoint)?,
            None => {
                let missing = checkpoint.missing(FILE);
                return Err(invalid!("{missing}, which its tokenizer_class needs"));
            }
        };
        let place = checkpoint.place(if has_file { FILE } else { "vocab.json" });
        let broken = |error| invalid!("{place} is not a usable tokenizer: {error}");
        let in_settings = |error: crate::Error| error.within(checkpoint.place(settings::FILE));

        class.default_tokens().iter().for_each(|(key, token)| settings.name_by_default(key, token));
        if let Some(token) = file["padding"]["pad_token"].as_str() {
            settings.name_by_default("pad_token", token);
        }
        let side = |part: &str| {
            from_json(file[part]["direction"].clone())
                .map_err(|error| error.within(format!("{place}: {part}")))
        };
        settings.padding_side = settings.padding_side.or(side("padding")?);
        settings.truncation_side = settings.truncation_side.or(side("truncation")?);

        let listed = settings.added(checkpoint, &file["added_tokens"])?;
        let description = class.rebuild(file, &settings).map_err(in_settings)?;
        for part in ["normalizer", "post_processor"] {
            check_part(&description[part]).map_err(broken)?;
        }
        let mut inner: tokenizers::Tokenizer = description.to_string().parse().map_err(broken)?;
        // A trainer's settings are often saved with it.
        inner.with_padding(None).with_truncation(None).map_err(broken)?;
        inner.set_encode_special_tokens(settings.split_special_tokens == Some(true));
        let added = tokens_to_add(&inner, class, &settings, &listed).map_err(in_settings)?;
        inner.add_tokens(added.iter().map(Added::token)).map_err(broken)?;
        warn_of_moved_tokens(&inner, &listed, &place);

        let id = |key: &str| -> Result<Option<u32>> {
            Ok(settings.named(key)?.and_then(|token| inner.token_to_id(&token.content)))
        };
        let needed = |key: &str| id(key)?.ok_or_else(|| in_settings(invalid!("{key} is not set")));
        let wanted = |is_on: Option<bool>, key: &str| {
            id(key).map(|id| Vec::from_iter(id.filter(|_| is_on == Some(true))))
        };
        let [prefix, suffix] = match class {
            TokenizerClass::Clip => [vec![needed("bos_token")?], vec![needed("eos_token")?]],
            TokenizerClass::T5 => [Vec::new(), vec![needed("eos_token")?]],
            // The file's post-processor decides, whatever add_bos_token and add_eos_token say.
            _ if has_file => special_tokens_around(&inner).map_err(broken)?,
            _ => [
                wanted(settings.add_bos_token, "bos_token")?,
                wanted(settings.add_eos_token, "eos_token")?,
            ],
        };
        let pad = id("pad_token")?;
        Ok(Assembled { inner, settings, prefix, suffix, pad })
    }
}

/// The part of a `tokenizer.json` that `vocab.json` and `merges.txt` hold.
fn from_merges_txt(checkpoint: &Checkpoint) -> Result<Value> {
    const MERGES: &str = "merges.txt";
    let vocabulary: Map<String, Value> = checkpoint
        .optional_json("vocab.json")?
        .ok_or_else(|| checkpoint.missing("tokenizer.json or vocab.json"))?;
    let text = checkpoint.text(MERGES)?.ok_or_else(|| checkpoint.missing(MERGES))?;
    let merges: Vec<&str> =
        text.lines().filter(|line| !line.is_empty() && !line.starts_with("#version")).collect();
    let is_a_pair = |token: &String| {
        let mut halves = token.char_indices().skip(1).map(|(at, _)| token.split_at(at));
        halves.any(|(one, other)| vocabulary.contains_key(one) && vocabulary.contains_key(other))
    };
    require!(
        !merges.is_empty() || !vocabulary.keys().any(is_a_pair),
        "{} has no merges, but vocab.json has tokens that only merges make",
        checkpoint.place(MERGES)
    );
    let mut file = json!({"model": {"merges": merges}});
    file["model"]["vocab"] = vocabulary.into();
    Ok(file)
}

/// The library panics on these faults in a normalizer or a post-processor.
fn check_part(part: &Value) -> tokenizers::Result<()> {
    if part["type"] == "Precompiled" {
        serde_json::from_str::<Precompiled>(&part.to_string())?;
    }
    for piece in part["single"].as_array().into_iter().flatten() {
        let special = piece["SpecialToken"]["id"].as_str();
        let is_listed = special.is_some_and(|name| part["special_tokens"].get(name).is_some());
        if !is_listed && piece["Sequence"]["id"] != "A" {
            return Err(format!("its post_processor has nothing to put for {piece}").into());
        }
    }
    let steps = ["normalizers", "processors"].into_iter().filter_map(|key| part[key].as_array());
    steps.flatten().try_for_each(check_part)
}

/// In the order that gives each new token its id.
fn tokens_to_add(
    inner: &tokenizers::Tokenizer,
    class: TokenizerClass,
    settings: &Settings,
    listed: &BTreeMap<u32, Added>,
) -> Result<Vec<Added>> {
    let named = settings.all_named()?;
    let sentinels = match class {
        TokenizerClass::T5 => settings.extra_ids.unwrap_or(100),
        _ => 0,
    };
    let extra = settings.extra()?.unwrap_or_else(|| {
        (0..sentinels).map(|number| Added::special(format!("<extra_id_{number}>"))).collect()
    });
    let present = inner.get_added_tokens_decoder();
    let mut known: HashSet<&str> = present.values().map(|token| token.content.as_str()).collect();
    known.extend(listed.values().map(|token| token.content.as_str()));
    let unchanged: HashSet<_> = present.values().collect();
    let is_changed = |token: &&Added| !unchanged.contains(&token.token());
    let mut added: Vec<Added> = listed.values().filter(is_changed).cloned().collect();

    let special = || named.iter().chain(&extra);
    added.extend(special().filter(|token| !known.contains(token.content.as_str())).cloned());
    // The padding token is special too, which is why CLIP-G reads `!` in a prompt as id 0.
    for token in &mut added {
        token.special |= named.iter().any(|named| named.content == token.content);
    }
    if class == TokenizerClass::Qwen2 {
        added.extend(special().map(|token| Added::special(&token.content)));
    }
    Ok(added)
}

/// Like transformers, we give a new token the next free id, whatever id is listed for it.
fn warn_of_moved_tokens(inner: &tokenizers::Tokenizer, listed: &BTreeMap<u32, Added>, place: &str) {
    let moved = listed.iter().find_map(|(&listed, token)| {
        let id = inner.token_to_id(&token.content).filter(|&id| id != listed)?;
        Some((&token.content, listed, id))
    });
    if let Some((token, listed, id)) = moved {
        tracing::warn!(
            "{place}: the added token {token:?} is listed as {listed}, but is {id} here and in transformers"
        );
    }
}

/// What the post-processor puts before and after a text, found by giving it a one-token text.
fn special_tokens_around(inner: &tokenizers::Tokenizer) -> tokenizers::Result<[Vec<u32>; 2]> {
    const TEXT: u32 = u32::MAX;
    let text = Encoding::from_tokens(vec![Token::new(TEXT, String::new(), (0, 0))], 0);
    let marked = inner.post_process(text, None, true)?;
    match marked.get_ids().split(|&id| id == TEXT).collect::<Vec<_>>()[..] {
        [prefix, suffix] => Ok([prefix.to_vec(), suffix.to_vec()]),
        _ => Err("its post_processor must keep the text, once".into()),
    }
}
