//! The rules that keep a trajectory's tensors aligned with each other and with its request. Python
//! has the same rules, and `tests/records/trajectory_cases.json` tests both.

use super::tokens::{token_tensors, unpadded};
use crate::error::{Result, invalid, require};
use crate::request::array::{Array, Arrays, ElementType};
use crate::request::fields::{ModelKind, Output, RequestFields};
use crate::request::header::Header;
use crate::request::tensor_names::{CfgBranch, LATENT_MASK, check_values, is_image};

/// What a tensor's first axis counts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Axis {
    Samples,
    Prompts,
    /// Prompts, if each has its own SDE window. Otherwise the tensor is shared.
    Windows,
    /// Neither: the tensor describes the schedule.
    Shared,
}

impl Axis {
    pub fn of(tensor: &str) -> Option<Self> {
        match tensor {
            "latents" | "log_probs" | "means" | "velocities" | "pixels" | "prompt_index"
            | "skipped" | "tokens" | "lengths" => Some(Self::Samples),
            "positions" | "sigmas" | "timesteps" | "velocity_steps" => Some(Self::Shared),
            "sde_steps" | "step_std" => Some(Self::Windows),
            LATENT_MASK => Some(Self::Prompts),
            _ => (is_image(tensor) || CfgBranch::of(tensor).is_some()).then_some(Self::Prompts),
        }
    }
}

pub fn required<'a>(tensors: &'a Arrays, name: &str) -> Result<&'a Array> {
    tensors.get(name).ok_or_else(|| invalid!("the trajectory has no tensor {name}"))
}

/// The tensors that only restate the request.
pub fn derived_tensors(request: &RequestFields) -> Arrays {
    let prompt_index = (0..request.sample_seeds().len()).map(|row| row / request.group_size());
    let mut tensors = vec![("prompt_index", Array::indices(prompt_index))];
    if request.input_ids.is_none() {
        let floats = |list: &Option<Vec<f32>>| Array::floats(list.as_deref().unwrap_or_default());
        tensors.push(("sigmas", floats(&request.sigmas)));
        tensors.push(("timesteps", floats(&request.timesteps)));
        tensors.push(("positions", Array::indices(request.positions())));
        if request.sde.is_some() {
            let steps = Array::indices(request.all_sde_steps().flatten().copied());
            tensors.push(("sde_steps", steps.reshaped(request.sde_shape())));
        }
        if request.wants(Output::Velocities) {
            tensors.push(("velocity_steps", Array::indices(request.velocity_steps())));
        }
    }
    tensors.into_iter().map(|(name, array)| (name.to_owned(), array)).collect()
}

pub fn check(header: &Header, tensors: &Arrays) -> Result<()> {
    let request = &header.request;
    let rows = request.sample_seeds().len();
    let group_size = request.group_size();
    let has_groups = rows > 0 && rows.is_multiple_of(group_size);
    require!(has_groups, "{rows} seeds do not make groups of {group_size}");
    if !header.is_text() {
        check_diffusion_fields(request, rows)?;
    }
    for (name, expected) in derived_tensors(request) {
        let found = required(tensors, &name)?;
        require!(*found == expected, "tensor {name} disagrees with the request");
    }
    match header.is_text() {
        true => check_text(header, tensors, rows),
        false => check_diffusion_tensors(header, tensors, rows),
    }
}

/// A replay must never fall back on a default for what the rollout chose.
fn check_present(fields: &[(&str, bool)]) -> Result<()> {
    for (name, is_present) in fields {
        require!(*is_present, "the trajectory's request has no `{name}`");
    }
    Ok(())
}

fn length<T>(list: &Option<Vec<T>>) -> Option<usize> {
    list.as_ref().map(Vec::len)
}

fn check_diffusion_fields(request: &RequestFields, rows: usize) -> Result<()> {
    request.check_kind(ModelKind::Diffusion)?;
    let sde = request.sde.as_ref();
    check_present(&[
        ("width", request.width.is_some()),
        ("height", request.height.is_some()),
        ("cfg_scale", request.cfg_scale.is_some()),
        ("max_sequence_length", request.max_sequence_length.is_some()),
        ("sde.rule", sde.is_none_or(|sde| sde.rule.is_some())),
        ("sde.noise_level", sde.is_none_or(|sde| sde.noise_level.is_some())),
        ("sde.constants", sde.is_none_or(|sde| sde.constants.is_some())),
        ("sde.steps", sde.is_none_or(|sde| sde.steps.is_some())),
    ])?;
    let steps = request.steps.unwrap_or(0);
    let num_prompts = rows / request.group_size();
    let lists = [
        ("prompts", length(&request.prompts), num_prompts),
        ("negative_prompts", length(&request.negative_prompts), num_prompts),
        ("lists in sde.steps", request.per_prompt_windows().map(Vec::len), num_prompts),
        ("initial_seeds", length(&request.initial_seeds), rows),
        ("step_seeds", length(&request.step_seeds), rows),
        ("timesteps", length(&request.timesteps).or(Some(0)), steps),
        ("sigmas", length(&request.sigmas).or(Some(0)), steps.saturating_add(1)),
    ];
    for (name, length, expected) in lists {
        let length = length.unwrap_or(expected);
        require!(length == expected, "the request has {length} {name} where {expected} are needed");
    }
    let range = request.step_range();
    let fits = !range.is_empty() && range.end <= steps;
    require!(
        fits,
        "the request's start_step and stop_step, {range:?}, are not within {steps} steps"
    );
    for window in request.sde_windows() {
        require!(
            window.is_sorted_by(|a, b| a < b) && window.last() < Some(&steps),
            "the request's stochastic steps {window:?} are not rising indices below {steps}"
        );
    }
    let are_alike = request.all_sde_steps().all(|steps| steps.len() == request.num_sde_steps());
    require!(are_alike, "the request's prompts differ in their numbers of stochastic steps");
    Ok(())
}

