//! `rollflow generate --prompts FILE -o FOLDER`.
//!
//! Every row is checked before the weights load. Then each prompt becomes a request of its own, the
//! same one that `generate PROMPT` would make, and the engine batches them. So a sample does not
//! depend on where a run was stopped.

mod columns;
mod directory;
mod layout;
mod metadata;
mod requests;
mod settings;
mod spool;
mod survey;
mod writer;

use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread;
use std::time::Instant;

use clap::Args;
use clap::builder::RangedU64ValueParser;

use super::flags::SamplingFlags;
use super::prompts;
use super::terminal::{self, Bars};
use crate::engine::Engine;
use crate::error::{Error, Result, failed};
use crate::options::EngineOptions;
use crate::progress::Report;
use crate::request::Params;
use crate::runner::ModelLoader;
use crate::samplers::noise::random_seed;
use directory::Directory;
use layout::{FileFormat, Layout, SampleFiles};
use metadata::Metadata;
use requests::{Job, Requests};
use settings::Settings;
use spool::Spool;
use survey::Survey;
use writer::Writer;

#[derive(Args)]
#[command(next_help_heading = "A file of prompts")]
pub struct FolderFlags {
    /// Fill the folder -o from lines of text, or from JSON Lines, CSV or Parquet with a `prompt`
    /// column. The same command resumes it
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    pub prompts: Option<PathBuf>,
    /// The format of --prompts, for a pipe [default: by its extension, or txt]
    #[arg(long, value_name = "FORMAT", conflicts_with = "prompt")]
    prompts_format: Option<prompts::Format>,
    /// Columns that are neither used nor copied to metadata.jsonl, such as image,seed
    #[arg(long, value_name = "LIST", value_delimiter = ',', conflicts_with = "prompt")]
    drop_columns: Vec<String>,
    /// How the folder is arranged [default: flat]
    #[arg(long, conflicts_with = "prompt")]
    layout: Option<Layout>,
    /// The samples' file format [default: png, or mp4 for videos]
    #[arg(long, conflicts_with = "prompt")]
    format: Option<FileFormat>,
    /// Samples that run at once; it never changes a result [default: enough to fill a forward pass]
    #[arg(long, value_name = "N", conflicts_with = "prompt")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=4096))]
    batch_size: Option<usize>,
}

pub struct FolderRun<'a> {
    pub prompts: &'a Path,
    pub output: &'a Path,
    pub fps: Option<usize>,
    pub flags: &'a FolderFlags,
    pub sampling: &'a SamplingFlags,
    pub options: &'a EngineOptions,
}

impl FolderRun<'_> {
    pub fn run(&self) -> Result<()> {
        let directory = Directory::lock(self.output)?;
        let stored = directory.settings()?;
        let spool = Spool::read(self)?;
        let bars = Bars::default();
        let report = bars.reporter();
        let mut loader =
            ModelLoader::open(self.options, self.options.selection(true, true), &report)?;
        let drawn = stored.as_ref().map_or_else(random_seed, |stored| Ok(stored.seed))?;
        let requests = Requests::new(self, &spool, loader.model.clone(), drawn)?;
        let survey = Survey::of(self, &spool, &requests, &loader, &report)?;
        if survey.input_images_sha256.is_none() {
            loader.plan.leave_out("vae", "encoder");
        }
        let settings = Settings::new(&loader, &spool, &requests, &survey)?;
        if let Some(stored) = &stored {
            stored.check_same(&settings).map_err(|error| error.within(self.output.display()))?;
        }

        let start = Instant::now();
        let mut metadata = Metadata::open(self.output, &spool, &requests, survey.files.as_ref())?;
        let pending = Pending {
            spool: &spool,
            requests: &requests,
            files: survey.files.as_ref(),
            recorded: metadata.num_lines(),
            batch_size: self.flags.batch_size.unwrap_or(survey.batch_size),
        };
        let total = requests.num_samples;
        let missing = (0..total).filter(|&sample| pending.is_missing(sample)).count();
        if missing > 0 {
            if missing < total {
                tracing::info!("resuming: {} of {total} samples are there", total - missing);
            }
            loader.llm.shrink_to(pending.batch_size.min(missing), survey.max_tokens);
            let engine = Engine::start(loader)?;
            if stored.is_none() {
                directory.save(&settings)?;
            }
            let writer = Writer::new(&mut metadata, pending.files, &requests, total - missing);
            pending.generate(&engine, writer, &report)?;
        }
        metadata.record_until(total)?;
        metadata.sync()?;
        bars.clear();
        let seconds = start.elapsed().as_secs_f64();
        tracing::info!("done: samples {total} ({missing} new), {seconds:.2} s");
        terminal::print(&self.output.display().to_string())
    }
}

/// The samples that the folder lacks.
struct Pending<'a> {
    spool: &'a Spool,
    requests: &'a Requests,
    files: Option<&'a SampleFiles>,
    /// How many samples had their lines in `metadata.jsonl` when the run began.
    recorded: usize,
    batch_size: usize,
}

impl Pending<'_> {
    fn is_missing(&self, sample: usize) -> bool {
        self.files.map_or(sample >= self.recorded, |files| !files.has(self.requests.id(sample)))
    }

    /// A request for each prompt, or several for one that has more samples than a batch.
    fn jobs(&self) -> impl Iterator<Item = Result<(Job, Params)>> {
        self.spool.rows().enumerate().flat_map(move |(index, row)| {
            let group_size = self.requests.group_size;
            let group = index * group_size..(index + 1) * group_size;
            let mut missing = group.filter(|&sample| self.is_missing(sample));
            let (row, error) =
                row.map_or_else(|error| (None, Some(error)), |row| (Some(row), None));
            let jobs = std::iter::from_fn(move || {
                let row = row.as_ref()?;
                let samples = Vec::from_iter(missing.by_ref().take(self.batch_size));
                (!samples.is_empty()).then(|| self.requests.job(row.clone(), &samples))
            });
            jobs.chain(error.map(Err))
        })
    }

    /// Files are encoded and written on a second thread, while the next batch computes.
    fn generate(&self, engine: &Engine, mut writer: Writer, report: Report) -> Result<()> {
        let (sender, finished) =
            mpsc::sync_channel(self.batch_size.div_ceil(self.requests.group_size));
        thread::scope(|scope| {
            let write = move || {
                writer.report(report);
                finished.into_iter().try_for_each(|(job, trajectory)| {
                    writer.write(&job, &trajectory).inspect(|()| writer.report(report))
                })
            };
            let writing =
                thread::Builder::new().name("writer".to_owned()).spawn_scoped(scope, write);
            let writing = writing.map_err(Error::no_threads)?;
            let generated = engine.run_queue(self.batch_size, self.jobs(), move |job, result| {
                let trajectory = result.map_err(|error| self.requests.in_row(&job.row, error))?;
                sender.send((job, trajectory)).map_err(|_| failed!("the writer has stopped"))
            });
            let written = writing.join().map_err(|_| failed!("a fault in rollflow's writer"))?;
            written.and(generated)
        })
    }
}
