//! SGLang's `ebnf`, which is llama.cpp's GBNF, translated to Lark.
//!
//! All that needs no recursion becomes a terminal, since llguidance's lexer is far faster than its parser.

mod parser;

use std::collections::HashMap;

use super::lark::{Lark, literal};
use crate::error::{Result, invalid, require};
use parser::{Expression, Rules};

const ROOT: &str = "root";

/// Returns the expression for the grammar's root.
pub fn translate(text: &str, lark: &mut Lark) -> Result<String> {
    let rules = parser::parse(text)?;
    require!(rules.iter().any(|(name, _)| *name == ROOT), "there is no rule called {ROOT}");
    let mut translator = Translator { lark, names: HashMap::new() };
    translator.name_rules(&rules);
    for (name, body) in &rules {
        let Name { lark_name, is_terminal } = translator.names[name].clone();
        let body = translator.write(body, is_terminal)?;
        translator.lark.define(&lark_name, body);
    }
    Ok(translator.names[ROOT].lark_name.clone())
}

#[derive(Clone)]
struct Name {
    lark_name: String,
    is_terminal: bool,
}

struct Translator<'a, 'b> {
    lark: &'b mut Lark,
    names: HashMap<&'a str, Name>,
}

impl<'a> Translator<'a, '_> {
    /// A rule is a terminal if all that it refers to are.
    fn name_rules(&mut self, rules: &Rules<'a>) {
        let mut remaining: Vec<_> = rules.iter().collect();
        loop {
            let count = remaining.len();
            remaining.retain(|(name, body)| {
                let is_terminal = self.is_regular(body);
                if is_terminal {
                    let lark_name = self.lark.new_name("TERMINAL");
                    self.names.insert(name, Name { lark_name, is_terminal });
                }
                !is_terminal
            });
            if remaining.len() == count {
                break;
            }
        }
        for (name, _) in remaining {
            let lark_name = self.lark.new_name("rule");
            self.names.insert(name, Name { lark_name, is_terminal: false });
        }
    }

    fn is_regular(&self, expression: &Expression) -> bool {
        match expression {
            Expression::Text(_) | Expression::Class(_) => true,
            Expression::Rule(name) => self.names.get(name).is_some_and(|name| name.is_terminal),
            Expression::Sequence(parts) | Expression::Choice(parts) => {
                parts.iter().all(|part| self.is_regular(part))
            }
            Expression::Repeat { item, .. } => self.is_regular(item),
        }
    }

    fn write(&mut self, expression: &Expression, in_terminal: bool) -> Result<String> {
        if !in_terminal && self.is_regular(expression) {
            let body = self.write(expression, true)?;
            return Ok(self.lark.terminal(body));
        }
        Ok(match expression {
            Expression::Text(text) => literal(text),
            Expression::Class(pattern) => format!("/{pattern}/"),
            Expression::Rule(name) => {
                let undefined = || invalid!("the rule {name} is used but not defined");
                self.names.get(name).ok_or_else(undefined)?.lark_name.clone()
            }
            Expression::Sequence(parts) if parts.is_empty() => literal(""),
            Expression::Sequence(parts) if in_terminal => self.join(parts, " ", true)?,
            Expression::Sequence(parts) => self.write_sequence(parts)?,
            Expression::Choice(parts) => format!("({})", self.join(parts, " | ", in_terminal)?),
            Expression::Repeat { max: Some(0), .. } => literal(""),
            Expression::Repeat { item, min, max } => {
                let item = self.write(item, in_terminal)?;
                let max = max.map(|max| max.to_string()).unwrap_or_default();
                format!("({item}){{{min},{max}}}")
            }
        })
    }

    fn join(&mut self, parts: &[Expression], separator: &str, in_terminal: bool) -> Result<String> {
        let parts = parts.iter().map(|part| self.write(part, in_terminal));
        Ok(parts.collect::<Result<Vec<_>>>()?.join(separator))
    }

    /// The lexer takes the longest match and never goes back, so neighbouring terminals are joined.
    fn write_sequence(&mut self, parts: &[Expression]) -> Result<String> {
        let runs: Vec<_> =
            parts.chunk_by(|one, next| self.is_regular(one) && self.is_regular(next)).collect();
        let mut written = Vec::new();
        for run in runs {
            let is_regular = self.is_regular(&run[0]);
            let body = self.join(run, " ", is_regular)?;
            written.push(if is_regular { self.lark.terminal(body) } else { body });
        }
        Ok(written.join(" "))
    }
}
