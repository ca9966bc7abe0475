//! The page's files. They hold no data, so they need no key.

use std::sync::Arc;

use axum::Router;
use axum::http::header;
use axum::routing::get;

use crate::server::App;

/// Whatever a prompt or a file holds, the page runs only its own code and calls only this server.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src 'self' blob:; media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

macro_rules! files {
    ($($media_type:literal: $($name:literal)+;)+) => {
        [$($((concat!("/page/", $name), $media_type, include_str!(concat!("../../../assets/page/", $name)))),+),+]
    };
}

pub fn router() -> Router<Arc<App>> {
    let index = ("/", "text/html", include_str!("../../../assets/page/index.html"));
    let files = files! {
        "text/css": "style.css";
        "image/svg+xml": "icon.svg";
        "text/javascript": "main.js" "api.js" "poll.js" "state.js" "dom.js" "wording.js"
            "form.js" "boxes.js" "ranges.js" "adapters.js" "history.js" "calls.js"
            "generate.js" "settings.js" "jobs.js" "result.js"
            "inputs.js" "orientation.js" "mask.js" "painter.js" "chat.js" "engine.js"
            "rollouts.js" "rollout-settings.js" "paths.js" "trajectory.js" "colours.js" "plot.js";
    };
    files.into_iter().chain([index]).fold(Router::new(), |router, (path, media_type, text)| {
        let headers = [
            (header::CONTENT_TYPE, format!("{media_type}; charset=utf-8")),
            (header::CONTENT_SECURITY_POLICY, POLICY.to_owned()),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff".to_owned()),
            (header::CACHE_CONTROL, "no-cache".to_owned()),
        ];
        router.route(path, get(async move || (headers, text)))
    })
}
