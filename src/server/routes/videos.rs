//! OpenAI's videos: jobs that are started, polled, fetched and deleted.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::{IntoParams, ToSchema};

use super::compat::{compat_body, now, set_size, unguessable_id, with_openai_names};
use crate::engine::{EngineRequest, Hooks};
use crate::error::{Error, Result, failed};
use crate::media::{Container, Format, JPEG_QUALITY};
use crate::memory::{JsonSize, within_limit};
use crate::progress::Progress;
use crate::request::{Keep, Params, Pixels, RawRequest, ReplyCost, Trajectory};
use crate::server::body::{PathParam, Query, Replies, Reply};
use crate::server::form::{self, ImageForm};
use crate::server::video_store::{EncodedVideo, QUEUED, VideoJob};
use crate::server::{App, Failure, Scope, Shared, check_field, defaults};

/// The files, and OpenH264's reference frames and tables.
const MP4_COST: ReplyCost = ReplyCost {
    copies: 0.5,
    sample_copies: 2.0,
    fixed_bytes: (4 << 20) as f64,
    repeats_prompt: false,
};

compat_body!(VideoRequest {
    /// `WIDTHxHEIGHT`, or `auto` for the model's own.
    size: Option<String>,
    /// It becomes the nearest number of frames that the model makes. `num_frames` wins over it.
    seconds: Option<Seconds>,
    fps: Option<usize>,
    #[serde(alias = "num_outputs_per_prompt")]
    n: Option<usize>,
});

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "a number of seconds")]
enum Seconds {
    Number(f64),
    Text(String),
}

impl VideoRequest {
    /// Also returns the frame rate.
    fn request(&self, app: &App, has_image: bool) -> Result<(RawRequest, usize), Failure> {
        let pipeline = app.pipeline()?;
        let default_fps = pipeline.defaults.fps.ok_or_else(|| {
            Failure::of_field("model", "makes still images; use /v1/images/generations")
        })?;
        check_field("n", self.n != Some(0), "must be at least 1")?;
        let mut request = self.raw_request(app, self.n.unwrap_or(1))?;
        let fields = &mut request.fields;
        set_size(fields, self.size.as_deref())?;
        defaults::fill_in(fields, has_image, &app.options, pipeline);
        let fps = self.fps.unwrap_or(default_fps);
        if let Some(seconds) = &self.seconds {
            let seconds = match seconds {
                Seconds::Number(seconds) => *seconds,
                Seconds::Text(text) => text.trim().parse().unwrap_or(0.0),
            };
            check_field("seconds", seconds > 0.0, "must be a number above 0")?;
            let wanted = (seconds * fps as f64).round() as usize;
            let [fewer, more] = pipeline.geometry.nearest_frames(wanted);
            // Past the model's longest, the count is left for the engine to refuse.
            let is_fewer = wanted <= more && wanted.abs_diff(fewer) < more - wanted;
            fields.frames.get_or_insert(if is_fewer { fewer } else { more.max(wanted) });
        }
        fields.keep = Some(Keep::Positions(Vec::new()));
        request.options.reply_cost = MP4_COST;
        Ok((request, fps))
    }
}

fn encode(trajectory: &Trajectory, fps: usize, max_bytes: usize) -> Result<EncodedVideo> {
    let images = Pixels::of(trajectory)?;
    let written = |write: &dyn Fn(&mut Vec<u8>) -> std::io::Result<()>| {
        let mut bytes = Vec::new();
        write(&mut bytes).map_err(|error| failed!("cannot encode the video: {error}"))?;
        Ok::<_, Error>(Bytes::from(bytes.into_boxed_slice()))
    };
    let file = |row| written(&|bytes| Container::Mp4.write(images.frames(row), fps, bytes));
    let video = EncodedVideo {
        files: (0..trajectory.rows()).map(file).collect::<Result<_>>()?,
        thumbnail: written(&|bytes| Format::Jpeg(JPEG_QUALITY).write(&images.row(0), None, bytes))?,
        warnings: trajectory.header.warnings.clone(),
        weight_version: trajectory.header.provenance.weight_version.clone(),
    };
    within_limit("bytes of video", video.bytes() as f64, "video_store_bytes", max_bytes as f64)
        .map(|()| video)
}

