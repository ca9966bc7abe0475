//! What lightx2v's adapters add to whole parameters, beside their low-rank pairs.

use super::keys::{Names, Part};
use crate::checkpoint::Stored;
use crate::error::{Result, require};
use crate::weights::{Offset, Pair, Source};

pub enum Dense<'a> {
    Vector(Offset<'a>),
    /// As a pair whose smaller half is the identity.
    Matrix(Pair<'a>),
}

/// `None` if the key names no parameter.
pub fn bind<'a>(names: &Names<'a>, key: &str, tensor: Stored<'a>) -> Result<Option<Dense<'a>>> {
    let Some(name) = super::keys::dense(key) else { return Ok(None) };
    let (entry, dense) = match (names.find_vector(&name), names.find(&name)) {
        (Some(vector), _) => {
            (vector.1, Dense::Vector(Offset { vector, values: Source::new(key, tensor)? }))
        }
        (_, Some(&[(layer @ (_, entry), Part::Whole)])) => {
            let (outputs, values) = (entry.form.shape[0], Source::new(key, tensor)?);
            let rank = outputs.min(entry.form.elements() / outputs);
            let [down, up] = if rank == outputs {
                [values, Source::identity(rank)]
            } else {
                [Source::identity(rank), values]
            };
            (entry, Dense::Matrix(Pair { layer, rank, scale: 1.0, down, up }))
        }
        _ => return Ok(None),
    };
    let [found, needed] =
        [tensor.shape, &entry.form.shape].map(|shape| shape.iter().filter(|&&axis| axis != 1));
    require!(
        found.eq(needed),
        "{key} has shape {:?}, but its parameter has {:?}",
        tensor.shape,
        entry.form.shape
    );
    Ok(Some(dense))
}
