//! The `rollflow` command. Results go to standard output; progress and errors to standard error.

mod calibrate;
mod check;
mod flags;
mod generate;
mod inspect;
mod launched;
mod options;
mod prompts;
mod rank;
mod replay;
mod rollout;
mod serve;
mod terminal;

use std::path::Path;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use image::RgbImage;

use crate::engine::{Blueprint, ar};
use crate::error::{Result, require};
use crate::files;
use crate::logging;
use crate::memory::Limits;
use crate::options::EngineOptions;
use crate::pipelines::Model;
use crate::progress::Report;
use crate::rollout::request::{Output, has_raw_picture};
use crate::rollout::{Request, Trajectory};
use terminal::Bars;

/// An exact, fast rollout engine for diffusion models.
#[derive(Parser)]
#[command(name = "rollflow", version, max_term_width = 100)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Make pictures, videos or text from a prompt
    Generate(Box<generate::Generate>),
    /// Sample groups of trajectories, with their log-probabilities
    Rollout(Box<rollout::Rollout>),
    /// Score a trajectory again and print the drift
    Replay(replay::Replay),
    /// Describe a trajectory, a picture, an adapter or a checkpoint
    Inspect(inspect::Inspect),
    /// Serve pictures, text, rollouts and replays over HTTP
    Serve(serve::Serve),
    /// Print every option of `serve` as it resolves, and where it came from
    Config(serve::Config),
    /// Test the kernels and the promises on this machine's device
    Check(check::Check),
    /// Fit TeaCache to a model, and print its speed-up against PSNR
    Calibrate(Box<calibrate::Calibrate>),
    #[command(hide = true)]
    Rank(rank::Rank),
}

pub fn main() -> ExitCode {
    logging::install();
    // SAFETY: ignoring a signal is always sound. A file past its size limit is then only an error.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    crate::engine::ranks::run_as_command();
    let result = match Arguments::try_parse().map(|arguments| arguments.command) {
        Ok(Command::Generate(command)) => command.run(),
        Ok(Command::Rollout(command)) => command.run(),
        Ok(Command::Replay(command)) => command.run(),
        Ok(Command::Inspect(command)) => command.run(),
        Ok(Command::Check(command)) => command.run(),
        Ok(Command::Calibrate(command)) => command.run(),
        Ok(Command::Serve(command)) => command.run(),
        Ok(Command::Config(command)) => command.run(),
        Ok(Command::Rank(command)) => return command.run(),
        Err(error) => Err(options::explain(&error).unwrap_or_else(|| error.exit())),
    };
    let result = result.inspect_err(|error| tracing::error!("{error}"));
    logging::flush();
    let Err(error) = result else { return ExitCode::SUCCESS };
    ExitCode::from(if error.is_in_the_work() { 1 } else { 2 })
}

/// Reads a file, or standard input for `-`.
fn read(path: &Path) -> Result<Vec<u8>> {
    if path == "-" {
        files::read_all(std::io::stdin(), Path::new("standard input"))
    } else {
        files::read(path)
    }
}

/// Opens only what `request` needs, gives it the pictures, lets `adapt` see it, and checks it. No
/// weight has been read.
fn plan<'a>(
    options: &'a EngineOptions,
    request: &mut Request,
    pictures: Vec<RgbImage>,
    report: Report<'a>,
    adapt: impl FnOnce(&Model, &mut Request) -> Result<()>,
) -> Result<Blueprint<'a>> {
    let Request { fields, tensors } = &*request;
    let needs_vae =
        fields.wants(Output::Pixels) || has_raw_picture(tensors) || !pictures.is_empty();
    let mut blueprint = Blueprint::open(
        options,
        options.selection(fields.needs_text_encoders(tensors), needs_vae),
        report,
    )?;
    match &blueprint.model {
        Model::Diffusion(pipeline) => pipeline.attach_images(request, pictures)?,
        Model::Language(_) => {
            require!(pictures.is_empty(), "--image applies only to a diffusion model")
        }
    }
    adapt(&blueprint.model, request)?;
    if !has_raw_picture(&request.tensors) {
        blueprint.plan.leave_out("vae", "encoder");
    }
    if let Model::Language(language) = &blueprint.model {
        request.fields =
            ar::resolve(language, Limits::NONE, request.fields.clone(), ar::DEFAULT_LENGTH)?;
        blueprint.text.shrink_to(&request.fields);
    }
    blueprint.check_rollout(request)?;
    Ok(blueprint)
}

fn roll_out(
    options: &EngineOptions,
    mut request: Request,
    pictures: Vec<RgbImage>,
    adapt: impl FnOnce(&Model, &mut Request) -> Result<()>,
) -> Result<Trajectory> {
    let bars = Bars::default();
    let report = bars.reporter();
    let blueprint = plan(options, &mut request, pictures, &report, adapt)?;
    let trajectory = blueprint.load()?.rollout_reporting(&request, &report)?;
    bars.clear();
    trajectory.header.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    Ok(trajectory)
}
