//! The requests that a server has accepted, as threads other than the engine's see them. An abort
//! goes through here, so that it need not wait for the batch under way.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use sha2::{Digest, Sha256};
use tokio::sync::SetOnce;

use super::llm::{SharedOutput, TextRequest};
use super::request::EngineRequest;
use crate::error::{Error, ErrorKind, Result};
use crate::interrupt::CancelFlag;
use crate::sync::lock;

/// Far more than are called while one request is being read.
const MAX_REMEMBERED_ABORTS: usize = 4096;

pub struct Registry {
    capacity: usize,
    /// By their addresses.
    handles: Mutex<HashMap<usize, Arc<RequestHandle>>>,
    /// The latest, oldest first, for requests that were still being read or tokenized at the time.
    aborts: Mutex<VecDeque<Abort>>,
}

struct Abort {
    /// Counted from 1.
    number: u64,
    /// An id may be long, so only its hash is kept. `None` aborts all requests.
    id_hash: Option<[u8; 32]>,
    why: &'static str,
}

fn hash(id: &str) -> [u8; 32] {
    Sha256::digest(id).into()
}

#[derive(Default)]
pub struct RequestHandle {
    /// One for each prompt of a call for text, and otherwise one.
    parts: Vec<Part>,
    pub cancelled: CancelFlag,
    abort_reason: SetOnce<String>,
    is_running: AtomicBool,
}

struct Part {
    id: Option<String>,
    streamed_output: Option<Arc<SharedOutput>>,
}

/// A request's place among those that are accepted. The engine drops it with the request's work.
pub struct Registration {
    registry: Arc<Registry>,
    pub handle: Arc<RequestHandle>,
}

impl Registry {
    pub fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self { capacity, handles: Mutex::default(), aborts: Mutex::default() })
    }

    pub fn queue_is_full(&self) -> Error {
        let message =
            format!("the queue is full, with {} requests; try again later", self.capacity);
        Error::new(ErrorKind::Busy, message)
    }

    pub fn is_full(&self) -> bool {
        lock(&self.handles).len() >= self.capacity
    }

    pub fn abort_count(&self) -> u64 {
        lock(&self.aborts).back().map_or(0, |abort| abort.number)
    }

    /// The request is aborted at once if an abort after the first `aborts_before` was meant for it.
    pub fn register(
        self: &Arc<Self>,
        request: &EngineRequest,
        aborts_before: u64,
    ) -> Result<Registration> {
        let part = |prompt: &TextRequest| Part {
            id: prompt.params.fields.id.clone(),
            streamed_output: prompt.is_streamed.then(|| prompt.output.clone()),
        };
        let parts = match request {
            EngineRequest::Diffusion(params, _) => {
                vec![Part { id: params.fields.id.clone(), streamed_output: None }]
            }
            EngineRequest::Text(prompts) => prompts.iter().map(part).collect(),
        };
        let handle = Arc::new(RequestHandle { parts, ..RequestHandle::default() });
        let mut handles = lock(&self.handles);
        if handles.len() >= self.capacity {
            return Err(self.queue_is_full());
        }
        let aborts = lock(&self.aborts);
        for abort in aborts.iter().rev().take_while(|abort| abort.number > aborts_before) {
            handle.abort(|id| abort.id_hash.is_none() || id.map(hash) == abort.id_hash, abort.why);
        }
        handles.insert(Arc::as_ptr(&handle).addr(), handle.clone());
        Ok(Registration { registry: self.clone(), handle })
    }

    /// Ends the requests, or the prompts of a call, that have this id; or all. Returns whether any did.
    pub fn abort(&self, id: Option<&str>, why: &'static str) -> bool {
        let handles = lock(&self.handles);
        let abort = Abort { number: self.abort_count() + 1, id_hash: id.map(hash), why };
        let mut aborts = lock(&self.aborts);
        if aborts.len() == MAX_REMEMBERED_ABORTS {
            aborts.pop_front();
        }
        aborts.push_back(abort);
        let is_chosen = |other: Option<&str>| id.is_none() || other == id;
        handles.values().filter(|handle| handle.abort(is_chosen, why)).count() > 0
    }

    /// How many requests are running, and how many waiting. As in SGLang, each prompt of a call for
    /// text is one.
    pub fn load(&self) -> (usize, usize) {
        let has_ended =
            |part: &Part| part.streamed_output.as_ref().is_some_and(|output| output.has_ended());
        let (mut running, mut waiting) = (0, 0);
        for handle in lock(&self.handles).values().filter(|handle| !handle.cancelled.is_set()) {
            let count = if handle.is_running.load(Relaxed) { &mut running } else { &mut waiting };
            *count += handle.parts.iter().filter(|part| !has_ended(part)).count();
        }
        (running, waiting)
    }
}

impl RequestHandle {
    pub fn set_running(&self, is_running: bool) {
        self.is_running.store(is_running, Relaxed);
    }

    /// Ends the parts whose ids are chosen, and returns whether there were any.
    fn abort(&self, is_chosen: impl Fn(Option<&str>) -> bool, why: &str) -> bool {
        let chosen: Vec<_> =
            self.parts.iter().filter(|part| is_chosen(part.id.as_deref())).collect();
        chosen.iter().flat_map(|part| &part.streamed_output).for_each(|output| output.abort(why));
        if chosen.len() == self.parts.len() {
            self.abort_reason.set(why.to_owned()).ok();
            self.cancelled.set();
        }
        !chosen.is_empty()
    }

    /// Returns once the request has been aborted.
    pub async fn aborted(&self) -> Error {
        Error::new(ErrorKind::Aborted, self.abort_reason.wait().await)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        lock(&self.registry.handles).remove(&Arc::as_ptr(&self.handle).addr());
    }
}
