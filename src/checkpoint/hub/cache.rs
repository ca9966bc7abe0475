//! One repository's folder in the cache, laid out as `huggingface_hub` lays it out.
//!
//! `blobs/ETAG` holds a file, `snapshots/COMMIT/PATH` links to it, `refs/REVISION` names a commit,
//! and `.no_exist/COMMIT/PATH` records that a commit has no such file.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use super::is_commit;
use super::remote::Metadata;
use super::settings::Settings;

const LOCK_POLL: Duration = Duration::from_millis(50);

pub struct Cache {
    pub folder: PathBuf,
    locks: PathBuf,
    uses_symlinks: bool,
}

/// What the cache knows about a file at a commit.
pub enum Cached {
    File(PathBuf),
    Absent,
    Unknown,
}

fn create_parent(path: &Path) -> io::Result<&Path> {
    let parent = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    fs::create_dir_all(parent).map(|()| parent)
}

impl Cache {
    pub fn new(settings: &Settings, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self {
            folder: settings.cache.join(&name),
            locks: settings.cache.join(".locks").join(name),
            uses_symlinks: settings.uses_symlinks,
        }
    }

    fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn has_snapshot(&self, commit: &str) -> bool {
        self.snapshot(commit).is_dir()
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    /// Where a download is written. It outlives its process, so that the next one can resume.
    pub fn partial(&self, etag: &str) -> PathBuf {
        self.blob(&format!("{etag}.incomplete"))
    }

    /// The commit that a branch or tag was last seen at.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        let text = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    pub fn look_up(&self, commit: &str, file: &str) -> Cached {
        match self.snapshot(commit).join(file) {
            path if path.is_file() => Cached::File(path),
            _ if self.folder.join(".no_exist").join(commit).join(file).is_file() => Cached::Absent,
            _ => Cached::Unknown,
        }
    }

    pub fn record_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        if is_commit(revision) || self.commit_of(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let path = self.folder.join("refs").join(revision);
        // As the umask allows, since several users may share a cache.
        let mut file = tempfile::Builder::new()
            .permissions(fs::Permissions::from_mode(0o666))
            .tempfile_in(create_parent(&path)?)?;
        file.write_all(commit.as_bytes())?;
        file.persist(path).map(drop).map_err(io::Error::from)
    }

    pub fn record_absent(&self, commit: &str, file: &str) -> io::Result<()> {
        let path = self.folder.join(".no_exist").join(commit).join(file);
        create_parent(&path).and_then(|_| File::create(&path)).map(drop)
    }

    /// Links a blob into a snapshot.
    pub fn link(&self, metadata: &Metadata, file: &str) -> io::Result<PathBuf> {
        let Metadata { commit, etag, .. } = metadata;
        let path = self.snapshot(commit).join(file);
        create_parent(&path)?;
        if path.is_symlink() && !path.exists() {
            fs::remove_file(&path)?;
        }
        let target = format!("{}blobs/{etag}", "../".repeat(1 + file.split('/').count()));
        let is_linked = self.uses_symlinks && symlink(target, &path).is_ok();
        if !is_linked && !path.is_file() {
            fs::rename(self.blob(etag), &path)?;
        }
        Ok(path)
    }

    /// The size and age of all partial downloads of a blob, ours and Python's.
    fn activity(&self, etag: &str) -> (u64, Option<SystemTime>) {
        let entries = fs::read_dir(self.folder.join("blobs")).into_iter().flatten().flatten();
        let partials =
            entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(etag));
        partials.filter_map(|entry| entry.metadata().ok()).fold((0, None), |(bytes, time), file| {
            (bytes.max(file.len()), time.max(file.modified().ok()))
        })
    }

    /// Takes the lock that `huggingface_hub` takes for a blob, and holds it while the file is open.
    /// It waits until the holder has made no progress for `timeout`, and reports the holder's bytes.
    pub fn lock(&self, etag: &str, timeout: Duration, report: impl Fn(u64)) -> io::Result<File> {
        let path = self.locks.join(format!("{etag}.lock"));
        create_parent(&path).and_then(|_| fs::create_dir_all(self.folder.join("blobs")))?;
        let mut seen = self.activity(etag);
        let mut since = Instant::now();
        loop {
            let file = File::options().append(true).create(true).open(&path)?;
            match file.try_lock() {
                // A lock on a file that its last holder has deleted excludes nobody.
                Ok(()) if file.metadata()?.nlink() == 0 && !path.exists() => {}
                // Where there are no locks, two processes write the same bytes to the same places.
                Ok(()) | Err(TryLockError::Error(_)) => return Ok(file),
                Err(TryLockError::WouldBlock) => {}
            }
            let activity = self.activity(etag);
            if activity != seen {
                seen = activity;
                since = Instant::now();
            } else if since.elapsed() > timeout {
                let why = format!(
                    "another process holds {} and has made no progress for {timeout:?}",
                    path.display()
                );
                return Err(io::Error::new(io::ErrorKind::TimedOut, why));
            }
            report(activity.0);
            std::thread::sleep(LOCK_POLL);
        }
    }
}