fn check_diffusion_tensors(header: &Header, tensors: &Arrays, rows: usize) -> Result<()> {
    use ElementType::{F32, I64, U8};
    let request = &header.request;
    let latent = required(tensors, "latents")?.shape().get(2..).unwrap_or_default();
    let latents = |count: usize| [&[rows, count], latent].concat();
    let sde_steps = request.num_sde_steps();
    let has_velocities = request.wants(Output::Velocities);
    let velocity_steps = request.velocity_steps().len();
    let has_alpha = tensors.get("pixels").is_some_and(|pixels| pixels.shape().last() == Some(&4));
    let channels = 3 + usize::from(has_alpha);
    let pixels = [Some(rows), request.frames, request.height, request.width, Some(channels)];
    let pixels = pixels.map(|axis| axis.unwrap_or(0)).to_vec();
    let skipped = vec![rows, request.cfg_branches().len(), request.steps.unwrap_or(0)];
    let expected = [
        ("latents", true, request.latent_type(), latents(request.positions().len())),
        ("log_probs", request.sde.is_some(), F32, vec![rows, sde_steps]),
        ("skipped", request.teacache.is_some(), U8, skipped),
        ("step_std", request.sde.is_some(), F32, request.sde_shape()),
        ("velocities", has_velocities, F32, latents(velocity_steps)),
        ("velocity_steps", has_velocities, I64, vec![velocity_steps]),
        ("means", request.wants(Output::Means), F32, latents(sde_steps)),
        ("pixels", request.wants(Output::Pixels), request.pixel_type(), pixels),
    ];
    for (name, is_wanted, element, shape) in expected {
        if is_wanted {
            let found = required(tensors, name)?;
            require!(
                found.element_type() == element && found.shape() == shape,
                "tensor {name} is {found:?}, but the request makes it {element} {shape:?}"
            );
        } else {
            let is_absent = !tensors.contains_key(name);
            require!(is_absent, "tensor {name} is present, but the request did not ask for it");
        }
    }
    let lacks_some = request.wants(Output::Conditions) && request.needs_text_encoders(tensors);
    require!(!lacks_some, "the request asked for conditions, but some are missing");
    for name in header.given.iter().filter(|name| Axis::of(name) == Some(Axis::Prompts)) {
        required(tensors, name)?;
    }
    let num_prompts = rows / request.group_size();
    if let Some(found) = tensors.get(LATENT_MASK) {
        let shape = [&[num_prompts], latent.get(1..).unwrap_or_default()].concat();
        require!(
            found.element_type() == U8 && found.shape() == shape,
            "tensor {LATENT_MASK} is {found:?}, but the request makes it u8 {shape:?}"
        );
    }
    for (name, array) in tensors {
        let axis = Axis::of(name)
            .filter(|_| name != "tokens" && name != "lengths")
            .ok_or_else(|| invalid!("tensor {name} does not belong in a trajectory"))?;
        let fits = axis != Axis::Prompts || array.shape().first() == Some(&num_prompts);
        require!(fits, "tensor {name} is {array:?}, but there are {num_prompts} prompts");
        if axis == Axis::Prompts || array.element_type().is_float() {
            check_values(name, array)?;
        }
    }
    Ok(())
}

fn check_text(header: &Header, tensors: &Arrays, rows: usize) -> Result<()> {
    let request = &header.request;
    request.check_kind(ModelKind::Language)?;
    check_present(&[
        ("input_ids", request.input_ids.is_some()),
        ("max_new_tokens", request.max_new_tokens.is_some()),
        ("temperature", request.temperature.is_some()),
    ])?;
    let num_prompts = rows / request.group_size();
    let lists = [
        ("input_ids", length(&request.input_ids), num_prompts),
        ("prompts", length(&request.prompts), num_prompts),
        ("messages", length(&request.messages), num_prompts),
        ("completions", length(&header.completions), rows),
    ];
    for (name, length, expected) in lists {
        require!(length.unwrap_or(expected) == expected, "the trajectory needs {expected} {name}");
    }
    let shape = [rows, request.max_new_tokens.unwrap_or(0)];
    for name in ["tokens", "log_probs"] {
        let found = required(tensors, name)?;
        let fits = found.shape() == shape;
        require!(fits, "tensor {name} is {found:?}, but the request makes it {shape:?}");
    }
    tensors["log_probs"].check_finite("log_probs")?;
    let expected = token_tensors(&unpadded(&tensors["tokens"], &tensors["log_probs"]), shape[1])?;
    for name in tensors.keys().chain(expected.keys()).filter(|name| *name != "prompt_index") {
        let agrees = expected.get(name) == Some(required(tensors, name)?);
        require!(agrees, "tensor {name} does not belong with the trajectory's tokens");
    }
    Ok(())
}
