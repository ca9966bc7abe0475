//! Reading requests within the limits, and streaming replies out.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;
use utoipa::openapi::{self, Content, Object, Ref, RefOr, ResponseBuilder, Schema};
use utoipa::{IntoResponses, ToSchema};

use super::pace::Pace;
use super::{App, Failure, Scope};
use crate::error::{Result, invalid};
use crate::files;
use crate::memory::{self, JsonSize};
use crate::request::Message;
use crate::request::json::{parse_directly, typed};

/// The bytes that one permit of `App::body_room` stands for.
pub const BYTES_PER_PERMIT: usize = 1 << 10;

/// This much of each body needs no permit, so that a full server can still be told to abort.
const FREE_BYTES: usize = 4 << 10;

/// Parsed, JSON takes many times its own size.
const MAX_JSON_BYTES: usize = 16 << 20;

const MAX_IMAGE_BYTES: usize = 256 << 20;

/// A smaller body is read without checking the system's free memory.
const LARGE_BYTES: usize = 64 << 20;

/// Small entries of a reply are sent together, in pieces of at least this size.
const PIECE_BYTES: usize = 64 << 10;

/// A whole body, with the permits that count it against `max_body_bytes`.
pub struct Upload {
    pub bytes: Vec<u8>,
    pub permit: Option<OwnedSemaphorePermit>,
}

impl Upload {
    /// Parses JSON or a tensor message on a worker thread. The scope holds the parsed JSON from then on,
    /// and tensors in the body's place.
    pub async fn parse<T: Send + 'static>(
        self,
        scope: &Scope,
        parse: impl FnOnce(&[u8]) -> Result<T> + Send + 'static,
    ) -> Result<T, Failure> {
        // A control call must not depend on a worker thread being free.
        if self.bytes.len() <= FREE_BYTES {
            return Ok(reserve_json(scope, &self.bytes).and_then(|()| parse(&self.bytes))?);
        }
        let scratch_bytes = self.bytes.len() as f64;
        let work = move |scope: &Scope| {
            // Moves the permit in with the bytes.
            let upload = self;
            reserve_json(scope, &upload.bytes).and_then(|()| parse(&upload.bytes))
        };
        scope.compute(scratch_bytes, work).await
    }
}

/// Call this before parsing the JSON of any body.
pub fn reserve_json(scope: &Scope, body: &[u8]) -> Result<()> {
    scope.reserve(JsonSize::of_text(Message::json_text(body)).untyped_bytes())
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BodyKind {
    Json,
    JsonOrTensors,
    Images,
}

pub fn content_length(headers: &HeaderMap) -> Option<u64> {
    headers.get(header::CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}

pub async fn read(request: Request, kind: BodyKind) -> Result<Upload, Failure> {
    let scope = Scope::of(request.extensions())?;
    let app = &scope.app;
    let too_large = |what: &str, limit: usize| {
        let message = format!("the body is larger than {what}, {limit} bytes");
        Failure::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    };
    let check = |length: usize, is_json: bool| match app.options.max_body_bytes {
        limit if length > limit => Err(too_large("this server's max_body_bytes", limit)),
        _ if kind == BodyKind::Images && length > MAX_IMAGE_BYTES => {
            Err(too_large("the limit for images", MAX_IMAGE_BYTES))
        }
        _ if kind != BodyKind::Images && is_json && length > MAX_JSON_BYTES => {
            Err(too_large("the limit for JSON", MAX_JSON_BYTES))
        }
        _ => Ok(()),
    };
    let declared = content_length(request.headers()).unwrap_or(0) as usize;
    check(declared, kind == BodyKind::Json)?;
    app.memory.check(declared as f64)?;
    if declared > LARGE_BYTES {
        memory::require(2.0 * declared as f64, "the body", "send fewer rows at a time")?;
    }

    let mut chunks = request.into_body().into_data_stream();
    let mut upload = Upload { bytes: Vec::new(), permit: None };
    let mut pace = Pace::new(Duration::from_secs_f64(app.options.client_timeout));
    let stalled =
        |_| Failure::new(StatusCode::REQUEST_TIMEOUT, "the body stopped arriving, or is too slow");
    let mut waiting_since = Instant::now();
    while let Some(chunk) =
        tokio::time::timeout(pace.allowance(), chunks.next()).await.map_err(stalled)?
    {
        let chunk = chunk.map_err(|error| invalid!("the body broke off: {error}"))?;
        pace.moved(chunk.len(), waiting_since.elapsed());
        let before = upload.bytes.len();
        let after = before + chunk.len();
        let is_text = before > 8 && !Message::starts(&upload.bytes);
        check(after.max(declared), kind == BodyKind::Json || is_text)?;
        let permits = |length: usize| length.saturating_sub(FREE_BYTES).div_ceil(BYTES_PER_PERMIT);
        let needed = (permits(after) - permits(before)) as u32;
        let extra = app.body_room.clone().try_acquire_many_owned(needed);
        let extra =
            extra.map_err(|_| Failure::busy("other requests' bodies fill max_body_bytes"))?;
        match &mut upload.permit {
            Some(permit) => permit.merge(extra),
            None => upload.permit = Some(extra),
        }
        // Without a declared length, the body is copied as it grows.
        scope.reserve(chunk.len() as f64 * if declared == 0 { 2.0 } else { 1.0 })?;
        // Growing the buffer would copy the body again. Pages that are never filled cost nothing.
        upload.bytes.try_reserve_exact(declared.saturating_sub(before)).ok();
        upload.bytes.extend_from_slice(&chunk);
        waiting_since = Instant::now();
    }
    Ok(upload)
}

impl FromRequest<Arc<App>> for Upload {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &Arc<App>) -> Result<Self, Failure> {
        read(request, BodyKind::JsonOrTensors).await
    }
}

/// A JSON object, whatever the content type says. An empty body is an empty object.
pub struct JsonBody<T>(pub T);

impl<T: DeserializeOwned + Send + 'static> FromRequest<Arc<App>> for JsonBody<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &Arc<App>) -> Result<Self, Failure> {
        let scope = Scope::of(request.extensions())?;
        read(request, BodyKind::Json).await?.parse(&scope, fields).await.map(Self)
    }
}

