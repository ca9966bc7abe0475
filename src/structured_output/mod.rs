//! Constraining a language model's completions with a grammar, on llguidance.
//!
//! ```text
//! schema, regex, EBNF, tools -> Lark -> Grammar -> GrammarMatcher, one per sequence -> TokenMask
//! ```
//!
//! A token is allowed if the text can still become valid after it. No tokenization is forced, so a
//! mask depends only on the grammar, the vocabulary and the tokens so far.

mod chat;
mod compiler;
mod ebnf;
mod lark;
mod matcher;
mod trial;

pub use chat::*;
pub use compiler::{Grammar, GrammarCompiler};
pub use lark::{Constraint, Lark};
pub use matcher::GrammarMatcher;
pub use trial::{enable_trials, run_trial};
