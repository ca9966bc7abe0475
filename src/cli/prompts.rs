//! Prompt files: lines of text, JSON Lines, a JSON list, or a spreadsheet's CSV.

use std::path::Path;
use std::sync::LazyLock;

use clap::ValueEnum;
use regex::{Captures, Regex};
use serde_json::Value;

use crate::error::{Error, Result, invalid, require};
use crate::files;

/// Names of the prompt's column or key, best first.
const PROMPT_NAMES: [&str; 4] = ["prompt", "prompts", "caption", "text"];
const NEGATIVE_NAMES: [&str; 3] = ["negative_prompt", "negative_prompts", "negative"];

#[derive(Debug, PartialEq)]
pub struct PromptFile {
    pub prompts: Vec<String>,
    pub negatives: Option<Vec<String>>,
}

/// A prompt and its negative.
type Entry = (String, Option<String>);

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Txt,
    #[value(alias = "tsv")]
    Csv,
    #[value(alias = "jsonl", alias = "ndjson")]
    Json,
}

impl Format {
    /// A name with no extension that we know, such as `-`, is that of plain text.
    fn of(path: &Path) -> Result<Self> {
        let extension = files::extension(path);
        let unread = match extension.as_str() {
            "parquet" | "pq" => "Parquet",
            "arrow" | "feather" => "Arrow",
            "xls" | "xlsx" | "ods" => "spreadsheet",
            "gz" | "zip" | "zst" => "compressed",
            _ => return Ok(Self::from_str(&extension, false).unwrap_or(Self::Txt)),
        };
        Err(invalid!("{unread} files are not read; save the prompts as .jsonl, .csv or .txt"))
    }
}

/// Reads a file, or standard input for `-`. Without a `format`, the extension decides.
pub fn read(path: &Path, format: Option<Format>) -> Result<PromptFile> {
    let in_file = |error: Error| error.within(path.display());
    let named = format.map_or_else(|| Format::of(path), Ok).map_err(in_file)?;
    let file = parse(named, &super::read(path)?).map_err(in_file)?;
    // Nothing says what standard input is, and records that were taken for prompts would go unnoticed.
    let first = &file.prompts[0];
    let is_ambiguous = first.starts_with(['{', '[']) || header(first, &PROMPT_NAMES[..1]).is_some();
    require!(
        path != "-" || format.is_some() || !is_ambiguous,
        "standard input could be prompts or records; pass --prompts-format txt, json or csv"
    );
    Ok(file)
}

fn parse(format: Format, bytes: &[u8]) -> Result<PromptFile> {
    let text = files::decode_text(bytes)?.replace("\r\n", "\n").replace('\r', "\n");
    // Files that were joined have a byte-order mark at each seam.
    let text = text.replace("\n\u{feff}", "\n");
    let entries = match format {
        Format::Txt => lines(&text).map(|(_, line)| (line.to_owned(), None)).collect(),
        Format::Csv => table(&text)?,
        Format::Json => json(&text)?,
    };
    require!(!entries.is_empty(), "there are no prompts in it");
    let has_negatives = entries.iter().any(|(_, negative)| negative.is_some());
    let entries = entries.into_iter();
    let (prompts, negatives) =
        entries.map(|(prompt, negative)| (prompt, negative.unwrap_or_default())).unzip();
    Ok(PromptFile { prompts, negatives: has_negatives.then_some(negatives) })
}

/// The lines that are not blank, trimmed and numbered from 1.
fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty())
}

/// The place in `headings` of the best of `names`, whatever its case and spacing.
fn find<'a>(headings: impl Iterator<Item = &'a str>, names: &[&str]) -> Option<usize> {
    let headings: Vec<String> =
        headings.map(|heading| heading.trim().to_lowercase().replace([' ', '-'], "_")).collect();
    names.iter().find_map(|name| headings.iter().position(|heading| heading == name))
}

/// Python writes NaN for a missing value, and the infinities, though JSON has none of them.
fn with_nulls(json: &str) -> String {
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#""(?:[^"\\]|\\.)*"|NaN|-?Infinity"#).expect("the pattern is valid")
    });
    let replace =
        |token: &Captures| if token[0].starts_with('"') { &token[0] } else { "null" }.to_owned();
    TOKEN.replace_all(json, replace).into_owned()
}

fn json(text: &str) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for value in serde_json::Deserializer::from_str(&with_nulls(text)).into_iter() {
        let items = match value.map_err(|error| invalid!("not valid JSON: {error}"))? {
            Value::Array(items) => items,
            item => vec![item],
        };
        for item in items {
            let number = entries.len() + 1;
            entries
                .push(json_entry(&item).map_err(|error| error.within(format!("entry {number}")))?);
        }
    }
    Ok(entries)
}

