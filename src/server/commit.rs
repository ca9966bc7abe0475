//! What every route that commits a change has in common.

use serde::Deserialize;
use utoipa::ToSchema;

use crate::engine::Accepted;
use crate::error::{Error, invalid};

/// Trainers often send their step's number.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "a version is text or a whole number")]
pub enum Version {
    Text(String),
    Number(u64),
}

impl From<Version> for String {
    fn from(version: Version) -> Self {
        match version {
            Version::Text(text) => text,
            Version::Number(number) => number.to_string(),
        }
    }
}

pub fn accepted(abort_all_requests: bool) -> Accepted {
    if abort_all_requests { Accepted::Abort } else { Accepted::Finish }
}

pub fn pickle_refusal() -> Error {
    invalid!(
        "pickles are never read; send a tensor message (safetensors), as rollflow's Python client does"
    )
}

/// Python's own, or the zip that `torch.save` writes.
pub fn is_pickle(body: &[u8]) -> bool {
    !crate::rollout::Message::starts(body)
        && (body.starts_with(b"\x80") || body.starts_with(b"PK\x03\x04"))
}
