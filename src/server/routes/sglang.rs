//! SGLang's diffusion rollout, in its msgpack shape.

use std::borrow::Cow;

use axum::response::Response;
use rmpv::Value as Packed;
use safetensors::{Dtype, tensor::TensorView};
use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::borrowed::{NAMES, borrowed_body};
use crate::engine::{Extras, INTERNALS, Order, ReplyCost};
use crate::error::{Result, failed};
use crate::rollout::json::typed;
use crate::rollout::request::{Keep, Output, PixelType, Rule, Sde, Side};
use crate::rollout::{Arrays, Request, Slice, Trajectory};
use crate::server::body::{Fields, streamed};
use crate::server::{App, Failure, Scope};

borrowed_body!(RolloutRequest {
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

fn sorted(indices: &[usize]) -> Vec<usize> {
    indices.iter().copied().collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}

impl RolloutRequest {
    fn parse(mut json: Map<String, Value>) -> Result<Self, Failure> {
        if let Some(Value::Object(extra)) = json.get_mut("extra_sampling_params") {
            let extra = std::mem::take(extra);
            json.extend(extra.into_iter().filter(|(_, value)| !value.is_null()));
        }
        let body: Self = typed(json.into())?;
        match body.extra_sampling_params.as_ref().is_none_or(Map::is_empty) {
            true => Ok(body),
            false => Err(Failure::of_field("extra_sampling_params", "cannot hold itself")),
        }
    }

    /// Whether a part of the reply is wanted.
    fn wants(&self, part: Option<bool>, by_default: bool) -> bool {
        self.rollout != Some(false) && part.unwrap_or(by_default)
    }

    fn order(&self, app: &App) -> Result<Order<'static>, Failure> {
        let count = self.num_outputs_per_prompt.unwrap_or(1);
        if count == 0 {
            return Err(Failure::of_field("num_outputs_per_prompt", "must be at least 1"));
        }
        let mut fields = self.fields(app, count)?;
        let rule = match self.rollout_sde_type.unwrap_or(SdeType::Sde) {
            SdeType::Sde => Some(Rule::Flow),
            SdeType::Dance => Some(Rule::Dance),
            SdeType::Cps => Some(Rule::Cps),
            SdeType::Ode => None,
        };
        let scores_every_step =
            self.rollout_sde_step_indices.is_none() && self.rollout_log_prob_no_const != Some(true);
        if rule == Some(Rule::Cps) && scores_every_step && self.wants(None, true) {
            return Err(Failure::of_field(
                "rollout_log_prob_no_const",
                "must be true for cps, whose last step has no noise",
            ));
        }
        fields.sde = rule.filter(|_| self.wants(None, true)).map(|rule| Sde {
            rule: Some(rule),
            noise_level: self.rollout_noise_level,
            steps: self.rollout_sde_step_indices.as_deref().map(sorted),
            constants: Some(self.rollout_log_prob_no_const != Some(true)),
        });
        fields.keep = match self.wants(self.rollout_return_dit_trajectory, false) {
            true => self.rollout_return_step_indices.clone().map(Keep::Positions),
            false => Some(Keep::Positions(Vec::new())),
        };
        let conditions =
            self.wants(self.rollout_return_denoising_env, false).then_some(Output::Conditions);
        fields.outputs = Some([Output::Pixels].into_iter().chain(conditions).collect());
        fields.pixel_dtype = Some(PixelType::F32);
        let extras = Extras {
            internals: self.wants(self.rollout_debug_mode, true),
            repeats_prompt: true,
            reply_cost: ReplyCost { copies: 1.0, sample_copies: 3.0, fixed_bytes: 0.0 },
            ..self.extras(app)?
        };
        Ok(Order::Rollout(Cow::Owned(Request { fields, ..Request::default() }), extras))
    }
}

fn map(entries: impl IntoIterator<Item = (&'static str, Packed)>) -> Packed {
    Packed::Map(entries.into_iter().map(|(key, value)| (key.into(), value)).collect())
}

fn tensor(dtype: Dtype, shape: &[usize], bytes: &[u8]) -> Result<Packed> {
    let view = TensorView::new(dtype, shape.to_vec(), bytes);
    let data = view.and_then(|view| safetensors::serialize([("t", view)], None));
    Ok(map([
        ("__tensor__", true.into()),
        ("data", data.map_err(|error| failed!("cannot write a tensor: {error}"))?.into()),
        ("shape", shape.iter().copied().map(Packed::from).collect()),
        ("dtype", if dtype == Dtype::I64 { "torch.int64" } else { "torch.float32" }.into()),
    ]))
}

fn stored(slice: Slice) -> Result<Packed> {
    tensor(Dtype::F32, slice.shape, slice.bytes)
}

fn floats(shape: &[usize], values: &[f32]) -> Result<Packed> {
    tensor(Dtype::F32, shape, bytemuck::cast_slice(values))
}

struct Reply {
    body: RolloutRequest,
    trajectory: Trajectory,
    internals: Arrays,
}

impl Reply {
    fn pieces(&self) -> Result<Vec<Vec<u8>>> {
        // msgpack's mark for an array with a 32-bit length.
        let mut pieces =
            vec![[&[0xdd], &(self.trajectory.rows() as u32).to_be_bytes()[..]].concat()];
        for row in 0..self.trajectory.rows() {
            let mut piece = Vec::new();
            rmpv::encode::write_value(&mut piece, &self.sample(row)?)
                .map_err(|error| failed!("cannot write the reply: {error}"))?;
            piece.shrink_to_fit();
            pieces.push(piece);
        }
        Ok(pieces)
    }

    fn sample(&self, row: usize) -> Result<Packed> {
        let (body, header) = (&self.body, &self.trajectory.header);
        let part = |wanted: bool, make: &dyn Fn() -> Result<Packed>| {
            if wanted { make() } else { Ok(Packed::Nil) }
        };
        Ok(map([
            ("request_id", header.request.id.as_deref().unwrap_or_default().into()),
            ("prompt", body.prompt.as_str().into()),
            ("seed", header.request.seeds.as_deref().unwrap_or_default()[row].into()),
            ("generated_output", self.picture(row)?),
            ("rollout_log_probs", part(body.wants(None, true), &|| self.log_probs(row))?),
            (
                "rollout_debug_tensors",
                part(!self.internals.is_empty(), &|| self.debug_tensors(row))?,
            ),
            (
                "denoising_env",
                part(body.wants(body.rollout_return_denoising_env, false), &|| self.conditions())?,
            ),
            (
                "dit_trajectory",
                part(body.wants(body.rollout_return_dit_trajectory, false), &|| self.latents(row))?,
            ),
            ("inference_time_s", header.timings.values().sum::<f64>().into()),
            ("peak_memory_mb", Packed::Nil),
            ("weight_version", header.provenance.weight_version.as_str().into()),
            (
                "warnings",
                header.warnings.iter().map(|warning| Packed::from(warning.as_str())).collect(),
            ),
        ]))
    }

    /// Channels first, and for a video then frames.
    fn picture(&self, row: usize) -> Result<Packed> {
        let clip = self.trajectory.required("pixels")?.at(&[row]);
        let values = clip.values();
        let planes: Vec<f32> =
            (0..3).flat_map(|channel| values[channel..].iter().step_by(3).copied()).collect();
        let is_video = self.trajectory.required("latents")?.shape().len() > 5;
        floats(&[&[3], &clip.shape[usize::from(!is_video)..3]].concat(), &planes)
    }

    /// A value for each stochastic step, spread over all steps with zeros between.
    fn by_step(&self, name: &str, indices: &[usize]) -> Vec<f32> {
        let request = &self.trajectory.header.request;
        let mut values = vec![0.0; request.steps.unwrap_or(0)];
        let scored = self
            .trajectory
            .tensor(name)
            .map(|array| array.at(indices).values())
            .unwrap_or_default();
        request.sde_steps().iter().zip(scored).for_each(|(&step, value)| values[step] = value);
        values
    }

    fn log_probs(&self, row: usize) -> Result<Packed> {
        let values = self.by_step("log_probs", &[row]);
        floats(&[values.len()], &values)
    }

    fn debug_tensors(&self, row: usize) -> Result<Packed> {
        let [noises, means, velocities] =
            INTERNALS.map(|name| stored(self.internals[name].at(&[row])));
        let deviations = self.by_step("step_std", &[]);
        Ok(map([
            ("rollout_variance_noises", noises?),
            ("rollout_prev_sample_means", means?),
            ("rollout_noise_std_devs", floats(&[deviations.len(), 1], &deviations)?),
            ("rollout_model_outputs", velocities?),
        ]))
    }

    fn conditions(&self) -> Result<Packed> {
        let arguments = |side: Side| -> Result<Packed> {
            if !side.is_given(&self.trajectory.tensors) {
                return Ok(Packed::Nil);
            }
            let names = [
                ("encoder_hidden_states", "embeds"),
                ("pooled_projections", "pooled"),
                ("encoder_hidden_states_mask", "mask"),
            ];
            let present = names.into_iter().filter_map(|(theirs, ours)| {
                Some((theirs, self.trajectory.tensor(&side.tensor(ours))?.at(&[0])))
            });
            present
                .map(|(name, own)| Ok((name, floats(own.shape, &own.values())?)))
                .collect::<Result<Vec<_>>>()
                .map(map)
        };
        Ok(map([
            ("image_kwargs", map([])),
            ("pos_cond_kwargs", arguments(Side::Positive)?),
            ("neg_cond_kwargs", arguments(Side::Negative)?),
            (
                "guidance",
                self.trajectory
                    .header
                    .request
                    .embedded_guidance
                    .map_or(Ok(Packed::Nil), |own| floats(&[1], &[own as f32]))?,
            ),
        ]))
    }

    fn latents(&self, row: usize) -> Result<Packed> {
        let (kept, latents) =
            (self.trajectory.header.request.positions(), self.trajectory.required("latents")?);
        let asked = self.body.rollout_return_step_indices.as_deref().map_or(kept.clone(), sorted);
        let columns = asked.iter().filter_map(|position| kept.binary_search(position).ok());
        let bytes =
            columns.map(|column| latents.at(&[row, column]).bytes).collect::<Vec<_>>().concat();
        let indices: Vec<i64> = asked.iter().map(|&position| position as i64).collect();
        Ok(map([
            (
                "latents",
                tensor(Dtype::F32, &[&[asked.len()], &latents.shape()[2..]].concat(), &bytes)?,
            ),
            (
                "latent_step_indices",
                tensor(Dtype::I64, &[asked.len()], bytemuck::cast_slice(&indices))?,
            ),
            ("timesteps", stored(self.trajectory.required("timesteps")?.at(&[]))?),
            ("sigmas", stored(self.trajectory.required("sigmas")?.at(&[]))?),
        ]))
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
    Fields(json): Fields<Map<String, Value>>,
) -> Result<Response, Failure> {
    let body = scope.compute(0.0, |_| RolloutRequest::parse(json)).await?;
    let outcome = scope
        .run(body.order(&scope.app)?)
        .await
        .map_err(|failure| failure.among(&[("size", "width")]).among(&NAMES))?;
    let (trajectory, asides) = outcome.rolled()?;
    let pieces = scope
        .compute(0.0, move |_| Reply { body, trajectory, internals: asides.internals }.pieces())
        .await?;
    Ok(streamed("application/msgpack", pieces))
}
