//! `rollflow replay`.

use std::path::{Path, PathBuf};

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use image::RgbImage;

use super::options::ModelFlags;
use super::start_engine;
use super::terminal::{self, Bars};
use crate::checkpoint::DEMO;
use crate::config::Config;
use crate::error::{Result, failed, from_json, listed, require};
use crate::files::Outputs;
use crate::lora::AdapterSpec;
use crate::media::{Format, bar_chart};
use crate::memory::Limits;
use crate::options::Device;
use crate::pipelines::Selection;
use crate::request::{
    self, Lora, Output, ReplayOptions, SdeSteps, Trajectory, has_unencoded_image,
};
use crate::runner::ModelLoader;

#[derive(Args)]
pub struct Replay {
    /// The trajectory to score, or - for standard input
    file: PathBuf,
    /// Write the new log-probabilities as a tensor message
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Add these to the output file
    #[arg(long, value_name = "LIST", value_delimiter = ',', requires = "output")]
    #[arg(value_parser = PossibleValuesParser::new(["means", "velocities"]).try_map(|name| from_json::<Output>(name.into())))]
    outputs: Vec<Output>,
    /// Draw the mean drift at each step, as PNG, JPEG or WebP
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// Print the drift and both weight versions as JSON
    #[arg(long)]
    json: bool,
    /// Exit with 1 if any log-probability moved by more than this
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    max_drift: Option<f64>,
    #[command(flatten)]
    model: ModelFlags,
}

impl Replay {
    pub fn run(self) -> Result<()> {
        let config = self.model.config()?;
        let limit = self.max_drift.unwrap_or(f64::INFINITY);
        require!(limit >= 0.0, "--max-drift must be 0 or more, not {limit}");
        let outputs: Vec<&Path> = self.output.iter().chain(&self.plot).map(Path::new).collect();
        Outputs::check_distinct(&outputs, &[Some(&self.file)])?;
        let format = self.plot.as_deref().map(Format::of).transpose()?;
        let trajectory = Trajectory::from_bytes(&super::read(&self.file)?);
        let replay =
            self.score(&config, &trajectory.map_err(|error| error.within(self.file.display()))?)?;
        let mut files = Outputs::default();
        if let Some((path, format)) = self.plot.as_ref().zip(format) {
            files.add(path, |writer| format.write(&chart(&replay).into(), None, writer))?;
        }
        if let Some(path) = &self.output {
            replay.save(path)?;
        }
        files.commit()?;
        terminal::print(&if self.json { replay.json() } else { table(&replay) })?;
        let drift = replay.drift().max;
        if drift > limit {
            return Err(failed!("the largest drift, {drift:.3e}, is above --max-drift"));
        }
        Ok(())
    }

    fn score(&self, config: &Config, trajectory: &Trajectory) -> Result<request::Replay> {
        let mut options = config.engine_options()?;
        let origin = &trajectory.header.provenance;
        if !config.is_given("model") {
            // A relative folder that is not here must not be taken for a hub id.
            let model = &origin.model;
            let is_here = origin.revision.is_some() || model == DEMO || Path::new(model).exists();
            require!(is_here, "the trajectory's model, {model}, is not here; give --model");
            options.model.clone_from(model);
            options.revision = options.revision.or(origin.revision.clone());
            let given = options.component_paths()?;
            if given.is_empty() && !origin.is_as_loaded() {
                tracing::warn!(
                    "the trajectory has weight version {}, but this replays on the weights that its engine \
                     started with; give the updated ones with --model or --transformer-path",
                    origin.weight_version
                );
            }
            for (name, file) in &origin.weight_files {
                if file.path != *model && given.iter().all(|(component, _)| component != name) {
                    require!(
                        file.revision.is_some() || Path::new(&file.path).exists(),
                        "the trajectory's {name}, {}, is not here; give --component-path {name}=PATH",
                        file.path
                    );
                    options.component_path.push(format!("{name}={}", file.path));
                }
            }
        }
        if !config.is_given("quantization") {
            options.quantization = origin.engine.quantization;
        }
        if !config.is_given("device") && origin.engine.device == "cpu" {
            options.device = Device::Cpu;
        }
        // A GPU has only one type.
        if !config.is_given("dtype") && !matches!(options.device, Device::Cuda(_)) {
            options.dtype = origin.engine.dtype;
        }
        if options.compute_dtype.is_some_and(|given| given != origin.engine.compute_dtype()) {
            tracing::warn!(
                "a replay on a CPU has its trajectory's compute dtype, whatever --compute-dtype says"
            );
        }
        let lora = Self::adapters(&options.lora, trajectory)?;
        let header = &trajectory.header;
        let needs_all = header.is_text() || (lora.is_some() && header.text_encoders.is_empty());
        let selection = match options.components.clone() {
            Some(names) => Selection::Named(names),
            None if needs_all => options.selection(true, true),
            None => replay_selection(trajectory, lora.is_some()),
        };
        let bars = Bars::default();
        let report = bars.reporter();
        let loader = ModelLoader::open(&options, selection, &report)?;
        let replay_options = ReplayOptions { outputs: self.outputs.clone(), lora };
        let params =
            request::check_replay(&loader.model, Limits::NONE, trajectory, replay_options)?;
        let output = start_engine(loader, &params)?.run(&params, &report)?;
        let replay = request::Replay::new(trajectory, output)?;
        replay.summary.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        Ok(replay)
    }

