//! A streamed reply for images: progress, previews, and then the finished images.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use axum::response::Response;
use axum::response::sse::Event;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use futures_util::stream;
use image::GenericImageView;
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};

use super::{EncodedImages, Encoding, ImageRequest, UNSENT_PREVIEWS, generate};
use crate::engine::{Hooks, Preview, Previews};
use crate::error::Result;
use crate::progress::Progress;
use crate::request::{RawRequest, to_image};
use crate::server::Scope;
use crate::server::body::{self, Reply};
use crate::server::routes::compat::now;

fn event(json: &Value) -> Event {
    Event::default().event(json["type"].as_str().unwrap_or("error")).data(json.to_string())
}

pub async fn streamed(
    scope: Scope,
    request: RawRequest,
    encoding: Encoding,
    body: &ImageRequest,
) -> Reply<Response> {
    let (sender, previews) = mpsc::channel(UNSENT_PREVIEWS);
    // A request that is retracted by a pause passes the same steps again.
    let next = AtomicUsize::new(0);
    let send = Box::new(move |preview: Preview| {
        if next.compare_exchange(preview.index, preview.index + 1, Relaxed, Relaxed).is_ok() {
            sender.try_send(preview).ok();
        }
    });
    // Only the latest value is kept, so nothing queues up for a slow reader.
    let (share_done, progress) = watch::channel(0.0);
    let report = move |Progress { done, total, .. }| {
        share_done.send_replace(done as f64 / total as f64);
    };
    let hooks = Hooks {
        previews: Some(Previews { count: body.partial_images.unwrap_or(0), send }),
        on_progress: (body.stream_progress == Some(true)).then(|| Box::new(report) as _),
    };
    let generating = Box::pin({
        let scope = scope.clone();
        async move {
            let encoded = generate(&scope, request, hooks, encoding).await?;
            scope.compute(0.0, move |_| Result::<_>::Ok(completed_events(encoded, encoding))).await
        }
    });

    let start = Some((previews, progress, generating, scope));
    let batches = stream::unfold(start, move |state| async move {
        let (mut previews, mut progress, mut generating, scope) = state?;
        tokio::select! {
            biased;
            Some(preview) = previews.recv() => {
                let partial = scope.compute(0.0, move |_| partial_event(&preview, encoding)).await;
                Some((partial.map(|event| vec![event]), Some((previews, progress, generating, scope))))
            }
            Ok(()) = progress.changed() => {
                let fields = json!({"type": format!("{}.progress", encoding.events), "progress": *progress.borrow()});
                Some((Ok(vec![event(&fields)]), Some((previews, progress, generating, scope))))
            }
            completed = &mut generating => Some((completed, None)),
        }
    });
    body::event_stream(batches, |failure| vec![event(&json!(failure))]).await
}

fn partial_event(preview: &Preview, encoding: Encoding) -> Result<Event> {
    let Preview { index, steps_taken, num_steps, pixels } = preview;
    let image = to_image(pixels.at(&[0]));
    let size = image.dimensions();
    let fields = json!({
        "type": format!("{}.partial_image", encoding.events), "partial_image_index": index,
        "step": steps_taken, "num_inference_steps": num_steps, "quality": "auto",
        "b64_json": BASE64_STANDARD.encode(encoding.encode(image, None)?), "created_at": now(),
    });
    Ok(event(&encoding.describe(size, fields)))
}

fn completed_events(encoded: EncodedImages, encoding: Encoding) -> Vec<Event> {
    let completed = |(file, seed)| {
        let fields = json!({
            "type": format!("{}.completed", encoding.events),
            "b64_json": BASE64_STANDARD.encode(file),
            "seed": seed, "created_at": now(), "quality": "auto", "warnings": encoded.warnings,
            "weight_version": encoded.weight_version,
        });
        event(&encoding.describe(encoded.size, fields))
    };
    encoded.files.into_iter().zip(&encoded.seeds).map(completed).collect()
}
