//! Requests and results, their alignment rules and their file format.

mod array;
mod gather;
pub(crate) mod json;
mod message;
mod pictures;
mod replay;
pub(crate) mod request;
pub(crate) mod tokens;
mod trajectory;

pub use array::{Array, ElementType};
pub(crate) use array::{Arrays, Slice, values};
pub(crate) use message::Message;
pub(crate) use pictures::{Pictures, picture};
pub use replay::{Drift, Replay};
pub use request::Request;
pub use trajectory::Trajectory;
pub(crate) use trajectory::{AdapterInfo, EngineInfo, FORMAT, Header, Provenance};
