//! Reading a text file of any length as a stream.

use std::io::{self, BufRead, BufReader, Read};

use encoding_rs::{Decoder, DecoderResult};

use crate::error::{Error, invalid};

pub(super) fn not_text(line: usize) -> Error {
    invalid!("line {line} is not UTF-8 text; save the file as UTF-8")
}

/// Gives UTF-8 with `\n` for each line ending, from what [`decode_text`](super::decode_text) takes.
/// Anything else is an I/O error that holds an [`Error`].
pub struct TextReader<R> {
    source: BufReader<R>,
    decoder: Decoder,
    text: String,
    /// How many bytes of `text` have been read.
    position: usize,
    line: usize,
    previous: char,
    has_ended: bool,
}

impl<R: Read> TextReader<R> {
    pub fn new(source: R) -> Self {
        Self {
            source: BufReader::new(source),
            decoder: encoding_rs::UTF_8.new_decoder(),
            text: String::new(),
            position: 0,
            line: 1,
            previous: ' ',
            has_ended: false,
        }
    }

    fn decode_more(&mut self) -> io::Result<()> {
        let bytes = self.source.fill_buf()?;
        self.has_ended = bytes.is_empty();
        // No byte becomes more than three, and a few may be left over from the last call.
        let mut decoded = String::with_capacity(3 * bytes.len() + 16);
        let (result, length) =
            self.decoder.decode_to_string_without_replacement(bytes, &mut decoded, self.has_ended);
        self.source.consume(length);
        self.text.clear();
        self.position = 0;
        for character in decoded.chars() {
            match (std::mem::replace(&mut self.previous, character), character) {
                (_, '\0') => return Err(io::Error::other(not_text(self.line))),
                // Files that were joined have a byte-order mark at each seam.
                ('\r', '\n') | ('\r' | '\n', '\u{feff}') => {}
                (_, '\r' | '\n') => {
                    self.text.push('\n');
                    self.line += 1;
                }
                _ => self.text.push(character),
            }
        }
        match result {
            DecoderResult::Malformed(..) => Err(io::Error::other(not_text(self.line))),
            _ => Ok(()),
        }
    }
}

impl<R: Read> BufRead for TextReader<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.position == self.text.len() && !self.has_ended {
            self.decode_more()?;
        }
        Ok(&self.text.as_bytes()[self.position..])
    }

    fn consume(&mut self, length: usize) {
        self.position += length;
    }
}

impl<R: Read> Read for TextReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.fill_buf()?.read(buffer)?;
        self.consume(length);
        Ok(length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_text_is_the_same_wherever_a_read_ends() {
        let text = "\u{feff}é 猫\r\n😀\r\u{feff}b\n";
        let wide: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.as_bytes(), &wide] {
            for (first, rest) in (0..bytes.len()).map(|middle| bytes.split_at(middle)) {
                let read = io::read_to_string(TextReader::new(first.chain(rest)));
                assert_eq!(read.unwrap(), "é 猫\n😀\nb\n");
            }
        }
        for bytes in [&b"a\r\ncaf\xe9"[..], b"a\rb\0"] {
            let error = io::read_to_string(TextReader::new(bytes)).unwrap_err();
            assert!(error.to_string().starts_with("line 2 is not UTF-8"));
        }
    }
}
