//! Reading text and JSON files, and writing files atomically.

mod outputs;
mod signals;
mod text;

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use crate::error::{Error, Result, invalid};
use crate::memory;
pub use outputs::{HIDDEN_PREFIX, Outputs};
pub use text::TextReader;

/// Reads a whole file, which may be a pipe.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    let file = File::open(path).map_err(|error| Error::io("read", path, &error))?;
    read_all(file, path)
}

/// Reads to the end, unless that is more than could be parsed in the memory that is left.
pub fn read_all(mut source: impl Read, name: &Path) -> Result<Vec<u8>> {
    const CHUNK_BYTES: u64 = 1 << 28;
    let mut bytes = Vec::new();
    loop {
        let read = source.by_ref().take(CHUNK_BYTES).read_to_end(&mut bytes);
        if read.map_err(|error| Error::io("read", name, &error))? < CHUNK_BYTES as usize {
            return Ok(bytes);
        }
        let what = format!("reading {}", name.display());
        memory::require(bytes.len() as f64, &what, "use a smaller file")?;
    }
}

/// Decodes UTF-8, or UTF-16 that starts with a byte-order mark.
pub fn decode_text(bytes: &[u8]) -> Result<String> {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    let first_bad =
        if malformed { text.find(['\0', char::REPLACEMENT_CHARACTER]) } else { text.find('\0') };
    if let Some(at) = first_bad {
        return Err(text::not_text(text[..at].matches('\n').count() + 1));
    }
    Ok(text.into_owned())
}

pub fn parse_json(text: &str) -> Result<serde_json::Value> {
    serde_json::from_str(text).map_err(|error| invalid!("not valid JSON: {error}"))
}

/// What decides a file's format: its extension, in lower case.
pub fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// How many files the process may have open.
pub fn max_open_files() -> usize {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: it takes a pointer to a live `rlimit`, which a failure leaves as it is.
    unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limit) };
    limit.rlim_cur as usize
}

/// A device or a pipe, which must be written to and never replaced.
pub fn is_stream(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|metadata| !metadata.is_file())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_decoded_or_refused_by_line() {
        let text = "é 猫\r\nb";
        let marked = format!("\u{feff}{text}");
        let little: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [text.as_bytes(), marked.as_bytes(), &little, &big] {
            assert_eq!(decode_text(bytes).unwrap(), text);
        }
        assert!(decode_text(&little[2..]).unwrap_err().to_string().contains("as UTF-8"));
        assert!(decode_text(b"a\ncaf\xe9").unwrap_err().to_string().starts_with("line 2"));
        assert!(decode_text(b"a red circle\0\nb\n").unwrap_err().to_string().starts_with("line 1"));
    }
}
