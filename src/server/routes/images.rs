//! OpenAI's image generation and editing.

mod events;

use std::time::Instant;

use axum::body::Bytes;
use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use image::DynamicImage;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::{IntoParams, ToSchema};

use super::compat::{Seeds, compat_body, now, set_size, unguessable_id, with_openai_names};
use crate::engine::{EngineRequest, Hooks};
use crate::error::{Result, failed};
use crate::media::{Format, JPEG_QUALITY, over_white};
use crate::memory::within_limit;
use crate::request::{Keep, Pixels, RawRequest, ReplyCost, Trajectory};
use crate::server::body::{self, JsonBody, PathParam, Query, Reply};
use crate::server::form::{self, ImageForm};
use crate::server::{App, Failure, Scope, Shared, check_field, defaults};
use crate::sync::lock;

/// OpenAI allows three. This is one for each step of the longest default schedule.
pub const MAX_PARTIAL_IMAGES: usize = 50;

/// A client that falls further behind than this misses some.
const UNSENT_PREVIEWS: usize = 8;

compat_body!(ImageRequest {
    n: Option<usize>,
    /// `WIDTHxHEIGHT`, or `auto` for the model's own.
    size: Option<String>,
    response_format: Option<Delivery>,
    output_format: Option<OutputFormat>,
    /// JPEG's quality, up to 100. PNG and WebP are lossless.
    output_compression: Option<u8>,
    /// `auto`, `opaque`, or for a model with an alpha channel `transparent`.
    background: Option<String>,
    stream: Option<bool>,
    partial_images: Option<usize>,
    /// Adds events that say how much is done, and cost no VAE decode.
    stream_progress: Option<bool>,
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
    format: OutputFormat,
    quality: u8,
    keeps_alpha: bool,
    /// What the names of a stream's events start with.
    events: &'static str,
}

impl Encoding {
    fn media_type(self) -> &'static str {
        match self.format {
            OutputFormat::Png => "image/png",
            OutputFormat::Jpeg => "image/jpeg",
            OutputFormat::Webp => "image/webp",
        }
    }

    fn encode(self, image: DynamicImage, settings: Option<&str>) -> Result<Bytes> {
        let format = match self.format {
            OutputFormat::Png => Format::Png,
            OutputFormat::Jpeg => Format::Jpeg(self.quality),
            OutputFormat::Webp => Format::WebP,
        };
        let image = if self.keeps_alpha { image } else { over_white(image).into() };
        let mut bytes = Vec::new();
        let written = format.write(&image, settings, &mut bytes);
        written.map_err(|error| failed!("cannot encode an image: {error}"))?;
        Ok(bytes.into())
    }

    /// What OpenAI says of every reply and event.
    fn describe(self, (width, height): (u32, u32), mut fields: Value) -> Value {
        fields["size"] = json!(format!("{width}x{height}"));
        fields["output_format"] = json!(self.format);
        fields["background"] = json!(if self.keeps_alpha { "transparent" } else { "opaque" });
        fields
    }
}

struct EncodedImages {
    files: Vec<Bytes>,
    seeds: Vec<u64>,
    size: (u32, u32),
    warnings: Vec<String>,
    weight_version: String,
}

impl EncodedImages {
    fn of(trajectory: &Trajectory, encoding: Encoding) -> Result<Self> {
        let images = Pixels::of(trajectory)?;
        let header = &trajectory.header;
        let seeds = header.request.sample_seeds().to_vec();
        let file = |(row, &seed)| encoding.encode(images.row(row), Some(&images.settings(seed)?));
        Ok(Self {
            files: seeds.iter().enumerate().map(file).collect::<Result<_>>()?,
            seeds,
            size: images.size(),
            warnings: header.warnings.clone(),
            weight_version: header.provenance.weight_version.clone(),
        })
    }
}

