//! What one HTTP request holds in the memory pool.
//!
//! A route has no other way to a body, a worker thread or the engine than through its scope, and its
//! reply is charged on the way out. So a new route is accounted for without asking to be.

use std::sync::Arc;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{Extensions, Method, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::TryStreamExt;
use tokio::time::timeout;

use super::{App, Failure, Shared, body};
use crate::engine::{AsyncEngine, EngineRequest, RequestMemory};
use crate::error::{Error, ErrorKind, Result, failed};
use crate::memory::{self, Purpose};
use crate::request::{self, Params, RawRequest, RequestOutput, TextBytes};
use crate::runner::WeightUpdater;

/// Work that needs more than this takes turns, so that its peaks do not add up.
const HEAVY_BYTES: f64 = (8 << 20) as f64;

/// Work for a request that holds more than this waits for one of a few threads, so that the others
/// stay free for small requests.
const LARGE_BYTES: f64 = (256 << 10) as f64;

/// A reply up to this size fits in its connection's own buffer.
const BUFFERED_BYTES: u64 = 16 << 10;

/// Clones share one scope, whose memory is released with the last of them.
#[derive(Clone)]
pub struct Scope {
    pub app: Arc<App>,
    memory: RequestMemory,
    /// How many aborts had been called when the request arrived. Later ones reach it wherever it is.
    aborts_before: u64,
}

impl Scope {
    pub fn of(extensions: &Extensions) -> Result<Self> {
        extensions.get().cloned().ok_or_else(|| failed!("a route is outside the memory pool"))
    }

    /// For one of several engine requests that a route makes, whose memory is released with it.
    pub fn part(&self) -> Self {
        Self { memory: RequestMemory::new(&self.app.memory), ..self.clone() }
    }

    /// Counts a part of a streamed reply until it has been sent.
    pub fn charged(&self, pieces: Vec<Vec<u8>>) -> Vec<Bytes> {
        let reply = self.app.memory.reservation();
        reply.record(Purpose::Reply, pieces.iter().map(Vec::len).sum::<usize>() as f64);
        let hold = |piece: Vec<u8>| {
            Bytes::from_owner(Piece { bytes: piece.into(), _memory: reply.clone() })
        };
        pieces.into_iter().map(hold).collect()
    }

    /// For input that is about to be allocated, and that lasts as long as the request.
    pub fn reserve(&self, bytes: f64) -> Result<()> {
        self.memory.input.grow(bytes)
    }

    pub fn reserved(&self) -> f64 {
        self.memory.input.bytes()
    }

    /// For the text of a reply, once that is known to be this long.
    pub fn cover_reply(&self, bytes: usize) -> Result<()> {
        self.memory.cover_reply(bytes as f64)
    }

    /// For input that has been dropped.
    pub fn release(&self, bytes: f64) {
        self.memory.input.record(Purpose::Input, (self.reserved() - bytes).max(0.0));
    }

    /// Runs parsing or encoding off the threads that answer requests. It may take `scratch_bytes`
    /// while it lasts. Once it has started, it keeps its memory and its turn even if the client leaves.
    pub async fn compute<T: Send + 'static, E: Into<Failure> + Send + 'static>(
        &self,
        scratch_bytes: f64,
        work: impl FnOnce(&Self) -> Result<T, E> + Send + 'static,
    ) -> Result<T, Failure> {
        self.app.memory.check(scratch_bytes)?;
        let is_heavy = scratch_bytes > HEAVY_BYTES;
        let lane = if is_heavy { &self.app.heavy_work } else { &self.app.large_work };
        let mut permit = None;
        if scratch_bytes + self.memory.bytes() > LARGE_BYTES {
            let turn = timeout(self.app.request_timeout(), lane.clone().acquire_owned()).await;
            let busy = |_| Error::new(ErrorKind::Busy, "other requests are being read");
            permit = Some(turn.map_err(busy)?);
        }
        let scratch = self.app.memory.reservation();
        scratch.resize(Purpose::Scratch, scratch_bytes)?;
        let scope = self.clone();
        let job = move || {
            let outcome = work(&scope);
            // The next job may run on another thread, whose allocator cannot reuse what this one keeps.
            if scope.app.memory.should_trim_after(scratch_bytes + scope.memory.bytes()) || is_heavy
            {
                memory::trim_allocators();
            }
            drop((scratch, permit));
            outcome
        };
        let outcome = tokio::task::spawn_blocking(job).await;
        outcome.map_err(|_| failed!("a fault in rollflow: a panic"))?.map_err(Into::into)
    }

    /// Reads an update beside the engine. What it stages is weights, which the budget is not for.
    pub async fn stage<T: Send + 'static>(
        &self,
        read: impl FnOnce(&WeightUpdater) -> Result<T> + Send + 'static,
    ) -> Result<T, Failure> {
        let turn = timeout(self.app.update_timeout(), self.app.updating.clone().lock_owned()).await;
        let turn = turn.map_err(|_| Error::new(ErrorKind::Busy, "other updates are being read"))?;
        let updater = self.app.engine()?.updater.clone();
        self.compute(0.0, move |_| {
            let _turn = turn;
            read(&updater)
        })
        .await
    }

    /// Checks a request on a worker thread, so that the engine's thread never tokenizes or reads tensors.
    pub async fn check(&self, request: RawRequest) -> Result<Params, Failure> {
        let engine = self.app.engine()?;
        let model = engine.model.clone();
        let limits = engine.limits;
        let Ok(language) = engine.model.language() else {
            return self.compute(0.0, move |_| request::check(&model, limits, request)).await;
        };
        let measure = |_: &Self| Result::<_>::Ok((TextBytes::of_request(&request.fields), request));
        let (text, request) = self.compute(0.0, measure).await?;
        self.compute(text.prompt_scratch_bytes(language), move |scope| -> Result<_> {
            let params = request::check(&model, limits, request)?;
            // The body is gone, and lists of ids take far less than was reserved for parsing them.
            scope.release(scope.reserved() - params.fields().heap_bytes());
            if let Params::Sampling(params) = &params {
                scope.reserve(
                    params.grammar.as_ref().map_or(0, |grammar| grammar.heap_bytes()) as f64
                )?;
            }
            Ok(params)
        })
        .await
    }

    /// The engine reserves what the request and its reply need, and the scope holds that until it ends.
    pub async fn run(&self, request: EngineRequest) -> Result<RequestOutput, Failure> {
        self.app.memory.check_replies()?;
        let limit = self.app.request_timeout();
        let outcome = self.app.engine()?.generate(request, self.memory.clone(), self.aborts_before);
        let expired = |_| {
            let message =
                format!("the request was aborted after request_timeout, {} s", limit.as_secs_f64());
            Error::new(ErrorKind::Aborted, message)
        };
        Ok(timeout(limit, outcome).await.map_err(expired)??)
    }
}

