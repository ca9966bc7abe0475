//! `rollflow generate`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use clap::Args;

use super::flags::SamplingFlags;
use super::folder::{FolderFlags, FolderRun};
use super::options::ModelFlags;
use super::terminal::{self, Bars};
use super::{open_model, roll_out, use_chat_defaults};
use crate::error::{Result, invalid, require};
use crate::files::Outputs;
use crate::media::{Container, Format};
use crate::memory::Limits;
use crate::pipelines::Model;
use crate::request::{self, Keep, Pixels, RawRequest, RequestFields, Trajectory};

#[derive(Args)]
pub struct Generate {
    /// What to draw, or to answer
    #[arg(required_unless_present = "prompts")]
    prompt: Option<String>,
    /// A .png, .jpg, .webp, .mp4 or .gif file; a number is added for each of several samples, and for
    /// each frame of a video that is saved as images [default: rollflow-SEED.png, or .mp4]. Text goes
    /// to standard output unless a file is named. With --prompts, a folder
    #[arg(short, long, value_name = "PATH")]
    output: Option<PathBuf>,
    /// Frames a second in an .mp4 or a .gif [default: the model's]
    #[arg(long)]
    fps: Option<usize>,
    #[command(flatten)]
    folder: FolderFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    model: ModelFlags,
}

#[derive(Clone, Copy)]
enum Kind {
    Images(Format),
    Video(Container),
}

impl Kind {
    fn of(path: &Path) -> Result<Self> {
        let kind = Container::of(path).map(Self::Video).or(Format::of(path).ok().map(Self::Images));
        let endings = ".png, .jpg, .jpeg, .webp, .mp4 or .gif";
        kind.ok_or_else(|| invalid!("{} must end in {endings}", path.display()))
    }
}

impl Generate {
    pub fn run(self) -> Result<()> {
        let options = self.model.config()?.engine_options()?;
        if let Some(prompts) = &self.folder.prompts {
            let output =
                self.output.as_deref().filter(|path| *path != "-" && Kind::of(path).is_err());
            let output = output.ok_or_else(|| {
                invalid!("--prompts needs -o FOLDER, not the name of an image or a video")
            })?;
            let Self { folder: flags, sampling, fps, .. } = &self;
            return FolderRun { prompts, output, flags, sampling, fps: *fps, options: &options }
                .run();
        }
        let named = self.output.as_deref().unwrap_or(Path::new("rollflow.png"));
        self.sampling.check_outputs(&[named], &[])?;
        let mut request = RawRequest::default();
        request.fields.prompts = Some(Vec::from_iter(self.prompt.clone()));
        self.sampling.apply(&mut request.fields, 1);
        let bars = Bars::default();
        let report = bars.reporter();
        let loader = open_model(&options, &mut request, self.sampling.images()?, &report)?;
        let default_fps = match &loader.model {
            Model::Diffusion(pipeline) => pipeline.defaults.fps,
            Model::Language(language) => {
                let is_media =
                    self.fps.is_some() || (self.output.is_some() && Kind::of(named).is_ok());
                require!(!is_media, "a language model makes text, not an image or a video");
                use_chat_defaults(&mut request, language)?;
                let params = request::check(&loader.model, Limits::NONE, request)?;
                let completions =
                    roll_out(loader, params, &bars)?.header.completions.unwrap_or_default();
                let texts = completions.iter().map(|completion| completion.text.as_str());
                return save_texts(texts.collect(), self.output.as_deref());
            }
        };

        let mut kind = Kind::of(named)?;
        request.fields.keep = Some(Keep::Positions(Vec::new()));
        let params = request::check(&loader.model, Limits::NONE, request)?;
        let RequestFields { width, height, frames, .. } = *params.fields();
        if self.output.is_none() && frames > Some(1) {
            kind = Kind::Video(Container::Mp4);
        }
        let fps = self.fps.or(default_fps).unwrap_or(1);
        if let Kind::Video(container) = kind {
            container.check(width.unwrap_or(0), height.unwrap_or(0), fps)?;
        } else {
            require!(self.fps.is_none(), "--fps applies only to an .mp4 or a .gif");
        }
        self.save_media(&roll_out(loader, params, &bars)?, kind, fps)
    }

    fn save_media(&self, trajectory: &Trajectory, kind: Kind, fps: usize) -> Result<()> {
        let images = Pixels::of(trajectory)?;
        let mut outputs = Outputs::default();
        let mut paths = Vec::new();
        let mut add = |path: PathBuf, write: &dyn Fn(&mut dyn Write) -> io::Result<()>| {
            Outputs::check(&path)?;
            outputs.add(&path, write).map(|()| paths.push(path))
        };
        for (row, &seed) in trajectory.header.request.seeds.iter().flatten().enumerate() {
            let path = match &self.output {
                Some(path) if trajectory.rows() == 1 => path.clone(),
                Some(path) => numbered(path, row),
                None => {
                    let extension = if matches!(kind, Kind::Video(_)) { "mp4" } else { "png" };
                    unused(format!("rollflow-{seed}.{extension}").into())
                }
            };
            match kind {
                Kind::Video(container) => {
                    add(path, &|file| container.write(images.frames(row), fps, file))?
                }
                Kind::Images(format) => {
                    let settings = images.settings(seed)?;
                    let is_still = images.frames(row).len() == 1;
                    for (number, frame) in images.frames(row).enumerate() {
                        let frame_path = numbered(&path, format!("{number:04}"));
                        let path = if is_still { path.clone() } else { frame_path };
                        add(path, &|file| format.write(&frame, Some(&settings), file))?;
                    }
                }
            }
        }
        outputs.commit()?;
        terminal::print_paths(&paths)
    }
}

fn save_texts(texts: Vec<&str>, output: Option<&Path>) -> Result<()> {
    let Some(path) = output else { return terminal::print_text(&texts.join("\n\n---\n\n")) };
    let paths: Vec<PathBuf> = (0..texts.len())
        .map(|row| if texts.len() == 1 { path.to_owned() } else { numbered(path, row) })
        .collect();
    let mut outputs = Outputs::default();
    for (path, text) in paths.iter().zip(texts) {
        Outputs::check(path)?;
        outputs.add(path, |file| file.write_all(text.as_bytes()))?;
    }
    outputs.commit().and_then(|()| terminal::print_paths(&paths))
}

/// `cat.png` becomes `cat-0.png`.
fn numbered(path: &Path, number: impl std::fmt::Display) -> PathBuf {
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    name.push(format!("-{number}."));
    name.push(path.extension().unwrap_or_default());
    path.with_file_name(name)
}

/// A name that we chose never replaces a file.
fn unused(first: PathBuf) -> PathBuf {
    let alternatives = (2..).map(|number| numbered(&first, number));
    [first.clone()].into_iter().chain(alternatives).find(|path| !path.exists()).unwrap_or_default()
}
