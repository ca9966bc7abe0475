//! The `rollflow` command. Results go to standard output; progress and errors to standard error.

mod check;
mod flags;
mod generate;
mod inspect;
mod options;
mod prompts;
mod replay;
mod rollout;
mod serve;
mod terminal;

use std::path::Path;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::engine::{Blueprint, EngineOptions, Hardware};
use crate::error::Result;
use crate::files;
use crate::rollout::request::Output;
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
    /// Make pictures from a prompt
    Generate(generate::Generate),
    /// Sample groups of trajectories, with their log-probabilities
    Rollout(Box<rollout::Rollout>),
    /// Score a trajectory again and print the drift
    Replay(replay::Replay),
    /// Describe a trajectory, a picture, an adapter or a checkpoint
    Inspect(inspect::Inspect),
    /// Serve pictures, rollouts and replays over HTTP
    Serve(serve::Serve),
    /// Print every option of `serve` as it resolves, and where it came from
    Config(serve::Config),
    /// Test the kernels and the promises on this machine's device
    Check(check::Check),
}

pub fn main() -> ExitCode {
    let result = match Arguments::try_parse().map(|arguments| arguments.command) {
        Ok(Command::Generate(command)) => command.run(),
        Ok(Command::Rollout(command)) => command.run(),
        Ok(Command::Replay(command)) => command.run(),
        Ok(Command::Inspect(command)) => command.run(),
        Ok(Command::Check(command)) => command.run(),
        Ok(Command::Serve(command)) => command.run(),
        Ok(Command::Config(command)) => command.run(),
        Err(error) => Err(options::explain(&error).unwrap_or_else(|| error.exit())),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    terminal::log("error", &error.to_string());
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

fn warn_of_fallback(hardware: &Hardware) {
    hardware.fallback.iter().for_each(|why| terminal::log("warning", why));
}

/// Loads only what `request` needs, and only once the request is known to be in order.
fn roll_out(options: &EngineOptions, request: &Request) -> Result<Trajectory> {
    let bars = Bars::default();
    let report = bars.reporter();
    let fields = &request.fields;
    let selection = options
        .selection(fields.needs_text_encoders(&request.tensors), fields.wants(Output::Pixels));
    let blueprint = Blueprint::open(options, selection, &report)?;
    blueprint.check_rollout(request)?;
    warn_of_fallback(&blueprint.hardware);
    let trajectory = blueprint.load()?.rollout_reporting(request, &report)?;
    bars.clear();
    trajectory.header.warnings.iter().for_each(|warning| terminal::log("warning", warning));
    Ok(trajectory)
}