impl<S: Sync> FromRequestParts<S> for Scope {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Failure> {
        Ok(Self::of(&parts.extensions)?)
    }
}

/// Gives each request its scope, and holds its reply's memory until the last byte has been sent.
pub async fn account_for(State(app): Shared, mut request: Request, next: Next) -> Response {
    let aborts_before = app.engine.get().map_or(0, AsyncEngine::abort_count);
    let scope = Scope { memory: RequestMemory::new(&app.memory), aborts_before, app: app.clone() };
    let is_download = request.method() == Method::GET;
    request.extensions_mut().insert(scope.clone());
    let mut response = next.run(request).await;
    let declared = body::content_length(response.headers());
    let Some(length) = declared.or(response.body().size_hint().exact()) else {
        // A stream's request is still at work.
        return holding(response, scope);
    };
    if length <= BUFFERED_BYTES {
        return response;
    }
    let reply = app.memory.reservation();
    // Refusing a download loses nothing. Any other reply's work is done, and was admitted with it.
    if is_download
        && !reply.would_be_small(length as f64)
        && let Err(error) = app.memory.check_replies()
    {
        return Failure::from(error).into_response();
    }
    reply.record(Purpose::Reply, length as f64);
    response.headers_mut().insert(header::CONTENT_LENGTH, length.into());
    holding(response, reply)
}

/// The connection drops a body while its last pieces are still unsent, so each piece holds the memory.
struct Piece<M> {
    bytes: Bytes,
    _memory: M,
}

impl<M> AsRef<[u8]> for Piece<M> {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

fn holding(response: Response, memory: impl Clone + Send + 'static) -> Response {
    let hold = move |bytes| Bytes::from_owner(Piece { bytes, _memory: memory.clone() });
    response.map(|body| Body::from_stream(body.into_data_stream().map_ok(hold)))
}
