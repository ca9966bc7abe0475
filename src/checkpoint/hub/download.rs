//! Downloading one file into the cache: resumed where it broke off, and verified before use.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use reqwest::StatusCode;
use reqwest::header::CONTENT_RANGE;
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::cache::{Cache, Cached};
use super::remote::{Failure, Metadata, Remote, header};
use super::retry::{Backoff, MAX_RETRIES};

const BUFFER_BYTES: usize = 1 << 20;

/// Another process's download is waited for until it has stalled for this many download timeouts.
const LOCK_TIMEOUTS: u32 = 10;

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub enum DownloadError {
    Hub(#[from] Failure),
    Cache(#[from] io::Error),
}

pub struct Download<'a> {
    pub remote: &'a Remote,
    pub cache: &'a Cache,
    pub file: &'a str,
    pub metadata: &'a Metadata,
    /// Called with the bytes on disk so far. It returns false to cancel the download.
    pub progress: &'a (dyn Fn(u64) -> bool + Sync),
}

impl Download<'_> {
    /// Returns the file's path in its snapshot.
    pub fn run(&self) -> Result<PathBuf, DownloadError> {
        let Metadata { commit, etag, size } = self.metadata;
        let timeout = self.remote.settings.download_timeout * LOCK_TIMEOUTS;
        let _lock = self.cache.lock(etag, timeout, |bytes| _ = (self.progress)(bytes))?;
        if let Cached::File(path) = self.cache.look_up(commit, self.file) {
            return Ok(path);
        }
        let blob = fs::metadata(self.cache.blob(etag));
        if !blob.is_ok_and(|blob| size.is_none_or(|size| size == blob.len())) {
            self.fetch_blob()?;
        }
        Ok(self.cache.link(self.metadata, self.file)?)
    }

    fn fetch_blob(&self) -> Result<(), DownloadError> {
        let etag = &self.metadata.etag;
        let path = self.cache.partial(etag);
        let partial =
            File::options().read(true).write(true).create(true).truncate(false).open(&path)?;
        let is_resumed = partial.metadata()?.len() > 0;
        let mut is_right = self.fill(&partial).and_then(|()| Ok(self.verify(&partial)?));
        // The fault may lie in what an earlier run left.
        if is_resumed && matches!(is_right, Ok(false)) {
            partial.set_len(0)?;
            is_right = self.fill(&partial).and_then(|()| Ok(self.verify(&partial)?));
        }
        if matches!(is_right, Ok(false)) || partial.metadata()?.len() == 0 && is_right.is_err() {
            fs::remove_file(&path)?;
        }
        if !is_right? {
            let why = format!("what the hub sent does not have the checksum {etag}");
            return Err(Failure::Fatal(why).into());
        }
        partial.sync_all()?;
        Ok(fs::rename(path, self.cache.blob(etag))?)
    }

    fn fill(&self, partial: &File) -> Result<(), DownloadError> {
        let mut length = partial.metadata()?.len();
        if self.metadata.size.is_none_or(|size| length > size) {
            length = 0;
            partial.set_len(0)?;
        }
        let mut backoff = Backoff::new(MAX_RETRIES);
        let mut furthest = length;
        while Some(length) != self.metadata.size {
            let failure = match self.receive(partial, &mut length) {
                Err(DownloadError::Hub(failure)) => failure,
                ended => return ended,
            };
            // A server that ignores ranges sends the same bytes again, which is no progress.
            if length > furthest {
                backoff = Backoff::new(MAX_RETRIES);
                furthest = length;
            }
            let resume_at = Instant::now() + backoff.after(failure, self.file)?;
            while let Some(left) = resume_at.checked_duration_since(Instant::now()) {
                self.report_progress(length)?;
                touch(partial);
                std::thread::sleep(left.min(Duration::from_secs(1)));
            }
        }
        Ok(())
    }

    fn report_progress(&self, length: u64) -> Result<(), Failure> {
        match (self.progress)(length) {
            true => Ok(()),
            false => Err(Failure::Fatal("another file of the model failed".to_owned())),
        }
    }

    /// Adds one response's bytes to the `length` that the file has.
    fn receive(&self, partial: &File, length: &mut u64) -> Result<(), DownloadError> {
        let Metadata { commit, size, .. } = self.metadata;
        let mut response = self.remote.read(commit, self.file, *length)?;
        let is_rest = response.status() == StatusCode::PARTIAL_CONTENT;
        let start = if is_rest { *length } else { 0 };
        let range = header(&response, CONTENT_RANGE);
        if is_rest && !range.is_some_and(|range| range.starts_with(&format!("bytes {start}-"))) {
            let why = "the hub sent another part than the one asked for";
            return Err(Failure::Fatal(why.to_owned()).into());
        }
        let wrong_size = |sent: u64, size: u64| {
            Failure::Fatal(format!("the hub sent {sent} bytes for a file of {size}"))
        };
        // An error page under status 200 is caught here, before it replaces what we have.
        if let (false, Some(sent), &Some(size)) = (is_rest, response.content_length(), size)
            && sent != size
        {
            return Err(wrong_size(sent, size).into());
        }
        *length = start;
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            self.report_progress(*length)?;
            let count = response.read(&mut buffer).map_err(|error| {
                let cause = error.get_ref().map_or(&error as &dyn std::error::Error, |inner| inner);
                Failure::of_connection(cause, self.remote.settings.download_timeout)
            })?;
            let end = *length + count as u64;
            match *size {
                Some(size) if end > size => return Err(wrong_size(end, size).into()),
                Some(size) if count == 0 && end < size => {
                    let why = format!("the hub sent only {end} of {size} bytes");
                    return Err(Failure::Connection(why).into());
                }
                _ if count == 0 => return Ok(()),
                _ => partial.write_all_at(&buffer[..count], *length)?,
            }
            *length = end;
        }
    }

    /// The ETag is a large file's SHA-256, and a small one's SHA-1 as a git object. Some mirrors give
    /// the plain SHA-1. Any other ETag is no checksum, and only the size has been checked.
    fn verify(&self, partial: &File) -> io::Result<bool> {
        let etag = self.metadata.etag.to_lowercase();
        let length = partial.metadata()?.len();
        Ok(match etag.len() {
            _ if !etag.chars().all(|digit| digit.is_ascii_hexdigit()) => true,
            64 => checksum(Sha256::new(), partial)? == etag,
            40 => {
                checksum(Sha1::new_with_prefix(format!("blob {length}\0")), partial)? == etag
                    || checksum(Sha1::new(), partial)? == etag
            }
            _ => true,
        })
    }
}

/// Hashes what is on disk, whichever process wrote it.
fn checksum(mut hasher: impl Digest, partial: &File) -> io::Result<String> {
    let mut buffer = vec![0; BUFFER_BYTES];
    let mut offset = 0;
    loop {
        let count = partial.read_at(&mut buffer, offset)?;
        if count == 0 {
            return Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect());
        }
        hasher.update(&buffer[..count]);
        if offset % (1 << 28) == 0 {
            touch(partial);
        }
        offset += count as u64;
    }
}

/// Tells processes that wait for the lock that its holder is at work, though no bytes arrive.
fn touch(partial: &File) {
    partial.set_modified(SystemTime::now()).ok();
}
