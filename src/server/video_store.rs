//! The jobs of `/v1/videos`, bounded in number and in bytes.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU8;
use std::sync::{Arc, Mutex, MutexGuard};

use axum::body::Bytes;
use serde_json::Value;
use tokio::task::AbortHandle;

use super::Failure;
use crate::sync::lock;

/// `max_queued_requests` bounds the unfinished jobs.
const MAX_FINISHED: usize = 1024;

/// The progress of a job that has not started.
pub const QUEUED: u8 = u8::MAX;

pub struct VideoJob {
    pub id: String,
    /// The fields of the job's JSON that never change.
    pub info: Value,
    pub info_bytes: usize,
    /// In percent.
    pub progress: Arc<AtomicU8>,
    pub task: AbortHandle,
    /// When the job finished, and its result.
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
    /// An unfinished job's memory is reserved by its request.
    fn stored_bytes(&self) -> usize {
        let video_bytes = self.video().map_or(0, EncodedVideo::bytes);
        if self.finished.is_some() { self.info_bytes + video_bytes } else { 0 }
    }

    pub fn video(&self) -> Option<&EncodedVideo> {
        self.finished.as_ref()?.1.as_ref().ok()
    }
}

pub struct VideoStore {
    /// Oldest first.
    jobs: Mutex<VecDeque<VideoJob>>,
    max_bytes: usize,
}

impl VideoStore {
    pub fn new(max_bytes: usize) -> Self {
        Self { jobs: Mutex::default(), max_bytes }
    }

    pub fn lock(&self) -> MutexGuard<'_, VecDeque<VideoJob>> {
        lock(&self.jobs)
    }

    /// Records a job's result, and evicts the oldest finished jobs until the rest fit.
    pub fn finish(&self, id: &str, now: u64, outcome: Result<EncodedVideo, Failure>) {
        let mut jobs = self.lock();
        let Some(job) = jobs.iter_mut().find(|job| job.id == id) else { return };
        job.finished = Some((now, outcome));
        while jobs.iter().filter(|job| job.finished.is_some()).count() > MAX_FINISHED
            || jobs.iter().map(VideoJob::stored_bytes).sum::<usize>() > self.max_bytes
        {
            let is_evictable = |job: &VideoJob| job.finished.is_some() && job.id != id;
            let Some(oldest) = jobs.iter().position(is_evictable) else { return };
            jobs.remove(oldest);
        }
    }
}
