//! Reading GBNF.

use std::collections::HashSet;
use std::fmt::Write;

use crate::error::{Error, Result, invalid};

const MAX_RULES: usize = 2000;
const MAX_COUNT: u32 = 1_000_000;

/// Of groups and repeats. In Lark each level may take two, of the 30 that llguidance allows.
const MAX_DEPTH: usize = 12;

pub type Rules<'a> = Vec<(&'a str, Expression<'a>)>;

pub enum Expression<'a> {
    Text(String),
    /// One character, as a regular expression.
    Class(String),
    Rule(&'a str),
    Sequence(Vec<Self>),
    Choice(Vec<Self>),
    Repeat {
        item: Box<Self>,
        min: u32,
        max: Option<u32>,
    },
}

pub fn parse(text: &str) -> Result<Rules<'_>> {
    let mut parser = Parser { text, rest: text.trim_start_matches('\u{feff}') };
    let mut rules = Rules::new();
    let mut names = HashSet::new();
    while !parser.skip_blanks().is_empty() {
        let name = parser.rule_head().ok_or_else(|| parser.error("expected `name ::=`"))?;
        if !names.insert(name) {
            return Err(parser.error(&format!("the rule {name} is defined twice")));
        }
        if rules.len() == MAX_RULES {
            return Err(parser.error(&format!("a grammar may have {MAX_RULES} rules")));
        }
        rules.push((name, parser.choice(0)?));
    }
    Ok(rules)
}

#[derive(Clone, Copy)]
struct Parser<'a> {
    text: &'a str,
    rest: &'a str,
}

impl<'a> Parser<'a> {
    fn error(&self, why: &str) -> Error {
        let read = &self.text[..self.text.len() - self.rest.len()];
        invalid!("line {}: {why}", 1 + read.matches('\n').count())
    }

