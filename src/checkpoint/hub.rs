//! Fetching files one by one from the Hugging Face hub into its shared cache.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, SyncSender};
use std::time::Duration;

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError, HFResult};

use crate::error::{Error, ErrorKind, Result, failed, require};
use crate::progress::{Progress, Report, Unit};

/// How long a download may go without a byte, unless `HF_HUB_DOWNLOAD_TIMEOUT` says otherwise.
const STALL_SECONDS: u64 = 60;

pub struct Hub {
    client: HFClientSync,
    id: String,
    revision: String,
    /// Set by the first file, so that a push during loading cannot mix two versions.
    commit: OnceLock<String>,
    /// Set by `HF_HUB_OFFLINE`, or once the hub has failed and the cache has not.
    offline: AtomicBool,
}

fn is_plain_name(name: &str) -> bool {
    name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        && !name.is_empty()
        && !name.starts_with('.')
}

pub fn is_repository_id(name: &str) -> bool {
    name.split_once('/').is_some_and(|(owner, name)| is_plain_name(owner) && is_plain_name(name))
}

enum Event {
    Bytes { done: u64, total: u64 },
    Finished(HFResult<PathBuf>),
}

struct Forward(SyncSender<Event>);

impl ProgressHandler for Forward {
    fn on_progress(&self, event: &ProgressEvent) {
        let (done, total) = match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) if !files.is_empty() => {
                (files[0].bytes_completed, files[0].total_bytes)
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress {
                bytes_completed,
                total_bytes,
                ..
            }) => (*bytes_completed, *total_bytes),
            _ => return,
        };
        // A full channel drops an update that the next one replaces.
        self.0.try_send(Event::Bytes { done, total }).ok();
    }
}

impl Hub {
    pub fn new(id: &str, revision: Option<&str>) -> Result<Self> {
        let revision = revision.unwrap_or("main");
        require!(
            revision.split('/').all(is_plain_name),
            "`{revision}` is not a branch, tag or commit"
        );
        let client =
            HFClientSync::new().map_err(|error| failed!("cannot reach the hub: {error}"))?;
        // hf-hub does not read this variable itself.
        let offline = env::var("HF_HUB_OFFLINE")
            .is_ok_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()));
        let (id, revision) = (id.to_owned(), revision.to_owned());
        Ok(Self { client, id, revision, commit: OnceLock::new(), offline: offline.into() })
    }

    pub fn commit(&self) -> Option<&str> {
        self.commit.get().map(String::as_str)
    }

    pub fn why_missing(&self) -> &'static str {
        match (self.offline.load(Ordering::Relaxed), self.commit()) {
            (true, _) => {
                " in the local cache, and the hub is out of reach or HF_HUB_OFFLINE is set"
            }
            (false, None) => {
                ": there is no such folder, and no such repository, revision or file on the hub"
            }
            (false, Some(_)) => "",
        }
    }

    /// Returns the file's place in the cache, or `None` if the repository does not have it.
    pub fn fetch(&self, file: &str, report: Report) -> Result<Option<PathBuf>> {
        let offline = self.offline.load(Ordering::Relaxed);
        let cached = match self.download(file, true, report)? {
            Ok(path) => Some(Some(path)),
            Err(HFError::EntryNotFound { .. }) => Some(None),
            Err(_) => None,
        };
        let found = match cached {
            // A commit never changes, so what the cache knows about one needs no request.
            Some(known) if self.commit().is_some() => known,
            _ if offline => cached.flatten(),
            _ => match (self.ask(file, report), cached.flatten()) {
                (Err(error), Some(path)) if error.kind() == ErrorKind::Failed => {
                    self.offline.store(true, Ordering::Relaxed);
                    Some(path)
                }
                (answer, _) => answer?,
            },
        };
        let depth = Path::new(file).components().count();
        if let Some(commit) =
            found.as_ref().and_then(|path| path.ancestors().nth(depth)?.file_name())
        {
            self.commit.get_or_init(|| commit.to_string_lossy().into_owned());
        }
        Ok(found)
    }

    fn ask(&self, file: &str, report: Report) -> Result<Option<PathBuf>> {
        match self.download(file, false, report)? {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. }) => Ok(None),
            Err(HFError::AuthRequired { .. } | HFError::Forbidden { .. }) => {
                let message = format!(
                    "the hub refused {}: it is gated, private or unknown. Check the name; for a \
                     gated model, accept its licence on the hub and set HF_TOKEN",
                    self.id
                );
                Err(Error::new(ErrorKind::NotFound, message))
            }
            Err(HFError::Request { source, .. }) => Err(failed!("cannot reach the hub: {source}")),
            Err(error) => Err(failed!("cannot fetch {file} of {}: {error}", self.id)),
        }
    }

    /// hf-hub has no time-outs, so it runs on a thread that is given up if it stalls.
    fn download(&self, file: &str, cached_only: bool, report: Report) -> Result<HFResult<PathBuf>> {
        let (owner, name) = hf_hub::split_id(&self.id);
        let repository = self.client.model(owner, name);
        let (filename, revision) =
            (file.to_owned(), self.commit().unwrap_or(&self.revision).to_owned());
        let (sender, events) = mpsc::sync_channel(16);
        std::thread::spawn(move || {
            let request = repository.download_file().filename(filename).revision(revision);
            let result =
                request.local_files_only(cached_only).progress(Forward(sender.clone())).send();
            sender.send(Event::Finished(result)).ok();
        });

        let seconds = env::var("HF_HUB_DOWNLOAD_TIMEOUT").ok().and_then(|value| value.parse().ok());
        let patience = Duration::from_secs(seconds.unwrap_or(STALL_SECONDS));
        loop {
            match events.recv_timeout(patience) {
                Ok(Event::Bytes { done, total }) => {
                    report(Progress { task: file, done, total, unit: Unit::Bytes });
                }
                Ok(Event::Finished(result)) => return Ok(result),
                Err(RecvTimeoutError::Timeout) => {
                    return Err(failed!(
                        "the hub sent nothing of {}/{file} for {patience:?}",
                        self.id
                    ));
                }
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(failed!("the download of {}/{file} broke off", self.id));
                }
            }
        }
    }
}
