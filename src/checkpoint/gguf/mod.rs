//! GGUF's header. candle's reader refuses a whole file for one tensor of five axes, as WAN has.
//!
//! Every count and length is checked against the bytes that are left, and arrays stay in the file
//! until they are asked for, so a header cannot make us allocate more than its file justifies.

mod language_model;
mod names;
#[cfg(test)]
mod tests;
mod tokenizer;

use std::collections::BTreeMap;

use rollflow_kernels::BlockType;
use safetensors::Dtype;
use serde_json::Value;

use super::MAX_FEATURES;
use super::tensors::{Bytes, Entry};
use crate::error::{Result, invalid, require};
pub use language_model::language_model_files;
pub use names::to_transformers;

pub const MAGIC: &[u8] = b"GGUF";

/// Far above any real file's.
const MAX_ENTRIES: u64 = 1 << 16;
const MAX_AXES: u32 = 8;
const MAX_STRING_BYTES: u64 = 1 << 26;

const STRING: u32 = 8;
const ARRAY: u32 = 9;

/// The types that we do not read, by id.
#[rustfmt::skip]
const OTHER_TYPES: [(u32, &str); 21] = [
    (9, "Q8_1"), (15, "Q8_K"), (16, "IQ2_XXS"), (17, "IQ2_XS"), (18, "IQ3_XXS"), (19, "IQ1_S"),
    (20, "IQ4_NL"), (21, "IQ3_S"), (22, "IQ2_S"), (23, "IQ4_XS"), (25, "I16"), (26, "I32"),
    (27, "I64"), (28, "F64"), (29, "IQ1_M"), (34, "TQ1_0"), (35, "TQ2_0"), (39, "MXFP4"),
    (40, "NVFP4"), (41, "Q1_0"), (24, "I8"),
];

#[derive(Default)]
pub struct Metadata {
    pub scalars: BTreeMap<String, Value>,
    arrays: BTreeMap<String, Array>,
}

#[derive(Clone, Copy)]
struct Array {
    item_type: u32,
    length: u64,
    start: u64,
}

/// A file's metadata, with the bytes that its arrays lie in.
#[derive(Clone, Copy)]
pub struct Gguf<'a> {
    pub name: &'a str,
    pub metadata: &'a Metadata,
    pub(super) bytes: &'a Bytes<'a>,
}

impl<'a> Gguf<'a> {
    /// Null if there is none.
    pub fn get(self, key: &str) -> &'a Value {
        self.metadata.scalars.get(key).unwrap_or(&Value::Null)
    }

    pub fn architecture(self) -> &'a str {
        self.get("general.architecture").as_str().unwrap_or_default()
    }

    /// A setting of the model, such as `block_count`.
    fn setting(self, key: &str) -> &'a Value {
        self.get(&format!("{}.{key}", self.architecture()))
    }

    fn array(self, key: &str) -> Result<Option<Vec<Value>>> {
        let Some(&Array { item_type, length, start }) = self.metadata.arrays.get(key) else {
            return Ok(None);
        };
        require!(length <= MAX_FEATURES as u64, "{key} has {length} items, which is too many");
        let mut reader = Reader::new(self.name, self.bytes, start);
        (0..length).map(|_| reader.scalar(item_type)).collect::<Result<_>>().map(Some)
    }
}

struct Reader<'a> {
    name: &'a str,
    bytes: &'a Bytes<'a>,
    position: u64,
    buffer: Vec<u8>,
    buffer_start: u64,
}

impl<'a> Reader<'a> {
    fn new(name: &'a str, bytes: &'a Bytes<'a>, position: u64) -> Self {
        Self { name, bytes, position, buffer: Vec::new(), buffer_start: position }
    }

    fn skip(&mut self, length: u64) -> Result<()> {
        let fits = length <= self.bytes.length() - self.position;
        require!(
            fits,
            "it is truncated, or its header lies: the header runs past the end of the file"
        );
        self.position += length;
        Ok(())
    }

