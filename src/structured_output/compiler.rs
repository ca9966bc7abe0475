//! Compiling a grammar against a model's vocabulary.

use std::sync::{Arc, Mutex, OnceLock};

use llguidance::api::{ParserLimits, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use super::trial;
use crate::cache::LruCache;
use crate::checkpoint::LlmTokenizer;
use crate::error::{Error, Result, failed, invalid, require};
use crate::sync::lock;

/// The longest schema, regular expression or EBNF, and the most that a chat's tools may come to.
pub const MAX_GRAMMAR_BYTES: usize = 128 << 10;

/// Each takes up to 2 kB. A string with a `maxLength` needs a few for each character.
const MAX_LEXER_STATES: usize = 50_000;

const CACHE_BYTES: usize = 64 << 20;

/// llguidance recurses once for each link in a chain of references, and a link takes a few bytes to
/// write. The stack's pages cost nothing until they are used.
const STACK_BYTES_PER_BYTE: usize = 4 << 10;
const MIN_STACK_BYTES: usize = 8 << 20;

/// A compiled grammar, before its first token.
pub struct Grammar {
    start: Mutex<Matcher>,
    /// The request's field that it came from, for errors.
    pub(super) field: &'static str,
    pub(super) vocab_size: usize,
    source_bytes: usize,
}

impl Grammar {
    /// With its own lexer, so that sequences neither wait for each other nor share its limits.
    pub(super) fn start(&self) -> Matcher {
        lock(&self.start).deep_clone()
    }

    /// About what it takes, and what each sequence's copy takes.
    pub fn heap_bytes(&self) -> usize {
        (256 << 10) + 200 * self.source_bytes
    }
}

pub struct GrammarCompiler {
    vocab_size: usize,
    eos_token_ids: Vec<u32>,
    /// Built for the first grammar, since it takes a pass over the vocabulary.
    factory: OnceLock<Result<ParserFactory>>,
    /// By field and Lark text.
    cache: Mutex<LruCache<(&'static str, String), Arc<Grammar>>>,
}

impl GrammarCompiler {
    pub fn new(vocab_size: usize, eos_token_ids: Vec<u32>) -> Self {
        let cache = Mutex::new(LruCache::new(CACHE_BYTES));
        Self { vocab_size, eos_token_ids, factory: OnceLock::new(), cache }
    }

    pub fn compile(
        &self,
        tokenizer: &LlmTokenizer,
        field: &'static str,
        lark: String,
    ) -> Result<Arc<Grammar>> {
        let key = (field, lark);
        if let Some(grammar) = lock(&self.cache).get(&key) {
            return Ok(grammar);
        }
        let can_end = !self.eos_token_ids.is_empty();
        require!(field = field, can_end, "{field} needs a model that has an EOS token");
        let factory = self.factory.get_or_init(|| self.build_factory(tokenizer));
        let factory = factory.as_ref().map_err(Error::clone)?;
        trial::check_cost(field, &key.1)?;
        let start = start_matcher(factory, field, &key.1)?;
        let grammar = Arc::new(Grammar {
            start: Mutex::new(start),
            field,
            vocab_size: self.vocab_size,
            source_bytes: key.1.len(),
        });
        lock(&self.cache).insert(key, grammar.clone(), grammar.heap_bytes());
        Ok(grammar)
    }

    fn build_factory(&self, tokenizer: &LlmTokenizer) -> Result<ParserFactory> {
        const SPECIAL: u8 = TokTrie::SPECIAL_TOKEN_MARKER;
        let mut tokens = tokenizer.vocabulary_bytes(self.vocab_size)?;
        for (bytes, id) in tokens.iter_mut().zip(0..) {
            if tokenizer.is_special(id) || self.eos_token_ids.contains(&id) {
                bytes.insert(0, SPECIAL);
            } else if bytes.contains(&SPECIAL) {
                // UTF-8 never has this byte, so the token is never allowed.
                bytes.clear();
            }
        }
        let info = TokRxInfo::new(self.vocab_size as u32, self.eos_token_ids[0]);
        let trie = TokTrie::from(&info, &tokens).with_eos_tokens(&self.eos_token_ids);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        new_factory(&environment)
    }
}

pub(super) fn new_factory(environment: &TokEnv) -> Result<ParserFactory> {
    let mut factory = ParserFactory::new_simple(environment)
        .map_err(|error| failed!("cannot index the vocabulary: {error}"))?;
    *factory.quiet().limits_mut() = ParserLimits {
        max_lexer_states: MAX_LEXER_STATES,
        verbose_errors: false,
        ..ParserLimits::default()
    };
    Ok(factory)
}

pub(super) fn start_matcher(factory: &ParserFactory, field: &str, lark: &str) -> Result<Matcher> {
    let compile = || {
        let mut start =
            Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(lark.into())));
        // This finds a grammar that nothing matches, and spares each sequence some of the work.
        start.compute_mask_or_eos().map(|_| start).map_err(|error| refusal(field, error))
    };
    let stack_bytes = MIN_STACK_BYTES + STACK_BYTES_PER_BYTE * lark.len().min(MAX_GRAMMAR_BYTES);
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(stack_bytes);
        let compiling = thread.spawn_scoped(scope, compile).map_err(Error::no_threads)?;
        compiling.join().map_err(|_| failed!("a fault in rollflow: a panic"))?
    })
}

/// llguidance's messages point into the Lark text, which the user did not write, so that is cut.
pub(super) fn refusal(field: &str, error: impl std::fmt::Display) -> Error {
    const MAX_CHARACTERS: usize = 400;
    let text = error.to_string().replace("NoExtensionBias", "no text can complete it");
    let text =
        text.replace("Enable 'coerce_one_of' option to approximate oneOf with anyOf", "Use anyOf");
    let located = text.strip_prefix("at ").and_then(|rest| rest.split_once("): "));
    let lines = located.map_or(text.as_str(), |(_, cause)| cause).lines();
    let is_excerpt = |line: &&str| {
        line.starts_with('<')
            || line.trim_start().trim_start_matches(char::is_numeric).starts_with(" |")
    };
    let lines: Vec<&str> = lines.take_while(|line| !is_excerpt(line)).map(str::trim).collect();
    let cause: String = lines.join(" ").chars().take(MAX_CHARACTERS).collect();
    invalid!(field = field, "{field} is not a grammar that can be enforced: {cause}")
}