    /// The adapters that `--lora` gives, which a trajectory that had adapters cannot do without.
    fn adapters(specs: &[String], trajectory: &Trajectory) -> Result<Option<Vec<Lora>>> {
        let origin = &trajectory.header.provenance;
        let used: Vec<&str> = origin.adapters.iter().map(|used| used.name.as_str()).collect();
        require!(
            used.is_empty() || !specs.is_empty(),
            "the trajectory was made with the adapters [{}]; give each as --lora NAME=PATH",
            listed(&used)
        );
        let specs = specs.iter().map(|spec| AdapterSpec::parse(spec));
        let loras = specs.map(|spec| spec.map(|spec| origin.lora(spec.name, spec.scale)));
        Ok(Some(loras.collect::<Result<Vec<_>>>()?).filter(|loras| !loras.is_empty()))
    }
}

/// The denoisers, and the rollout's encoders unless their output is stored. Adapters may bind to
/// whatever the rollout used.
fn replay_selection(Trajectory { header, tensors }: &Trajectory, is_adapted: bool) -> Selection {
    let mut names = Vec::new();
    if is_adapted || header.request.needs_text_encoders(tensors) {
        names.extend_from_slice(&header.text_encoders);
    }
    names.extend((is_adapted || has_unencoded_image(tensors)).then(|| "vae".to_owned()));
    Selection::DenoisersAnd(names)
}

fn number(value: f64) -> String {
    if value == 0.0 { "0".to_owned() } else { format!("{value:.3e}") }
}

fn headline(drift: &request::Drift) -> String {
    format!("drift: mean {}, max {}", number(drift.mean), number(drift.max))
}

/// Where each prompt has its own window, steps are counted within it.
fn step_labels(replay: &request::Replay) -> Vec<usize> {
    match &replay.summary.sde_steps {
        SdeSteps::Shared(steps) => steps.clone(),
        SdeSteps::PerPrompt(_) => (0..replay.drift().per_step.len()).collect(),
    }
}

fn table(replay: &request::Replay) -> String {
    let steps = step_labels(replay).into_iter().zip(&replay.drift().per_step);
    let steps: String =
        steps.map(|(step, &mean)| format!("{step:>4}  {}\n", number(mean))).collect();
    let heading = if steps.is_empty() { "" } else { "step  mean drift\n" };
    format!("{heading}{steps}{}", headline(replay.drift()))
}

fn chart(replay: &request::Replay) -> RgbImage {
    let steps = step_labels(replay);
    let drift = replay.drift();
    let columns = drift.per_step.iter().enumerate();
    let bars: Vec<_> =
        columns.map(|(column, &mean)| (*steps.get(column).unwrap_or(&column), mean)).collect();
    let axis = if steps.is_empty() { "mean drift by token" } else { "mean drift by step" };
    bar_chart(&headline(drift), axis, &bars)
}
