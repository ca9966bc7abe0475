//! Python's methods, where minijinja's `pycompat` lacks them or differs.

use minijinja::value::{Kwargs, Tuple, ValueKind, from_args};
use minijinja::{Error, State, Value};
use minijinja_contrib::pycompat;
use regex::regex;

use super::jinja::template_error;
use super::printing;

/// Python counts the four ASCII separators too.
pub fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

pub fn call(state: &mut State, value: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    let Some(text) = value.as_str() else {
        return match (value.kind(), name) {
            (ValueKind::Map | ValueKind::Seq, "copy") => Ok(value.clone()),
            (ValueKind::Seq | ValueKind::Iterable, "index") => {
                let (wanted,): (&Value,) = from_args(args)?;
                let place = value.try_iter()?.position(|item| item == *wanted);
                place.map(Value::from).ok_or_else(|| template_error("the item is not in the list"))
            }
            // `pycompat` takes a default that is undefined for one that is absent.
            (ValueKind::Map, "get") if args.len() == 2 => {
                let found = value.as_object().and_then(|map| map.get_value(&args[0]));
                Ok(found.unwrap_or_else(|| args[1].clone()))
            }
            _ => pycompat::unknown_method_callback(state, value, name, args),
        };
    };
    Ok(match name {
        "strip" | "lstrip" | "rstrip" => {
            let (characters,): (Option<&str>,) = from_args(args)?;
            let strips = |found| characters.map_or(is_space(found), |set| set.contains(found));
            let text = if name == "rstrip" { text } else { text.trim_start_matches(strips) };
            Value::from(if name == "lstrip" { text } else { text.trim_end_matches(strips) })
        }
        "removeprefix" => text.strip_prefix(from_args::<(&str,)>(args)?.0).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(from_args::<(&str,)>(args)?.0).unwrap_or(text).into(),
        "partition" | "rpartition" => {
            let (separator,): (&str,) = from_args(args)?;
            let (halves, whole) = match name {
                "partition" => (text.split_once(separator), [text, "", ""]),
                _ => (text.rsplit_once(separator), ["", "", text]),
            };
            let parts = halves.map_or(whole, |(before, after)| [before, separator, after]);
            Tuple::from(parts.map(Value::from)).into()
        }
        "split" | "rsplit" => split(text, name == "rsplit", args)?,
        "splitlines" => split_lines(text, from_args::<(Option<bool>,)>(args)?.0 == Some(true)),
        "index" | "rindex" => {
            let place = call(state, value, &name.replace("index", "find"), args)?;
            let is_found = place != Value::from(-1);
            is_found.then_some(place).ok_or_else(|| template_error("substring not found"))?
        }
        "title" => title(text).into(),
        "format" => pycompat::unknown_method_callback(state, value, name, &printed(text, args)?)?,
        _ => pycompat::unknown_method_callback(state, value, name, args)?,
    })
}

/// Arguments to a format string, already as Python prints them. A number stays a number if any field
/// could ask for one.
pub fn printed(format: &str, args: &[Value]) -> Result<Vec<Value>, Error> {
    let has_numeric_field = regex!(r"%[^s%]|\{[^}]*:").is_match(format);
    let print = |value: &Value| {
        let is_text = match value.kind() {
            ValueKind::Seq | ValueKind::Map => !value.is_kwargs(),
            ValueKind::Number => !has_numeric_field,
            _ => false,
        };
        if is_text { printing::text(value).map(Value::from) } else { Ok(value.clone()) }
    };
    args.iter().map(print).collect()
}

fn split(text: &str, from_end: bool, args: &[Value]) -> Result<Value, Error> {
    let (separator, limit, keywords): (Option<&str>, Option<i64>, Kwargs) = from_args(args)?;
    let separator = keywords.get::<Option<&str>>("sep")?.or(separator);
    let limit = keywords.get::<Option<i64>>("maxsplit")?.or(limit);
    keywords.assert_all_used()?;
    let count = limit.and_then(|limit| usize::try_from(limit).ok()).map_or(usize::MAX, |n| n + 1);
    let mut pieces: Vec<&str> = match separator {
        Some("") => return Err(template_error("empty separator")),
        Some(separator) if from_end => text.rsplitn(count, separator).collect(),
        Some(separator) => text.splitn(count, separator).collect(),
        None => words(text, count, from_end),
    };
    if from_end {
        pieces.reverse();
    }
    Ok(pieces.into_iter().map(Value::from).collect())
}

/// Up to `count` words, in the order in which they are taken. The last has all that is left.
fn words(mut rest: &str, count: usize, from_end: bool) -> Vec<&str> {
    let mut words = Vec::new();
    loop {
        rest = if from_end {
            rest.trim_end_matches(is_space)
        } else {
            rest.trim_start_matches(is_space)
        };
        let halves = match from_end {
            true => rest.rsplit_once(is_space).map(|(others, word)| (word, others)),
            false => rest.split_once(is_space),
        };
        let Some((word, others)) = halves.filter(|_| words.len() + 1 < count) else {
            words.extend(Some(rest).filter(|rest| !rest.is_empty()));
            return words;
        };
        words.push(word);
        rest = others;
    }
}

fn split_lines(mut rest: &str, keeps_ends: bool) -> Value {
    let is_break =
        |c| matches!(c, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let mut lines = Vec::new();
    while !rest.is_empty() {
        let (end, ending) = rest.match_indices(is_break).next().unwrap_or((rest.len(), ""));
        let next = end + if rest[end..].starts_with("\r\n") { 2 } else { ending.len() };
        lines.push(Value::from(&rest[..if keeps_ends { next } else { end }]));
        rest = &rest[next..];
    }
    lines.into()
}

/// Unlike the filter of that name, it starts a word after anything that is not a letter.
fn title(text: &str) -> String {
    let mut titled = String::new();
    let mut is_in_word = false;
    for character in text.chars() {
        match is_in_word {
            true => titled.extend(character.to_lowercase()),
            false => titled.extend(character.to_uppercase()),
        }
        is_in_word = character.is_lowercase() || character.is_uppercase();
    }
    titled
}
