//! OpenAI's videos: jobs that are started, polled, fetched and deleted.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::{IntoParams, ToSchema};

use super::borrowed::{NAMES, borrowed_body, now, sized, unguessable_id};
use crate::engine::{Extras, Order, ReplyCost};
use crate::error::{Result, failed};
use crate::media::{Container, Format, JPEG_QUALITY};
use crate::memory::{JsonSize, within_limit};
use crate::progress::Progress;
use crate::rollout::request::Keep;
use crate::rollout::{Pictures, Request, Trajectory};
use crate::server::body::{PathParam, Query};
use crate::server::form::{self, ImageForm};
use crate::server::video_store::{EncodedVideo, QUEUED, VideoJob};
use crate::server::{App, Failure, Scope, Shared};

type Reply = Result<Json<Value>, Failure>;

/// The files, and OpenH264's reference frames and tables.
const MP4_COST: ReplyCost =
    ReplyCost { copies: 0.5, sample_copies: 2.0, fixed_bytes: (4 << 20) as f64 };

borrowed_body!(VideoRequest {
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
    fn request(&self, app: &App) -> Result<(Request, usize), Failure> {
        let pipeline = app.pipeline()?;
        let usual = pipeline.defaults.fps.ok_or_else(|| {
            Failure::of_field("model", "makes still pictures; use /v1/images/generations")
        })?;
        if self.n == Some(0) {
            return Err(Failure::of_field("n", "must be at least 1"));
        }
        let (mut fields, fps) = (
            sized(self.fields(app, self.n.unwrap_or(1))?, self.size.as_deref())?,
            self.fps.unwrap_or(usual),
        );
        if let Some(seconds) = &self.seconds {
            let seconds = match seconds {
                Seconds::Number(seconds) => Some(*seconds),
                Seconds::Text(text) => text.trim().parse().ok(),
            };
            let seconds = seconds
                .filter(|own| *own > 0.0)
                .ok_or_else(|| Failure::of_field("seconds", "must be a number above 0"))?;
            let wanted = (seconds * fps as f64).round() as usize;
            let [fewer, more] = pipeline.geometry.nearest_frames(wanted);
            // Past the model's longest, the count is left for the engine to refuse.
            let nearest = if wanted > more {
                wanted
            } else if wanted.abs_diff(fewer) < more - wanted {
                fewer
            } else {
                more
            };
            fields.frames.get_or_insert(nearest);
        }
        fields.keep = Some(Keep::Positions(Vec::new()));
        Ok((Request { fields, ..Request::default() }, fps))
    }
}

fn encode(trajectory: &Trajectory, fps: usize, most_bytes: usize) -> Result<EncodedVideo> {
    let pictures = Pictures::of(trajectory)?;
    let written = |write: &dyn Fn(&mut Vec<u8>) -> std::io::Result<()>| {
        let mut bytes = Vec::new();
        write(&mut bytes)
            .map(|()| Bytes::from(bytes.into_boxed_slice()))
            .map_err(|error| failed!("cannot encode the video: {error}"))
    };
    let file = |row| written(&|bytes| Container::Mp4.write(pictures.frames(row), fps, bytes));
    let video = EncodedVideo {
        files: (0..trajectory.rows()).map(file).collect::<Result<_>>()?,
        thumbnail: written(&|bytes| {
            Format::Jpeg(JPEG_QUALITY).write(&pictures.row(0), None, bytes)
        })?,
        warnings: trajectory.header.warnings.clone(),
        weight_version: trajectory.header.provenance.weight_version.clone(),
    };
    within_limit("bytes of video", video.bytes() as f64, "video_store_bytes", most_bytes as f64)
        .map(|()| video)
}

async fn make(
    scope: &Scope,
    request: Request,
    fps: usize,
    extras: Extras,
    progress: Arc<AtomicU8>,
) -> Result<EncodedVideo, Failure> {
    // It is 100 only once the file is there.
    let watcher = move |Progress { done, total, .. }: Progress| {
        progress.store((99 * done / total) as u8, Relaxed)
    };
    let extras = Extras { watcher: Some(Box::new(watcher)), reply_cost: MP4_COST, ..extras };
    let (trajectory, _) = scope.run(Order::Rollout(Cow::Owned(request), extras)).await?.rolled()?;
    let most_bytes = scope.app.options.video_store_bytes;
    scope.compute(0.0, move |_| encode(&trajectory, fps, most_bytes)).await
}

fn describe(job: &VideoJob) -> Value {
    let (mut info, percent) = (job.info.clone(), job.progress.load(Relaxed));
    let (status, percent) = match &job.finished {
        Some((_, Ok(video))) => {
            (info["warnings"], info["weight_version"]) =
                (json!(video.warnings), json!(video.weight_version));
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
    (info["status"], info["progress"]) = (json!(status), json!(percent));
    info["completed_at"] = json!(job.finished.as_ref().map(|(time, _)| time));
    info
}

/// Starts a video. A request that is wrong is refused at once.
#[utoipa::path(
    post, path = "/v1/videos",
    request_body(content((VideoRequest = "application/json"), (VideoRequest = "multipart/form-data")), description = "With a first frame as `input_reference`"),
    responses((status = 200, body = Object), (status = "default", body = Failure)),
)]
pub async fn create(
    State(app): Shared,
    scope: Scope,
    ImageForm { fields: body, files, permit }: ImageForm<VideoRequest>,
) -> Reply {
    let (request, fps) = body.request(&app)?;
    let blame = |failure: Failure| {
        failure.among(&[("fps", "fps"), ("image", "input_reference")]).among(&NAMES)
    };
    let mut request = form::attach_images(&scope, request, files).await.map_err(blame)?;
    let id = format!("video_{}", unguessable_id()?);
    request.fields.id.get_or_insert(id.clone());
    let fields = app.service()?.foresee(&request, MP4_COST).map_err(|error| blame(error.into()))?;
    let [width, height, frames] =
        [fields.width, fields.height, fields.frames].map(|own| own.unwrap_or(0));
    Container::Mp4.check(width, height, fps).map_err(|error| blame(error.into()))?;
    let info = json!({
        "id": id, "object": "video", "model": app.served_name(), "created_at": now(), "expires_at": null, "error": null,
        "prompt": body.prompt, "size": format!("{width}x{height}"), "seconds": ((1000 * frames / fps) as f64 / 1000.0).to_string(),
        "num_frames": frames, "fps": fps, "seeds": fields.seeds,
    });

    // Locked first, so that the work cannot end before the job is listed.
    let (mut all, progress) = (app.videos.lock(), Arc::new(AtomicU8::new(QUEUED)));
    if all.iter().filter(|job| job.finished.is_none()).count() >= app.options.max_queued_requests {
        return Err(Failure::new(
            StatusCode::TOO_MANY_REQUESTS,
            "the queue is full of videos; try again later",
        ));
    }
    let extras = body.extras(&app)?;
    let (own_id, own_progress) = (id.clone(), progress.clone());
    let work = tokio::spawn(async move {
        let (_permit, outcome) = (permit, make(&scope, request, fps, extras, own_progress).await);
        scope.app.videos.finish(&own_id, now(), outcome);
    });
    let info_bytes = JsonSize::of_value(&info).untyped_bytes() as usize;
    let job =
        VideoJob { id, info, info_bytes, progress, task: work.abort_handle(), finished: None };
    let reply = describe(&job);
    all.push_back(job);
    Ok(Json(reply))
}

fn gone() -> Failure {
    Failure::new(StatusCode::NOT_FOUND, "there is no such video, or newer ones have pushed it out")
}

/// A video's status and progress.
#[utoipa::path(
    get, path = "/v1/videos/{id}", params(("id" = String, Path)),
    responses((status = 200, body = Object), (status = "default", body = Failure)),
)]
pub async fn poll(State(app): Shared, PathParam(id): PathParam) -> Reply {
    app.videos.lock().iter().find(|job| job.id == id).map(describe).map(Json).ok_or_else(gone)
}

