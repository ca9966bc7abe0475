//! Prompt files: lines of text, JSON Lines, a JSON list, a spreadsheet's CSV, or Parquet. They are read
//! a row at a time, so their length does not matter.

mod json;
mod parquet;
mod table;

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufRead, Read};
use std::path::Path;

use clap::ValueEnum;
use indicatif::HumanBytes;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::error::{Error, Result, failed, invalid, require};
use crate::files::{self, TextReader};
use crate::memory;

/// Names of the prompt's column or key, best first.
const PROMPT_NAMES: [&str; 4] = ["prompt", "prompts", "caption", "text"];
const NEGATIVE_NAMES: [&str; 3] = ["negative_prompt", "negative_prompts", "negative"];

/// An unclosed quote would otherwise bring the rest of a file into memory.
const MAX_ROW_BYTES: usize = 64 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub struct Row {
    /// Where it is in the file, such as `line 3`.
    pub place: String,
    pub prompt: String,
    pub negative: Option<String>,
    /// Under the file's own names, in its order.
    pub columns: Map<String, Value>,
}

type Visit<'a> = &'a mut dyn FnMut(Row) -> Result<()>;

impl Row {
    /// Takes a string, or an object of columns.
    fn from_json(place: String, value: Value) -> Result<Self> {
        let (prompt, columns) = match value {
            Value::Object(columns) => (column(&columns, &PROMPT_NAMES).cloned(), columns),
            other => (Some(other), Map::new()),
        };
        let Some(Value::String(prompt)) = prompt else {
            return Err(invalid!("{place}: {NO_PROMPT}"));
        };
        let negative = column(&columns, &NEGATIVE_NAMES).unwrap_or_default();
        let is_text = negative.is_null() || negative.is_string();
        require!(is_text, "{place}: its negative prompt is not a string");
        Ok(Self { negative: negative.as_str().map(str::to_owned), place, prompt, columns })
    }
}

const NO_PROMPT: &str = "expected a string, or an object with a `prompt` string";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Txt,
    #[value(alias = "tsv")]
    Csv,
    #[value(alias = "jsonl", alias = "ndjson")]
    Json,
    #[value(alias = "pq")]
    Parquet,
}

impl Format {
    /// A name with no extension that we know, such as `-`, is that of plain text.
    fn of(path: &Path) -> Result<Self> {
        let extension = files::extension(path);
        let unread = match extension.as_str() {
            "arrow" | "feather" => "Arrow",
            "xls" | "xlsx" | "ods" => "spreadsheet",
            "gz" | "zip" | "zst" => "compressed",
            _ => return Ok(Self::from_str(&extension, false).unwrap_or(Self::Txt)),
        };
        Err(invalid!(
            "{unread} files are not read; save the prompts as .jsonl, .csv, .parquet or .txt"
        ))
    }
}

/// Visits each row of a file, or of standard input for `-`. Without a `format`, the extension
/// decides. A row has only the columns that `wants` accepts.
pub fn for_each_row(
    path: &Path,
    format: Option<Format>,
    wants: &dyn Fn(&str) -> bool,
    visit: Visit,
) -> Result<()> {
    let in_file = |error: Error| error.within(path.display());
    let named = format.map_or_else(|| Format::of(path), Ok).map_err(in_file)?;
    require!(!path.is_dir(), "{} is a folder; give a file of prompts", path.display());
    let open = || File::open(path).map_err(|error| Error::io("read", path, &error));
    let file = (path != "-").then(open).transpose()?;
    let row_bytes = Cell::new(0);
    let mut is_first = true;
    let visit = &mut |mut row: Row| {
        // Nothing says what standard input is, and records that were taken for prompts would go unnoticed.
        require!(
            !is_first || path != "-" || format.is_some() || !could_be_record(&row.prompt),
            "standard input could be prompts or records; pass --prompts-format txt, json or csv"
        );
        is_first = false;
        row_bytes.set(0);
        row.columns.retain(|name, _| wants(name));
        visit(row)
    };
    let stream = |file: Option<File>| -> Box<dyn Read> {
        file.map_or(Box::new(io::stdin()), |file| Box::new(file))
    };
    let text = |file| TextReader::new(RowLimit { source: stream(file), row_bytes: &row_bytes });
    match (named, file) {
        (Format::Txt, file) => read_lines(text(file), visit),
        (Format::Csv, file) => table::read(text(file), visit),
        (Format::Json, file) => json::read(text(file), visit),
        (Format::Parquet, Some(file)) if !files::is_stream(path) => {
            parquet::read(file, wants, visit)
        }
        (Format::Parquet, pipe) => parquet::read_pipe(stream(pipe), wants, visit),
    }
    .map_err(in_file)?;
    require!(!is_first, "{}: there are no prompts in it", path.display());
    Ok(())
}

