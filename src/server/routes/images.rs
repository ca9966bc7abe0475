//! OpenAI's image generation and editing.

use std::borrow::Cow;
use std::cell::Cell;
use std::convert::Infallible;
use std::time::Instant;

use axum::body::Bytes;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use futures_util::{StreamExt, stream};
use image::RgbImage;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use utoipa::{IntoParams, ToSchema};

use super::borrowed::{NAMES, borrowed_body, now, sized, unguessable_id};
use crate::engine::{Extras, Order, Outcome, Preview, Previews, ReplyCost};
use crate::error::{Result, failed};
use crate::media::{Format, JPEG_QUALITY};
use crate::rollout::request::Keep;
use crate::rollout::{Pictures, Request, picture};
use crate::server::body::{self, JsonBody, PathParam, Query};
use crate::server::form::{self, ImageForm};
use crate::server::{App, Failure, Scope, Shared};
use crate::sync::lock;

/// OpenAI allows three. This is one for each step of the longest default schedule.
const MOST_PARTIAL_IMAGES: usize = 50;

/// A client that falls further behind than this misses some.
const UNSENT_PREVIEWS: usize = 8;

borrowed_body!(ImageRequest {
    n: Option<usize>,
    /// `WIDTHxHEIGHT`, or `auto` for the model's own.
    size: Option<String>,
    response_format: Option<Delivery>,
    output_format: Option<OutputFormat>,
    /// JPEG's quality, up to 100. PNG and WebP are lossless.
    output_compression: Option<u8>,
    /// `auto` or `opaque`.
    background: Option<String>,
    stream: Option<bool>,
    partial_images: Option<usize>,
});

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Delivery {
    B64Json,
    Url,
}

#[derive(Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum OutputFormat {
    Png,
    #[serde(alias = "jpg")]
    Jpeg,
    Webp,
}

#[derive(Clone, Copy)]
struct Encoding {
    name: OutputFormat,
    quality: u8,
    /// What the names of a stream's events start with.
    events: &'static str,
}

impl Encoding {
    fn media_type(self) -> &'static str {
        match self.name {
            OutputFormat::Png => "image/png",
            OutputFormat::Jpeg => "image/jpeg",
            OutputFormat::Webp => "image/webp",
        }
    }

    fn encode(self, picture: &RgbImage, settings: Option<&str>) -> Result<Bytes> {
        let format = match self.name {
            OutputFormat::Png => Format::Png,
            OutputFormat::Jpeg => Format::Jpeg(self.quality),
            OutputFormat::Webp => Format::WebP,
        };
        let mut bytes = Vec::new();
        format
            .write(picture, settings, &mut bytes)
            .map_err(|error| failed!("cannot encode a picture: {error}"))?;
        Ok(bytes.into())
    }

    /// What OpenAI says of every reply and event.
    fn describe(self, (width, height): (u32, u32), mut own: Value) -> Value {
        own["size"] = json!(format!("{width}x{height}"));
        own["output_format"] = json!(self.name);
        own["background"] = json!("opaque");
        own
    }
}

struct Made {
    files: Vec<Bytes>,
    seeds: Vec<u64>,
    size: (u32, u32),
    warnings: Vec<String>,
    weight_version: String,
}

impl Made {
    fn of(outcome: Outcome, encoding: Encoding) -> Result<Self> {
        let (trajectory, _) = outcome.rolled()?;
        let (pictures, header) = (Pictures::of(&trajectory)?, &trajectory.header);
        let seeds = header.request.seeds.clone().unwrap_or_default();
        let file =
            |(row, &seed)| encoding.encode(&pictures.row(row), Some(&pictures.settings(seed)?));
        Ok(Self {
            files: seeds.iter().enumerate().map(file).collect::<Result<_>>()?,
            seeds,
            size: pictures.size(),
            warnings: header.warnings.clone(),
            weight_version: header.provenance.weight_version.clone(),
        })
    }
}

impl ImageRequest {
    fn request(&self, app: &App) -> Result<Request, Failure> {
        let refusals = [
            (self.n == Some(0), "n", "must be at least 1"),
            (self.num_frames > Some(1), "num_frames", "must be 1 here; use /v1/videos"),
            (
                !matches!(self.background.as_deref(), None | Some("auto" | "opaque")),
                "background",
                "must be auto or opaque: pictures have no transparency",
            ),
            (self.output_compression > Some(100), "output_compression", "must be at most 100"),
            (
                self.partial_images > Some(MOST_PARTIAL_IMAGES),
                "partial_images",
                "must be at most 50",
            ),
            (self.partial_images > Some(0) && !self.streams(), "partial_images", "needs stream"),
            (
                self.streams() && self.response_format == Some(Delivery::Url),
                "response_format",
                "must be b64_json in a stream",
            ),
        ];
        if let Some((_, field, why)) = refusals.iter().find(|(applies, ..)| *applies) {
            return Err(Failure::of_field(field, why));
        }
        let listed = match &self.seed {
            Some(super::borrowed::Seeds::Each(seeds)) => Some(seeds.len().max(1)),
            _ => None,
        };
        let mut fields =
            sized(self.fields(app, self.n.or(listed).unwrap_or(1))?, self.size.as_deref())?;
        fields.frames.get_or_insert(1);
        fields.keep = Some(Keep::Positions(Vec::new()));
        Ok(Request { fields, ..Request::default() })
    }