/// Forgets a video, and ends its work if it is still being made.
#[utoipa::path(
    delete, path = "/v1/videos/{id}", params(("id" = String, Path)),
    responses((status = 200, body = Object), (status = "default", body = Failure)),
)]
pub async fn delete(State(app): Shared, PathParam(id): PathParam) -> Reply {
    let mut all = app.videos.lock();
    let at = all.iter().position(|job| job.id == id).ok_or_else(gone)?;
    all.remove(at).inspect(|job| job.task.abort());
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
#[utoipa::path(get, path = "/v1/videos", params(Page), responses((status = 200, body = Object), (status = "default", body = Failure)))]
pub async fn list(State(app): Shared, Query(page): Query<Page>) -> Reply {
    let all = app.videos.lock();
    let ordered: Vec<&VideoJob> = match page.order.as_deref() {
        None | Some("desc") => all.iter().rev().collect(),
        Some("asc") => all.iter().collect(),
        Some(_) => return Err(Failure::of_field("order", "must be asc or desc")),
    };
    let first = match &page.after {
        Some(id) => {
            1 + ordered
                .iter()
                .position(|job| job.id == *id)
                .ok_or_else(|| gone().blaming("after"))?
        }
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
) -> Result<Response, Failure> {
    let all = app.videos.lock();
    let job = all.iter().find(|job| job.id == id).ok_or_else(gone)?;
    let video = job.video().ok_or_else(|| {
        Failure::new(
            StatusCode::NOT_FOUND,
            format!("the video's status is {}", describe(job)["status"]),
        )
    })?;
    let (media_type, file) = match query.variant.as_deref() {
        Some("thumbnail") => ("image/jpeg", Some(&video.thumbnail)),
        None | Some("video") => ("video/mp4", video.files.first()),
        Some(number) => {
            ("video/mp4", number.parse().ok().and_then(|number: usize| video.files.get(number)))
        }
    };
    let file = file.ok_or_else(|| {
        Failure::of_field("variant", "must be video, thumbnail or a sample's number")
    })?;
    Ok(([(header::CONTENT_TYPE, media_type)], file.clone()).into_response())
}
