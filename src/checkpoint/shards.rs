//! A component's files of weights.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Deserialize;

use super::contents::{self, Part};
use super::tensors::Stamp;
use super::{Checkpoint, Class, MESSAGE_KEY, NamedTensors, Tensors, gguf, original_names, scales};
use crate::error::{Result, invalid, listed, require};

/// The stems of weight files' names, by the library that saved them.
pub const DIFFUSERS_STEM: &str = "diffusion_pytorch_model";
pub const TRANSFORMERS_STEM: &str = "model";

/// In order of preference. The hub is asked for files by name, so only these are found there.
const KNOWN_VARIANTS: [&str; 4] = ["", ".fp16", ".bf16", ".fp32"];

const MAX_SPLITS: u64 = 1024;

pub struct Shards {
    /// The index or single file that was chosen.
    pub entry: String,
    files: Vec<Tensors<'static>>,
    /// Whether a user named the file, which may then be in its maker's layout or in ComfyUI's.
    pub is_single_file: bool,
    /// From the folder's `quantization_config`.
    block_size: Option<[usize; 2]>,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Shards {
    /// Opens the plain files in `folder` whose names start with `stem`, or else a variant's.
    pub fn open(checkpoint: &Checkpoint, folder: &str, stem: &str) -> Result<Self> {
        const ADAPTER: &str = "adapter_config.json";
        let folder = &checkpoint.folder(folder);
        require!(
            stem != TRANSFORMERS_STEM || folder.find(ADAPTER)?.is_none(),
            "{} is an adapter, which transformers would add to the weights beside it; \
             move it to a folder of its own, and load it with --lora",
            folder.place(ADAPTER)
        );
        for variant in KNOWN_VARIANTS {
            if let Some(shards) = Self::of_variant(folder, stem, variant)? {
                return Ok(shards);
            }
        }
        let variants = variants_on_disk(folder, stem)?;
        require!(
            variants.len() < 2,
            "{} exists only as the variants {}; rename the one to load, or remove the others",
            folder.place(&format!("{stem}.safetensors")),
            listed(&variants)
        );
        let found = variants.first().map(|variant| Self::of_variant(folder, stem, variant));
        found.transpose()?.flatten().ok_or_else(|| {
            folder.missing(&format!(
                "{stem}.safetensors (whole, sharded or a variant; pickled .bin files are never read)"
            ))
        })
    }

    /// A single file, or all the parts of a split GGUF.
    pub(super) fn of_file(folder: &Checkpoint, file: &str) -> Result<Option<Self>> {
        let Some(named) = folder.tensors(file)? else { return Ok(None) };
        let entry = named.name.clone();
        let count = named.gguf().and_then(|gguf| gguf.get("split.count").as_u64()).unwrap_or(1);
        let mut files = vec![named];
        if count > 1 {
            let numbered = file
                .strip_suffix(&format!("-of-{count:05}.gguf"))
                .and_then(|rest| rest.rsplit_once('-'));
            let (stem, _) = numbered.filter(|_| count <= MAX_SPLITS).ok_or_else(|| {
                invalid!("{entry} is one of {count} parts, so its name must end like -00001-of-{count:05}.gguf")
            })?;
            let names = Vec::from_iter(
                (1..=count).map(|part| format!("{stem}-{part:05}-of-{count:05}.gguf")),
            );
            files = open_all(folder, &names)?;
        }
        Ok(Some(Self { entry, files, is_single_file: true, block_size: None }))
    }

    /// `variant` is empty, or starts with a dot.
    fn of_variant(folder: &Checkpoint, stem: &str, variant: &str) -> Result<Option<Self>> {
        let mut names = vec![
            format!("{stem}.safetensors.index{variant}.json"),
            format!("{stem}{variant}.safetensors"),
        ];
        // Saving over a checkpoint can leave a stale index beside a single file, or the reverse.
        // Each library is followed in its own folders, so that we read what the trainer reads.
        if stem == TRANSFORMERS_STEM {
            names.reverse();
        }
        if !variant.is_empty() {
            // Where earlier releases of diffusers put the variant in an index's name.
            names.push(format!("{stem}.safetensors{variant}.index.json"));
            names.push(format!("{stem}{variant}.safetensors.index.json"));
        }
        for name in names {
            let files = match name.ends_with(".json") {
                true => Self::indexed(folder, &name)?,
                false => folder.tensors(&name)?.map(|file| vec![file]),
            };
            if let Some(files) = files {
                let config = folder.optional_json("config.json")?.unwrap_or_default();
                let block_size = scales::block_size(&config)
                    .map_err(|error| error.within(folder.place("config.json")))?;
                return Ok(Some(Self {
                    entry: folder.in_source(&name),
                    files,
                    is_single_file: false,
                    block_size,
                }));
            }
        }
        Ok(None)
    }

    fn indexed(folder: &Checkpoint, index: &str) -> Result<Option<Vec<Tensors<'static>>>> {
        let Some(Index { weight_map }) = folder.optional_json(index)? else { return Ok(None) };
        let names = Vec::from_iter(weight_map.into_values().collect::<BTreeSet<_>>());
        let place = folder.place(index);
        for name in &names {
            let is_plain = Path::new(name).file_name() == Some(name.as_ref());
            require!(is_plain, "{place} names `{name}`, which is outside its folder");
        }
        open_all(folder, &names).map(Some)
    }

