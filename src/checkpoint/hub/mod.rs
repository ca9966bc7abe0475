//! Fetching a repository's files from the Hugging Face hub, into the cache of `huggingface_hub`.
//!
//! The `hf-hub` crate is not used because it neither resumes nor verifies a download.

mod cache;
mod download;
mod remote;
mod retry;
mod settings;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use crate::error::{Error, ErrorKind, Result, failed, require};
use crate::progress::{Progress, Report, Unit};
use crate::sync::lock;
use cache::{Cache, Cached};
use download::{Download, DownloadError};
use remote::{Failure, Head, Metadata, Remote};
use retry::{Backoff, FIRST_CONTACT_RETRIES, MAX_RETRIES};
use settings::Settings;

/// One connection does not fill a fast link.
const PARALLEL_DOWNLOADS: usize = 4;

pub struct Hub {
    id: String,
    revision: String,
    settings: Settings,
    cache: Cache,
    /// Made on first use, since a cached commit needs none.
    remote: OnceLock<Remote>,
    /// Set by the first file, so that a push during loading cannot mix two versions.
    commit: OnceLock<String>,
    /// Why only the cache is used, once that is so.
    offline: OnceLock<String>,
    has_found_a_file: AtomicBool,
}

fn is_plain_name(name: &str) -> bool {
    name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        && !name.is_empty()
        && !name.starts_with('.')
}

fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.chars().all(|c| matches!(c, '0'..='9' | 'a'..='f'))
}

pub fn is_repository_id(name: &str) -> bool {
    name.split_once('/').is_some_and(|(owner, name)| is_plain_name(owner) && is_plain_name(name))
}

enum Located {
    Cached(PathBuf),
    Remote(Metadata),
    Nowhere,
}

impl Hub {
    pub fn new(id: &str, revision: Option<&str>) -> Result<Self> {
        let revision = revision.unwrap_or("main");
        let is_plain = revision.split('/').all(is_plain_name);
        require!(is_plain, "`{revision}` is not a branch, tag or commit");
        let settings = Settings::from_environment()?;
        let hub = Self {
            id: id.to_owned(),
            revision: revision.to_owned(),
            cache: Cache::new(&settings, id),
            settings,
            remote: OnceLock::new(),
            commit: OnceLock::new(),
            offline: OnceLock::new(),
            has_found_a_file: false.into(),
        };
        if is_commit(revision) {
            hub.commit.get_or_init(|| revision.to_owned());
        }
        if hub.settings.is_offline {
            hub.offline.get_or_init(|| "HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set".to_owned());
        }
        Ok(hub)
    }

    pub fn commit(&self) -> Option<&str> {
        self.commit.get().map(String::as_str)
    }

    pub fn why_missing(&self) -> String {
        match (self.offline.get(), self.commit()) {
            (Some(why), _) => format!(" in the local cache, and {why}"),
            (None, Some(commit)) if self.cache.has_snapshot(commit) => String::new(),
            (None, _) => {
                ": there is no such folder, and no such repository, revision or file on the hub"
                    .to_owned()
            }
        }
    }

    /// Returns each file's path in the cache, or `None` if the repository does not have it.
    pub fn fetch(&self, files: &[String], report: Report) -> Result<Vec<Option<PathBuf>>> {
        let paths = vec![OnceLock::new(); files.len()];
        let mut wanted = Vec::new();
        for (file, path) in files.iter().zip(&paths) {
            match self.locate(file)? {
                Located::Cached(cached) => _ = path.set(cached),
                Located::Remote(metadata) => {
                    wanted.push(Pending { file, metadata, path, bytes: 0.into() })
                }
                Located::Nowhere => {}
            }
        }
        self.download_all(&wanted, report)?;
        // A cache that cannot be written to still serves what it has.
        if let Some(commit) = self.commit().filter(|commit| self.cache.has_snapshot(commit)) {
            self.cache.record_commit(&self.revision, commit).ok();
        }
        Ok(paths.into_iter().map(OnceLock::into_inner).collect())
    }

    fn locate(&self, file: &str) -> Result<Located> {
        let is_plain = file.split('/').all(|part| !["", ".", ".."].contains(&part));
        require!(is_plain, "`{file}` is not a path within a repository");
        let last_commit =
            self.commit().map(str::to_owned).or_else(|| self.cache.commit_of(&self.revision));
        let known =
            last_commit.as_ref().map_or(Cached::Unknown, |commit| self.cache.look_up(commit, file));
        // A commit never changes, so what the cache knows about one needs no request.
        let is_certain = self.commit().is_some() && !matches!(known, Cached::Unknown);
        if !is_certain && self.offline.get().is_none() {
            match self.describe(file, &known)? {
                Ok(Head::Found(metadata)) => return Ok(self.found(file, metadata)),
                Ok(Head::Missing(Some(commit))) => {
                    self.cache.record_absent(self.commit.get_or_init(|| commit), file).ok();
                    return Ok(Located::Nowhere);
                }
                Ok(Head::Missing(None)) if !matches!(known, Cached::File(_)) => {
                    return Ok(Located::Nowhere);
                }
                Ok(Head::Missing(None)) => self.go_offline(&"the hub no longer has it"),
                Err(failure) => {
                    // In the middle of a download, a file that cannot be asked for may well exist.
                    let can_fall_back = !self.has_found_a_file.load(Relaxed)
                        && !matches!(failure, Failure::NoRevision)
                        && last_commit.iter().any(|commit| self.cache.has_snapshot(commit));
                    match (&failure, &known) {
                        _ if !can_fall_back => return Err(self.explain(file, failure)),
                        // The hub is up, so it is asked again for whatever the cache lacks.
                        (Failure::Busy { .. }, Cached::File(_) | Cached::Absent) => {
                            tracing::warn!(model = self.id, "{failure}; using the cached commit");
                        }
                        _ => self.go_offline(&self.advice(&failure)),
                    }
                }
            }
        }
        last_commit.map(|commit| self.commit.get_or_init(|| commit));
        Ok(if let Cached::File(path) = known { Located::Cached(path) } else { Located::Nowhere })
    }

