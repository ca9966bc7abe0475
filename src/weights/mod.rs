//! Parameters, owned in one place under their published names.
//!
//! Building a model only *declares* its parameters in a [`Plan`] and hands its layers handles.
//! So names, shapes and memory are checked before a weight is read, and loading, updating and
//! sleep are written once for every model.

mod adapter;
mod adapter_table;
mod catalog;
mod checksum;
mod commit;
mod ipc;
mod key_map;
mod load;
mod matching;
mod partition;
mod plan;
mod quantize;
mod random;
mod residency;
mod slices;
mod source;
mod staging;
mod stored;
mod stream;
mod swap_file;
mod transfer;
mod value;

use std::sync::Arc;

use rollflow_kernels::{Matrix, Tensor};

pub use adapter::{
    Adapter, AdapterMetadata, AdapterParts, Kronecker, LoraPair, LoraStack, Magnitude, Offset,
};
pub use adapter_table::{AdapterSlots, AdapterTable};
pub use catalog::{Catalog, ParamInfo};
pub use checksum::{ChecksumKind, fingerprint, tensor_checksum};
pub use ipc::{SharedBucket, ipc_error};
pub use key_map::{Alias, Module, Part, Rename, Rows};
pub use load::LoadOptions;
pub use matching::{WeightFile, WeightLoader};
pub use partition::Partition;
pub use plan::{Component, LANGUAGE_MODEL, Layout, MatrixId, Parameter, Plan, Scope, TensorId};
pub use quantize::Quantization;
use residency::Swapped;
pub use residency::{SwapTarget, Vote};
pub use slices::{EMBED_TOKENS, LM_HEAD};
pub use source::{Precision, TensorSource};
pub use staging::StagedWeights;
pub use stream::WeightStream;
pub use swap_file::SwapFile;
pub use transfer::Peer;
use value::Value;
pub use value::{Location, ParamSpec};

/// The values of a model's parameters, or of an adapter's.
pub struct Weights {
    slots: Vec<Slot>,
}

struct Slot {
    spec: ParamSpec,
    /// Absent while asleep, and after being discarded.
    value: Option<Arc<Value>>,
    /// The copy that is made for sleep. Its space is reused by the next sleep.
    swapped: Option<Swapped>,
    is_swap_current: bool,
    /// A trainer has sent this parameter, and so can send it again.
    is_replaced: bool,
}

impl Slot {
    fn new(spec: ParamSpec, value: Option<Value>) -> Self {
        let value = value.map(Arc::new);
        Self { spec, value, swapped: None, is_swap_current: false, is_replaced: false }
    }
}

impl Weights {
    /// Slots whose values a commit is yet to bring.
    fn empty(specs: impl IntoIterator<Item = ParamSpec>) -> Self {
        Self { slots: specs.into_iter().map(|spec| Slot::new(spec, None)).collect() }
    }

    /// An embedding that has stayed quantized, and so is kept as a matrix.
    pub fn quantized_embedding(&self, id: TensorId) -> Option<&Matrix> {
        self.slots[id.0].spec.quantization.map(|_| self.matrix(MatrixId(id.0)))
    }

    pub fn matrix(&self, id: MatrixId) -> &Matrix {
        match self.slots[id.0].value.as_deref() {
            Some(Value::Matrix(matrix)) => matrix,
            _ => unreachable!("no request runs while a weight is swapped out"),
        }
    }

    pub fn tensor(&self, id: TensorId) -> &Tensor {
        match self.slots[id.0].value.as_deref() {
            Some(Value::Tensor(tensor)) => tensor,
            _ => unreachable!("no request runs while a weight is swapped out"),
        }
    }
}
