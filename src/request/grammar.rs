//! The grammar that a request for text is under.

use std::sync::Arc;

use super::array::{Array, ElementType};
use super::fields::RequestFields;
use crate::error::{Result, invalid, require_field};
use crate::pipelines::LanguageModel;
use crate::structured_output::{
    ChatGrammar, Constraint, Grammar, GrammarMatcher, Lark, Reasoning, ToolUse,
};

fn constraint(fields: &RequestFields) -> Result<Option<Constraint<'_>>> {
    let given = [
        fields.json_schema.as_ref().map(|schema| Constraint::JsonSchema(&schema.0)),
        fields.regex.as_deref().map(Constraint::Regex),
        fields.ebnf.as_deref().map(Constraint::Ebnf),
    ];
    let mut given = given.into_iter().flatten();
    let first = given.next();
    let Some((first, second)) = first.zip(given.next()) else { return Ok(first) };
    let [first, second] = [first, second].map(Constraint::field);
    Err(invalid!(field = second, "{second} cannot be given beside {first}"))
}

/// Returns `None` if the completions are free.
pub fn compile(
    model: &LanguageModel,
    fields: &RequestFields,
    reasoning: Reasoning,
    tool_use: Option<&ToolUse>,
) -> Result<Option<Arc<Grammar>>> {
    let constraint = constraint(fields)?;
    let field = match (constraint, tool_use) {
        (Some(constraint), _) => constraint.field(),
        (None, Some(tool_use)) if tool_use.needs_grammar() => "tools",
        _ => return Ok(None),
    };
    let why = "cannot be set with a grammar, which ends at EOS";
    require_field!("ignore_eos", fields.ignore_eos != Some(true), "{why}");
    let mut lark = Lark::default();
    let content = constraint.map(|constraint| lark.constraint(constraint)).transpose()?;
    let tokenizer = &model.tokenizer;
    let start =
        ChatGrammar { lark: &mut lark, tokenizer, reasoning }.completion(content, tool_use)?;
    model.grammars.compile(tokenizer, field, lark.finish(&start)).map(Some)
}

/// The tokens that a rollout's grammar allowed at each position of `completion`, a bit for each.
pub fn grammar_masks(
    model: &LanguageModel,
    fields: &RequestFields,
    completion: &[u32],
) -> Result<Array> {
    let missing = || invalid!(field = "json_schema", "json_schema, regex or ebnf is needed");
    let grammar = compile(model, fields, Reasoning::Absent, None)?.ok_or_else(missing)?;
    let matcher = GrammarMatcher::new(grammar);
    let row_bytes = 4 * model.vocab_size.div_ceil(32);
    let mut bytes = Vec::with_capacity(completion.len() * row_bytes);
    for (position, &token) in completion.iter().enumerate() {
        let mask = matcher.mask_of(&completion[..position], token)?;
        bytes.extend(mask.0.iter().flat_map(|word| word.to_le_bytes()));
    }
    Array::new(ElementType::U8, &[completion.len(), row_bytes], bytes)
}
