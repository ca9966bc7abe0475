//! What ranks say to each other: a JSON header, the values of any host tensors, then any bytes.

use std::io::{self, Read, Write};

use bytemuck::Pod;
use candle_core::{CpuStorage, DType, Storage, WithDType};
use half::{bf16, f16};
use rollflow_kernels::Tensor;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{Computed, Error, ErrorKind, Result, failed};

const MOST_HEADER_BYTES: u64 = 1 << 28;

#[derive(Serialize, Deserialize)]
pub enum Note {
    /// The sender is alive.
    Beat,
    Json(Value),
    Bytes,
    /// Tensors. Those on a GPU are only described, each with its place in the list.
    Parcel(Vec<(usize, Form)>),
    /// The sender has room for those, and will queue its side of the exchange.
    Ready,
    /// The sender has finished the round, with a failure if that was its own.
    End(Option<RemoteError>),
    /// The sender has lost a third rank.
    Lost(String),
    /// The sender leaves, because rank 0 is shutting down.
    Farewell,
}

/// An error on its way to another process.
#[derive(Clone, Serialize, Deserialize)]
pub struct RemoteError(#[serde(with = "Kind")] ErrorKind, String);

#[derive(Serialize, Deserialize)]
#[serde(remote = "ErrorKind")]
enum Kind {
    Invalid,
    NotFound,
    TooLarge,
    Overflow,
    Aborted,
    WrongState,
    DiskFull,
    Busy,
    Unavailable,
    Failed,
}

impl From<&Error> for RemoteError {
    fn from(error: &Error) -> Self {
        Self(error.kind(), error.to_string())
    }
}

impl RemoteError {
    pub fn into_error(self) -> Error {
        Error::new(self.0, self.1)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Form {
    pub shape: Vec<usize>,
    dtype: String,
}

impl Form {
    pub fn of(x: &Tensor) -> Self {
        Self { shape: x.dims().to_vec(), dtype: x.dtype().as_str().to_owned() }
    }

    pub fn dtype(&self) -> io::Result<DType> {
        self.dtype.parse().map_err(io::Error::other)
    }

    fn read(&self, from: &mut impl Read) -> io::Result<Tensor> {
        match self.dtype()? {
            DType::F32 => self.read_as::<f32>(from),
            DType::BF16 => self.read_as::<bf16>(from),
            DType::F16 => self.read_as::<f16>(from),
            other => Err(io::Error::other(format!("ranks exchange no {other:?}"))),
        }
    }

    fn read_as<T: Pod + WithDType>(&self, from: &mut impl Read) -> io::Result<Tensor> {
        let count = self.shape.iter().fold(1, |all: usize, &axis| all.saturating_mul(axis));
        Tensor::from_vec(values::<T>(from, count)?, &self.shape[..]).map_err(io::Error::other)
    }
}

#[derive(Serialize, Deserialize)]
struct Header<N> {
    note: N,
    tensors: Vec<Form>,
    bytes: usize,
}

pub struct Frame {
    pub note: Note,
    pub tensors: Vec<Tensor>,
    pub bytes: Vec<u8>,
}

fn values<T: Pod>(from: &mut impl Read, count: usize) -> io::Result<Vec<T>> {
    let mut values = bytemuck::allocation::try_zeroed_vec(count)
        .map_err(|()| io::Error::other("there is no memory for what it sent"))?;
    from.read_exact(bytemuck::cast_slice_mut(&mut values)).map(|()| values)
}

impl Frame {
    pub fn read(from: &mut impl Read) -> io::Result<Self> {
        let mut length = [0; 8];
        from.read_exact(&mut length)?;
        let length = u64::from_le_bytes(length);
        if length > MOST_HEADER_BYTES {
            return Err(io::Error::other("it sent something that is no message"));
        }
        let header: Header<Note> = serde_json::from_slice(&values(from, length as usize)?)?;
        let tensors = header.tensors.iter().map(|own| own.read(from)).collect::<io::Result<_>>()?;
        Ok(Self { note: header.note, tensors, bytes: values(from, header.bytes)? })
    }

    pub fn write(to: impl Write, note: &Note, tensors: &[&Tensor], bytes: &[u8]) -> io::Result<()> {
        let forms = tensors.iter().map(|x| Form::of(x)).collect();
        let header = serde_json::to_vec(&Header { note, tensors: forms, bytes: bytes.len() })?;
        // So that a small frame is one packet.
        let mut to = io::BufWriter::with_capacity(1 << 16, to);
        to.write_all(&(header.len() as u64).to_le_bytes())?;
        to.write_all(&header)?;
        for x in tensors {
            with_host_bytes(x, |values| Ok(to.write_all(values))).map_err(io::Error::other)??;
        }
        to.write_all(bytes).and_then(|()| to.flush())
    }
}

/// A host tensor's values, row-major.
pub fn with_host_bytes<T>(x: &Tensor, work: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
    let x = x.contiguous().computed()?;
    let (storage, layout) = x.host().computed()?.storage_and_layout();
    let all: &[u8] = match &*storage {
        Storage::Cpu(CpuStorage::F32(values)) => bytemuck::cast_slice(values),
        Storage::Cpu(CpuStorage::BF16(values)) => bytemuck::cast_slice(values),
        Storage::Cpu(CpuStorage::F16(values)) => bytemuck::cast_slice(values),
        _ => return Err(failed!("a tensor is not one of floats on the host")),
    };
    let size = x.dtype().size_in_bytes();
    work(&all[layout.start_offset() * size..][..x.elem_count() * size])
}
