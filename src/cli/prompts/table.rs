//! A spreadsheet's CSV or TSV.

use std::io::{self, BufRead, Read};

use serde_json::Map;

use super::{NEGATIVE_NAMES, PROMPT_NAMES, Row, Visit, find, read_error};
use crate::error::{Result, invalid, require};

fn reader<R: Read>(text: R, delimiter: u8, quoting: bool) -> csv::StringRecordsIntoIter<R> {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(delimiter).quoting(quoting).has_headers(false).flexible(true);
    builder.trim(csv::Trim::All).from_reader(text).into_records()
}

pub struct Header {
    delimiter: u8,
    prompt_column: usize,
    headings: csv::StringRecord,
}

impl Header {
    /// The header that `line` is, if it has one of `names` for the prompt.
    pub fn parse(line: &str, names: &[&str]) -> Option<Self> {
        // With one column there is nothing to delimit, and a comma is part of its prompt. That is
        // the zero byte here, which wins among equals by coming last.
        let headers = b"|;\t,\0".iter().filter_map(|&delimiter| {
            let headings = reader(line.as_bytes(), delimiter, true).next()?.ok()?;
            Some(Self { delimiter, prompt_column: find(headings.iter(), names)?, headings })
        });
        headers.max_by_key(|header| header.headings.len())
    }

    /// Reads past any titles and Excel's `sep=` line. Also returns the header's line number.
    fn find(text: &mut impl BufRead) -> Result<(Self, usize)> {
        let mut is_first = true;
        for (number, line) in (1..).zip(text.lines()) {
            let line = line.map_err(read_error)?;
            // Further down, a lone `text` or `caption` is more likely a prompt than a header.
            let is_lone = !is_first && !line.contains(['|', ';', '\t', ',']);
            let names = if is_lone { &PROMPT_NAMES[..2] } else { &PROMPT_NAMES };
            if let Some(header) = Self::parse(&line, names) {
                return Ok((header, number));
            }
            is_first &= line.trim().is_empty();
        }
        Err(invalid!("no header names a `prompt` column; a plain list belongs in a .txt file"))
    }

    /// Columns with no heading or a repeated one are named as pandas names them.
    fn column_names(&self) -> Vec<String> {
        let mut counts = std::collections::HashMap::new();
        let name = |(index, heading)| {
            let count = counts.entry(heading).and_modify(|count| *count += 1).or_insert(0);
            match (heading, *count) {
                ("", _) => format!("Unnamed: {index}"),
                (_, 0) => heading.to_owned(),
                (_, count) => format!("{heading}.{count}"),
            }
        };
        self.headings.iter().enumerate().map(name).collect()
    }
}

/// Whether every field of a record that opens with a quote also ends with one. The CSV reader
/// lets others pass, dropping their quotes or swallowing the rows after them.
fn is_well_quoted(record: &str, delimiter: u8) -> bool {
    let mut quoted = false;
    for piece in record.split(delimiter as char) {
        let opens = !quoted && piece.starts_with('"');
        if quoted || opens {
            let lone_quotes = piece[usize::from(opens)..].trim_end().replace("\"\"", "");
            match lone_quotes.find('"') {
                Some(index) if index + 1 < lone_quotes.len() => return false,
                closing => quoted = closing.is_none(),
            }
        }
    }
    !quoted
}

/// Keeps a copy of what is read, since the CSV reader does not give a record's own text.
struct Recording<R> {
    source: R,
    bytes: Vec<u8>,
}

impl<R: Read> Read for Recording<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.source.read(buffer)?;
        self.bytes.extend(&buffer[..length]);
        Ok(length)
    }
}

fn csv_error(error: csv::Error) -> crate::Error {
    let message = format!("not valid CSV: {error}");
    match error.into_kind() {
        csv::ErrorKind::Io(error) => read_error(error),
        _ => invalid!("{message}"),
    }
}

pub fn read(mut text: impl BufRead, visit: Visit) -> Result<()> {
    let (header, mut lines_read) = Header::find(&mut text)?;
    let names = header.column_names();
    let Header { delimiter, prompt_column, headings } = header;
    let negative_column = find(headings.iter(), &NEGATIVE_NAMES);

    let mut records = reader(Recording { source: text, bytes: Vec::new() }, delimiter, true);
    let mut start = 0;
    while let Some(record) = records.next() {
        let mut record = record.map_err(csv_error)?;
        let end = records.reader().position().byte() as usize;
        let bytes = Vec::from_iter(records.reader_mut().get_mut().bytes.drain(..end - start));
        start = end;
        let with_blank_lines = String::from_utf8_lossy(&bytes);
        let raw = with_blank_lines.trim_start_matches('\n');
        let line = lines_read + 1 + with_blank_lines.len() - raw.len();
        lines_read += with_blank_lines.matches('\n').count();
        if !is_well_quoted(raw, delimiter) {
            // Quotes that pair up within one line are the prompt's own: "Stop" on a sign.
            let are_literal =
                !raw.trim_end().contains('\n') && raw.matches('"').count().is_multiple_of(2);
            require!(are_literal, "line {line} opens a quote that is never closed");
            let literal = reader(raw.as_bytes(), delimiter, false).next();
            record = literal.unwrap_or(Ok(record)).map_err(csv_error)?;
        }
        if record.iter().all(str::is_empty) || record == headings {
            continue;
        }
        let spills = record.iter().skip(headings.len()).any(|field| !field.is_empty());
        require!(
            !spills,
            "line {line} has more fields than the header; quote a prompt that holds a `{}`, with no space before the quote",
            delimiter as char
        );
        let cell = |column| record.get(column).unwrap_or_default();
        require!(!cell(prompt_column).is_empty(), "line {line} has no prompt");
        // A spreadsheet may end each line with delimiters that stand for no column.
        let used = (0..names.len()).filter(|&at| !(headings[at].is_empty() && cell(at).is_empty()));
        visit(Row {
            place: format!("line {line}"),
            prompt: cell(prompt_column).to_owned(),
            negative: negative_column.map(|column| cell(column).to_owned()),
            columns: Map::from_iter(used.map(|at| (names[at].clone(), cell(at).into()))),
        })?;
    }
    Ok(())
}