impl ImageRequest {
    fn request(&self, app: &App, has_image: bool) -> Result<RawRequest, Failure> {
        check_field("n", self.n != Some(0), "must be at least 1")?;
        check_field("num_frames", self.num_frames <= Some(1), "must be 1 here; use /v1/videos")?;
        self.keeps_alpha(app)?;
        let quality = self.output_compression;
        check_field("output_compression", quality <= Some(100), "must be at most 100")?;
        let previews = self.partial_images.unwrap_or(0);
        check_field("partial_images", previews <= MAX_PARTIAL_IMAGES, "must be at most 50")?;
        check_field("partial_images", previews == 0 || self.streams(), "needs stream")?;
        let is_streamed = self.stream_progress != Some(true) || self.streams();
        check_field("stream_progress", is_streamed, "needs stream")?;
        let streams_urls = self.streams() && self.response_format == Some(Delivery::Url);
        check_field("response_format", !streams_urls, "must be b64_json in a stream")?;
        let listed = match &self.seed {
            Some(Seeds::Each(seeds)) => Some(seeds.len().max(1)),
            _ => None,
        };
        let mut request = self.raw_request(app, self.n.or(listed).unwrap_or(1))?;
        set_size(&mut request.fields, self.size.as_deref())?;
        defaults::fill_in(&mut request.fields, has_image, &app.options, app.pipeline()?);
        request.fields.frames.get_or_insert(1);
        request.fields.keep = Some(Keep::Positions(Vec::new()));
        Ok(request)
    }

    fn keeps_alpha(&self, app: &App) -> Result<bool, Failure> {
        let has_alpha = app.pipeline()?.geometry.pixel_channels == 4;
        let is_jpeg = matches!(self.output_format, Some(OutputFormat::Jpeg));
        let why = match self.background.as_deref() {
            None | Some("auto") => return Ok(has_alpha && !is_jpeg),
            Some("opaque") => return Ok(false),
            _ if !has_alpha => "must be auto or opaque: this model's images have no transparency",
            Some("transparent") if is_jpeg => "can be transparent only in png or webp",
            Some("transparent") => return Ok(true),
            Some(_) => "must be auto, opaque or transparent",
        };
        Err(Failure::of_field("background", why))
    }

    fn streams(&self) -> bool {
        self.stream == Some(true)
    }
}

async fn generate(
    scope: &Scope,
    mut request: RawRequest,
    hooks: Hooks,
    encoding: Encoding,
) -> Result<EncodedImages, Failure> {
    // The files, and their base64 with its copies on the way into the reply.
    let unsent = hooks.previews.as_ref().map_or(0, |previews| previews.count.min(UNSENT_PREVIEWS));
    let sample_copies = 4.0 + unsent as f64;
    request.options.reply_cost =
        ReplyCost { copies: 1.5, sample_copies, fixed_bytes: 0.0, repeats_prompt: true };
    let params = scope.check(request).await.map_err(with_openai_names)?;
    let output = scope.run(EngineRequest::new(&params, hooks)).await?;
    scope.compute(0.0, move |_| EncodedImages::of(&params.into_trajectory(output)?, encoding)).await
}

/// Makes images. Each comes with a seed that makes it again alone.
#[utoipa::path(
    post, path = "/v1/images/generations", request_body = ImageRequest,
    responses(
        (status = 200, description = "The images, or with `stream` their events", content((Object = "application/json"), ("text/event-stream"))),
        (status = "default", body = Failure),
    ),
)]
pub async fn generations(
    scope: Scope,
    headers: HeaderMap,
    JsonBody(body): JsonBody<ImageRequest>,
) -> Reply<Response> {
    let request = body.request(&scope.app, false)?;
    reply(scope, &headers, &body, request, "image_generation").await
}

/// Makes images from the one in `image`: by starting from it, by repainting the part in `mask`, or with
/// an editing model by seeing it and any others.
#[utoipa::path(
    post, path = "/v1/images/edits",
    request_body(content((ImageRequest = "multipart/form-data"), (ImageRequest = "application/json")), description = "With images as `image` or `image[]`, and any mask as `mask` (transparent) or `mask_image` (white)"),
    responses(
        (status = 200, description = "The images, or with `stream` their events", content((Object = "application/json"), ("text/event-stream"))),
        (status = "default", body = Failure),
    ),
)]
pub async fn edits(
    scope: Scope,
    headers: HeaderMap,
    ImageForm { fields: body, files, permit: _permit }: ImageForm<ImageRequest>,
) -> Reply<Response> {
    check_field("image", !files.is_empty(), "is required")?;
    let request = body.request(&scope.app, true)?;
    let request = form::attach_images(&scope, request, files).await.map_err(with_openai_names)?;
    reply(scope, &headers, &body, request, "image_edit").await
}

