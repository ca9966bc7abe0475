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
mod header;
pub(crate) mod json;
mod message;
mod output;
mod raw;
mod sampling;
mod seeds;
mod split;
mod steps;
mod tensor_names;
mod tokenize;
mod trajectory;

use std::sync::Arc;

use crate::error::Result;
use crate::memory::Limits;
use crate::pipelines::Model;
pub use array::{Array, ElementType};
pub(crate) use array::{Arrays, Slice, values};
pub(crate) use attach::attach_images;
pub(crate) use diffusion::{DiffusionParams, Task, TeaCacheParams};
pub(crate) use fields::*;
pub(crate) use header::*;
pub(crate) use message::Message;
pub(crate) use output::{DEBUG_TENSORS, RequestOutput, TeaCacheObservation};
pub use raw::RawRequest;
pub(crate) use raw::{LogprobParams, ReplyCost};
pub(crate) use sampling::SamplingParams;
pub(crate) use split::Split;
pub(crate) use steps::{SdeSteps, sorted_set};
pub(crate) use tensor_names::{CfgBranch, IMAGES, has_unencoded_image, is_image};
pub(crate) use tokenize::{TextBytes, render_chat};
pub(crate) use trajectory::*;
pub use trajectory::{Drift, Replay, Trajectory};

/// A request that has been checked against a model, with nothing left to choose.
#[derive(Clone)]
pub(crate) enum Params {
    Diffusion(Arc<DiffusionParams>),
    Sampling(Arc<SamplingParams>),
}

/// Checks a request and fills in its defaults. An error names the field that it is about.
pub(crate) fn check(model: &Model, limits: Limits, request: RawRequest) -> Result<Params> {
    Ok(match model {
        Model::Diffusion(pipeline) => {
            Params::Diffusion(DiffusionParams::check(pipeline, limits, request)?.into())
        }
        Model::Language(language) => {
            Params::Sampling(SamplingParams::check(language, limits, request)?.into())
        }
    })
}

/// Checks that the model can score a trajectory again.
pub(crate) fn check_replay(
    model: &Model,
    limits: Limits,
    trajectory: &Trajectory,
    options: ReplayOptions,
) -> Result<Params> {
    Ok(match model {
        Model::Diffusion(pipeline) => Params::Diffusion(
            DiffusionParams::check_replay(pipeline, limits, trajectory, options)?.into(),
        ),
        Model::Language(language) => Params::Sampling(
            SamplingParams::check_replay(language, limits, trajectory, options)?.into(),
        ),
    })
}

impl Params {
    /// The request's fields with every default filled in, as its trajectory repeats them.
    pub fn fields(&self) -> &RequestFields {
        match self {
            Self::Diffusion(params) => &params.fields,
            Self::Sampling(params) => &params.fields,
        }
    }

    pub fn into_trajectory(self, output: RequestOutput) -> Result<Trajectory> {
        let lora = Some(output.provenance.loras());
        let mut header = Header {
            format: FORMAT,
            request: RequestFields { lora, stream: None, ..self.fields().clone() },
            provenance: output.provenance,
            text_encoders: Vec::new(),
            given: Vec::new(),
            teacache_calibration: None,
            completions: output.completions,
            stop_tokens: None,
            denoiser_evaluations: output.denoiser_evaluations,
            warnings: output.warnings,
            timings: output.timings,
        };
        if let Self::Sampling(params) = &self {
            header.stop_tokens = (params.min_new_tokens > 0).then(|| params.stop_tokens.clone());
        }
        if let Self::Diffusion(params) = self {
            header.text_encoders.clone_from(&params.conditioning.text_encoders);
            header.given = params.tensors.keys().cloned().collect();
            header.teacache_calibration =
                params.teacache.as_ref().map(|teacache| serde_json::json!(teacache.calibration));
            header.warnings.splice(..0, params.warnings(&output.tensors));
        }
        Trajectory::assemble(header, output.tensors)
    }
}
