//! Tensor messages: one safetensors document whose metadata key `rollflow` holds a JSON object.

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::Path;

use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use serde::Serialize;
use serde_json::Value;

use super::array::{Array, Arrays, ElementType};
use crate::checkpoint::MESSAGE_KEY as KEY;
use crate::error::{Result, invalid};
use crate::files::{self, Outputs};
use crate::memory::JsonSize;

const DTYPES: [(ElementType, Dtype); 5] = [
    (ElementType::I64, Dtype::I64),
    (ElementType::F32, Dtype::F32),
    (ElementType::Bf16, Dtype::BF16),
    (ElementType::F16, Dtype::F16),
    (ElementType::U8, Dtype::U8),
];

/// safetensors refuses a header of more than 100 MB. JSON that comes near that is kept in this tensor,
/// and the metadata has only `{"json_tensor": NAME}`.
const JSON_TENSOR: &str = "rollflow.json";
const MAX_HEADER_BYTES: usize = 99_000_000;

/// A message's first bytes, and the order that its tensors follow in.
struct Layout {
    head: Vec<Vec<u8>>,
    names: Vec<String>,
}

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

    /// Python's own format, or the zip that `torch.save` writes.
    pub fn is_pickle(bytes: &[u8]) -> bool {
        !Self::starts(bytes) && (bytes.starts_with(b"\x80") || bytes.starts_with(b"PK\x03\x04"))
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        use SafeTensorError::{InvalidHeaderLength, MetadataIncompleteBuffer};
        let explain = |error| match error {
            _ if !Self::starts(bytes) => {
                invalid!("not a tensor message (safetensors); pickles are never read")
            }
            MetadataIncompleteBuffer | InvalidHeaderLength => invalid!(
                "the file is truncated: its {} bytes are not what its header describes",
                bytes.len()
            ),
            error => invalid!("broken safetensors header: {error}"),
        };
        let (header_length, metadata) = SafeTensors::read_metadata(bytes).map_err(explain)?;
        let json = metadata.metadata().as_ref().and_then(|entries| entries.get(KEY));
        let json =
            json.ok_or_else(|| invalid!("a safetensors file without the `{KEY}` metadata key"))?;
        let data = &bytes[8 + header_length..];
        let array = |(name, info): (String, &TensorInfo)| {
            let dtype = if info.dtype == Dtype::BOOL { Dtype::U8 } else { info.dtype };
            let known = DTYPES.iter().find(|(_, known)| *known == dtype);
            let (element, _) =
                known.ok_or_else(|| invalid!("tensor {name} has the unsupported type {dtype}"))?;
            let (start, end) = info.data_offsets;
            Ok((name, Array::new(*element, &info.shape, data[start..end].to_vec())?))
        };
        let mut tensors: Arrays =
            metadata.tensors().into_iter().map(array).collect::<Result<_>>()?;
        let mut json = files::parse_json(json)?;
        if let Some(text) = json["json_tensor"].as_str().and_then(|name| tensors.remove(name)) {
            json = serde_json::from_slice(text.bytes())
                .map_err(|error| invalid!("not valid JSON: {error}"))?;
        }
        Ok(Self { json, tensors })
    }

    /// The part of a body that is JSON: a message's header and any tensor of JSON, or else all of it.
    pub fn json_text(body: &[u8]) -> &[u8] {
        let Some((length, rest)) = body.split_first_chunk().filter(|_| Self::starts(body)) else {
            return body;
        };
        let header = rest.get(..u64::from_le_bytes(*length) as usize).unwrap_or(rest);
        let mark = b"json_tensor";
        if header.windows(mark.len()).any(|window| window == mark) { rest } else { header }
    }

    /// Streams a message out, with no second copy of its tensors.
    pub fn write(
        json: &impl Serialize,
        tensors: &Arrays,
        writer: &mut dyn Write,
    ) -> io::Result<()> {
        let Layout { head, names } = Self::layout(json, tensors)?;
        head.iter().try_for_each(|piece| writer.write_all(piece))?;
        names.iter().try_for_each(|name| writer.write_all(tensors[name].bytes()))
    }

    /// The message as pieces to be sent one after another. No tensor is copied.
    pub fn pieces(json: &impl Serialize, mut tensors: Arrays) -> io::Result<Vec<Vec<u8>>> {
        let Layout { head, names } = Self::layout(json, &tensors)?;
        let bodies = names.iter().filter_map(|name| tensors.remove(name)).map(Array::into_bytes);
        Ok(head.into_iter().chain(bodies).collect())
    }

    fn layout(json: &impl Serialize, tensors: &Arrays) -> io::Result<Layout> {
        let mut text = serde_json::to_string(json)?;
        let mut moved = Vec::new();
        if JsonSize::of_value(&text).bytes > MAX_HEADER_BYTES {
            let pointer = serde_json::json!({"json_tensor": JSON_TENSOR}).to_string();
            moved = std::mem::replace(&mut text, pointer).into_bytes();
            moved.resize(moved.len().next_multiple_of(8), b' ');
        }
        let mut end = moved.len();
        let first = TensorInfo { dtype: Dtype::U8, shape: vec![end], data_offsets: (0, end) };
        let first = (!moved.is_empty()).then(|| (JSON_TENSOR.to_owned(), first));
        // The widest types go first, so that every tensor is aligned.
        let ordered = DTYPES.iter().flat_map(|&(element, dtype)| {
            let of_type = tensors.iter().filter(move |(_, array)| array.element_type() == element);
            of_type.map(move |(name, array)| (name, array, dtype))
        });
        let infos = ordered.clone().map(|(name, array, dtype)| {
            let start = end;
            end += array.bytes().len();
            let shape = array.shape().to_vec();
            (name.clone(), TensorInfo { dtype, shape, data_offsets: (start, end) })
        });
        let entries = HashMap::from([(KEY.to_owned(), text)]);
        let metadata = Metadata::new(Some(entries), first.into_iter().chain(infos).collect())
            .map_err(io::Error::other)?;
        let mut header = serde_json::to_vec(&metadata)?;
        header.resize(header.len().next_multiple_of(8), b' ');
        let head = vec![(header.len() as u64).to_le_bytes().to_vec(), header, moved];
        Ok(Layout { head, names: ordered.map(|(name, ..)| name.clone()).collect() })
    }

    pub fn save(json: &impl Serialize, tensors: &Arrays, path: &Path) -> Result<()> {
        let mut outputs = Outputs::default();
        outputs.add(path, |file| Self::write(json, tensors, file))?;
        outputs.commit()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_that_no_safetensors_header_can_hold_is_read_back() {
        // Each quote is escaped twice on its way into the header.
        let json = serde_json::json!({"prompts": ["\"".repeat(25_100_000)]});
        let tensors = Arrays::from([("positions".to_owned(), Array::indices([1, 2]))]);
        let bytes = Message::pieces(&json, tensors.clone()).unwrap().concat();
        assert_eq!(SafeTensors::deserialize(&bytes).unwrap().len(), 2);
        let read = Message::parse(&bytes).unwrap();
        assert!(read.json == json && read.tensors == tensors);
    }
}
