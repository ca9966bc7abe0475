//! The requests that a server has accepted, as other threads than the engine's see them. An abort
//! goes through here, so that it need not wait for the batch under way.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tokio::sync::SetOnce;

use super::Order;
use super::ar::Transcript;
use crate::error::{Error, ErrorKind, Result};
use crate::interrupt::Cancelled;
use crate::sync::lock;

pub struct Registry {
    capacity: usize,
    /// By their addresses.
    handles: Mutex<HashMap<usize, Arc<Handle>>>,
}

pub struct Handle {
    /// One for each prompt of a call for text, and otherwise one.
    parts: Vec<Part>,
    pub cancelled: Cancelled,
    abort_reason: SetOnce<String>,
}

struct Part {
    id: Option<String>,
    transcript: Option<Arc<Transcript>>,
}

/// A request's place among those that are accepted. The engine drops it with the request's work.
pub struct Place {
    registry: Arc<Registry>,
    pub handle: Arc<Handle>,
}

impl Registry {
    pub fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self { capacity, handles: Mutex::default() })
    }

    pub fn queue_is_full(&self) -> Error {
        let message =
            format!("the queue is full, with {} requests; try again later", self.capacity);
        Error::new(ErrorKind::Busy, message)
    }

    pub fn is_full(&self) -> bool {
        lock(&self.handles).len() >= self.capacity
    }

    pub fn register(self: &Arc<Self>, order: &Order) -> Result<Place> {
        let whole = |id: &Option<String>| vec![Part { id: id.clone(), transcript: None }];
        let parts = match order {
            Order::Rollout(request, _) => whole(&request.fields.id),
            Order::Replay { trajectory, .. } => whole(&trajectory.header.request.id),
            Order::Write(prompts) => prompts
                .iter()
                .map(|prompt| Part {
                    id: prompt.fields.id.clone(),
                    transcript: Some(prompt.transcript.clone()),
                })
                .collect(),
        };
        let handle = Arc::new(Handle {
            parts,
            cancelled: Cancelled::default(),
            abort_reason: SetOnce::new(),
        });
        let mut handles = lock(&self.handles);
        if handles.len() >= self.capacity {
            return Err(self.queue_is_full());
        }
        handles.insert(Arc::as_ptr(&handle).addr(), handle.clone());
        Ok(Place { registry: self.clone(), handle })
    }

    /// Ends the requests, or the prompts of a call, that have this id; or all. Returns whether any did.
    pub fn abort(&self, id: Option<&str>, why: &str) -> bool {
        let is_chosen = |part: &Part| id.is_none() || part.id.as_deref() == id;
        let mut is_found = false;
        for handle in lock(&self.handles).values() {
            for part in handle.parts.iter().filter(|part| is_chosen(part)) {
                is_found = true;
                part.transcript.iter().for_each(|transcript| transcript.abort(why));
            }
            if handle.parts.iter().all(is_chosen) {
                handle.abort_reason.set(why.to_owned()).ok();
                handle.cancelled.set();
            }
        }
        is_found
    }

    /// How many requests are still wanted. As in SGLang, each prompt of a call for text is one.
    pub fn unfinished(&self) -> usize {
        let handles = lock(&self.handles);
        let wanted = handles.values().filter(|handle| !handle.cancelled.is_set());
        let parts = wanted.flat_map(|handle| &handle.parts);
        parts
            .filter(|part| {
                !part.transcript.as_ref().is_some_and(|transcript| transcript.has_ended())
            })
            .count()
    }
}

impl Handle {
    /// Returns once the request has been aborted.
    pub async fn aborted(&self) -> Error {
        Error::new(ErrorKind::Aborted, self.abort_reason.wait().await)
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        lock(&self.registry.handles).remove(&Arc::as_ptr(&self.handle).addr());
    }
}
