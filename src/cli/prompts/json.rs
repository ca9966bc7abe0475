//! JSON values in sequence or in a list.

use std::collections::VecDeque;
use std::fmt;
use std::io::{self, BufRead, Read};

use serde::de::value::MapAccessDeserializer;
use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_json::error::Category;

use super::{NO_PROMPT, Row, Visit, read_error};
use crate::error::{Error, Result, invalid};

pub fn read(text: impl BufRead, visit: Visit) -> Result<()> {
    let mut json = serde_json::Deserializer::from_reader(WithNulls::new(text));
    let mut entries = Entries { visit, count: 0, failure: None };
    let error = loop {
        // `end` looks past white space, and takes nothing else.
        let result = match json.end() {
            Ok(()) => return Ok(()),
            Err(error) if error.is_io() => Err(error),
            Err(_) => json.deserialize_any(&mut entries),
        };
        if let Err(error) = result {
            break error;
        }
    };
    Err(entries.failure.unwrap_or_else(|| match error.classify() {
        Category::Io => read_error(error.into()),
        Category::Data => invalid!("entry {}: {NO_PROMPT}", entries.count + 1),
        Category::Syntax | Category::Eof => invalid!("not valid JSON: {error}"),
    }))
}

/// Passes on a list's entries as they come, so that the list is never in memory.
struct Entries<'a> {
    visit: Visit<'a>,
    count: usize,
    /// Serde's error type cannot carry ours.
    failure: Option<Error>,
}

impl Entries<'_> {
    fn add<E: de::Error>(&mut self, value: Value) -> Result<(), E> {
        self.count += 1;
        let row = Row::from_json(format!("entry {}", self.count), value);
        row.and_then(&mut *self.visit).map_err(|error| E::custom(self.failure.insert(error)))
    }
}

impl<'de> Visitor<'de> for &mut Entries<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("prompts")
    }

    fn visit_str<E: de::Error>(self, prompt: &str) -> Result<(), E> {
        self.add(prompt.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, columns: A) -> Result<(), A::Error> {
        self.add(Value::deserialize(MapAccessDeserializer::new(columns))?)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        while let Some(entry) = list.next_element()? {
            self.add::<A::Error>(entry)?;
        }
        Ok(())
    }
}

/// Python writes NaN for a missing value, and the infinities, though JSON has none of them.
/// This reads them as null.
struct WithNulls<R> {
    source: io::Bytes<R>,
    ready: VecDeque<u8>,
    is_in_string: bool,
    is_escaped: bool,
}

impl<R: BufRead> WithNulls<R> {
    fn new(text: R) -> Self {
        let source = text.bytes();
        Self { source, ready: VecDeque::new(), is_in_string: false, is_escaped: false }
    }

    /// Makes one more byte ready, with any bare word before it.
    fn advance(&mut self) -> io::Result<()> {
        let mut word = Vec::new();
        let end = loop {
            match self.source.next().transpose()? {
                Some(byte @ (b'A'..=b'Z' | b'a'..=b'z' | b'-')) if !self.is_in_string => {
                    word.push(byte)
                }
                end => break end,
            }
        };
        let is_missing = matches!(&word[..], b"NaN" | b"Infinity" | b"-Infinity");
        self.ready.extend(if is_missing { b"null" } else { &word[..] });
        self.ready.extend(end);
        self.is_in_string ^= end == Some(b'"') && !self.is_escaped;
        self.is_escaped = end == Some(b'\\') && !self.is_escaped;
        Ok(())
    }
}

impl<R: BufRead> Read for WithNulls<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.ready.is_empty() {
            self.advance()?;
        }
        self.ready.read(buffer)
    }
}
