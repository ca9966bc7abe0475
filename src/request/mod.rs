//! Requests and their results. Every request takes one path, whoever sends it:
//!
//! ```text
//! JSON, flags or a route's body -> RawRequest -> check() -> Params -> the engine
//!                    Trajectory <- Params::into_trajectory <- RequestOutput
//! ```
//!
//! A request is checked once, on its caller's thread. The engine only sees checked parameters.

mod array;
mod attach;
mod diffusion;
mod fields;
mod generation_defaults;
mod grammar;
mod header;
pub(crate) mod json;
mod message;
mod output;
mod params;
mod raw;
mod sampling;
mod seeds;
mod split;
mod steps;
mod tensor_names;
mod tokenize;
mod trajectory;

pub use array::{Array, ElementType};
pub(crate) use array::{Arrays, Slice, values};
pub(crate) use attach::{InputFiles, attach_images};
pub(crate) use diffusion::{DiffusionParams, Task, TeaCacheParams, repainted};
pub(crate) use fields::*;
pub(crate) use grammar::grammar_masks;
pub(crate) use header::*;
pub(crate) use message::Message;
pub(crate) use output::{DEBUG_TENSORS, RequestOutput, TeaCacheObservation};
pub(crate) use params::{Params, check, check_replay};
pub use raw::RawRequest;
pub(crate) use raw::{LogprobParams, ReplyCost};
pub(crate) use sampling::SamplingParams;
pub(crate) use split::Split;
pub(crate) use steps::sorted_set;
pub(crate) use tensor_names::{
    CfgBranch, IMAGES, INPAINTING_MASK, LATENT_MASK, has_unencoded_image, is_image,
};
pub(crate) use tokenize::{TextBytes, render_chat};
pub(crate) use trajectory::*;
pub use trajectory::{Drift, Replay, Trajectory};
