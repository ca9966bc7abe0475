//! Values as Python writes them: `str`, `repr` and `json.dumps`. Models were trained on that text.

use std::fmt::Write;

use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Error, Value};
use regex::regex;

use super::jinja::template_error;

/// Twice what a request's JSON may have. A namespace can hold itself.
const MAX_DEPTH: usize = 256;
const MAX_INDENT: i64 = 256;

/// Python's `str`.
pub fn text(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::String | ValueKind::Undefined => Ok(value.to_string()),
        _ => repr(value, 0),
    }
}

fn repr(value: &Value, depth: usize) -> Result<String, Error> {
    let inner = |value: &Value| repr(value, deeper(depth)?);
    Ok(match value.kind() {
        ValueKind::Undefined => "Undefined".to_owned(),
        ValueKind::String => quoted(value.as_str().unwrap_or_default()),
        ValueKind::Number if !value.is_integer() => float(f64::try_from(value.clone())?),
        ValueKind::Seq | ValueKind::Iterable => {
            let items = value.try_iter()?.map(|item| inner(&item));
            let items = items.collect::<Result<Vec<_>, _>>()?;
            match (value.is_tuple(), &items[..]) {
                (true, [only]) => format!("({only},)"),
                (true, _) => format!("({})", items.join(", ")),
                (false, _) => format!("[{}]", items.join(", ")),
            }
        }
        ValueKind::Map => {
            let entry = |key| Ok(format!("{}: {}", inner(&key)?, inner(&value.get_item(&key)?)?));
            let entries = value.try_iter()?.map(entry).collect::<Result<Vec<_>, Error>>()?;
            format!("{{{}}}", entries.join(", "))
        }
        _ => value.to_string(),
    })
}

fn deeper(depth: usize) -> Result<usize, Error> {
    let too_deep = || template_error("a value is nested too deeply");
    (depth < MAX_DEPTH).then_some(depth + 1).ok_or_else(too_deep)
}

/// Rust switches to an exponent where Python does, but gives it no sign or padding.
fn float(number: f64) -> String {
    let shortest = format!("{number:?}").to_lowercase();
    let Some((digits, exponent)) = shortest.split_once('e') else { return shortest };
    format!("{digits}e{:+03}", exponent.parse::<i32>().unwrap_or_default())
}

fn quoted(text: &str) -> String {
    let needs_escape = regex!(r#"[\\'"\p{C}\p{Z}--[ ]]"#);
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let escaped = needs_escape.replace_all(text, |found: &regex::Captures| {
        match found[0].chars().next().unwrap_or_default() {
            other @ ('\'' | '"') if other != quote => other.to_string(),
            short @ ('\'' | '"' | '\\' | '\n' | '\r' | '\t') => short.escape_default().to_string(),
            byte @ ..='\u{ff}' => format!("\\x{:02x}", u32::from(byte)),
            unit @ ..='\u{ffff}' => format!("\\u{:04x}", u32::from(unit)),
            wide => format!("\\U{:08x}", u32::from(wide)),
        }
    });
    format!("{quote}{escaped}{quote}")
}

/// transformers' filter, whose options are those of `json.dumps`, in this order.
pub fn tojson(value: &Value, args: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let args = args.into_values();
    let (ensure_ascii, indent, separators, sort_keys, keywords): (_, _, _, _, Kwargs) =
        from_args(&args)?;
    let option = |name, given: Option<Value>| {
        let value = keywords.get::<Option<Value>>(name)?.or(given);
        Ok::<_, Error>(value.filter(|value| !value.is_none()))
    };
    let indent = match option("indent", indent)? {
        None => None,
        Some(text) if text.kind() == ValueKind::String => Some(text.to_string()),
        Some(width) => match i64::try_from(width)? {
            width @ ..=MAX_INDENT => Some(" ".repeat(width.max(0) as usize)),
            _ => return Err(template_error(format!("tojson's indent is at most {MAX_INDENT}"))),
        },
    };
    let separators = match option("separators", separators)? {
        Some(pair) => pair.try_iter()?.map(|separator| separator.to_string()).collect(),
        None => vec![if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()],
    };
    let [item_separator, key_separator] =
        separators.try_into().map_err(|_| template_error("tojson's separators are two strings"))?;
    let mut writer = JsonWriter {
        ensure_ascii: option("ensure_ascii", ensure_ascii)?.is_some_and(|value| value.is_true()),
        sort_keys: option("sort_keys", sort_keys)?.is_some_and(|value| value.is_true()),
        indent,
        item_separator,
        key_separator,
        json: String::new(),
    };
    keywords.assert_all_used()?;
    writer.value(value, 0).map(|()| writer.json)
}

struct JsonWriter {
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
    json: String,
}

impl JsonWriter {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => {
                self.container(value, depth)?
            }
            _ => self.json += &json_scalar(value)?,
        }
        Ok(())
    }

    fn container(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<Value> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        self.json.push(if is_map { '{' } else { '[' });
        for (number, item) in items.iter().enumerate() {
            if number > 0 {
                self.json += &self.item_separator;
            }
            self.new_line(depth + 1);
            if is_map {
                let key = item.as_str().map_or_else(|| json_scalar(item), |key| Ok(key.into()))?;
                self.string(&key);
                self.json += &self.key_separator;
            }
            self.value(&if is_map { value.get_item(item)? } else { item.clone() }, deeper(depth)?)?;
        }
        if !items.is_empty() {
            self.new_line(depth);
        }
        self.json.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.json.push('\n');
            self.json += &indent.repeat(depth);
        }
    }

    fn string(&mut self, text: &str) {
        for character in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && character > '~' {
                for unit in character.encode_utf16(&mut [0; 2]) {
                    write!(self.json, "\\u{unit:04x}").ok();
                }
            } else {
                self.json.push(character);
            }
        }
    }
}

fn json_scalar(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::None => Ok("null".to_owned()),
        ValueKind::Bool => Ok(value.is_true().to_string()),
        ValueKind::Number => Ok(text(value)?.replace("nan", "NaN").replace("inf", "Infinity")),
        kind => Err(template_error(format!("tojson cannot write a value of type {kind}"))),
    }
}
