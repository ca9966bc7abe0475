//! A component's safetensors files.
//!
//! They are read, never mapped: a trainer may overwrite them at any time, and touching a mapping
//! of a shortened file kills the process.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::SystemTime;

use safetensors::tensor::{Metadata, TensorInfo};
use serde::Deserialize;

use super::{Checkpoint, Location};
use crate::error::{Error, Result, failed, invalid, require};

/// What the names of weight files start with, by the library that saved them.
pub const DIFFUSERS_STEM: &str = "diffusion_pytorch_model";
pub const TRANSFORMERS_STEM: &str = "model";

/// The largest header that the safetensors format allows.
const MOST_HEADER_BYTES: u64 = 100_000_000;

pub struct Shards {
    /// The index or single file that was chosen.
    pub entry: String,
    files: Vec<Shard>,
}

struct Shard {
    name: String,
    bytes: Bytes,
    data_start: u64,
    metadata: Metadata,
}

enum Bytes {
    Binary(&'static [u8]),
    Disk { file: File, when_opened: Stamp },
}

type Stamp = (u64, Option<SystemTime>);

/// A tensor in a shard.
#[derive(Clone, Copy)]
pub struct Stored<'a> {
    pub info: &'a TensorInfo,
    shard: &'a Shard,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Shards {
    /// Opens the plain files in `folder` whose names start with `stem`, or else the fp16 variant.
    /// Folders hold both side by side, so they are found by name and never by pattern.
    pub fn open(checkpoint: &Checkpoint, folder: &str, stem: &str) -> Result<Self> {
        // Saving over a checkpoint can leave a stale index beside a single file, or the reverse.
        // Each library is followed in its own folders, so that we read what the trainer reads.
        let mut forms = [Self::sharded, Self::single];
        if stem == TRANSFORMERS_STEM {
            forms.reverse();
        }
        for variant in ["", ".fp16"] {
            for form in forms {
                if let Some(shards) = form(checkpoint, folder, stem, variant)? {
                    return Ok(shards);
                }
            }
        }
        Err(checkpoint.missing(&format!("{folder}/{stem}.safetensors (whole, sharded or .fp16; pickled .bin files are never read)")))
    }

    fn single(
        checkpoint: &Checkpoint,
        folder: &str,
        stem: &str,
        variant: &str,
    ) -> Result<Option<Self>> {
        let entry = format!("{folder}/{stem}{variant}.safetensors");
        Ok(Shard::open(checkpoint, &entry)?.map(|shard| Self { files: vec![shard], entry }))
    }

    fn sharded(
        checkpoint: &Checkpoint,
        folder: &str,
        stem: &str,
        variant: &str,
    ) -> Result<Option<Self>> {
        let entry = format!("{folder}/{stem}.safetensors.index{variant}.json");
        let Some(index) = checkpoint.optional_json::<Index>(&entry)? else { return Ok(None) };
        let names: BTreeSet<&String> = index.weight_map.values().collect();
        let files = names.into_iter().map(|name| {
            let is_plain = Path::new(name).file_name() == Some(name.as_ref());
            require!(is_plain, "{entry} names `{name}`, which is outside its folder");
            let name = format!("{folder}/{name}");
            Shard::open(checkpoint, &name)?.ok_or_else(|| checkpoint.missing(&name))
        });
        Ok(Some(Self { files: files.collect::<Result<_>>()?, entry }))
    }

    pub fn tensors(&self) -> Result<BTreeMap<String, Stored<'_>>> {
        let mut tensors = BTreeMap::new();
        for shard in &self.files {
            for (name, info) in shard.metadata.tensors() {
                if let Some(twin) = tensors.insert(name.clone(), Stored { info, shard }) {
                    return Err(invalid!(
                        "tensor {name} is in both {} and {}",
                        twin.shard.name,
                        shard.name
                    ));
                }
            }
        }
        Ok(tensors)
    }

    /// Fails if a file was written to since it was opened, as what was read may mix two versions.
    pub fn check_unchanged(&self) -> Result<()> {
        for shard in &self.files {
            if matches!(&shard.bytes, Bytes::Disk { file, when_opened } if stamp(file) != *when_opened)
            {
                return Err(failed!("{} changed while it was being read; try again", shard.name));
            }
        }
        Ok(())
    }
}

fn stamp(file: &File) -> Stamp {
    file.metadata().map_or((0, None), |metadata| (metadata.len(), metadata.modified().ok()))
}

impl Bytes {
    fn length(&self) -> u64 {
        match self {
            Self::Binary(bytes) => bytes.len() as u64,
            Self::Disk { when_opened, .. } => when_opened.0,
        }
    }

    fn read(&self, name: &str, offset: u64, buffer: &mut [u8]) -> Result<()> {
        match self {
            Self::Binary(bytes) => {
                buffer.copy_from_slice(&bytes[offset as usize..][..buffer.len()]);
                Ok(())
            }
            Self::Disk { file, .. } => file
                .read_exact_at(buffer, offset)
                .map_err(|error| Error::io("read", name.as_ref(), &error)),
        }
    }
}

impl Shard {
    fn open(checkpoint: &Checkpoint, file: &str) -> Result<Option<Self>> {
        let bytes = match checkpoint.find(file)? {
            Some(Location::Binary(bytes)) => Bytes::Binary(bytes),
            Some(Location::Disk(path)) => {
                let file = File::open(&path).map_err(|error| Error::io("read", &path, &error))?;
                Bytes::Disk { when_opened: stamp(&file), file }
            }
            None => return Ok(None),
        };
        let (name, length) = (checkpoint.place(file), bytes.length());
        let mut prefix = [0; 8];
        require!(length >= 8, "{name} is truncated: it has {length} bytes");
        bytes.read(&name, 0, &mut prefix)?;
        require!(&prefix != b"version ", "{name} is a Git LFS pointer; run `git lfs pull`");
        let header_length = u64::from_le_bytes(prefix);
        require!(header_length <= MOST_HEADER_BYTES, "{name} is not a safetensors file");
        let data_start = 8 + header_length;
        require!(data_start <= length, "{name} is truncated: it ends inside its header");

        let mut header = vec![0; header_length as usize];
        bytes.read(&name, 8, &mut header)?;
        let metadata: Metadata = serde_json::from_slice(&header)
            .map_err(|error| invalid!("{name} has a broken safetensors header: {error}"))?;
        let expected = data_start.saturating_add(metadata.data_len() as u64);
        require!(length >= expected, "{name} is truncated: it has {length} of {expected} bytes");
        require!(length == expected, "{name} has {length} bytes where its header says {expected}");
        Ok(Some(Self { name, bytes, data_start, metadata }))
    }
}

impl Stored<'_> {
    /// Fills `buffer` from `offset` bytes into the tensor.
    pub fn read(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        let start = self.shard.data_start + (self.info.data_offsets.0 + offset) as u64;
        self.shard.bytes.read(&self.shard.name, start, buffer)
    }
}
