//! What JSON takes in memory, found by counting its punctuation and without parsing it.

use std::io::{self, Write};

use serde::Serialize;

/// A parsed value is 72 bytes, in a list that may have twice the room it needs.
const ITEM_BYTES: f64 = 150.0;

/// An object's entry adds its key and its place in the index.
const KEY_BYTES: f64 = 130.0;

/// A list or an object starts with room for four.
const CONTAINER_BYTES: f64 = 450.0;

/// Punctuation within strings is counted too, which only errs on the safe side.
#[derive(Clone, Copy, Default)]
pub struct JsonSize {
    pub bytes: usize,
    commas: usize,
    colons: usize,
    containers: usize,
}

impl JsonSize {
    pub fn of_text(text: &[u8]) -> Self {
        let mut size = Self::default();
        size.count(text);
        size
    }

    pub fn of_value(value: &impl Serialize) -> Self {
        let mut size = Self::default();
        // Counting cannot fail, and all our maps have text as their keys.
        serde_json::to_writer(&mut size, value).ok();
        size
    }

    /// As a tree of `serde_json::Value`s.
    pub fn untyped_bytes(self) -> f64 {
        self.typed_bytes()
            + ITEM_BYTES * self.commas as f64
            + CONTAINER_BYTES * self.containers as f64
    }

    /// As structs and lists of numbers or strings.
    pub fn typed_bytes(self) -> f64 {
        2.0 * self.bytes as f64 + KEY_BYTES * self.colons as f64
    }

    fn count(&mut self, text: &[u8]) {
        self.bytes += text.len();
        for byte in text {
            self.commas += usize::from(*byte == b',');
            self.colons += usize::from(*byte == b':');
            self.containers += usize::from(*byte == b'[' || *byte == b'{');
        }
    }
}

impl Write for JsonSize {
    fn write(&mut self, text: &[u8]) -> io::Result<usize> {
        self.count(text);
        Ok(text.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
