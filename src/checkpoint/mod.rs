//! Checkpoints in the layout of diffusers or of transformers: built in, in a folder, or on the hub.
//! Single files can stand in for any of a checkpoint's components, or for all of it.

mod chat;
mod class;
pub mod contents;
mod demo;
mod gguf;
mod hub;
mod original_names;
mod replacements;
pub mod scales;
mod shards;
mod tensors;
mod tokenizer;
mod weight_path;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::{Error, ErrorKind, Result, from_json, require};
use crate::files;
use crate::progress::Report;
pub use chat::ChatTemplate;
pub use class::{Class, Keys};
pub use hub::is_repository_id;
pub use shards::{DIFFUSERS_STEM, Shards, TRANSFORMERS_STEM};
pub use tensors::{Bytes, Listing, MESSAGE_KEY, NamedTensors, Stamp, Stored, Tensors};
pub use tokenizer::{LlmTokenizer, Tokenizer, TokenizerClass, Tokens};
pub use weight_path::{WeightPath, component_paths};

pub const DEMO: &str = "demo";

#[derive(Clone)]
pub struct Checkpoint<'a> {
    name: String,
    source: Arc<Source>,
    /// The subfolder's path and a slash, if this was made by [`folder`](Self::folder).
    prefix: String,
    report: Report<'a>,
    /// The file that the model was named by. It has weights, and `source` has all else.
    file: Option<Box<WeightPath<'a>>>,
    /// What stands in for components, by their names.
    replaced: BTreeMap<String, WeightPath<'a>>,
}

enum Source {
    Demo,
    /// Configurations by file name, over the demo's, and no weights.
    Random(Value),
    /// The text of each file, made from a GGUF's metadata.
    Described(BTreeMap<&'static str, String>),
    Folder(PathBuf),
    Hub(Box<hub::Hub>),
}

/// Where one of a checkpoint's files is.
enum Location {
    Embedded(&'static [u8]),
    Disk(PathBuf),
}

impl<'a> Checkpoint<'a> {
    fn new(name: &str, source: Source, report: Report<'a>) -> Self {
        let (name, source) = (name.to_owned(), source.into());
        Self { name, source, prefix: String::new(), report, file: None, replaced: BTreeMap::new() }
    }

    /// `name` is `demo`, a folder, a file, or a hub id with or without a file, in that order of
    /// precedence. Only a file is fetched.
    pub fn open(name: &str, revision: Option<&str>, report: Report<'a>) -> Result<Self> {
        match WeightPath::of_file(name, revision, report)? {
            Some(file) => Self::of_file(file),
            None => Self::of_folder(name, revision, report),
        }
    }

    fn of_folder(name: &str, revision: Option<&str>, report: Report<'a>) -> Result<Self> {
        let path = Path::new(name);
        let source = if name == DEMO {
            Source::Demo
        } else if path.is_dir() {
            Source::Folder(path.to_owned())
        } else if hub::is_repository_id(name) {
            Source::Hub(hub::Hub::new(name, revision)?.into())
        } else {
            let message = format!(
                "model `{name}` is not a folder, a file, a hub id (owner/name) or `{DEMO}`; a file on the hub is owner/name/file"
            );
            return Err(Error::new(ErrorKind::NotFound, message));
        };
        let can_apply = revision.is_none() || matches!(source, Source::Hub(_));
        require!(can_apply, "a revision applies only to hub ids, and `{name}` is not one");
        Ok(Self::new(name, source, report))
    }

    /// A model that has only `files`, a JSON object of configurations, and random weights.
    pub fn random(name: &str, files: &str, report: Report<'a>) -> Result<Self> {
        Ok(Self::new(name, Source::Random(files::parse_json(files)?), report))
    }

    /// A subfolder, as a checkpoint of its own.
    pub fn folder(&self, folder: &str) -> Self {
        let prefix =
            if folder.is_empty() { self.prefix.clone() } else { self.in_source(folder) + "/" };
        Self { prefix, file: None, replaced: BTreeMap::new(), ..self.clone() }
    }

    fn in_source(&self, file: &str) -> String {
        format!("{}{file}", self.prefix)
    }

    /// The configurations that were given to [`random`](Self::random).
    pub fn random_files(&self) -> Option<&Value> {
        if let Source::Random(files) = &*self.source { Some(files) } else { None }
    }

    pub fn report(&self) -> Report<'a> {
        self.report
    }

    /// Whether `name` is better read as a model than as a file, which may be missing.
    pub fn is_named_by(name: &str) -> bool {
        let path = Path::new(name);
        let could_be_file = name.ends_with(".safetensors")
            || name.ends_with(".gguf")
            || name.ends_with(".png")
            || path.parent().is_some_and(Path::is_dir);
        name == DEMO || path.is_dir() || (hub::is_repository_id(name) && !could_be_file)
    }

    pub fn name(&self) -> &str {
        self.file.as_ref().map_or(&self.name, |file| &file.given)
    }

    /// The commit that a hub checkpoint's files come from.
    pub fn commit(&self) -> Option<&str> {
        match &*self.file.as_ref().map_or(self, |file| &file.root).source {
            Source::Hub(hub) => hub.commit(),
            _ => None,
        }
    }

    /// A step count that suits this checkpoint better than its family's.
    pub fn default_steps(&self) -> Option<usize> {
        matches!(*self.source, Source::Demo).then_some(demo::STEPS)
    }

    /// False only for a local checkpoint, since the hub is never asked for a listing.
    pub fn may_have_folder(&self, folder: &str) -> bool {
        !matches!(&*self.source, Source::Folder(root) if !root.join(self.in_source(folder)).is_dir())
    }

