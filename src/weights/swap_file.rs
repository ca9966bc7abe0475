//! A file with no name, where weights wait. Nothing can overwrite it, and it goes with the process.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use rayon::prelude::*;

use crate::error::{Error, Result};
use crate::sync::lock;

const PAGE: u64 = 4096;

/// What one thread reads at a time.
const PIECE: usize = 4 << 20;

pub struct SwapFile {
    folder: PathBuf,
    /// Made when it is first needed.
    file: OnceLock<File>,
    /// The ends of the extents that are in use, by their starts.
    taken: Mutex<BTreeMap<u64, u64>>,
    /// Reads and writes that pass before one fails.
    #[cfg(test)]
    pub fails_after: Mutex<Option<usize>>,
}

/// A part of the swap_file, which is free again once this is dropped.
pub(super) struct Extent {
    swap_file: Arc<SwapFile>,
    start: u64,
}

impl SwapFile {
    pub fn new(folder: PathBuf) -> Self {
        Self {
            folder,
            file: OnceLock::new(),
            taken: Mutex::default(),
            #[cfg(test)]
            fails_after: Mutex::default(),
        }
    }

    /// Fails if the folder cannot hold a file.
    pub fn check(&self) -> Result<()> {
        self.file().map(drop)
    }

    fn file(&self) -> Result<&File> {
        #[cfg(test)]
        if let Some(left) = self.fails_after.lock().unwrap().as_mut() {
            let full = || self.failure("use", &std::io::ErrorKind::StorageFull.into());
            *left = left.checked_sub(1).ok_or_else(full)?;
        }
        if let Some(file) = self.file.get() {
            return Ok(file);
        }
        let made = std::fs::create_dir_all(&self.folder)
            .and_then(|()| tempfile::tempfile_in(&self.folder));
        let made = made.map_err(|error| self.failure("make", &error))?;
        Ok(self.file.get_or_init(|| made))
    }

    fn failure(&self, action: &str, error: &std::io::Error) -> Error {
        Error::io(&format!("{action} a file in state_dir,"), &self.folder, error)
    }

    fn taken(&self) -> MutexGuard<'_, BTreeMap<u64, u64>> {
        lock(&self.taken)
    }

    /// The first gap that is large enough.
    pub(super) fn take(self: &Arc<Self>, bytes: usize) -> Extent {
        let (mut taken, length) = (self.taken(), (bytes as u64).max(1).next_multiple_of(PAGE));
        let mut start = 0;
        for (&next, &end) in taken.iter() {
            if next - start >= length {
                break;
            }
            start = end;
        }
        taken.insert(start, start + length);
        Extent { swap_file: self.clone(), start }
    }
}

impl Extent {
    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        let written = self.swap_file.file()?.write_all_at(bytes, self.start);
        written.map_err(|error| self.swap_file.failure("write", &error))
    }

    pub fn read(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        let (file, start) = (self.swap_file.file()?, self.start + offset as u64);
        let pieces = buffer.par_chunks_mut(PIECE).enumerate();
        let read = pieces
            .try_for_each(|(at, piece)| file.read_exact_at(piece, start + (at * PIECE) as u64));
        read.map_err(|error| self.swap_file.failure("read", &error))
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        let mut taken = self.swap_file.taken();
        taken.remove(&self.start);
        let end = taken.last_key_value().map_or(0, |(_, &end)| end);
        if let Some(file) = self.swap_file.file.get().filter(|_| end <= self.start) {
            // If it cannot shrink, it only holds more disk than it needs.
            file.set_len(end).ok();
        }
    }
}