pub fn fields<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    let text = files::decode_text(body)
        .map_err(|_| invalid!("the body must be JSON, and not compressed"))?;
    if let Some(fields) = parse_directly(&text) {
        return Ok(fields);
    }
    let json = files::parse_json(if text.trim().is_empty() { "{}" } else { &text })?;
    if json.is_object() { typed(json) } else { Err(invalid!("the body must be a JSON object")) }
}

/// The query string, refused in our own shape of error.
pub struct Query<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Failure> {
        let query = axum::extract::Query::try_from_uri(&parts.uri);
        query.map(|query| Self(query.0)).map_err(|error| invalid!("{}", error.body_text()).into())
    }
}

/// The one parameter in a route's path, refused in the same way.
pub struct PathParam(pub String);

impl<S: Send + Sync> FromRequestParts<S> for PathParam {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Failure> {
        let path = axum::extract::Path::from_request_parts(parts, state).await;
        path.map(|path| Self(path.0)).map_err(|error| invalid!("{}", error.body_text()).into())
    }
}

/// What a route returns.
pub type Reply<T = axum::Json<Value>> = Result<T, Failure>;

/// The OpenAPI description of a [`Reply`].
pub struct Replies;

impl IntoResponses for Replies {
    fn responses() -> BTreeMap<String, RefOr<openapi::Response>> {
        let json = |schema: RefOr<Schema>| {
            ResponseBuilder::new().content("application/json", Content::new(Some(schema))).into()
        };
        let failure = json(Ref::from_schema_name(Failure::name()).into());
        [("200".into(), json(Object::new().into())), ("default".into(), failure)].into()
    }
}

/// JSON that has a list of `entries` between two texts, in pieces.
pub fn json_list(
    scope: &Scope,
    [before, after]: [String; 2],
    entries: impl Iterator<Item = Result<String>>,
) -> Result<Vec<Vec<u8>>> {
    let mut length = 0;
    let mut pieces = Vec::new();
    let mut piece = before.into_bytes();
    for (index, entry) in entries.enumerate() {
        piece.extend((index > 0).then_some(b','));
        let entry = entry?;
        length += entry.len();
        scope.cover_reply(length)?;
        piece.extend_from_slice(entry.as_bytes());
        if piece.len() >= PIECE_BYTES {
            piece.shrink_to_fit();
            pieces.push(std::mem::take(&mut piece));
        }
    }
    piece.extend_from_slice(after.as_bytes());
    pieces.push(piece);
    Ok(pieces)
}

/// The texts around the entries of `list`, in an object that has `rest` beside it.
pub fn around_list(list: &str, rest: &Value) -> [String; 2] {
    let rest = rest.to_string();
    [format!("{},\"{list}\":[", &rest[..rest.len() - 1]), "]}".to_owned()]
}

/// Server-sent events. The reply begins with the first batch, so that a bad request still gets its
/// status. A later failure is sent as the events that `on_failure` makes of it.
pub async fn event_stream(
    batches: impl Stream<Item = Result<Vec<Event>, Failure>> + Send + 'static,
    on_failure: fn(Failure) -> Vec<Event>,
) -> Result<Response, Failure> {
    let mut batches = Box::pin(batches);
    let first = batches.next().await.transpose()?.unwrap_or_default();
    let later = batches.map(move |batch| batch.unwrap_or_else(on_failure));
    let events = stream::iter([first]).chain(later).flat_map(stream::iter).map(Ok::<_, Infallible>);
    Ok(Sse::new(events).keep_alive(KeepAlive::default()).into_response())
}

/// A reply that is never joined in memory. Each piece is freed once it has been sent.
pub fn streamed(media_type: &'static str, pieces: Vec<Vec<u8>>) -> Response {
    let length: usize = pieces.iter().map(Vec::len).sum();
    let body = Body::from_stream(stream::iter(pieces).map(Ok::<_, Infallible>));
    let headers = [
        (header::CONTENT_TYPE, media_type.to_owned()),
        (header::CONTENT_LENGTH, length.to_string()),
    ];
    (headers, body).into_response()
}