async fn reply(
    scope: Scope,
    headers: &HeaderMap,
    body: &ImageRequest,
    request: RawRequest,
    events: &'static str,
) -> Reply<Response> {
    let start = Instant::now();
    let format = body.output_format.unwrap_or(OutputFormat::Png);
    let quality = body.output_compression.unwrap_or(JPEG_QUALITY).max(1);
    let app = scope.app.clone();
    let encoding = Encoding { format, quality, keeps_alpha: body.keeps_alpha(&app)?, events };
    if body.streams() {
        return events::streamed(scope, request, encoding, body).await;
    }
    let encoded = generate(&scope, request, Hooks::default(), encoding).await?;
    let id = unguessable_id()?;
    let url = (body.response_format == Some(Delivery::Url))
        .then(|| format!("{}/v1/images/{id}/content", origin(&app, headers)));
    if url.is_some() {
        let bytes: usize = encoded.files.iter().map(Bytes::len).sum();
        let limit = app.options.image_store_bytes as f64;
        within_limit("bytes of images", bytes as f64, "image_store_bytes", limit)?;
        let mut store = lock(&app.image_store);
        store.insert(id.clone(), (encoding.media_type(), encoded.files.clone()), bytes);
    }
    let reply = move |scope: &Scope| {
        let entry = |(variant, (file, seed))| match &url {
            Some(url) => json!({"url": format!("{url}?variant={variant}"), "seed": seed}),
            None => json!({"b64_json": BASE64_STANDARD.encode(file), "seed": seed}),
        };
        let rest = json!({
            "id": id, "created": now(), "warnings": encoded.warnings,
            "weight_version": encoded.weight_version, "inference_time_s": start.elapsed().as_secs_f64(),
        });
        let frame = body::around_list("data", &encoding.describe(encoded.size, rest));
        let entries = encoded.files.into_iter().zip(encoded.seeds).enumerate().map(entry);
        body::json_list(scope, frame, entries.map(|entry| Ok(entry.to_string())))
    };
    Ok(body::streamed("application/json", scope.compute(0.0, reply).await?))
}

/// The address that the client used, which behind a proxy is not the server's.
fn origin(app: &App, headers: &HeaderMap) -> String {
    let is_secure = headers.get("x-forwarded-proto").is_some_and(|scheme| scheme == "https");
    let host = headers.get("x-forwarded-host").or(headers.get(header::HOST));
    let host = host.and_then(|host| axum::http::uri::Authority::try_from(host.as_bytes()).ok());
    let host = host.map_or(app.options.address.to_string(), |host| host.to_string());
    format!("{}://{host}", if is_secure { "https" } else { "http" })
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Variant {
    /// Which of the reply's images.
    variant: Option<usize>,
}

/// An image that a reply's `url` points to, until newer ones push it out.
#[utoipa::path(
    get, path = "/v1/images/{id}/content", params(("id" = String, Path), Variant),
    responses((status = 200, description = "The image", content_type = "image/*"), (status = "default", body = Failure)),
)]
pub async fn content(
    State(app): Shared,
    PathParam(id): PathParam,
    Query(query): Query<Variant>,
) -> Reply<Response> {
    let stored = lock(&app.image_store).get(&id);
    let found = stored.and_then(|(media_type, files)| {
        Some((media_type, files.get(query.variant.unwrap_or(0))?.clone()))
    });
    let gone = || Failure::not_found("there is no such image, or newer ones have pushed it out");
    let (media_type, file) = found.ok_or_else(gone)?;
    Ok(([(header::CONTENT_TYPE, media_type)], file).into_response())
}