async fn generate(
    scope: &Scope,
    params: Params,
    fps: usize,
    percent: Arc<AtomicU8>,
) -> Result<EncodedVideo, Failure> {
    // It is 100 only once the file is there.
    let on_progress =
        move |Progress { done, total, .. }| percent.store((99 * done / total) as u8, Relaxed);
    let hooks = Hooks { on_progress: Some(Box::new(on_progress)), previews: None };
    let output = scope.run(EngineRequest::new(&params, hooks)).await?;
    let max_bytes = scope.app.options.video_store_bytes;
    scope.compute(0.0, move |_| encode(&params.into_trajectory(output)?, fps, max_bytes)).await
}

fn describe(job: &VideoJob) -> Value {
    let mut info = job.info.clone();
    let percent = job.progress.load(Relaxed);
    let (status, percent) = match &job.finished {
        Some((_, Ok(video))) => {
            info["warnings"] = json!(video.warnings);
            info["weight_version"] = json!(video.weight_version);
            ("completed", 100)
        }
        Some((_, Err(failure))) => {
            let cause = &json!(failure)["error"];
            info["error"] = json!({"code": cause["type"], "message": cause["message"]});
            ("failed", if percent == QUEUED { 0 } else { percent })
        }
        None if percent == QUEUED => ("queued", 0),
        None => ("in_progress", percent),
    };
    info["status"] = json!(status);
    info["progress"] = json!(percent);
    info["completed_at"] = json!(job.finished.as_ref().map(|(time, _)| time));
    info
}

/// Starts a video. A request that is wrong is refused at once.
#[utoipa::path(
    post, path = "/v1/videos",
    request_body(content((VideoRequest = "application/json"), (VideoRequest = "multipart/form-data")), description = "With a first frame as `input_reference`"),
    responses(Replies),
)]
pub async fn create(
    State(app): Shared,
    scope: Scope,
    ImageForm { fields: body, files, permit }: ImageForm<VideoRequest>,
) -> Reply {
    let (request, fps) = body.request(&app, !files.is_empty())?;
    let rename = |failure| with_openai_names(failure).renaming(&[("image", "input_reference")]);
    let mut request = form::attach_images(&scope, request, files).await.map_err(rename)?;
    let id = format!("video_{}", unguessable_id()?);
    request.fields.id.get_or_insert(id.clone());
    let params = scope.check(request).await.map_err(rename)?;
    if let Params::Diffusion(params) = &params {
        app.engine()?.check_admissible(params)?;
    }
    let fields = params.fields();
    let [width, height, frames] =
        [fields.width, fields.height, fields.frames].map(Option::unwrap_or_default);
    Container::Mp4.check(width, height, fps)?;
    let info = json!({
        "id": id, "object": "video", "model": body.model.as_deref().unwrap_or(app.served_name()), "created_at": now(), "expires_at": null, "error": null,
        "prompt": body.prompt, "size": format!("{width}x{height}"), "seconds": ((1000 * frames / fps) as f64 / 1000.0).to_string(),
        "num_frames": frames, "fps": fps, "seeds": fields.seeds,
    });

    // Locked first, so that the work cannot end before the job is listed.
    let mut jobs = app.videos.lock();
    if jobs.iter().filter(|job| job.finished.is_none()).count() >= app.options.max_queued_requests {
        return Err(Failure::busy("the queue is full of videos"));
    }
    let progress = Arc::new(AtomicU8::new(QUEUED));
    let work = tokio::spawn({
        let id = id.clone();
        let progress = progress.clone();
        async move {
            let _permit = permit;
            let video = generate(&scope, params, fps, progress).await;
            scope.app.videos.finish(&id, now(), video);
        }
    });
    let info_bytes = JsonSize::of_value(&info).untyped_bytes() as usize;
    let job =
        VideoJob { id, info, info_bytes, progress, task: work.abort_handle(), finished: None };
    let reply = describe(&job);
    jobs.push_back(job);
    Ok(Json(reply))
}