    fn take(&mut self, length: u64) -> Result<&[u8]> {
        const BUFFER_BYTES: u64 = 1 << 16;
        let start = self.position;
        self.skip(length)?;
        if self.position > self.buffer_start + self.buffer.len() as u64 {
            self.buffer
                .resize(length.max(BUFFER_BYTES).min(self.bytes.length() - start) as usize, 0);
            self.buffer_start = start;
            self.bytes.read(self.name, start, &mut self.buffer)?;
        }
        Ok(&self.buffer[(start - self.buffer_start) as usize..][..length as usize])
    }

    fn fixed<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.take(N as u64).map(|bytes| std::array::from_fn(|index| bytes[index]))
    }

    fn u32(&mut self) -> Result<u32> {
        self.fixed().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.fixed().map(u64::from_le_bytes)
    }

    fn string(&mut self) -> Result<String> {
        let length = self.u64()?;
        require!(length <= MAX_STRING_BYTES, "its header lies: it has a string of {length} bytes");
        self.take(length).map(|bytes| String::from_utf8_lossy(bytes).into_owned())
    }

    fn scalar(&mut self, value_type: u32) -> Result<Value> {
        Ok(match value_type {
            0 => u8::from_le_bytes(self.fixed()?).into(),
            1 => i8::from_le_bytes(self.fixed()?).into(),
            2 => u16::from_le_bytes(self.fixed()?).into(),
            3 => i16::from_le_bytes(self.fixed()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.fixed()?).into(),
            6 => f32::from_le_bytes(self.fixed()?).into(),
            7 => (self.fixed()? != [0]).into(),
            STRING => self.string()?.into(),
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.fixed()?).into(),
            12 => f64::from_le_bytes(self.fixed()?).into(),
            _ => return Err(invalid!("its header has a value of the unknown type {value_type}")),
        })
    }

    fn skip_array(&mut self) -> Result<Array> {
        let (item_type, length) = (self.u32()?, self.u64()?);
        require!(item_type != ARRAY, "its header has an array of arrays, which is not supported");
        let start = self.position;
        if item_type == STRING {
            require!(
                length <= 16 * MAX_FEATURES as u64,
                "its header lies: it lists {length} strings"
            );
            (0..length).try_for_each(|_| self.u64().and_then(|length| self.skip(length)))?;
        } else if length > 0 {
            self.scalar(item_type)?;
            self.skip((length - 1).saturating_mul(self.position - start))?;
        }
        Ok(Array { item_type, length, start })
    }

    fn count(&mut self, what: &str) -> Result<u64> {
        let count = self.u64()?;
        require!(count <= MAX_ENTRIES, "its header lies: it lists {count} {what}");
        Ok(count)
    }

    /// The start counts from the end of the header.
    fn tensor(&mut self, name: &str) -> Result<Entry> {
        let axes = self.u32()?;
        require!(axes <= MAX_AXES, "its header lies: tensor {name} has {axes} axes");
        let shape = (0..axes).map(|_| self.u64().map(|axis| axis as usize));
        let mut shape = shape.collect::<Result<Vec<_>>>()?;
        shape.reverse();
        let id = self.u32()?;
        let blocks = BlockType::ALL.into_iter().find(|&known| known as u32 == id);
        let dtype = match id {
            0 => Dtype::F32,
            1 => Dtype::F16,
            30 => Dtype::BF16,
            _ if blocks.is_some() => Dtype::U8,
            _ => {
                let other = OTHER_TYPES.iter().find(|(other, _)| *other == id);
                let other = other
                    .map_or(format!("of the unknown type {id}"), |(_, name)| (*name).to_owned());
                let known = BlockType::ALL.map(|known| format!("{known:?}")).join(", ");
                return Err(invalid!(
                    "tensor {name} is {other}, which is not supported; rollflow reads F32, F16, BF16, {known}"
                ));
            }
        };
        Ok(Entry { dtype, blocks, shape, start: self.u64()? })
    }
}

