//! SGLang's diffusion rollout.

mod reply;
mod steps;

use axum::body::Bytes;
use axum::response::Response;
use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::compat::{NAMES, compat_body};
use crate::engine::{EngineRequest, Hooks};
use crate::error::from_json;
use crate::request::{Keep, Output, Params, PixelType, RawRequest, ReplyCost, Sde};
use crate::request::{SdeSteps, sorted_set};
use crate::samplers::rules::Rule;
use crate::samplers::schedule::Solver;
use crate::server::body::{Reply, streamed};
use crate::server::form::{self, ImageForm};
use crate::server::{App, Failure, Scope, check_field};
use reply::RolloutReply;

/// The pipelines whose names start so have denoisers that take rows of patches, which is how SGLang
/// returns their latents.
const PACKED: [&str; 2] = ["Flux", "QwenImage"];

compat_body!(RolloutRequest {
    num_outputs_per_prompt: Option<usize>,
    /// False returns only the output.
    rollout: Option<bool>,
    rollout_sde_type: Option<SdeType>,
    rollout_noise_level: Option<f64>,
    rollout_log_prob_no_const: Option<bool>,
    /// On by default.
    rollout_debug_mode: Option<bool>,
    rollout_return_denoising_env: Option<bool>,
    rollout_return_dit_trajectory: Option<bool>,
    rollout_sde_step_indices: Option<Vec<usize>>,
    rollout_return_step_indices: Option<Vec<usize>>,
    /// The last step that runs. It goes straight to sigma 0.
    rollout_stop_step_index: Option<usize>,
    /// False leaves the samples undecoded.
    rollout_return_generated_output: Option<bool>,
    rollout_video_dtype: Option<VideoDtype>,
    /// The side of the patches that latents are packed in, if they are.
    #[serde(skip)]
    patch: Option<usize>,
    /// Whether input images are an input of the denoiser.
    #[serde(skip)]
    sees_images: bool,
    /// Any of the other fields, which these replace.
    #[schema(value_type = Option<Object>)]
    extra_sampling_params: Option<Map<String, Value>>,
});

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum SdeType {
    Sde,
    Dance,
    Cps,
    Ode,
}

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum VideoDtype {
    Keep,
    Float32,
    Uint8,
}

impl RolloutRequest {
    fn parse(mut json: Map<String, Value>) -> Result<Self, Failure> {
        if let Some(Value::Object(extra)) = json.get_mut("extra_sampling_params") {
            let extra = std::mem::take(extra);
            json.extend(extra.into_iter().filter(|(_, value)| !value.is_null()));
        }
        let body: Self = from_json(json.into())?;
        let is_flat = body.extra_sampling_params.as_ref().is_none_or(Map::is_empty);
        check_field("extra_sampling_params", is_flat, "cannot hold itself").map(|()| body)
    }

    fn is_rollout(&self) -> bool {
        self.rollout != Some(false)
    }

    /// Whether an optional part of the reply was asked for.
    fn wants(&self, part: Option<bool>) -> bool {
        self.is_rollout() && part == Some(true)
    }

    async fn check(
        &mut self,
        scope: &Scope,
        images: Vec<(String, Bytes)>,
    ) -> Result<Params, Failure> {
        let pipeline = scope.app.pipeline()?;
        let is_packed = PACKED.iter().any(|start| pipeline.architecture.starts_with(start));
        self.sees_images = pipeline.defaults.image.is_condition();
        self.patch = is_packed.then_some(pipeline.geometry.patch_size);
        let mut request = form::attach_images(scope, self.request(&scope.app)?, images).await?;
        let stop = self.rollout_stop_step_index.filter(|_| self.is_rollout());
        if stop.is_some() || request.fields.strength.is_some() {
            // The step indices cannot be checked until the whole schedule is known.
            let mut whole = request.clone();
            whole.fields.sde = None;
            whole.fields.keep = None;
            steps::renumber(&mut request.fields, scope.check(whole).await?.fields(), stop)?;
        }
        scope.check(request).await
    }

    fn request(&self, app: &App) -> Result<RawRequest, Failure> {
        let count = self.num_outputs_per_prompt.unwrap_or(1);
        check_field("num_outputs_per_prompt", count > 0, "must be at least 1")?;
        let mut request = self.raw_request(app, count)?;
        request.options.debug_tensors = self.wants(self.rollout_debug_mode.or(Some(true)));
        request.options.reply_cost =
            ReplyCost { copies: 1.0, sample_copies: 3.0, fixed_bytes: 0.0, repeats_prompt: true };
        let fields = &mut request.fields;
        let rule = match self.rollout_sde_type.unwrap_or(SdeType::Sde) {
            _ if !self.is_rollout() => None,
            SdeType::Sde => Some(Rule::Flow),
            SdeType::Dance => Some(Rule::Dance),
            SdeType::Cps => Some(Rule::Cps),
            SdeType::Ode => None,
        };
        let scores_every_step =
            self.rollout_sde_step_indices.is_none() && self.rollout_log_prob_no_const != Some(true);
        let is_scorable = rule != Some(Rule::Cps) || !scores_every_step;
        let why = "must be true for cps, whose last step has no noise";
        check_field("rollout_log_prob_no_const", is_scorable, why)?;
        fields.sde = rule.map(|rule| Sde {
            rule: Some(rule),
            noise_level: self.rollout_noise_level,
            steps: self.rollout_sde_step_indices.clone().map(sorted_set).map(SdeSteps::Shared),
            constants: Some(self.rollout_log_prob_no_const != Some(true)),
        });
        // SGLang's rollouts take Euler steps, whatever solver the model is served with.
        fields.solver = self.is_rollout().then_some(Solver::Euler);
        fields.keep = match self.wants(self.rollout_return_dit_trajectory) {
            true => self.rollout_return_step_indices.clone().map(Keep::Positions),
            false => Some(Keep::Positions(Vec::new())),
        };
        let conditions =
            self.wants(self.rollout_return_denoising_env).then_some(Output::Conditions);
        let pixels =
            (self.rollout_return_generated_output != Some(false)).then_some(Output::Pixels);
        fields.outputs = Some(pixels.into_iter().chain(conditions).collect());
        fields.pixel_dtype = Some(PixelType::F32);
        Ok(request)
    }
}

/// Samples one prompt's group, for clients of SGLang.
#[utoipa::path(
    post, path = "/rollout/generate", request_body = RolloutRequest,
    responses(
        (status = 200, description = "A map for each sample", content_type = "application/msgpack"),
        (status = "default", body = Failure),
    ),
)]
pub async fn generate(
    scope: Scope,
    ImageForm { fields: json, files, permit: _permit }: ImageForm<Map<String, Value>>,
) -> Reply<Response> {
    let mut body = scope.compute(0.0, |_| RolloutRequest::parse(json)).await?;
    let params = body.check(&scope, files).await.map_err(|failure| failure.renaming(&NAMES))?;
    let mut output = scope.run(EngineRequest::new(&params, Hooks::default())).await?;
    let debug_tensors = std::mem::take(&mut output.debug_tensors);
    let encode = move |_: &Scope| {
        RolloutReply { body, trajectory: params.into_trajectory(output)?, debug_tensors }.pieces()
    };
    let pieces = scope.compute(0.0, encode).await?;
    Ok(streamed("application/msgpack", pieces))
}