fn gone() -> Failure {
    Failure::not_found("there is no such video, or newer ones have pushed it out")
}

/// A video's status and progress.
#[utoipa::path(get, path = "/v1/videos/{id}", params(("id" = String, Path)), responses(Replies))]
pub async fn poll(State(app): Shared, PathParam(id): PathParam) -> Reply {
    app.videos.lock().iter().find(|job| job.id == id).map(describe).map(Json).ok_or_else(gone)
}

/// Forgets a video, and ends its work if it is still being made.
#[utoipa::path(delete, path = "/v1/videos/{id}", params(("id" = String, Path)), responses(Replies))]
pub async fn delete(State(app): Shared, PathParam(id): PathParam) -> Reply {
    let mut jobs = app.videos.lock();
    let index = jobs.iter().position(|job| job.id == id).ok_or_else(gone)?;
    jobs.remove(index).inspect(|job| job.task.abort());
    Ok(Json(json!({"id": id, "object": "video.deleted", "deleted": true, "status": "deleted"})))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Page {
    /// The id that the last page ended with.
    after: Option<String>,
    /// 20 by default, and at most 100.
    limit: Option<usize>,
    /// `desc`, which is newest first and the default, or `asc`.
    order: Option<String>,
}

/// The videos that are kept.
#[utoipa::path(get, path = "/v1/videos", params(Page), responses(Replies))]
pub async fn list(State(app): Shared, Query(page): Query<Page>) -> Reply {
    let jobs = app.videos.lock();
    let ordered: Vec<&VideoJob> = match page.order.as_deref() {
        None | Some("desc") => jobs.iter().rev().collect(),
        Some("asc") => jobs.iter().collect(),
        Some(_) => return Err(Failure::of_field("order", "must be asc or desc")),
    };
    let after = |id: &String| ordered.iter().position(|job| job.id == *id);
    let first = match &page.after {
        Some(id) => 1 + after(id).ok_or_else(|| gone().for_field("after"))?,
        None => 0,
    };
    let shown = &ordered[first..ordered.len().min(first + page.limit.unwrap_or(20).min(100))];
    let [first_id, last_id] = [shown.first(), shown.last()].map(|job| job.map(|job| &job.id));
    Ok(Json(json!({
        "object": "list", "data": shown.iter().map(|job| describe(job)).collect::<Value>(),
        "first_id": first_id, "last_id": last_id, "has_more": first + shown.len() < ordered.len(),
    })))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Variant {
    /// `video`, `thumbnail`, or a sample's number.
    variant: Option<String>,
}

/// The MP4 of a video that has been completed.
#[utoipa::path(
    get, path = "/v1/videos/{id}/content", params(("id" = String, Path), Variant),
    responses((status = 200, description = "The video", content_type = "video/mp4"), (status = "default", body = Failure)),
)]
pub async fn content(
    State(app): Shared,
    PathParam(id): PathParam,
    Query(query): Query<Variant>,
) -> Reply<Response> {
    let jobs = app.videos.lock();
    let job = jobs.iter().find(|job| job.id == id).ok_or_else(gone)?;
    let unfinished =
        || Failure::not_found(format!("the video's status is {}", describe(job)["status"]));
    let video = job.video().ok_or_else(unfinished)?;
    let (media_type, file) = match query.variant.as_deref() {
        Some("thumbnail") => ("image/jpeg", Some(&video.thumbnail)),
        None | Some("video") => ("video/mp4", video.files.first()),
        Some(row) => ("video/mp4", row.parse().ok().and_then(|row: usize| video.files.get(row))),
    };
    let why = "must be video, thumbnail or a sample's number";
    let file = file.ok_or_else(|| Failure::of_field("variant", why))?;
    Ok(([(header::CONTENT_TYPE, media_type)], file.clone()).into_response())
}