pub(super) fn parse(name: &str, bytes: &Bytes) -> Result<(Metadata, BTreeMap<String, Entry>)> {
    let mut reader = Reader::new(name, bytes, MAGIC.len() as u64);
    let version = reader.u32()?;
    require!(!matches!(version.swap_bytes(), 2 | 3), "a big-endian GGUF is not supported");
    require!(matches!(version, 2 | 3), "GGUF version {version} is not supported, only 2 and 3");
    let (tensor_count, key_count) = (reader.count("tensors")?, reader.count("keys")?);
    let mut metadata = Metadata::default();
    for _ in 0..key_count {
        let (key, value_type) = (reader.string()?, reader.u32()?);
        match value_type {
            ARRAY => drop(metadata.arrays.insert(key, reader.skip_array()?)),
            _ => drop(metadata.scalars.insert(key, reader.scalar(value_type)?)),
        }
    }
    let mut entries = BTreeMap::new();
    for _ in 0..tensor_count {
        let tensor = reader.string()?;
        require!(
            !tensor.contains(char::is_control),
            "its header lies: a tensor's name is not text"
        );
        require!(!entries.contains_key(&tensor), "tensor {tensor} is listed twice");
        let entry = reader.tensor(&tensor)?;
        entries.insert(tensor, entry);
    }

    let gguf = Gguf { name, metadata: &metadata, bytes };
    require!(
        gguf.get("general.type") != "adapter",
        "it is an adapter in GGUF, which is not supported; give --lora its safetensors file"
    );
    let alignment = metadata.scalars.get("general.alignment").map_or(Some(32), Value::as_u64);
    let alignment = alignment.filter(|bytes| bytes.is_power_of_two() && *bytes <= 1 << 30);
    let alignment = alignment.ok_or_else(|| invalid!("general.alignment is not a power of two"))?;
    place(&mut entries, reader.position.next_multiple_of(alignment), bytes.length())?;
    for (tensor, entry) in &mut entries {
        restore_shape(gguf, tensor, entry)?;
    }
    Ok((metadata, entries))
}

fn elements(shape: &[usize]) -> Option<usize> {
    shape.iter().try_fold(1, |count: usize, &axis| count.checked_mul(axis).filter(|_| axis > 0))
}

/// Checks that the tensors lie apart and within the file, and makes their starts absolute.
fn place(entries: &mut BTreeMap<String, Entry>, data_start: u64, length: u64) -> Result<()> {
    let mut sorted: Vec<_> = entries.iter_mut().collect();
    sorted.sort_by_key(|(_, entry)| entry.start);
    let mut end = data_start;
    for (name, Entry { dtype, blocks, shape, start }) in sorted {
        let (weights, bytes) =
            blocks.map_or((1, dtype.bitsize() / 8), |kind| (kind.weights(), kind.bytes()));
        let whole_blocks = elements(shape).filter(|count| count.is_multiple_of(weights));
        let size = whole_blocks.and_then(|count| (count / weights).checked_mul(bytes));
        let size = size.ok_or_else(|| {
            invalid!("its header lies: tensor {name} cannot have shape {shape:?}")
        })?;
        *start = start.saturating_add(data_start);
        require!(*start >= end, "its header lies: tensor {name} overlaps the one before it");
        end = start.saturating_add(size as u64);
        require!(
            end <= length,
            "it is truncated, or its header lies: tensor {name} ends at byte {end}, and the file has {length}"
        );
    }
    Ok(())
}

/// ComfyUI-GGUF reshapes tensors whose rows do not suit a type, and notes their true shapes.
fn restore_shape(gguf: Gguf, name: &str, entry: &mut Entry) -> Result<()> {
    let key = format!("comfy.gguf.orig_shape.{name}");
    let is_short = gguf.metadata.arrays.get(&key).is_none_or(|axes| axes.length <= MAX_AXES.into());
    require!(is_short, "{key} has too many axes");
    let Some(axes) = gguf.array(&key)? else { return Ok(()) };
    let shape: Vec<usize> = axes.iter().map(|axis| axis.as_u64().unwrap_or(0) as usize).collect();
    let fits = elements(&shape) == elements(&entry.shape);
    require!(fits, "{key} is {shape:?}, but the tensor has shape {:?}", entry.shape);
    entry.shape = shape;
    Ok(())
}
