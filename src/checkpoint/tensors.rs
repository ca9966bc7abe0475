//! Named tensors in a file or a buffer: safetensors, GGUF, or a flattened bucket with a manifest.
//!
//! Files are read, never mapped: a trainer may overwrite them at any time, and touching a mapping
//! of a shortened file kills the process.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::SystemTime;

use rollflow_kernels::BlockType;
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::Deserialize;
use serde_json::Value;

use super::gguf::{self, Gguf};
use super::scales::Scales;
use crate::error::{Error, Result, failed, invalid, require};
use crate::files;

/// The metadata key under which a tensor message has its JSON.
pub const MESSAGE_KEY: &str = "rollflow";

/// The largest header that the safetensors format allows.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub enum Bytes<'a> {
    /// A message, or a file that is built in.
    Memory(Cow<'a, [u8]>),
    /// An open file, with the length and modification time that it had.
    Disk { file: File, when_opened: Stamp },
    /// This many bytes in a GPU's memory, which only its kernels can read.
    OnGpu(u64),
}

pub type Stamp = (u64, Option<SystemTime>);

pub struct Tensors<'a> {
    /// The name in error messages.
    pub name: String,
    pub metadata: HashMap<String, String>,
    gguf: Option<gguf::Metadata>,
    bytes: Bytes<'a>,
    entries: BTreeMap<String, Entry>,
}

pub(super) struct Entry {
    pub dtype: Dtype,
    pub blocks: Option<BlockType>,
    pub shape: Vec<usize>,
    pub start: u64,
}

pub type NamedTensors<'a> = BTreeMap<String, Stored<'a>>;

/// One of the [`Tensors`].
#[derive(Clone, Copy)]
pub struct Stored<'a> {
    pub dtype: Dtype,
    pub shape: &'a [usize],
    /// The offset in bytes.
    pub start: u64,
    pub within: &'a Tensors<'a>,
    /// A GGUF's quantized type. `dtype` is then U8, and `shape` counts weights.
    pub blocks: Option<BlockType>,
    pub scales: Option<Scales<'a>>,
    /// If set, rows 2i and 2i + 1 of each head are our rows i and i + `head_dim` / 2.
    pub interleaved_head_dim: Option<usize>,
}

/// A tensor's place in a bucket, in bytes, as SGLang's `flattened_bucket` lists it.
#[derive(Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Listing {
    name: String,
    shape: Vec<usize>,
    /// `bfloat16`, `float16` or `float32`, with or without `torch.`.
    dtype: String,
    start_idx: u64,
    end_idx: u64,
    /// The size in bytes or in elements.
    numel: Option<u64>,
}

fn stamp(file: &File) -> Stamp {
    file.metadata().map_or((0, None), |metadata| (metadata.len(), metadata.modified().ok()))
}

impl Bytes<'_> {
    pub fn open(path: &Path) -> Result<Self> {
        // Opening a pipe would wait for ever.
        require!(!files::is_stream(path), "{} is not a file", path.display());
        let file = File::open(path).map_err(|error| Error::io("read", path, &error))?;
        Ok(Self::Disk { when_opened: stamp(&file), file })
    }

    pub(super) fn length(&self) -> u64 {
        match self {
            Self::Memory(bytes) => bytes.len() as u64,
            Self::Disk { when_opened, .. } => when_opened.0,
            Self::OnGpu(length) => *length,
        }
    }

    pub(super) fn read(&self, name: &str, offset: u64, buffer: &mut [u8]) -> Result<()> {
        match self {
            Self::Memory(bytes) => {
                buffer.copy_from_slice(&bytes[offset as usize..][..buffer.len()]);
                Ok(())
            }
            Self::Disk { file, .. } => file
                .read_exact_at(buffer, offset)
                .map_err(|error| Error::io("read", name.as_ref(), &error)),
            Self::OnGpu(_) => Err(failed!("{name} is on a GPU")),
        }
    }
}

