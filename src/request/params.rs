//! A checked request for either kind of model, and the trajectory that its output becomes.

use std::sync::Arc;

use super::diffusion::DiffusionParams;
use super::fields::RequestFields;
use super::header::{FORMAT, Header};
use super::output::RequestOutput;
use super::raw::RawRequest;
use super::sampling::SamplingParams;
use super::trajectory::{ReplayOptions, Trajectory};
use crate::error::Result;
use crate::memory::Limits;
use crate::pipelines::Model;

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
