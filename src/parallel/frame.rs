//! The wire format between ranks: a JSON header, the values of any host tensors, then any bytes.

use std::borrow::Cow;
use std::io::{self, Read, Write};

use bytemuck::Pod;
use candle_core::{DType, WithDType};
use half::{bf16, f16};
use rollflow_kernels::Tensor;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{Computed, Error, ErrorKind, Result};

const MAX_HEADER_BYTES: u64 = 1 << 28;

#[derive(Serialize, Deserialize)]
pub enum Message {
    Heartbeat,
    Json(Value),
    Bytes,
    /// Host tensors follow the header. GPU tensors are only described here, each with its index.
    Tensors(Vec<(usize, TensorMeta)>),
    /// The sender has allocated its receive buffers, and will queue its side of the NCCL transfer.
    Ready,
    /// The sender has finished the round.
    End(End),
    /// The sender has failed in a forward pass, so transfers that wait for it must be aborted.
    Abort,
    /// The sender has lost a third rank.
    Lost(String),
    /// The sender leaves, because rank 0 is shutting down.
    Shutdown,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct End {
    pub failure: Option<RemoteError>,
    /// Whether the failure may only follow from another rank's.
    pub was_cut_short: bool,
    /// Whether the sender's CUDA graphs may differ from the other ranks'.
    pub has_stale_graphs: bool,
}

/// An error as it is sent to another process.
#[derive(Clone, Serialize, Deserialize)]
pub struct RemoteError {
    kind: ErrorKind,
    message: String,
}

impl From<&Error> for RemoteError {
    fn from(error: &Error) -> Self {
        Self { kind: error.kind(), message: error.to_string() }
    }
}

impl RemoteError {
    pub fn into_error(self) -> Error {
        Error::new(self.kind, self.message)
    }
}

#[derive(Serialize, Deserialize)]
pub struct TensorMeta {
    pub shape: Vec<usize>,
    dtype: String,
}

impl TensorMeta {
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
        let count = self.shape.iter().fold(1, |count: usize, &axis| count.saturating_mul(axis));
        Tensor::from_vec(values::<T>(from, count)?, &self.shape[..]).map_err(io::Error::other)
    }
}

#[derive(Serialize, Deserialize)]
struct Header<N> {
    message: N,
    tensors: Vec<TensorMeta>,
    bytes: usize,
}

pub struct Frame<'a> {
    pub message: Message,
    pub tensors: Vec<Tensor>,
    pub bytes: Cow<'a, [u8]>,
}

impl From<Message> for Frame<'_> {
    fn from(message: Message) -> Self {
        Self { message, tensors: Vec::new(), bytes: Cow::default() }
    }
}

fn values<T: Pod>(from: &mut impl Read, count: usize) -> io::Result<Vec<T>> {
    let mut values = bytemuck::allocation::try_zeroed_vec(count)
        .map_err(|()| io::Error::other("there is no memory for what it sent"))?;
    from.read_exact(bytemuck::cast_slice_mut(&mut values)).map(|()| values)
}

impl Frame<'_> {
    pub fn read(from: &mut impl Read) -> io::Result<Self> {
        let mut length = [0; 8];
        from.read_exact(&mut length)?;
        let length = u64::from_le_bytes(length);
        if length > MAX_HEADER_BYTES {
            return Err(io::Error::other("it sent a malformed frame"));
        }
        let header: Header<Message> = serde_json::from_slice(&values(from, length as usize)?)?;
        let tensors =
            header.tensors.iter().map(|meta| meta.read(from)).collect::<io::Result<_>>()?;
        Ok(Self { message: header.message, tensors, bytes: values(from, header.bytes)?.into() })
    }

    pub fn write(&self, to: impl Write) -> io::Result<()> {
        let Self { message, tensors, bytes } = self;
        let metas = tensors.iter().map(TensorMeta::of).collect();
        let header = serde_json::to_vec(&Header { message, tensors: metas, bytes: bytes.len() })?;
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

/// Calls `work` with a host tensor's bytes, in row-major order.
pub fn with_host_bytes<T>(x: &Tensor, work: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
    x.with_bytes(work).computed()?
}
