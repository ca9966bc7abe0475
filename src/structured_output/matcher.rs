//! Following one sequence through a grammar.

use std::sync::{Arc, Mutex};

use llguidance::Matcher;
use rollflow_kernels::TokenMask;

use super::compiler::{Grammar, refusal};
use crate::error::{Result, require};
use crate::sync::lock;

/// Its state is only a cache, which is rebuilt from the tokens. So a sequence may fork, restart or
/// repeat a batch without telling it.
pub struct GrammarMatcher {
    grammar: Arc<Grammar>,
    state: Mutex<Option<State>>,
}

struct State {
    matcher: Matcher,
    num_consumed: usize,
    /// For the token after those consumed.
    mask: Option<TokenMask>,
}

impl Clone for GrammarMatcher {
    fn clone(&self) -> Self {
        Self::new(self.grammar.clone())
    }
}

impl GrammarMatcher {
    pub fn new(grammar: Arc<Grammar>) -> Self {
        Self { grammar, state: Mutex::new(None) }
    }

    /// The request's field that the grammar came from.
    pub fn field(&self) -> &'static str {
        self.grammar.field
    }

    /// The tokens that may follow `completion`. All calls must pass parts of the same completion.
    pub fn allowed_after(&self, completion: &[u32]) -> Result<TokenMask> {
        let field = self.field();
        let mut cached = lock(&self.state);
        cached.take_if(|state| state.num_consumed > completion.len());
        let start = || State { matcher: self.grammar.start(), num_consumed: 0, mask: None };
        let state = cached.get_or_insert_with(start);
        for &token in &completion[state.num_consumed..] {
            state.matcher.consume_token(token).map_err(|error| refusal(field, error))?;
            state.num_consumed += 1;
            state.mask = None;
        }
        if let Some(mask) = &state.mask {
            return Ok(mask.clone());
        }
        let bits = state.matcher.compute_mask_or_eos().map_err(|error| refusal(field, error))?;
        let words = &bits.as_slice()[..self.grammar.vocab_size.div_ceil(32)];
        Ok(state.mask.insert(TokenMask(words.into())).clone())
    }

    /// The mask under which `token` was chosen after `completion`, or an error if it cannot have been.
    pub fn mask_of(&self, completion: &[u32], token: u32) -> Result<TokenMask> {
        let mask = self.allowed_after(completion)?;
        let (field, position) = (self.field(), completion.len());
        require!(
            field = field,
            mask.allows(token as usize),
            "{field} does not allow the token {token} at position {position} of a completion"
        );
        Ok(mask)
    }
}