    /// Comments too. Returns the rest.
    fn skip_blanks(&mut self) -> &'a str {
        self.rest = self.rest.trim_start();
        while self.rest.starts_with('#') {
            self.rest = self.rest.split_once('\n').unwrap_or_default().1.trim_start();
        }
        self.rest
    }

    fn eat(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix).map(|rest| self.rest = rest).is_some()
    }

    fn symbol(&mut self, symbol: &str) -> bool {
        self.skip_blanks();
        self.eat(symbol)
    }

    fn take_while(&mut self, is_part: fn(char) -> bool) -> &'a str {
        let end = self.skip_blanks().find(|next| !is_part(next)).unwrap_or(self.rest.len());
        let (taken, rest) = self.rest.split_at(end);
        self.rest = rest;
        taken
    }

    fn name(&mut self) -> &'a str {
        self.take_while(|next| next.is_ascii_alphanumeric() || "-_".contains(next))
    }

    fn rule_head(&mut self) -> Option<&'a str> {
        let mut ahead = *self;
        let name = ahead.name();
        (!name.is_empty() && ahead.symbol("::=")).then(|| *self = ahead).map(|()| name)
    }

    fn choice(&mut self, depth: usize) -> Result<Expression<'a>> {
        let mut options = vec![self.sequence(depth)?];
        while self.symbol("|") {
            options.push(self.sequence(depth)?);
        }
        Ok(if options.len() == 1 { options.remove(0) } else { Expression::Choice(options) })
    }

    /// A rule goes on, over any number of lines, until the next one begins.
    fn sequence(&mut self, depth: usize) -> Result<Expression<'a>> {
        let mut parts = Vec::new();
        while self.skip_blanks().starts_with(|next| next != '|' && next != ')') && { *self }
            .rule_head()
            .is_none()
        {
            let mut part = self.atom(depth)?;
            let mut depth = depth;
            while let Some((min, max)) = self.bounds()? {
                depth = self.deeper(depth)?;
                part = Expression::Repeat { item: part.into(), min, max };
            }
            parts.push(part);
        }
        Ok(Expression::Sequence(parts))
    }

    fn deeper(&self, depth: usize) -> Result<usize> {
        let too_deep = || self.error(&format!("groups may be nested {MAX_DEPTH} deep"));
        (depth < MAX_DEPTH).then_some(depth + 1).ok_or_else(too_deep)
    }

    fn atom(&mut self, depth: usize) -> Result<Expression<'a>> {
        if self.eat("(") {
            let inner = self.choice(self.deeper(depth)?)?;
            return if self.symbol(")") { Ok(inner) } else { Err(self.error("expected `)`")) };
        }
        if self.eat("\"") {
            let mut text = String::new();
            while !self.eat("\"") {
                text.push(self.character()?);
            }
            return Ok(Expression::Text(text));
        }
        if self.eat("[") {
            return self.class();
        }
        if self.eat(".") {
            return Ok(Expression::Class("(?s:.)".to_owned()));
        }
        match self.name() {
            "" => Err(self.error("expected a \"string\", a [class], a rule's name or a (group)")),
            name => Ok(Expression::Rule(name)),
        }
    }

    fn class(&mut self) -> Result<Expression<'a>> {
        let mut pattern = String::from(if self.eat("^") { "[^" } else { "[" });
        if self.rest.starts_with(']') {
            return Err(self.error("a class is empty"));
        }
        while !self.eat("]") {
            let first = self.character()?;
            let is_range = !self.rest.starts_with("-]") && self.eat("-");
            let last = if is_range { self.character()? } else { first };
            if last < first {
                return Err(self.error(&format!("the range {first:?}-{last:?} runs backwards")));
            }
            _ = write!(pattern, r"\x{{{:x}}}-\x{{{:x}}}", u32::from(first), u32::from(last));
        }
        Ok(Expression::Class(pattern + "]"))
    }

    fn next(&mut self) -> Result<char> {
        let mut characters = self.rest.chars();
        let next =
            characters.next().ok_or_else(|| self.error("a string or class is not closed"))?;
        self.rest = characters.as_str();
        Ok(next)
    }

    /// One character of a string or a class, which may be escaped.
    fn character(&mut self) -> Result<char> {
        if !self.eat("\\") {
            return self.next();
        }
        let digits = match self.next()? {
            'x' => 2,
            'u' => 4,
            'U' => 8,
            'n' => return Ok('\n'),
            'r' => return Ok('\r'),
            't' => return Ok('\t'),
            other if other.is_ascii_punctuation() => return Ok(other),
            other => return Err(self.error(&format!("\\{other} is not an escape"))),
        };
        let (hex, rest) = self.rest.split_at_checked(digits).unwrap_or_default();
        let character = u32::from_str_radix(hex, 16).ok().and_then(char::from_u32);
        let invalid = || self.error(&format!("expected a character as {digits} hex digits"));
        character.ok_or_else(invalid).inspect(|_| self.rest = rest)
    }

    /// The least and the most times that a repeat allows, if one follows.
    fn bounds(&mut self) -> Result<Option<(u32, Option<u32>)>> {
        for (symbol, bounds) in [("*", (0, None)), ("+", (1, None)), ("?", (0, Some(1)))] {
            if self.symbol(symbol) {
                return Ok(Some(bounds));
            }
        }
        if !self.symbol("{") {
            return Ok(None);
        }
        let min = self.count()?;
        let max = if self.symbol(",") { self.count()? } else { min };
        if !self.symbol("}") || min.or(max).is_none() || max.is_some_and(|max| min > Some(max)) {
            return Err(self.error("expected {n}, {n,} or {n,m} with n at most m"));
        }
        Ok(Some((min.unwrap_or(0), max)))
    }

    fn count(&mut self) -> Result<Option<u32>> {
        match self.take_while(|next| next.is_ascii_digit()) {
            "" => Ok(None),
            digits => {
                let count = digits.parse().ok().filter(|&count| count <= MAX_COUNT);
                count.map(Some).ok_or_else(|| self.error(&format!("a count may be {MAX_COUNT}")))
            }
        }
    }
}
