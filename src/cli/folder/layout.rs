//! The names and formats of a folder's files. A name is made only of numbers.

use std::fs;
use std::path::{Path, PathBuf};

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::FolderRun;
use super::requests::Requests;
use crate::cli::prompts::Row;
use crate::error::{Error, Result, require};
use crate::files::Outputs;
use crate::media::{Container, Format};
use crate::pipelines::Model;
use crate::request::{Pixels, RequestFields};

pub const METADATA_FILE: &str = "metadata.jsonl";

#[derive(Clone, Copy, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Layout {
    /// 00000-0.png, 00000-1.png, 00001-0.png and so on
    Flat,
    /// 00000/samples/00000.png and 00000/metadata.jsonl, as GenEval's evaluation reads them
    Geneval,
}

#[derive(Clone, Copy, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum FileFormat {
    Png,
    #[value(alias = "jpeg")]
    Jpg,
    Webp,
    Mp4,
    Gif,
}

impl FileFormat {
    fn extension(self) -> &'static str {
        match self {
            Self::Png => "png",
            Self::Jpg => "jpg",
            Self::Webp => "webp",
            Self::Mp4 => "mp4",
            Self::Gif => "gif",
        }
    }

    fn container(self) -> Option<Container> {
        match self {
            Self::Mp4 => Some(Container::Mp4),
            Self::Gif => Some(Container::Gif),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
pub struct SampleId {
    pub prompt_index: usize,
    pub sample_index: usize,
}

#[derive(Serialize)]
pub struct SampleFiles {
    #[serde(skip)]
    folder: PathBuf,
    /// Its numbers say how many digits make the names sort in order.
    #[serde(skip)]
    last: SampleId,
    layout: Layout,
    format: FileFormat,
    /// For a video's format.
    fps: Option<usize>,
}

impl SampleFiles {
    /// `fields` are any row's. A language model's samples have no files.
    pub fn new(
        run: &FolderRun,
        model: &Model,
        fields: &RequestFields,
        requests: &Requests,
    ) -> Result<Option<Self>> {
        let layout = run.flags.layout.unwrap_or(Layout::Flat);
        let Model::Diffusion(pipeline) = model else {
            let is_media =
                run.fps.is_some() || run.flags.format.is_some() || layout != Layout::Flat;
            require!(!is_media, "a language model makes text, not an image or a video");
            return Ok(None);
        };
        let is_video = fields.frames > Some(1);
        let format =
            run.flags.format.unwrap_or(if is_video { FileFormat::Mp4 } else { FileFormat::Png });
        let has_fps = format.container().is_some();
        require!(has_fps || !is_video, "a video's --format is mp4 or gif");
        require!(has_fps || run.fps.is_none(), "--fps applies only to an .mp4 or a .gif");
        require!(
            layout == Layout::Flat || format == FileFormat::Png,
            "GenEval reads only PNG images"
        );
        Ok(Some(Self {
            folder: run.output.to_owned(),
            last: requests.id(requests.num_samples - 1),
            layout,
            format,
            fps: has_fps.then(|| run.fps.or(pipeline.defaults.fps).unwrap_or(1)),
        }))
    }

    /// Refuses a request whose samples could not be written.
    pub fn check(&self, fields: &RequestFields) -> Result<()> {
        let Some((container, fps)) = self.format.container().zip(self.fps) else { return Ok(()) };
        container.check(fields.width.unwrap_or(0), fields.height.unwrap_or(0), fps)
    }

    /// The path from the folder.
    pub fn name(&self, SampleId { prompt_index, sample_index }: SampleId) -> String {
        let extension = self.format.extension();
        let prompt_digits = self.last.prompt_index.to_string().len().max(5);
        let sample_digits = self.last.sample_index.to_string().len();
        match self.layout {
            Layout::Flat => {
                format!("{prompt_index:0prompt_digits$}-{sample_index:0sample_digits$}.{extension}")
            }
            Layout::Geneval => format!("{prompt_index:05}/samples/{sample_index:05}.{extension}"),
        }
    }

    /// GenEval's file for the sample's prompt.
    fn prompt_file(&self, id: SampleId) -> Option<PathBuf> {
        let path = || self.folder.join(format!("{:05}/{METADATA_FILE}", id.prompt_index));
        (self.layout == Layout::Geneval).then(path)
    }

    /// A file gets its name only once it is whole.
    pub fn has(&self, id: SampleId) -> bool {
        let is_there =
            |path: &Path| path.metadata().is_ok_and(|file| file.is_file() && file.len() > 0);
        is_there(&self.folder.join(self.name(id)))
            && self.prompt_file(id).is_none_or(|path| is_there(&path))
    }

    /// Writes the sample that is at `index` in `pixels`.
    pub fn write(
        &self,
        id: SampleId,
        row: &Row,
        pixels: &Pixels,
        index: usize,
        seed: u64,
    ) -> Result<()> {
        let path = self.folder.join(self.name(id));
        let mut outputs = Outputs::default();
        if let Some(prompt_file) = self.prompt_file(id) {
            let samples = path.with_file_name("");
            fs::create_dir_all(&samples).map_err(|error| Error::io("create", &samples, &error))?;
            // Replacing a file takes a hidden name, which a kill could leave behind.
            if !prompt_file.metadata().is_ok_and(|file| file.len() > 0) {
                let mut record = Value::from(row.columns.clone());
                record["prompt"] = row.prompt.as_str().into();
                remove_nulls(&mut record);
                outputs.add(&prompt_file, |file| writeln!(file, "{record}"))?;
            }
        }
        if let Some((container, fps)) = self.format.container().zip(self.fps) {
            outputs.add(&path, |file| container.write(pixels.frames(index), fps, file))?;
        } else {
            let (format, settings) = (Format::of(&path)?, pixels.settings(seed)?);
            outputs.add(&path, |file| format.write(&pixels.row(index), Some(&settings), file))?;
        }
        outputs.commit()
    }
}

/// GenEval asks whether a key such as `color` is present, and Parquet gives every row every key.
fn remove_nulls(value: &mut Value) {
    match value {
        Value::Object(object) => {
            object.retain(|_, value| !value.is_null());
            object.values_mut().for_each(remove_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_nulls),
        _ => {}
    }
}