impl<'a> Tensors<'a> {
    /// Reads the header of a file of weights, in whichever format its first bytes show.
    pub fn of_weights(name: String, bytes: Bytes<'a>) -> Result<Self> {
        let mut magic = [0; gguf::MAGIC.len()];
        if bytes.length() >= magic.len() as u64 {
            bytes.read(&name, 0, &mut magic)?;
        }
        if magic != gguf::MAGIC {
            return Self::parse(name, bytes);
        }
        let (metadata, entries) =
            gguf::parse(&name, &bytes).map_err(|error| error.within(&name))?;
        Ok(Self { name, metadata: HashMap::new(), gguf: Some(metadata), bytes, entries })
    }

    /// Whether a file is named or starts as GGUF or safetensors does.
    pub fn may_be_in(path: &Path) -> bool {
        let mut start = [0; 9];
        let is_read = Bytes::open(path).and_then(|bytes| bytes.read("", 0, &mut start)).is_ok();
        let is_named = ["gguf", "safetensors"].contains(&files::extension(path).as_str());
        is_named || (is_read && (start.starts_with(gguf::MAGIC) || start[8] == b'{'))
    }

    pub fn gguf(&self) -> Option<Gguf<'_>> {
        Some(Gguf { name: &self.name, metadata: self.gguf.as_ref()?, bytes: &self.bytes })
    }

    /// The length, and for a file its modification time.
    pub fn stamp(&self) -> Stamp {
        match &self.bytes {
            Bytes::Disk { when_opened, .. } => *when_opened,
            other => (other.length(), None),
        }
    }

    /// Reads a safetensors document's header.
    pub fn parse(name: String, bytes: Bytes<'a>) -> Result<Self> {
        let length = bytes.length();
        let mut prefix = [0; 8];
        require!(length >= 8, "{name} is truncated: it has {length} bytes");
        bytes.read(&name, 0, &mut prefix)?;
        require!(&prefix != b"version ", "{name} is a Git LFS pointer; run `git lfs pull`");
        let header_length = u64::from_le_bytes(prefix);
        let has_header = header_length <= MAX_HEADER_BYTES;
        let is_page = !has_header && prefix.trim_ascii_start().starts_with(b"<");
        require!(!is_page, "{name} is a web page, so its download must have failed");
        require!(has_header, "{name} is not a safetensors file; pickles are never read");
        let data_start = 8 + header_length;
        require!(data_start <= length, "{name} is truncated: it ends inside its header");

        let mut header = vec![0; header_length as usize];
        bytes.read(&name, 8, &mut header)?;
        let header: Metadata = serde_json::from_slice(&header)
            .map_err(|error| invalid!("{name} has a broken safetensors header: {error}"))?;
        let expected = data_start.saturating_add(header.data_len() as u64);
        require!(length >= expected, "{name} is truncated: it has {length} of {expected} bytes");
        require!(length == expected, "{name} has {length} bytes where its header says {expected}");
        let entries = header.tensors().into_iter().map(|(tensor, info)| {
            let start = data_start + info.data_offsets.0 as u64;
            (tensor, Entry { dtype: info.dtype, blocks: None, shape: info.shape.clone(), start })
        });
        let metadata = header.metadata().clone().unwrap_or_default();
        Ok(Self { name, metadata, gguf: None, bytes, entries: entries.collect() })
    }

    /// A tensor message, and its JSON.
    pub fn message(bytes: Cow<'a, [u8]>) -> Result<(Self, Value)> {
        let tensors = Self::parse("the message".to_owned(), Bytes::Memory(bytes))?;
        let json = tensors.json(MESSAGE_KEY)?;
        Ok((tensors, json.unwrap_or_else(|| serde_json::json!({}))))
    }

    /// The tensors that `manifest` finds in all of `bytes`.
    pub fn bucket(name: String, bytes: Bytes<'a>, manifest: Vec<Listing>) -> Result<Self> {
        let entries = locate(manifest, 0, bytes.length())?;
        Ok(Self { name, metadata: HashMap::new(), gguf: None, bytes, entries })
    }

    /// The tensors that `manifest` finds in this document's only tensor.
    pub fn unflatten(self, manifest: Vec<Listing>) -> Result<Self> {
        let bucket = self.entries.values().next().filter(|_| self.entries.len() == 1);
        let Some(Entry { dtype: Dtype::U8, shape, start, .. }) = bucket else {
            return Err(invalid!("a message with a manifest has one tensor, of type U8"));
        };
        let entries = locate(manifest, *start, shape.iter().product::<usize>() as u64)?;
        Ok(Self { entries, ..self })
    }

    /// The same tensors, in a copy of their bytes.
    pub fn copied_to(self, bytes: Vec<u8>) -> Self {
        Self { bytes: Bytes::Memory(bytes.into()), ..self }
    }

    pub fn json(&self, key: &str) -> Result<Option<Value>> {
        let parsed = self.metadata.get(key).map(|text| files::parse_json(text)).transpose();
        parsed.map_err(|error| error.within(format!("the metadata key `{key}`")))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, Stored<'_>)> {
        self.entries.iter().map(|(name, Entry { dtype, blocks, shape, start })| {
            (
                name.as_str(),
                Stored { blocks: *blocks, ..Stored::plain(*dtype, shape, *start, self) },
            )
        })
    }

    pub fn by_name(&self) -> NamedTensors<'_> {
        self.iter().map(|(name, tensor)| (name.to_owned(), tensor)).collect()
    }

    /// Fails if a file was written to since it was opened, as what was read may mix two versions.
    pub fn check_unchanged(&self) -> Result<()> {
        match &self.bytes {
            Bytes::Disk { file, when_opened } if stamp(file) != *when_opened => {
                Err(failed!("{} changed while it was being read; try again", self.name))
            }
            _ => Ok(()),
        }
    }
}

