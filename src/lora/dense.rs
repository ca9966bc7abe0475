//! Full differences (`.diff`, `.diff_b`), which ComfyUI's and lightx2v's adapters have beside LoRA.

use super::keys::{self, KeyIndex};
use crate::checkpoint::Stored;
use crate::error::{Result, require};
use crate::weights::{LoraPair, Offset, ParamInfo, Rows, TensorSource};

pub enum Diff<'a> {
    Vector(Box<Offset<'a>>),
    /// Held as a LoRA pair whose smaller matrix is the identity.
    Matrix(Box<LoraPair<'a>>),
}

impl Diff<'_> {
    pub fn entry(&self) -> &ParamInfo {
        match self {
            Self::Vector(offset) => offset.vector.1,
            Self::Matrix(pair) => pair.layer.1,
        }
    }
}

/// One difference for each parameter that the key names: several for a fused layer, or none.
pub fn bind<'a>(names: &KeyIndex<'a>, key: &str, tensor: Stored<'a>) -> Result<Vec<Diff<'a>>> {
    let Some(name) = keys::dense(key) else { return Ok(Vec::new()) };
    let mut bound = Vec::new();
    for &(vector @ (_, entry), rows) in names.find_vectors(&name).unwrap_or_default() {
        bound.push(Diff::Vector(Box::new(Offset {
            vector,
            values: source(key, tensor, entry, rows)?,
        })));
    }
    for &(layer @ (_, entry), rows) in names.find(&name).unwrap_or_default() {
        let values = source(key, tensor, entry, rows)?;
        let outputs = entry.spec.shape[0];
        let rank = outputs.min(entry.spec.inputs());
        let identity = TensorSource::identity(rank);
        let [down, up] = if rank == outputs { [values, identity] } else { [identity, values] };
        bound.push(Diff::Matrix(LoraPair { layer, rank, scale: 1.0, down, up, bias: None }.into()));
    }
    Ok(bound)
}

/// The part of `tensor` that is added to `entry`.
fn source<'a>(
    key: &str,
    tensor: Stored<'a>,
    entry: &ParamInfo,
    rows: Rows,
) -> Result<TensorSource<'a>> {
    let row_shape = &entry.spec.shape[1..];
    let shape = [&[rows.total], row_shape].concat();
    let [found, needed] =
        [tensor.shape, &shape].map(|shape| shape.iter().filter(|&&axis| axis != 1));
    let fits = found.eq(needed);
    require!(fits, "{key} has shape {:?}, but its parameter has {shape:?}", tensor.shape);
    let first = rows.first * row_shape.iter().product::<usize>();
    Ok(TensorSource::new(key, tensor)?.starting_at(first))
}