    fn found(&self, file: &str, metadata: Metadata) -> Located {
        self.has_found_a_file.store(true, Relaxed);
        let commit = self.commit.get_or_init(|| metadata.commit.clone());
        match self.cache.look_up(commit, file) {
            Cached::File(path) => Located::Cached(path),
            _ => Located::Remote(Metadata { commit: commit.clone(), ..metadata }),
        }
    }

    fn go_offline(&self, why: &dyn std::fmt::Display) {
        tracing::warn!(model = self.id, "using the cached copy, since {why}");
        self.offline.get_or_init(|| why.to_string());
    }

    fn remote(&self) -> Result<&Remote> {
        if let Some(remote) = self.remote.get() {
            return Ok(remote);
        }
        Remote::new(&self.settings, &self.id).map(|remote| self.remote.get_or_init(|| remote))
    }

    /// Sends the HEAD request. If the cache has an answer to fall back on, there is no retry.
    fn describe(&self, file: &str, known: &Cached) -> Result<Result<Head, Failure>> {
        let remote = self.remote()?;
        let revision = self.commit().unwrap_or(&self.revision);
        let Settings { etag_timeout, download_timeout, .. } = self.settings;
        if !matches!(known, Cached::Unknown) {
            return Ok(remote.head(revision, file, etag_timeout));
        }
        let has_answered = self.has_found_a_file.load(Relaxed);
        let mut backoff =
            Backoff::new(if has_answered { MAX_RETRIES } else { FIRST_CONTACT_RETRIES });
        let timeout = if has_answered { etag_timeout.max(download_timeout) } else { etag_timeout };
        loop {
            let answer = remote.head(revision, file, timeout);
            match answer.map_err(|failure| backoff.after(failure, file)) {
                Err(Ok(wait)) => std::thread::sleep(wait),
                Err(Err(failure)) => return Ok(Err(failure)),
                Ok(answer) => return Ok(Ok(answer)),
            }
        }
    }

    fn download_all(&self, wanted: &[Pending], report: Report) -> Result<()> {
        let Some(first) = wanted.first() else { return Ok(()) };
        let task = match wanted.len() {
            1 => first.file.to_owned(),
            count => format!("{} and {} more", first.file, count - 1),
        };
        let total = wanted.iter().filter_map(|file| file.metadata.size).sum();
        let remote = self.remote()?;
        let queue = Mutex::new(wanted.iter());
        let first_error = OnceLock::new();
        let show_progress = || {
            let done = wanted.iter().map(|file| file.bytes.load(Relaxed)).sum();
            if self.settings.shows_progress {
                report(Progress { task: &task, done, total, unit: Unit::Bytes });
            }
        };
        let download = |Pending { file, metadata, path, bytes }: &Pending| {
            let progress = |length| {
                bytes.store(length, Relaxed);
                show_progress();
                first_error.get().is_none()
            };
            let cache = &self.cache;
            match (Download { remote, cache, file, metadata, progress: &progress }).run() {
                Ok(downloaded) => {
                    bytes.store(metadata.size.unwrap_or(0), Relaxed);
                    path.set(downloaded).ok();
                }
                Err(error) => {
                    first_error.get_or_init(|| match error {
                        DownloadError::Hub(failure) => self.explain(file, failure),
                        DownloadError::Cache(error) => {
                            Error::io("download to", &cache.folder, &error)
                        }
                    });
                }
            }
        };
        let next = || lock(&queue).next().filter(|_| first_error.get().is_none());
        let work = || std::iter::from_fn(next).for_each(download);
        std::thread::scope(|scope| {
            // Each worker holds a sender, so the channel closes when the last one ends.
            let (working, ended) = mpsc::channel::<()>();
            for working in std::iter::repeat_n(working, PARALLEL_DOWNLOADS.min(wanted.len())) {
                let worker = move || (work(), drop(working));
                std::thread::Builder::new().spawn_scoped(scope, worker).ok();
            }
            // A stalled download is shown too, or it would look like a hang.
            while ended.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) {
                show_progress();
            }
            // In case no thread could be started.
            work();
        });
        first_error.into_inner().map_or(Ok(()), Err)
    }

    fn advice(&self, failure: &Failure) -> String {
        let has_token = self.settings.token.is_some();
        let token = if has_token { "check that your token may read it" } else { "set HF_TOKEN" };
        match failure {
            Failure::Refused(_) => format!(
                "{failure}: the model is gated, private or unknown. Check the name; for a gated model, \
                 accept its licence on the hub and {token}"
            ),
            _ => failure.to_string(),
        }
    }

    fn explain(&self, file: &str, failure: Failure) -> Error {
        let message = format!("cannot fetch {file} of {}: {}", self.id, self.advice(&failure));
        match failure {
            Failure::Refused(_) | Failure::NoRevision => Error::new(ErrorKind::NotFound, message),
            _ => failed!("{message}"),
        }
    }
}

/// A file that has to be downloaded.
struct Pending<'a> {
    file: &'a str,
    metadata: Metadata,
    /// Set once the file is in the cache.
    path: &'a OnceLock<PathBuf>,
    /// The bytes on disk so far.
    bytes: AtomicU64,
}
