//! Taking an output folder for one run.

use std::fs::{self, DirEntry, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::layout::METADATA_FILE;
use super::settings::Settings;
use crate::error::{Error, Result, invalid, require};
use crate::files::{self, HIDDEN_PREFIX, Outputs};

/// It is hidden, so that `datasets` does not take it for data.
const SETTINGS_FILE: &str = ".rollflow.json";

/// Keeps other runs out until `file` is closed, however the process ends.
pub fn lock(file: &File, folder: &Path) -> Result<()> {
    let folder = folder.display();
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            return Err(invalid!("another run is writing to {folder}"));
        }
        Err(TryLockError::Error(error)) => {
            tracing::warn!("{folder} cannot be locked, so start no second run in it: {error}")
        }
    }
    Ok(())
}

pub struct Directory {
    path: PathBuf,
    is_new: bool,
    _lock: File,
}

impl Directory {
    /// Makes the folder if need be.
    pub fn lock(path: &Path) -> Result<Self> {
        let is_new = !path.exists();
        require!(
            is_new || path.is_dir(),
            "{} is a file; --prompts needs -o FOLDER",
            path.display()
        );
        let folder = fs::create_dir_all(path).and_then(|()| File::open(path));
        let folder = folder.map_err(|error| Error::io("create", path, &error))?;
        lock(&folder, path)?;
        let directory = Self { path: path.to_owned(), is_new, _lock: folder };
        Outputs::check(&path.join(SETTINGS_FILE)).map(|()| directory)
    }

    /// What the folder's contents were made with. A folder with no samples yet takes any settings.
    pub fn settings(&self) -> Result<Option<Settings>> {
        let content = self.any_content().map_err(|error| Error::io("list", &self.path, &error))?;
        let Some(content) = content else { return Ok(None) };
        let file = self.path.join(SETTINGS_FILE);
        require!(
            file.exists(),
            "{} is not empty: it has {}, and no {SETTINGS_FILE} to resume from; choose a new folder",
            self.path.display(),
            content.file_name().display()
        );
        let settings = Settings::parse(&files::read(&file)?);
        settings.map(Some).map_err(|error| error.within(file.display()))
    }

    fn any_content(&self) -> io::Result<Option<DirEntry>> {
        let is_content = |entry: &DirEntry| match &*entry.file_name().to_string_lossy() {
            SETTINGS_FILE | "lost+found" | ".DS_Store" => false,
            METADATA_FILE => !entry.metadata().is_ok_and(|file| file.len() == 0),
            name => !name.starts_with(HIDDEN_PREFIX),
        };
        self.path.read_dir()?.find(|entry| entry.as_ref().map_or(true, is_content)).transpose()
    }

    pub fn save(&self, settings: &Settings) -> Result<()> {
        let mut outputs = Outputs::default();
        outputs
            .add(&self.path.join(SETTINGS_FILE), |file| writeln!(file, "{:#}", json!(settings)))?;
        outputs.commit()
    }
}

impl Drop for Directory {
    /// A run that made nothing leaves nothing.
    fn drop(&mut self) {
        let metadata = self.path.join(METADATA_FILE);
        // A run on another machine has only that file's lock.
        let is_in_use = File::options()
            .append(true)
            .open(&metadata)
            .is_ok_and(|file| matches!(file.try_lock(), Err(TryLockError::WouldBlock)));
        if !is_in_use && matches!(self.any_content(), Ok(None)) {
            fs::remove_file(metadata).ok();
            fs::remove_file(self.path.join(SETTINGS_FILE)).ok();
            if self.is_new {
                fs::remove_dir(&self.path).ok();
            }
        }
    }
}
