//! `rollflow generate`.

use std::path::{Path, PathBuf};

use clap::Args;
use serde::Serialize;

use super::flags::{ModelFlags, SamplingFlags};
use super::pictures::Pictures;
use super::{roll_out, terminal};
use crate::error::{Result, failed};
use crate::files::Outputs;
use crate::media::Format;
use crate::rollout::request::{Fields, Keep};
use crate::rollout::{Provenance, Request, Trajectory};

#[derive(Args)]
pub struct Generate {
    /// What to draw
    prompt: String,
    /// A .png, .jpg or .webp file; with -n, a number is added for each [default: rollflow-SEED.png]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    model: ModelFlags,
}

/// What a PNG says of itself: enough to make it again.
#[derive(Serialize)]
struct Settings<'a> {
    request: Fields,
    #[serde(flatten)]
    provenance: &'a Provenance,
    text_encoders: &'a [String],
}

impl Generate {
    pub fn run(self) -> Result<()> {
        let named = self.output.as_deref().unwrap_or(Path::new("rollflow.png"));
        Outputs::check(named)?;
        let format = Format::of(named)?;
        let mut fields = Fields {
            prompts: Some(vec![self.prompt]),
            keep: Some(Keep::Positions(Vec::new())),
            ..Fields::default()
        };
        self.sampling.apply(&mut fields, 1);
        let trajectory =
            roll_out(&self.model.options(), &Request { fields, ..Request::default() })?;

        let (pictures, mut outputs, mut paths) =
            (Pictures::of(&trajectory)?, Outputs::default(), Vec::new());
        for (row, &seed) in trajectory.header.request.seeds.iter().flatten().enumerate() {
            let path = match &self.output {
                Some(path) if trajectory.rows() == 1 => path.clone(),
                Some(path) => numbered(path, row),
                None => unused(&format!("rollflow-{seed}")),
            };
            let settings = settings(&trajectory, seed)?;
            Outputs::check(&path)?;
            outputs.add(&path, |file| format.write(&pictures.row(row), Some(&settings), file))?;
            paths.push(path);
        }
        outputs.commit()?;
        terminal::print_paths(&paths)
    }
}

fn settings(trajectory: &Trajectory, seed: u64) -> Result<String> {
    let header = &trajectory.header;
    // Only what follows from the rest is left out, so the same picture is always the same file.
    let request = Fields {
        id: None,
        samples_per_prompt: None,
        seed: Some(seed),
        seeds: None,
        sigmas: None,
        timesteps: None,
        ..header.request.clone()
    };
    let settings =
        Settings { request, provenance: &header.provenance, text_encoders: &header.text_encoders };
    serde_json::to_string(&settings).map_err(|error| failed!("cannot describe a picture: {error}"))
}

/// `cat.png` becomes `cat-0.png`.
fn numbered(path: &Path, number: usize) -> PathBuf {
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    name.push(format!("-{number}."));
    name.push(path.extension().unwrap_or_default());
    path.with_file_name(name)
}

/// A name that we chose never replaces a file.
fn unused(stem: &str) -> PathBuf {
    let first = PathBuf::from(format!("{stem}.png"));
    let mut candidates =
        [first.clone()].into_iter().chain((2..).map(|number| numbered(&first, number)));
    candidates.find(|path| !path.exists()).unwrap_or_default()
}
