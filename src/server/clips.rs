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

pub struct Clip {
    pub id: String,
    /// What is said of it that never changes.
    pub card: Value,
    pub card_bytes: usize,
    /// In percent.
    pub progress: Arc<AtomicU8>,
    pub work: AbortHandle,
    /// When it ended, and how.
    pub ending: Option<(u64, Result<Made, Failure>)>,
}

pub struct Made {
    /// An MP4 for each sample.
    pub files: Vec<Bytes>,
    pub thumbnail: Bytes,
    pub warnings: Vec<String>,
    pub weight_version: String,
}

impl Made {
    pub fn bytes(&self) -> usize {
        self.files.iter().chain([&self.thumbnail]).map(Bytes::len).sum()
    }
}

impl Clip {
    /// Until it ends, its request holds its memory.
    fn stored_bytes(&self) -> usize {
        self.ending.as_ref().map_or(0, |_| self.card_bytes + self.made().map_or(0, Made::bytes))
    }

    pub fn made(&self) -> Option<&Made> {
        self.ending.as_ref()?.1.as_ref().ok()
    }
}

pub struct Clips {
    /// Oldest first.
    all: Mutex<VecDeque<Clip>>,
    most_bytes: usize,
}

impl Clips {
    pub fn new(most_bytes: usize) -> Self {
        Self { all: Mutex::default(), most_bytes }
    }

    pub fn lock(&self) -> MutexGuard<'_, VecDeque<Clip>> {
        lock(&self.all)
    }

    /// Records how a clip ended, and pushes out the oldest others that have until all fit.
    pub fn end(&self, id: &str, now: u64, outcome: Result<Made, Failure>) {
        let mut all = self.lock();
        let Some(clip) = all.iter_mut().find(|clip| clip.id == id) else { return };
        clip.ending = Some((now, outcome));
        while all.iter().filter(|clip| clip.ending.is_some()).count() > MOST_ENDED
            || all.iter().map(Clip::stored_bytes).sum::<usize>() > self.most_bytes
        {
            let Some(oldest) = all.iter().position(|clip| clip.ending.is_some() && clip.id != id)
            else {
                return;
            };
            all.remove(oldest);
        }
    }
}
