//! A path that a user gives for weights: a file or a folder, here or on the hub.

use std::path::Path;

use super::{Checkpoint, DEMO, Shards, is_repository_id};
use crate::error::{Error, ErrorKind, Result, invalid, require};
use crate::progress::Report;

const PICKLE_ENDINGS: [&str; 4] = [".bin", ".ckpt", ".pt", ".pth"];

#[derive(Clone)]
pub struct WeightPath<'a> {
    /// As it was typed, with `~` expanded.
    pub given: String,
    /// A local folder or a repository.
    pub root: Checkpoint<'a>,
    /// A file in `root`. On the hub it may also be a folder.
    pub within: Option<String>,
}

impl<'a> WeightPath<'a> {
    /// Fetches nothing.
    pub fn new(path: &str, revision: Option<&str>, report: Report<'a>) -> Result<Self> {
        // A shell expands no tilde after an equals sign, nor in a configuration file.
        let home = || std::env::home_dir()?.into_os_string().into_string().ok();
        let path = &*shellexpand::tilde_with_context(path, home);
        let local = Path::new(path);
        let id_end = path.match_indices('/').nth(1).map_or(path.len(), |(index, _)| index);
        let id = &path[..id_end];
        let in_hub = path
            .get(id_end + 1..)
            .map(|rest| rest.trim_end_matches('/'))
            .filter(|rest| !rest.is_empty());
        let is_mistyped = [".safetensors", ".gguf"].iter().any(|ending| id.ends_with(ending))
            || path.split('/').any(|part| part == "..");
        let local_file = local.parent().zip(local.file_name()).filter(|_| local.is_file());
        // The dot keeps a folder that is called `demo` from being the built-in model.
        let (root, within) = if local.is_dir() {
            (Path::new(".").join(local), None)
        } else if let Some((folder, name)) = local_file {
            (Path::new(".").join(folder), name.to_str())
        } else if is_repository_id(id) && !is_mistyped && !Path::new(id).exists() {
            (id.into(), in_hub)
        } else {
            let message = format!("`{path}` is not a file, a folder or a hub id (owner/name/file)");
            return Err(Error::new(ErrorKind::NotFound, message));
        };
        let mut root = Checkpoint::of_folder(&root.to_string_lossy(), revision, report)?;
        // Errors show the path as it was typed.
        if !path.starts_with("./") && root.name != "./" {
            root.name = root.name.trim_start_matches("./").to_owned();
        }
        Ok(Self { given: path.to_owned(), root, within: within.map(str::to_owned) })
    }

    /// `None` unless `name` is a local file, or has the form of one on the hub.
    pub fn of_file(name: &str, revision: Option<&str>, report: Report<'a>) -> Result<Option<Self>> {
        let path = Path::new(name);
        let is_file =
            name != DEMO && (path.is_file() || (!path.exists() && path.extension().is_some()));
        let found = is_file.then(|| Self::new(name, revision, report)).transpose();
        match found {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            found => Ok(found?.filter(|path| path.within.is_some())),
        }
    }

    pub fn is_pickle(&self) -> bool {
        self.within
            .as_ref()
            .is_some_and(|file| PICKLE_ENDINGS.iter().any(|ending| file.ends_with(ending)))
    }

    /// Downloads the file if need be. `None` if the path is a folder.
    pub fn file(&self) -> Result<Option<Shards>> {
        let Some(file) = &self.within else { return Ok(None) };
        // A local file is known by its bytes, but a pickle is not worth downloading.
        let is_local = Path::new(&self.given).is_file();
        require!(is_local || !self.is_pickle(), "{} is a pickle, which is never read", self.given);
        let found = Shards::of_file(&self.root, file)?;
        match found.is_none()
            && [".safetensors", ".gguf"].iter().any(|ending| file.ends_with(ending))
        {
            true => Err(self
                .root
                .missing(file)
                .within(format!("there is no local file {}", self.given))),
            false => Ok(found),
        }
    }

    /// For a path that is not a file. In a whole pipeline, it is the component's folder.
    pub(super) fn folder_for(&self, component: &str) -> Result<Checkpoint<'a>> {
        let folder = self.root.folder(self.within.as_deref().unwrap_or_default());
        let is_pipeline = folder.find("model_index.json")?.is_some()
            || folder.find(&format!("{component}/config.json"))?.is_some();
        Ok(if is_pipeline { folder.folder(component) } else { folder })
    }
}

/// `--transformer-path` and `--component-path`, as pairs of a component and a path.
pub fn component_paths(
    transformers: &[String],
    components: &[String],
) -> Result<Vec<(String, String)>> {
    const EXPERTS: [&str; 2] = ["transformer", "transformer_2"];
    let mut paths = Vec::new();
    for given in transformers {
        let aimed = given.rsplit_once('@').filter(|_| !Path::new(given).exists());
        let (path, expert) = aimed.unwrap_or((given, EXPERTS[0]));
        require!(
            EXPERTS.contains(&expert) || !Path::new(path).exists(),
            "transformer_path ends in @{expert}; an expert is transformer (high noise) or transformer_2 (low noise)"
        );
        paths.push(if EXPERTS.contains(&expert) {
            (expert, path)
        } else {
            (EXPERTS[0], given.as_str())
        });
    }
    for given in components {
        let named = given.split_once('=').filter(|(name, _)| !name.contains('/'));
        let (name, path) = named.ok_or_else(|| {
            invalid!("component_path takes NAME=PATH, such as vae=FILE, not `{given}`")
        })?;
        paths.push((name.trim(), path));
    }
    for (index, (name, _)) in paths.iter().enumerate() {
        let advice = if *name == EXPERTS[0] {
            "; end the low-noise expert's with @transformer_2"
        } else {
            ""
        };
        require!(
            paths[..index].iter().all(|(other, _)| other != name),
            "two paths are given for {name}{advice}"
        );
    }
    Ok(paths.into_iter().map(|(name, path)| (name.to_owned(), path.to_owned())).collect())
}
