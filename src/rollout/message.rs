//! Tensor messages: one safetensors document whose metadata key `rollflow` holds a JSON object.

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::Path;

use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use serde::Serialize;
use serde_json::Value;

use super::{Array, Arrays, ElementType};
use crate::checkpoint::MESSAGE_KEY as KEY;
use crate::error::{Result, invalid};
use crate::files::{self, Outputs};

const DTYPES: [(ElementType, Dtype); 5] = [
    (ElementType::I64, Dtype::I64),
    (ElementType::F32, Dtype::F32),
    (ElementType::Bf16, Dtype::BF16),
    (ElementType::F16, Dtype::F16),
    (ElementType::U8, Dtype::U8),
];

pub struct Message {
    pub json: Value,
    pub tensors: Arrays,
}

impl Message {
    /// Whether `bytes` start as a safetensors document does. Its length prefix ends in four zero
    /// bytes, which no text has, even in UTF-16.
    pub fn starts(bytes: &[u8]) -> bool {
        bytes.get(4..9) == Some(b"\0\0\0\0{")
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let (header_length, metadata) =
            SafeTensors::read_metadata(bytes).map_err(|error| match error {
                _ if !Self::starts(bytes) => {
                    invalid!("not a tensor message (safetensors); pickles are never read")
                }
                SafeTensorError::MetadataIncompleteBuffer
                | SafeTensorError::InvalidHeaderLength => {
                    invalid!(
                        "the file is truncated: its {} bytes are not what its header describes",
                        bytes.len()
                    )
                }
                error => invalid!("broken safetensors header: {error}"),
            })?;
        let json = metadata.metadata().as_ref().and_then(|entries| entries.get(KEY));
        let json =
            json.ok_or_else(|| invalid!("a safetensors file without the `{KEY}` metadata key"))?;
        let data = &bytes[8 + header_length..];
        let array = |(name, info): (String, &TensorInfo)| {
            let known = DTYPES.iter().find(|(_, dtype)| {
                *dtype == info.dtype || (*dtype, info.dtype) == (Dtype::U8, Dtype::BOOL)
            });
            let (element, _) = known
                .ok_or_else(|| invalid!("tensor {name} has the unsupported type {}", info.dtype))?;
            let (start, end) = info.data_offsets;
            Ok((name, Array::new(*element, &info.shape, data[start..end].to_vec())?))
        };
        let tensors = metadata.tensors().into_iter().map(array).collect::<Result<_>>()?;
        Ok(Self { json: files::parse_json(json)?, tensors })
    }

    /// Streams a message out, with no second copy of its tensors.
    pub fn write(
        json: &impl Serialize,
        tensors: &Arrays,
        writer: &mut dyn Write,
    ) -> io::Result<()> {
        let (header, names) = Self::header(json, tensors)?;
        writer.write_all(&header)?;
        names.iter().try_for_each(|name| writer.write_all(tensors[name].bytes()))
    }

    /// The message as pieces to be sent one after another. No tensor is copied.
    pub fn pieces(json: &impl Serialize, mut tensors: Arrays) -> io::Result<Vec<Vec<u8>>> {
        let (header, names) = Self::header(json, &tensors)?;
        let bodies = names.iter().filter_map(|name| tensors.remove(name)).map(Array::into_bytes);
        Ok([header].into_iter().chain(bodies).collect())
    }

    /// The bytes before the tensors, and the order that the tensors follow in.
    fn header(json: &impl Serialize, tensors: &Arrays) -> io::Result<(Vec<u8>, Vec<String>)> {
        // The widest types go first, so that every tensor is aligned.
        let ordered = DTYPES.iter().flat_map(|&(element, dtype)| {
            let of_type = tensors.iter().filter(move |(_, array)| array.element_type() == element);
            of_type.map(move |(name, array)| (name, array, dtype))
        });
        let mut end = 0;
        let infos = ordered.clone().map(|(name, array, dtype)| {
            let start = end;
            end += array.bytes().len();
            (
                name.clone(),
                TensorInfo { dtype, shape: array.shape().to_vec(), data_offsets: (start, end) },
            )
        });
        let entries = HashMap::from([(KEY.to_owned(), serde_json::to_string(json)?)]);
        let metadata = Metadata::new(Some(entries), infos.collect()).map_err(io::Error::other)?;
        let mut header = serde_json::to_vec(&metadata)?;
        header.resize(header.len().next_multiple_of(8), b' ');
        let header = [&(header.len() as u64).to_le_bytes(), &header[..]].concat();
        Ok((header, ordered.map(|(name, ..)| name.clone()).collect()))
    }

    pub fn save(json: &impl Serialize, tensors: &Arrays, path: &Path) -> Result<()> {
        let mut outputs = Outputs::default();
        outputs.add(path, |file| Self::write(json, tensors, file))?;
        outputs.commit()
    }
}
