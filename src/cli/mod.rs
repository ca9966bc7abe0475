//! The `rollflow` command. Results go to standard output; progress and errors to standard error.

mod calibrate;
mod check;
mod flags;
mod folder;
mod generate;
mod inspect;
mod inspect_weights;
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

use crate::engine::{Engine, EngineRequest, Hooks};
use crate::error::{Result, require};
use crate::options::EngineOptions;
use crate::pipelines::{DefaultLength, LanguageModel, Model};
use crate::progress::Report;
use crate::request::{
    InputFiles, Output, Params, RawRequest, Trajectory, attach_images, has_unencoded_image,
};
use crate::runner::ModelLoader;
use crate::{files, logging};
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
    /// Make images, videos or text from a prompt, or a folder of them from a file of prompts
    Generate(Box<generate::Generate>),
    /// Sample groups of trajectories, with their log-probabilities
    Rollout(Box<rollout::Rollout>),
    /// Score a trajectory again and print the drift
    Replay(replay::Replay),
    /// Describe a trajectory, an image, an adapter, a checkpoint or a file of weights
    Inspect(inspect::Inspect),
    /// Serve images, text, rollouts and replays over HTTP
    Serve(serve::Serve),
    /// Print every option of `serve` as it resolves, and where it came from
    Config(serve::Config),
    /// Test the kernels and the promises on this machine's device
    Check(check::Check),
    /// Fit TeaCache to a model, and print its speed-up against PSNR
    ///
    /// Here -n defaults to 24 samples in all, --teacache-warmup to 0.1 and --teacache-order to 1.
    Calibrate(Box<calibrate::Calibrate>),
    #[command(hide = true)]
    Rank(rank::Rank),
    #[command(hide = true)]
    TryGrammar,
}

pub fn main() -> ExitCode {
    // SAFETY: no other thread is running yet.
    unsafe { rollflow_kernels::Peers::set_environment() };
    logging::install();
    // SAFETY: ignoring a signal is always sound. A file past its size limit is then only an error.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    crate::executor::use_current_executable();
    crate::structured_output::enable_trials();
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
        Ok(Command::TryGrammar) => return crate::structured_output::run_trial(),
        Err(error) => Err(options::explain(&error).unwrap_or_else(|| error.exit())),
    };
    let result = result.inspect_err(|error| tracing::error!("{error}"));
    logging::flush();
    let Err(error) = result else { return ExitCode::SUCCESS };
    ExitCode::from(if error.is_runtime_failure() { 1 } else { 2 })
}

/// Reads a file, or standard input for `-`.
fn read(path: &Path) -> Result<Vec<u8>> {
    if path == "-" {
        files::read_all(std::io::stdin(), Path::new("standard input"))
    } else {
        files::read(path)
    }
}

/// Opens only the components that `request` needs, and gives it the images. No weight is read.
fn open_model<'a>(
    options: &'a EngineOptions,
    request: &mut RawRequest,
    files: InputFiles,
    report: Report<'a>,
) -> Result<ModelLoader<'a>> {
    let RawRequest { fields, tensors, .. } = &*request;
    let needs_vae =
        fields.wants(Output::Pixels) || has_unencoded_image(tensors) || !files.images.is_empty();
    let selection = options.selection(fields.needs_text_encoders(tensors), needs_vae);
    let mut loader = ModelLoader::open(options, selection, report)?;
    match &loader.model {
        Model::Diffusion(pipeline) => attach_images(request, pipeline, files)?,
        Model::Language(_) => {
            require!(files.images.is_empty(), "--image applies only to a diffusion model");
            require!(files.mask.is_none(), "--mask applies only to a diffusion model");
        }
    }
    if !has_unencoded_image(&request.tensors) {
        loader.plan.leave_out("vae", "encoder");
    }
    Ok(loader)
}

/// `generate` answers as a chat does: in the model's template, and with its makers' sampling.
fn use_chat_defaults(request: &mut RawRequest, model: &LanguageModel) -> Result<()> {
    request.fields.chat.get_or_insert(model.chat_template.exists());
    request.use_generation_config(&model.generation_config, DefaultLength::new_tokens(1024))
}

/// Loads the weights for one request, unless that would not fit beside them.
fn start_engine(mut loader: ModelLoader, params: &Params) -> Result<Engine> {
    if let Params::Sampling(params) = params {
        loader.llm.shrink_to(
            params.num_samples(),
            params.fields.longest_prompt() + params.max_new_tokens,
        );
    }
    EngineRequest::new(params, Hooks::default()).plan(&loader.model, loader.budget())?;
    Engine::start(loader)
}

fn roll_out(loader: ModelLoader, params: Params, bars: &Bars) -> Result<Trajectory> {
    let output = start_engine(loader, &params)?.run(&params, &bars.reporter())?;
    bars.clear();
    let trajectory = params.into_trajectory(output)?;
    trajectory.header.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    Ok(trajectory)
}