fn could_be_record(line: &str) -> bool {
    line.starts_with(['{', '[']) || table::Header::parse(line, &PROMPT_NAMES[..1]).is_some()
}

#[derive(Debug, PartialEq)]
pub struct PromptFile {
    pub prompts: Vec<String>,
    pub negatives: Option<Vec<String>>,
}

/// Reads all of a file's prompts, unless they would not fit in memory.
pub fn read(path: &Path, format: Option<Format>) -> Result<PromptFile> {
    let (mut prompts, mut negatives, mut has_negatives) = (Vec::new(), Vec::new(), false);
    let (mut bytes, mut next_check) = (0, 1 << 28);
    for_each_row(path, format, &|_| false, &mut |row| {
        has_negatives |= row.negative.is_some();
        let negative = row.negative.unwrap_or_default();
        bytes += row.prompt.len() + negative.len() + 2 * size_of::<String>();
        if bytes > next_check {
            memory::require(2.0 * bytes as f64, "reading it", "use a smaller file")?;
            next_check = 2 * bytes;
        }
        prompts.push(row.prompt);
        negatives.push(negative);
        Ok(())
    })?;
    Ok(PromptFile { prompts, negatives: has_negatives.then_some(negatives) })
}

struct RowLimit<'a, R> {
    source: R,
    /// Read since the last row.
    row_bytes: &'a Cell<usize>,
}

impl<R: Read> Read for RowLimit<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.row_bytes.get() > MAX_ROW_BYTES {
            let limit = HumanBytes(MAX_ROW_BYTES as u64);
            let error = invalid!("a row has more than {limit}, or a quote is never closed");
            return Err(io::Error::other(error));
        }
        let length = self.source.read(buffer)?;
        self.row_bytes.update(|bytes| bytes + length);
        Ok(length)
    }
}

fn read_error(error: io::Error) -> Error {
    error.downcast().unwrap_or_else(|error| failed!("cannot read it: {error}"))
}

fn read_lines(text: impl BufRead, visit: Visit) -> Result<()> {
    for (number, line) in (1_usize..).zip(text.lines()) {
        let line = line.map_err(read_error)?;
        if !line.trim().is_empty() {
            visit(Row::from_json(format!("line {number}"), line.trim().into())?)?;
        }
    }
    Ok(())
}

/// The place in `headings` of the best of `names`, whatever its case and spacing.
pub fn find<'a>(headings: impl Iterator<Item = &'a str>, names: &[&str]) -> Option<usize> {
    let headings: Vec<String> =
        headings.map(|heading| heading.trim().to_lowercase().replace([' ', '-'], "_")).collect();
    names.iter().find_map(|name| headings.iter().position(|heading| heading == name))
}