    /// The names of the files, if the checkpoint is a local folder.
    fn listing(&self) -> Result<Option<Vec<String>>> {
        let Source::Folder(root) = &*self.source else { return Ok(None) };
        let path = root.join(&self.prefix);
        if !path.is_dir() {
            return Ok(Some(Vec::new()));
        }
        let name = |entry: std::fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        let names = path.read_dir().and_then(|list| list.map(|entry| entry.map(name)).collect());
        names.map(Some).map_err(|error| Error::io("list", &path, &error))
    }

    /// Reads the header of a file of weights, if there is one of that name.
    pub fn tensors(&self, file: &str) -> Result<Option<Tensors<'static>>> {
        let bytes = match self.find(file)? {
            Some(Location::Embedded(bytes)) => Bytes::Memory(bytes.into()),
            Some(Location::Disk(path)) => Bytes::open(&path)?,
            None => return Ok(None),
        };
        Tensors::of_weights(self.place(file), bytes).map(Some)
    }

    /// Downloads these files in parallel, if they are on the hub.
    fn prefetch(&self, files: &[String]) -> Result<()> {
        let Source::Hub(hub) = &*self.source else { return Ok(()) };
        let files: Vec<String> = files.iter().map(|file| self.in_source(file)).collect();
        hub.fetch(&files, self.report).map(drop)
    }

    fn find(&self, file: &str) -> Result<Option<Location>> {
        let file = self.in_source(file);
        Ok(match &*self.source {
            Source::Demo | Source::Random(_) => demo::file(&file).map(Location::Embedded),
            Source::Described(_) => None,
            Source::Folder(root) => {
                Some(root.join(file)).filter(|path| path.is_file()).map(Location::Disk)
            }
            Source::Hub(hub) => {
                hub.fetch(&[file], self.report)?.pop().flatten().map(Location::Disk)
            }
        })
    }

    #[cfg(test)]
    pub fn path(&self, file: &str) -> Result<PathBuf> {
        match self.find(file)? {
            Some(Location::Disk(path)) => Ok(path),
            _ => Err(self.missing(file)),
        }
    }

    pub fn missing(&self, file: &str) -> Error {
        let why = match &*self.source {
            Source::Hub(hub) => hub.why_missing(),
            _ => {
                let names = self.listing().ok().flatten().unwrap_or_default();
                let gguf = names.iter().filter(|name| name.ends_with(".gguf")).min();
                gguf.map(|name| {
                    format!("; to load a single file, name it, as in {}", self.place(name))
                })
                .unwrap_or_default()
            }
        };
        let file = self.in_source(file);
        Error::new(ErrorKind::NotFound, format!("{} has no {file}{why}", self.name))
    }

    /// A file's path as errors show it.
    pub fn place(&self, file: &str) -> String {
        match *self.source {
            Source::Described(_) => format!("{} (read as {file})", self.name),
            _ => format!("{}/{}", self.name.trim_end_matches('/'), self.in_source(file)),
        }
    }

    fn text(&self, file: &str) -> Result<Option<String>> {
        if let Source::Random(files) = &*self.source
            && let Some(config) = files.get(self.in_source(file))
        {
            return Ok(Some(config.to_string()));
        }
        if let Source::Described(files) = &*self.source {
            return Ok(files.get(self.in_source(file).as_str()).cloned());
        }
        let bytes = match self.find(file)? {
            Some(Location::Embedded(bytes)) => Cow::Borrowed(bytes),
            Some(Location::Disk(path)) => Cow::Owned(files::read(&path)?),
            None => return Ok(None),
        };
        files::decode_text(&bytes).map(Some).map_err(|error| error.within(self.place(file)))
    }

    pub fn optional_json<T: DeserializeOwned>(&self, file: &str) -> Result<Option<T>> {
        let parsed = self.text(file)?.map(|text| files::parse_json(&text).and_then(from_json));
        parsed.transpose().map_err(|error| error.within(self.place(file)))
    }

    /// One of rollflow's own files, which the hub is not asked for.
    pub fn local_json<T: DeserializeOwned>(&self, file: &str) -> Result<Option<T>> {
        let is_local = matches!(*self.source, Source::Demo | Source::Folder(_));
        if is_local { self.optional_json(file) } else { Ok(None) }
    }

    /// The keys that `class` reads from a configuration file, with its defaults for absent ones.
    pub fn resolved(&self, file: &str, class: &Class) -> Result<Keys> {
        self.optional_resolved(file, class)?.ok_or_else(|| self.missing(file))
    }

    pub fn optional_resolved(&self, file: &str, class: &Class) -> Result<Option<Keys>> {
        let resolved = self.optional_json(file)?.map(|given| class.resolve(given)).transpose();
        resolved.map_err(|error| error.within(self.place(file)))
    }

    /// Reads a configuration file as `class` does, and checks that we can run what it describes.
    pub fn config_of<T: Config>(&self, file: &str, class: &Class) -> Result<T> {
        let config = from_json::<T>(self.resolved(file, class)?.into());
        let checked = config.and_then(|config| config.check().map(|()| config));
        checked.map_err(|error| error.within(self.place(file)))
    }
}

/// The keys that we read from a configuration file.
pub trait Config: DeserializeOwned {
    fn check(&self) -> Result<()>;
}

/// Bounds far above any real model's, under which sizes can be multiplied without overflow.
pub const MAX_LAYERS: usize = 1 << 10;
pub const MAX_FEATURES: usize = 1 << 20;

pub fn check_sizes(max: usize, sizes: &[(&str, usize)]) -> Result<()> {
    for &(name, size) in sizes {
        require!((1..=max).contains(&size), "{name} is {size}, outside 1 to {max}");
    }
    Ok(())
}