fn json_entry(item: &Value) -> Result<Entry> {
    let field = |names: &[&str]| {
        let object = item.as_object()?;
        object.values().nth(find(object.keys().map(String::as_str), names)?)
    };
    let prompt = field(&PROMPT_NAMES).unwrap_or(item).as_str();
    let prompt =
        prompt.ok_or_else(|| invalid!("expected a string, or an object with a `prompt` string"))?;
    let negative = field(&NEGATIVE_NAMES).unwrap_or_default();
    require!(negative.is_null() || negative.is_string(), "its negative prompt is not a string");
    Ok((prompt.to_owned(), negative.as_str().map(str::to_owned)))
}

fn reader(text: &str, delimiter: u8, quoting: bool) -> csv::StringRecordsIntoIter<&[u8]> {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(delimiter).quoting(quoting).has_headers(false).flexible(true);
    builder.trim(csv::Trim::All).from_reader(text.as_bytes()).into_records()
}

/// If `line` heads a table with one of `names`: its delimiter, that column, and all its headings.
fn header(line: &str, names: &[&str]) -> Option<(u8, usize, csv::StringRecord)> {
    // With one column there is nothing to delimit, and a comma is part of its prompt. That is
    // the zero byte here, which wins among equals by coming last.
    let headers = b"|;\t,\0".iter().filter_map(|&delimiter| {
        let headings = reader(line, delimiter, true).next()?.ok()?;
        Some((delimiter, find(headings.iter(), names)?, headings))
    });
    headers.max_by_key(|(.., headings)| headings.len())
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

/// Titles and Excel's `sep=` line may come before the header, which tells the delimiter.
fn table(text: &str) -> Result<Vec<Entry>> {
    let first_line = lines(text).next().map(|(number, _)| number);
    let found = (1..).zip(text.lines()).find_map(|(number, line)| {
        // Further down, a lone `text` or `caption` is more likely a prompt than a header.
        let is_lone = Some(number) != first_line && !line.contains(['|', ';', '\t', ',']);
        Some((number, header(line, if is_lone { &PROMPT_NAMES[..2] } else { &PROMPT_NAMES })?))
    });
    let (header_line, (delimiter, column, headings)) = found.ok_or_else(|| {
        invalid!("no header names a `prompt` column; a plain list belongs in a .txt file")
    })?;
    let negative = find(headings.iter(), &NEGATIVE_NAMES);

    let body: String = text.split_inclusive('\n').skip(header_line).collect();
    let mut entries = Vec::new();
    let mut records = reader(&body, delimiter, true);
    while let Some(mut record) = records.next() {
        let position = record.as_ref().ok().and_then(csv::StringRecord::position);
        let start = position.map_or(0, csv::Position::byte) as usize;
        let end = records.reader().position().byte() as usize;
        let raw = body[start..end].trim_start_matches('\n');
        let line = || header_line + 1 + body[..end - raw.len()].matches('\n').count();
        if !is_well_quoted(raw, delimiter) {
            // Quotes that pair up within one line are the prompt's own: "Stop" on a sign.
            let are_literal =
                !raw.trim_end().contains('\n') && raw.matches('"').count().is_multiple_of(2);
            require!(are_literal, "line {} opens a quote that is never closed", line());
            record = reader(raw, delimiter, false).next().unwrap_or(record);
        }
        let record = record.map_err(|error| invalid!("not valid CSV: {error}"))?;
        if record.iter().all(str::is_empty) || record == headings {
            continue;
        }
        let spills = record.iter().skip(headings.len()).any(|field| !field.is_empty());
        require!(
            !spills,
            "line {} has more fields than the header; quote a prompt that holds a `{}`, with no space before the quote",
            line(),
            delimiter as char
        );
        let prompt = record.get(column).filter(|prompt| !prompt.is_empty());
        let prompt = prompt.ok_or_else(|| invalid!("line {} has no prompt", line()))?;
        let negative = negative.map(|column| record.get(column).unwrap_or_default().to_owned());
        entries.push((prompt.to_owned(), negative));
    }
    Ok(entries)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(name: &str, text: &str) -> Result<PromptFile> {
        parse(Format::of(Path::new(name))?, text.as_bytes())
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
            ("a.txt", " \n\n", "no prompts"),
            ("train.parquet", "PAR1\0", "Parquet"),
        ];
        for (name, text, expected) in files {
            let message = read(name, text).unwrap_err().to_string();
            assert!(message.contains(expected), "{text:?}: {message}");
        }
    }
}
