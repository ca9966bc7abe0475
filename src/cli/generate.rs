//! `rollflow generate`.

use std::path::{Path, PathBuf};

use clap::Args;

use super::flags::SamplingFlags;
use super::options::ModelFlags;
use super::{roll_out, terminal};
use crate::error::Result;
use crate::files::Outputs;
use crate::media::Format;
use crate::rollout::request::{Fields, Keep};
use crate::rollout::{Pictures, Request};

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
        let trajectory = roll_out(
            &self.model.config()?.engine_options()?,
            &Request { fields, ..Request::default() },
        )?;

        let (pictures, mut outputs, mut paths) =
            (Pictures::of(&trajectory)?, Outputs::default(), Vec::new());
        for (row, &seed) in trajectory.header.request.seeds.iter().flatten().enumerate() {
            let path = match &self.output {
                Some(path) if trajectory.rows() == 1 => path.clone(),
                Some(path) => numbered(path, row),
                None => unused(&format!("rollflow-{seed}")),
            };
            let settings = pictures.settings(seed)?;
            Outputs::check(&path)?;
            outputs.add(&path, |file| format.write(&pictures.row(row), Some(&settings), file))?;
            paths.push(path);
        }
        outputs.commit()?;
        terminal::print_paths(&paths)
    }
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