    /// Whether it is one of rollflow's own tensor messages, such as a trajectory.
    pub fn is_message(&self) -> bool {
        self.files.iter().any(|file| !matches!(file.json(MESSAGE_KEY), Ok(None)))
    }

    pub fn gguf(&self) -> Option<gguf::Gguf<'_>> {
        self.files.first()?.gguf()
    }

    /// A component's weights with their scales. All but a denoiser's have diffusers' or transformers'
    /// names.
    pub fn weights(&self, component: &str, class: &Class) -> Result<NamedTensors<'_>> {
        match self.is_single_file {
            true => self.weights_of(&contents::select(&self.tensors()?, component, class)?),
            false => self.with_scales(self.tensors()?, ""),
        }
    }

    /// The same for one part of a single file.
    pub fn weights_of(&self, Part { prefix, .. }: &Part) -> Result<NamedTensors<'_>> {
        let strip =
            |(name, tensor): (String, _)| Some((name.strip_prefix(prefix)?.to_owned(), tensor));
        let mut tensors = self.tensors()?.into_iter().filter_map(strip).collect();
        if let Some(gguf) = self.gguf() {
            tensors = gguf::to_transformers(gguf, tensors)?;
        }
        self.with_scales(tensors, prefix).map(original_names::rename)
    }

    fn with_scales<'a>(&self, tensors: NamedTensors<'a>, prefix: &str) -> Result<NamedTensors<'a>> {
        let metadata =
            self.files.first().map(|file| file.json("_quantization_metadata")).transpose()?;
        let metadata = metadata.flatten().unwrap_or_default();
        scales::attach(tensors, &scales::Context { prefix, metadata, block_size: self.block_size })
    }

    /// As they are stored.
    pub fn tensors(&self) -> Result<NamedTensors<'_>> {
        let mut tensors = BTreeMap::new();
        for (name, stored) in self.files.iter().flat_map(Tensors::iter) {
            if let Some(duplicate) = tensors.insert(name.to_owned(), stored) {
                let [one, other] = [duplicate, stored].map(|tensor| &tensor.within.name);
                return Err(invalid!("tensor {name} is in both {one} and {other}"));
            }
        }
        Ok(tensors)
    }

    /// Each file's length and modification time.
    pub fn stamps(&self) -> Vec<Stamp> {
        self.files.iter().map(Tensors::stamp).collect()
    }

    pub fn check_unchanged(&self) -> Result<()> {
        self.files.iter().try_for_each(Tensors::check_unchanged)
    }
}

fn open_all(folder: &Checkpoint, names: &[String]) -> Result<Vec<Tensors<'static>>> {
    folder.prefetch(names)?;
    names.iter().map(|name| folder.tensors(name)?.ok_or_else(|| folder.missing(name))).collect()
}

/// The variants, such as `.fp16`, in the names of a folder's single files and indexes.
fn variants_on_disk(folder: &Checkpoint, stem: &str) -> Result<Vec<String>> {
    let variant = |name: &String| {
        let rest = name.strip_prefix(stem)?;
        let variant = match rest.strip_suffix(".json") {
            Some(index) if index.contains(".index") && index.contains(".safetensors") => {
                index.replacen(".index", "", 1).replacen(".safetensors", "", 1)
            }
            Some(_) => return None,
            None => rest.strip_suffix(".safetensors")?.to_owned(),
        };
        let is_shard = variant.contains("-of-");
        (variant.starts_with('.') && !is_shard).then_some(variant)
    };
    let names = folder.listing()?.unwrap_or_default();
    Ok(Vec::from_iter(names.iter().filter_map(variant).collect::<BTreeSet<_>>()))
}