    fn streams(&self) -> bool {
        self.stream == Some(true)
    }
}

async fn make(
    scope: &Scope,
    request: Request,
    extras: Extras,
    encoding: Encoding,
) -> Result<Made, Failure> {
    // The files, and their base64 with its copies on the way into the reply.
    let unsent = extras.previews.as_ref().map_or(0, |previews| previews.count.min(UNSENT_PREVIEWS));
    let reply_cost =
        ReplyCost { copies: 1.5, sample_copies: 4.0 + unsent as f64, fixed_bytes: 0.0 };
    let extras = Extras { reply_cost, repeats_prompt: true, ..extras };
    let outcome = scope.run(Order::Rollout(Cow::Owned(request), extras)).await;
    let outcome = outcome.map_err(|failure| failure.among(&NAMES))?;
    scope.compute(0.0, move |_| Made::of(outcome, encoding)).await
}

/// Makes pictures. Each comes with a seed that makes it again alone.
#[utoipa::path(
    post, path = "/v1/images/generations", request_body = ImageRequest,
    responses(
        (status = 200, description = "The pictures, or with `stream` their events", content((Object = "application/json"), ("text/event-stream"))),
        (status = "default", body = Failure),
    ),
)]
pub async fn generations(
    scope: Scope,
    headers: HeaderMap,
    JsonBody(body): JsonBody<ImageRequest>,
) -> Result<Response, Failure> {
    let request = body.request(&scope.app)?;
    reply(scope, &headers, &body, request, "image_generation").await
}

/// Makes pictures from the one in `image`: by starting from it, or with FLUX.2 by seeing it and any others.
#[utoipa::path(
    post, path = "/v1/images/edits",
    request_body(content((ImageRequest = "multipart/form-data"), (ImageRequest = "application/json")), description = "With pictures as `image` or `image[]`"),
    responses(
        (status = 200, description = "The pictures, or with `stream` their events", content((Object = "application/json"), ("text/event-stream"))),
        (status = "default", body = Failure),
    ),
)]
pub async fn edits(
    scope: Scope,
    headers: HeaderMap,
    ImageForm { fields: body, files, permit: _permit }: ImageForm<ImageRequest>,
) -> Result<Response, Failure> {
    if files.is_empty() {
        return Err(Failure::of_field("image", "is required"));
    }
    let request = form::attach_images(&scope, body.request(&scope.app)?, files)
        .await
        .map_err(|failure| failure.among(&NAMES))?;
    reply(scope, &headers, &body, request, "image_edit").await
}

async fn reply(
    scope: Scope,
    headers: &HeaderMap,
    body: &ImageRequest,
    request: Request,
    events: &'static str,
) -> Result<Response, Failure> {
    let (name, start) = (body.output_format.unwrap_or(OutputFormat::Png), Instant::now());
    let encoding =
        Encoding { name, quality: body.output_compression.unwrap_or(JPEG_QUALITY).max(1), events };
    let app = scope.app.clone();
    let extras = body.extras(&app)?;
    if body.streams() {
        return streamed(scope, request, extras, encoding, body.partial_images.unwrap_or(0)).await;
    }
    let made = make(&scope, request, extras, encoding).await?;
    let id = unguessable_id()?;
    let url = match body.response_format {
        Some(Delivery::Url) => Some(format!("{}/v1/images/{id}/content", origin(&app, headers))),
        _ => None,
    };
    if url.is_some() {
        let bytes: usize = made.files.iter().map(Bytes::len).sum();
        let permit = app.options.image_store_bytes;
        crate::memory::within_limit(
            "bytes of pictures",
            bytes as f64,
            "image_store_bytes",
            permit as f64,
        )?;
        let mut store = lock(&app.pictures);
        store.insert(id.clone(), (encoding.media_type(), made.files.clone()), bytes);
    }
    let reply = move |scope: &Scope| {
        let entry = |(variant, (file, seed))| match &url {
            Some(url) => {
                Ok(json!({"url": format!("{url}?variant={variant}"), "seed": seed}).to_string())
            }
            None => Ok(json!({"b64_json": BASE64_STANDARD.encode(file), "seed": seed}).to_string()),
        };
        let rest = json!({
            "id": id, "created": now(), "warnings": made.warnings,
            "weight_version": made.weight_version, "inference_time_s": start.elapsed().as_secs_f64(),
        });
        let frame = body::around_list("data", &encoding.describe(made.size, rest));
        body::json_list(scope, frame, made.files.into_iter().zip(made.seeds).enumerate().map(entry))
    };
    Ok(body::streamed("application/json", scope.compute(0.0, reply).await?))
}

