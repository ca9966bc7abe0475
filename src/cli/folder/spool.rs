//! A copy of the prompt file's rows in an unnamed file. A run goes through the rows several times,
//! though they may not fit in memory, may come from a pipe, and may be edited meanwhile.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;

use serde_json::json;
use sha2::{Digest, Sha256};

use super::FolderRun;
use super::columns::Columns;
use crate::cli::prompts::{self, Row};
use crate::error::{Error, Result, failed, require};

pub struct Spool {
    file: File,
    pub num_rows: usize,
    pub has_negatives: bool,
    pub columns: Columns,
    /// Of the rows' values, whatever the file's encoding and spacing.
    pub sha256: String,
}

impl Spool {
    pub fn read(run: &FolderRun) -> Result<Self> {
        // The rows can be as large as the file, and the system's temporary folder may be in memory.
        let failure = |error| Error::io("write to", run.output, &error);
        let file = tempfile::tempfile_in(run.output).map_err(failure)?;
        let mut copy = BufWriter::new(&file);
        let (mut num_rows, mut has_negatives) = (0, false);
        let (mut columns, mut hasher) = (Columns::default(), Sha256::new());
        let dropped = &run.flags.drop_columns;
        let unseen = RefCell::new(BTreeSet::from_iter(dropped.iter().map(String::as_str)));
        let wants = |name: &str| {
            unseen.borrow_mut().remove(name);
            !dropped.iter().any(|unwanted| unwanted == name)
        };
        prompts::for_each_row(run.prompts, run.flags.prompts_format, &wants, &mut |row| {
            num_rows += 1;
            has_negatives |= row.negative.is_some();
            columns.add(&row).map_err(|error| error.within(&row.place))?;
            hasher.update(json!([row.prompt, row.negative, row.columns]).to_string());
            writeln!(copy, "{}", json!(row)).map_err(failure)
        })?;
        copy.into_inner().map_err(|error| failure(error.into_error()))?;
        let unknown = unseen.into_inner().pop_first();
        let name = unknown.unwrap_or_default();
        require!(unknown.is_none(), "{} has no column `{name}` to drop", run.prompts.display());
        let sha256 = format!("{:x}", hasher.finalize());
        Ok(Self { file, num_rows, has_negatives, columns, sha256 })
    }

    pub fn rows(&self) -> impl Iterator<Item = Result<Row>> + Send {
        let lines = BufReader::new(Cursor { file: &self.file, offset: 0 }).lines();
        lines.map(|line| {
            let row = line.and_then(|line| Ok(serde_json::from_str(&line)?));
            row.map_err(|error| failed!("cannot read the copy of the prompts: {error}"))
        })
    }
}

/// Has a position of its own, since two threads read the file.
struct Cursor<'a> {
    file: &'a File,
    offset: u64,
}

impl Read for Cursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read_at(buffer, self.offset).inspect(|&length| self.offset += length as u64)
    }
}
