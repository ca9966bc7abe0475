//! Rollout and replay, which go through one denoising loop.

mod budget;
mod denoiser;
mod inputs;
mod job;
mod recipe;
mod recorder;
mod resolve;
mod warnings;
mod wave;

use super::Engine;
use crate::error::{Result, require};
use crate::memory::Room;
use crate::pipelines::{Pipeline, Selection};
use crate::progress::Report;
use crate::rollout::request::{Fields, Output};
use crate::rollout::{FORMAT, Header, Replay, Request, Trajectory};
use inputs::Inputs;
use job::Job;
use recipe::Recipe;

pub fn check_rollout(pipeline: &dyn Pipeline, room: Room, request: &Request) -> Result<()> {
    Recipe::new(pipeline, room, &request.fields, &request.tensors, false).map(drop)
}

pub fn rollout(engine: &Engine, request: &Request, report: Report) -> Result<Trajectory> {
    let recipe = Recipe::new(
        engine.pipeline.as_ref(),
        Room::new(&engine.kernels),
        &request.fields,
        &request.tensors,
        false,
    )?;
    let inputs = Inputs::for_rollout(&recipe, &request.tensors);
    let done = Job::new(engine, &recipe, &inputs, report).run()?;
    let warnings =
        [warnings::collect(&recipe, &request.tensors, &done.tensors), done.warnings].concat();
    let header = Header {
        format: FORMAT,
        request: recipe.request,
        provenance: engine.provenance.clone(),
        text_encoders: recipe.text_encoders,
        given: request.tensors.keys().cloned().collect(),
        denoiser_evaluations: done.evaluations,
        warnings,
        timings: done.timings,
    };
    Trajectory::assemble(header, done.tensors)
}

/// The denoiser, and the rollout's text encoders unless their output is stored.
pub fn replay_selection(trajectory: &Trajectory) -> Selection {
    let mut names = vec!["transformer".to_owned()];
    if trajectory.header.request.needs_text_encoders(&trajectory.tensors) {
        names.extend_from_slice(&trajectory.header.text_encoders);
    }
    Selection::Named(names)
}

pub fn replay_recipe(
    pipeline: &dyn Pipeline,
    room: Room,
    trajectory: &Trajectory,
    means: bool,
) -> Result<Recipe> {
    let header = &trajectory.header;
    require!(
        !header.request.sde_steps().is_empty(),
        "the trajectory has no stochastic steps to score; roll out with `sde`"
    );
    require!(
        header.provenance.adapters.is_empty(),
        "the trajectory was made with adapters, which are not supported"
    );
    let outputs = Some(if means { vec![Output::Means] } else { Vec::new() });
    let fields = Fields { outputs, shift: None, ..header.request.clone() };
    let recipe = Recipe::new(pipeline, room, &fields, &trajectory.tensors, true)?;

    let (stored, needed) = (&trajectory.required("latents")?.shape()[2..], &recipe.latent_shape);
    require!(
        stored == needed,
        "the trajectory's latents are {stored:?}, but this model's are {needed:?}"
    );
    let mut stds = trajectory.required("step_std")?.to_f32().into_iter().zip(recipe.step_stds());
    require!(
        stds.all(|(stored, own)| (stored - own).abs() <= 1e-5 * own),
        "tensor step_std disagrees with the request"
    );
    let (then, now) = (header.text_encoders.join(", "), recipe.text_encoders.join(", "));
    require!(
        now.is_empty() || now == then,
        "the trajectory's prompts were encoded by [{then}], but [{now}] are loaded"
    );
    Ok(recipe)
}

pub fn replay(
    engine: &Engine,
    trajectory: &Trajectory,
    means: bool,
    report: Report,
) -> Result<Replay> {
    let recipe =
        replay_recipe(engine.pipeline.as_ref(), Room::new(&engine.kernels), trajectory, means)?;
    let inputs = Inputs::for_replay(&recipe, trajectory)?;
    let done = Job::new(engine, &recipe, &inputs, report).run()?;
    Replay::new(trajectory, done.tensors, engine.provenance.clone(), done.evaluations)
}