fn locate(manifest: Vec<Listing>, first: u64, length: u64) -> Result<BTreeMap<String, Entry>> {
    let mut sorted: Vec<_> = manifest.iter().collect();
    sorted.sort_unstable_by_key(|&listing| (listing.start_idx, listing.end_idx, &listing.name));
    for (before, after) in sorted.iter().zip(sorted.iter().skip(1)) {
        let is_apart = before.end_idx <= after.start_idx;
        require!(is_apart, "tensors {} and {} overlap in the bucket", before.name, after.name);
    }
    let mut entries = BTreeMap::new();
    for Listing { name, shape, dtype, start_idx: start, end_idx: end, numel } in manifest {
        let (known, size) = match dtype.trim_start_matches("torch.").to_lowercase().as_str() {
            "bfloat16" | "bf16" => (Dtype::BF16, 2),
            "float16" | "f16" => (Dtype::F16, 2),
            "float32" | "f32" => (Dtype::F32, 4),
            _ => {
                return Err(invalid!("tensor {name} is {dtype}; weights must be F32, BF16 or F16"));
            }
        };
        require!(
            start <= end && end <= length,
            "tensor {name} is listed at bytes {start} to {end}, but the bucket has {length}"
        );
        let needed =
            shape.iter().try_fold(size, |bytes: u64, &axis| bytes.checked_mul(axis as u64));
        let bytes = end - start;
        let fits = needed == Some(bytes);
        require!(fits, "tensor {name} has {bytes} bytes, which is not {dtype} {shape:?}");
        let is_counted = numel.is_none_or(|count| count == bytes || count == bytes / size);
        require!(is_counted, "the numel of tensor {name} is neither its bytes nor its elements");
        require!(!entries.contains_key(&name), "tensor {name} is listed twice");
        entries.insert(name, Entry { dtype: known, blocks: None, shape, start: first + start });
    }
    Ok(entries)
}

impl<'a> Stored<'a> {
    pub(super) fn plain(
        dtype: Dtype,
        shape: &'a [usize],
        start: u64,
        within: &'a Tensors<'a>,
    ) -> Self {
        Self { dtype, shape, start, within, blocks: None, scales: None, interleaved_head_dim: None }
    }

    /// As users know it, such as `bf16`, `f8_e4m3` or `Q4_K`.
    pub fn type_name(&self) -> String {
        self.blocks
            .map_or_else(|| self.dtype.to_string().to_lowercase(), |kind| format!("{kind:?}"))
    }

    /// Fills `buffer` from `offset` bytes into the tensor.
    pub fn read(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        self.within.bytes.read(&self.within.name, self.start + offset as u64, buffer)
    }
}