/// The address that the client used, which a proxy's own is not.
fn origin(app: &App, headers: &HeaderMap) -> String {
    let is_secure = headers.get("x-forwarded-proto").is_some_and(|scheme| scheme == "https");
    let host = headers
        .get("x-forwarded-host")
        .or(headers.get(header::HOST))
        .and_then(|host| axum::http::uri::Authority::try_from(host.as_bytes()).ok());
    let host = host.map_or(app.options.address.to_string(), |host| host.to_string());
    format!("{}://{host}", if is_secure { "https" } else { "http" })
}

fn event(json: &Value) -> Event {
    Event::default().event(json["type"].as_str().unwrap_or("error")).data(json.to_string())
}

/// The reply begins with the first event, so that a bad request still gets its status.
async fn streamed(
    scope: Scope,
    request: Request,
    extras: Extras,
    encoding: Encoding,
    count: usize,
) -> Result<Response, Failure> {
    let (sender, previews) = mpsc::channel(UNSENT_PREVIEWS);
    // A request that is retracted by a pause passes the same steps again.
    let next = Cell::new(0);
    let send = Box::new(move |preview: Preview| {
        if preview.number == next.get() {
            next.set(preview.number + 1);
            sender.try_send(preview).ok();
        }
    });
    let extras = Extras { previews: Some(Previews { count, send }), ..extras };
    let making = Box::pin({
        let scope = scope.clone();
        async move {
            let made = make(&scope, request, extras, encoding).await?;
            scope.compute(0.0, move |_| Result::<_>::Ok(completed_events(made, encoding))).await
        }
    });

    let start = Some((previews, making, scope));
    let mut batches = Box::pin(stream::unfold(start, move |state| async move {
        let (mut previews, mut making, scope) = state?;
        tokio::select! {
            biased;
            Some(preview) = previews.recv() => {
                let partial = scope.compute(0.0, move |_| partial_event(&preview, encoding)).await;
                Some((partial.map(|event| vec![event]), Some((previews, making, scope))))
            }
            completed = &mut making => Some((completed, None)),
        }
    }));
    let first = batches.next().await.transpose()?.unwrap_or_default();
    let later = batches.map(|batch| batch.unwrap_or_else(|failure| vec![event(&json!(failure))]));
    let events = stream::iter([first]).chain(later).flat_map(stream::iter).map(Ok::<_, Infallible>);
    Ok(Sse::new(events).keep_alive(KeepAlive::default()).into_response())
}

fn partial_event(preview: &Preview, encoding: Encoding) -> Result<Event> {
    let Preview { number, steps: (step, steps), pixels } = preview;
    let picture = picture(pixels.at(&[0]));
    let own = json!({
        "type": format!("{}.partial_image", encoding.events), "partial_image_index": number,
        "step": step, "num_inference_steps": steps, "quality": "auto",
        "b64_json": BASE64_STANDARD.encode(encoding.encode(&picture, None)?), "created_at": now(),
    });
    Ok(event(&encoding.describe(picture.dimensions(), own)))
}

fn completed_events(made: Made, encoding: Encoding) -> Vec<Event> {
    let completed = |(file, seed)| {
        let own = json!({
            "type": format!("{}.completed", encoding.events),
            "b64_json": BASE64_STANDARD.encode(file),
            "seed": seed, "created_at": now(), "quality": "auto", "warnings": made.warnings,
            "weight_version": made.weight_version,
        });
        event(&encoding.describe(made.size, own))
    };
    made.files.into_iter().zip(&made.seeds).map(completed).collect()
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Variant {
    /// Which of the reply's pictures.
    variant: Option<usize>,
}

/// A picture that a reply's `url` points to, until newer ones push it out.
#[utoipa::path(
    get, path = "/v1/images/{id}/content", params(("id" = String, Path), Variant),
    responses((status = 200, description = "The picture", content_type = "image/*"), (status = "default", body = Failure)),
)]
pub async fn content(
    State(app): Shared,
    PathParam(id): PathParam,
    Query(query): Query<Variant>,
) -> Result<Response, Failure> {
    let stored = lock(&app.pictures).get(&id);
    let found = stored.and_then(|(media_type, files)| {
        Some((media_type, files.get(query.variant.unwrap_or(0))?.clone()))
    });
    let gone = || {
        Failure::new(
            StatusCode::NOT_FOUND,
            "there is no such picture, or newer ones have pushed it out",
        )
    };
    let (media_type, file) = found.ok_or_else(gone)?;
    Ok(([(header::CONTENT_TYPE, media_type)], file).into_response())
}
