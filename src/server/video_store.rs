//! The videos that have been asked for, within a bound on their number and their bytes.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU8;
use std::sync::{Arc, Mutex, MutexGuard};

use axum::body::Bytes;
use serde_json::Value;
use tokio::task::AbortHandle;

use super::Failure;
use crate::sync::lock;

/// Of those that have ended. The queue bounds the others.
const MOST_ENDED: usize = 1024;

/// The progress of one that has not started.
pub const QUEUED: u8 = u8::MAX;

pub struct VideoJob {
    pub id: String,
    /// What is said of it that never changes.
    pub info: Value,
    pub info_bytes: usize,
    /// In percent.
    pub progress: Arc<AtomicU8>,
    pub task: AbortHandle,
    /// When it ended, and how.
    pub finished: Option<(u64, Result<EncodedVideo, Failure>)>,
}

pub struct EncodedVideo {
    /// An MP4 for each sample.
    pub files: Vec<Bytes>,
    pub thumbnail: Bytes,
    pub warnings: Vec<String>,
    pub weight_version: String,
}

impl EncodedVideo {
    pub fn bytes(&self) -> usize {
        self.files.iter().chain([&self.thumbnail]).map(Bytes::len).sum()
    }
}

impl VideoJob {
    /// Until it ends, its request holds its memory.
    fn stored_bytes(&self) -> usize {
        self.finished
            .as_ref()
            .map_or(0, |_| self.info_bytes + self.video().map_or(0, EncodedVideo::bytes))
    }

    pub fn video(&self) -> Option<&EncodedVideo> {
        self.finished.as_ref()?.1.as_ref().ok()
    }
}

pub struct VideoStore {
    /// Oldest first.
    all: Mutex<VecDeque<VideoJob>>,
    most_bytes: usize,
}

impl VideoStore {
    pub fn new(most_bytes: usize) -> Self {
        Self { all: Mutex::default(), most_bytes }
    }

    pub fn lock(&self) -> MutexGuard<'_, VecDeque<VideoJob>> {
        lock(&self.all)
    }

    /// Records how a job ended, and pushes out the oldest others that have until all fit.
    pub fn finish(&self, id: &str, now: u64, outcome: Result<EncodedVideo, Failure>) {
        let mut all = self.lock();
        let Some(job) = all.iter_mut().find(|job| job.id == id) else { return };
        job.finished = Some((now, outcome));
        while all.iter().filter(|job| job.finished.is_some()).count() > MOST_ENDED
            || all.iter().map(VideoJob::stored_bytes).sum::<usize>() > self.most_bytes
        {
            let Some(oldest) = all.iter().position(|job| job.finished.is_some() && job.id != id)
            else {
                return;
            };
            all.remove(oldest);
        }
    }
}