/// The value in the column with the best of `names`.
pub fn column<'a>(columns: &'a Map<String, Value>, names: &[&str]) -> Option<&'a Value> {
    columns.values().nth(find(columns.keys().map(String::as_str), names)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(name: &str, text: &str) -> Result<PromptFile> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(name), text).unwrap();
        super::read(&folder.path().join(name), None)
    }

    #[test]
    fn every_form_gives_the_same_prompts() {
        let files = [
            ("a.txt", "\u{feff}red, round\r\n\r\n  un carré \r\n"),
            ("a.txt", "red, round\run carré"),
            ("a.jsonl", "{\"prompt\": \"red, round\", \"id\": 1}\n\n\"un carré\"\n"),
            ("a.json", "[\n  \"red, round\",\n  {\"Caption\": \"un carré\"}\n]"),
            ("a.ndjson", "{\"prompt\": \"red, round\"}\n{\"prompt\": \"un carré\"}"),
            ("a.csv", "id,prompt\n1,\"red, round\"\n,\n2,un carré\n"),
            ("a.CSV", "sep=;\nMy prompts;\n\nID; Prompt \n1;red, round\n2;un carré;\n"),
            ("a.csv", "prompt\nred, round\n\"un carré\"\n"),
            ("-", "red, round\nun carré"),
            ("a.tsv", "\tprompt\n0\tred, round\n1\tun carré\n"),
        ];
        let prompts = vec!["red, round".into(), "un carré".into()];
        let expected = PromptFile { prompts, negatives: None };
        for (name, text) in files {
            assert_eq!(read(name, text).unwrap(), expected, "{text:?}");
        }
    }

    #[test]
    fn a_line_of_a_text_file_is_a_prompt_whatever_it_looks_like() {
        for line in [r#"{"scene": "a shop door", "text": "OPEN"}"#, r#"["a"]"#, "id,prompt"] {
            for name in ["train.txt", "train", "-"] {
                assert_eq!(read(name, &format!("{line}\nb\n")).unwrap().prompts, [line, "b"]);
            }
        }
    }

    #[test]
    fn pythons_nan_may_stand_in_other_columns() {
        let line =
            r#"{"a": NaN, "prompt": "\"NaN\" \\", "b": [-Infinity], "negative_prompt": NaN}"#;
        let expected = PromptFile { prompts: vec![r#""NaN" \"#.into()], negatives: None };
        assert_eq!(read("a.jsonl", line).unwrap(), expected);
    }

    #[test]
    fn quotes_that_belong_to_a_prompt_are_kept() {
        let text = "prompt\tid\n\"Stop\" sign\t1\na 5\" disk\t2\n\"say \"\"hi\"\"\ntwice\"\t3\n";
        let expected = ["\"Stop\" sign", "a 5\" disk", "say \"hi\"\ntwice"];
        assert_eq!(read("a.tsv", text).unwrap().prompts, expected);
    }

    #[test]
    fn negative_prompts_stay_with_their_rows() {
        let csv = read("a.csv", "Negative Prompt,prompt\n,a\nblur,b\n").unwrap();
        assert_eq!(csv.negatives, Some(vec![String::new(), "blur".into()]));
        let lines = "\"a\"\n{\"prompt\": \"b\", \"negative_prompt\": \"blur\"}";
        assert_eq!(read("a.jsonl", lines).unwrap(), csv);
    }

    #[test]
    fn a_doubtful_file_is_refused_with_its_place() {
        let files = [
            ("a.csv", "id,prompt\n1,a\n\n2,red, round\n", "line 4 has more fields"),
            ("a.csv", "id,prompt\n1,\n", "line 2 has no prompt"),
            ("a.csv", "id,prompt\n1,\"a\n2,b\n", "line 2 opens a quote"),
            ("a.csv", "id,prompt\n1,\"a\n2,b\n3,\"c\n4,d\n", "line 2 opens a quote"),
            ("a.csv", "prompt,id\n\"a cat,1", "line 2 opens a quote"),
            ("a.csv", "a cat\ntext\na bird\n", "`prompt` column"),
            ("a.csv", "a cat\na dog\n", "`prompt` column"),
            ("a.jsonl", "\"a\"\n{\"prompt\": 3}", "entry 2"),
            ("a.jsonl", "\"a\"\n{\"prompt\"", "line 2"),
            ("a.jsonl", "{\"prompt\": NaN}", "entry 1"),
            ("a.jsonl", "\"a\"\n3", "entry 2"),
            ("a.json", "[\"a\", \"b\"", "not valid JSON"),
            ("a.txt", " \n\n", "no prompts"),
            ("train.parquet", "PAR1\0", "Parquet"),
        ];
        for (name, text, expected) in files {
            let message = read(name, text).unwrap_err().to_string();
            assert!(message.contains(expected), "{text:?}: {message}");
        }
    }
}
