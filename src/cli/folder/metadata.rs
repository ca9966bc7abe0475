//! `metadata.jsonl`: a line for each sample, in order, which is added once the sample's file is there.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use super::directory;
use super::layout::{METADATA_FILE, SampleFiles, SampleId};
use super::requests::Requests;
use super::spool::Spool;
use crate::cli::prompts::Row;
use crate::error::{Error, Result, failed, require};
use crate::request::Completion;

pub struct Metadata<'a> {
    path: PathBuf,
    file: File,
    num_lines: usize,
    spool: &'a Spool,
    requests: &'a Requests,
    files: Option<&'a SampleFiles>,
    rows: Box<dyn Iterator<Item = (usize, Result<Row>)> + Send + 'a>,
    /// The last line's row, with its index.
    current: Option<(usize, Row)>,
}

impl<'a> Metadata<'a> {
    /// Keeps the whole lines that are there, with any columns that a user has added to them.
    pub fn open(
        folder: &Path,
        spool: &'a Spool,
        requests: &'a Requests,
        files: Option<&'a SampleFiles>,
    ) -> Result<Self> {
        let path = folder.join(METADATA_FILE);
        let failure = |error| Error::io("write", &path, &error);
        let file =
            File::options().read(true).append(true).create(true).open(&path).map_err(failure)?;
        // NFS shares a file's lock among machines, but not a folder's.
        directory::lock(&file, folder)?;
        let (mut reader, mut line) = (BufReader::new(&file), Vec::new());
        let (mut num_lines, mut whole_bytes) = (0, 0);
        while reader.read_until(b'\n', &mut line).map_err(failure)? > 0 {
            let id = serde_json::from_slice::<SampleId>(&line).ok();
            let is_last = !line.ends_with(b"\n");
            if is_last && id.is_none() {
                // A kill or a full disk cut it short.
                file.set_len(whole_bytes).map_err(failure)?;
                break;
            }
            require!(
                num_lines < requests.num_samples && id == Some(requests.id(num_lines)),
                "{}: line {} is not that of the next sample; move the file away, and it is written again",
                path.display(),
                num_lines + 1
            );
            if is_last {
                (&file).write_all(b"\n").map_err(failure)?;
            }
            num_lines += 1;
            whole_bytes += line.len() as u64;
            line.clear();
        }
        let rows = Box::new(spool.rows().enumerate());
        Ok(Self { path, file, num_lines, spool, requests, files, rows, current: None })
    }

    pub fn num_lines(&self) -> usize {
        self.num_lines
    }

    /// Adds the lines that are missing for the first `count` samples, whose files are all there.
    pub fn record_until(&mut self, count: usize) -> Result<()> {
        (self.num_lines..count).try_for_each(|_| self.record_next(None))
    }

    pub fn record_next(&mut self, completion: Option<&Completion>) -> Result<()> {
        let id = self.requests.id(self.num_lines);
        let row = self.take_row(id.prompt_index)?;
        let mut line = Map::new();
        let mut set = |name: &str, value: Value| line.insert(name.to_owned(), value);
        if let Some(files) = self.files {
            set("file_name", files.name(id).into());
        }
        set("prompt", row.prompt.as_str().into());
        if let Some(Completion { text, finish_reason }) = completion {
            set("completion", text.as_str().into());
            set("finish_reason", json!(finish_reason)["type"].take());
        }
        set("seed", self.requests.seed_of(&row, self.num_lines)?.into());
        set("prompt_index", id.prompt_index.into());
        set("sample_index", id.sample_index.into());
        line.extend(self.spool.columns.convert(&row));
        let text = format!("{}\n", Value::from(line));
        self.file
            .write_all(text.as_bytes())
            .map_err(|error| Error::io("write", &self.path, &error))?;
        self.num_lines += 1;
        self.current = Some((id.prompt_index, row));
        Ok(())
    }

    fn take_row(&mut self, index: usize) -> Result<Row> {
        match self.current.take() {
            Some((current, row)) if current == index => Ok(row),
            _ => {
                let found = self.rows.find(|(next, _)| *next == index);
                found.ok_or_else(|| failed!("the copy of the prompts has no row {index}"))?.1
            }
        }
    }

    pub fn sync(&self) -> Result<()> {
        self.file.sync_all().map_err(|error| Error::io("write", &self.path, &error))
    }
}
