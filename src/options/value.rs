//! The kinds of value that options take, however they were written.

use serde_json::{Value, json};

use super::Device;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Text,
    /// Text that may be blank.
    Prompt,
    Switch,
    /// A whole number between a minimum and a maximum, inclusive.
    Count(u64, u64),
    /// A number, or text such as `4GiB`.
    Bytes,
    Seconds,
    Fraction,
    /// A finite number, 0 or more.
    Scale,
    /// `WIDTHxHEIGHT`, or one number for a square.
    Size,
    /// A list, or text with commas.
    List,
    /// A list of paths, or text with one on each line. With it is their form, for help.
    Paths(&'static str),
    Choice(&'static [&'static str]),
    Device,
    /// The number of replicas, which must be 1.
    One,
}

/// PyTorch's, SGLang's and vLLM's names for our types, log levels and parsers.
const SYNONYMS: [(&str, &str); 14] = [
    ("qwen25", "qwen"),
    ("hermes", "qwen"),
    ("llama3-json", "llama3"),
    ("qwen3-thinking", "qwen3"),
    ("deepseek-r1", "qwen3"),
    ("bfloat16", "bf16"),
    ("float16", "f16"),
    ("half", "f16"),
    ("float32", "f32"),
    ("float", "f32"),
    ("critical", "error"),
    ("fatal", "error"),
    ("warn", "warning"),
    ("trace", "debug"),
];

/// About eleven days.
const MAX_SECONDS: f64 = 1e6;

impl Kind {
    /// The value in canonical form. The error describes what was expected.
    pub fn read(self, raw: &Value) -> Result<Value, String> {
        let text = match raw {
            Value::Null => return Ok(Value::Null),
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        let word = text.trim().to_lowercase();
        let number = word.parse::<f64>().ok();
        let value = match self {
            Self::Text => (raw.is_string() && !word.is_empty()).then(|| json!(text)),
            Self::Prompt => raw.is_string().then(|| json!(text)),
            Self::Switch => match word.as_str() {
                "true" | "1" | "yes" | "on" => Some(json!(true)),
                "false" | "0" | "no" | "off" => Some(json!(false)),
                _ => None,
            },
            Self::Count(min, max) => number
                .filter(|x| x.fract() == 0.0 && (min as f64..=max as f64).contains(x))
                .map(|x| json!(x as u64)),
            Self::Bytes => bytes(&word).map(Value::from),
            Self::Seconds => number.filter(|x| *x > 0.0 && *x <= MAX_SECONDS).map(Value::from),
            Self::Fraction => number.filter(|x| *x > 0.0 && *x <= 1.0).map(Value::from),
            Self::Scale => number.filter(|x| (0.0..=f32::MAX.into()).contains(x)).map(Value::from),
            Self::Size => {
                parse_size(&word).ok().map(|(width, height)| json!(format!("{width}x{height}")))
            }
            Self::List | Self::Paths(_) => match raw {
                Value::Array(items) => items.iter().all(Value::is_string).then(|| raw.clone()),
                Value::Object(named) if self != Self::List => named
                    .iter()
                    .map(|(name, path)| Some(format!("{name}={}", path.as_str()?)))
                    .collect(),
                _ if self != Self::List => raw.is_string().then(|| text.lines().collect()),
                _ => raw.is_string().then(|| text.split(',').map(str::trim).collect()),
            },
            Self::Choice(choices) => {
                let word = word.replace('_', "-");
                let synonym = SYNONYMS.iter().find(|(other, _)| *other == word);
                let word = synonym.map_or(&*word, |(_, ours)| ours);
                choices.contains(&word).then(|| json!(word))
            }
            Self::Device => word.parse::<Device>().is_ok().then(|| json!(word)),
            Self::One => (number == Some(1.0)).then(|| json!(1)),
        };
        value.ok_or_else(|| self.description())
    }

    fn description(self) -> String {
        match self {
            Self::Text => "text, in quotes in a file, and not empty".to_owned(),
            Self::Prompt => "text, in quotes in a file".to_owned(),
            Self::Scale => "a number, 0 or more".to_owned(),
            Self::Size => "WIDTHxHEIGHT in pixels, such as 1024x768".to_owned(),
            Self::Switch => "true or false".to_owned(),
            Self::Count(min, max) => format!("a whole number from {min} to {max}"),
            Self::Bytes => "a size, such as 4096 or 4GiB".to_owned(),
            Self::Seconds => format!("seconds, above 0 and up to {MAX_SECONDS}"),
            Self::Fraction => "above 0 and at most 1".to_owned(),
            Self::List => "a list of names".to_owned(),
            Self::Paths(_) => "a path, or a list of paths".to_owned(),
            Self::Choice(choices) => format!("one of {}", choices.join(", ")),
            Self::Device => "auto, cpu, cuda or cuda:N".to_owned(),
            Self::One => "1: for replicas, run several engines in a rollflow.ray.Fleet or behind sglang-router (docs/scaling.md)".to_owned(),
        }
    }

    /// What stands for the value in help.
    pub fn placeholder(self) -> String {
        match self {
            Self::Choice(choices) => choices.join("|"),
            Self::Count(..) | Self::One => "N".to_owned(),
            Self::Switch => "BOOL".to_owned(),
            Self::Bytes => "SIZE".to_owned(),
            Self::Seconds => "SECONDS".to_owned(),
            Self::Size => "WxH".to_owned(),
            Self::Prompt => "TEXT".to_owned(),
            Self::List => "LIST".to_owned(),
            Self::Paths(form) => form.to_owned(),
            _ => "VALUE".to_owned(),
        }
    }
}

fn bytes(word: &str) -> Option<u64> {
    let number = word.trim_end_matches(char::is_alphabetic);
    let unit = &word[number.len()..];
    let unit = unit.strip_suffix('b').unwrap_or(unit);
    let binary_prefix = unit.strip_suffix('i').filter(|prefix| !prefix.is_empty());
    let (prefix, base) = binary_prefix.map_or((unit, 1000f64), |prefix| (prefix, 1024.0));
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix)?;
    let bytes = number.trim().parse::<f64>().ok()? * base.powi(power as i32);
    (1.0..=(1u64 << 50) as f64).contains(&bytes).then_some(bytes as u64)
}

/// Reads `WIDTHxHEIGHT`, or one number for a square.
pub fn parse_size(text: &str) -> Result<(usize, usize), String> {
    let (width, height) = text.split_once(['x', 'X', '×']).unwrap_or((text, text));
    let size = width.trim().parse().ok().zip(height.trim().parse().ok());
    size.ok_or_else(|| "a size is WIDTHxHEIGHT in pixels, such as 1024x768".to_owned())
}
