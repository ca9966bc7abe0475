//! The parameters that a stored tensor holds: one, unless it fuses a layer's experts.

use super::{Component, Source};
use crate::checkpoint::Stored;
use crate::error::{Result, require};

pub(super) struct Piece<'a> {
    tensor: Stored<'a>,
    first: usize,
    shape: Vec<usize>,
}

/// Each with its published name. There are none in a tensor that is known to be unused.
pub(super) fn pieces<'a>(
    component: &Component,
    name: &str,
    tensor: Stored<'a>,
) -> Vec<(String, Piece<'a>)> {
    const FUSED: [(&str, &[&str]); 2] =
        [("gate_up_proj", &["gate_proj", "up_proj"]), ("down_proj", &["down_proj"])];
    let Some(name) = (component.published_name)(name) else { return Vec::new() };
    let fused = FUSED.iter().find_map(|(ending, parts)| {
        Some((name.strip_suffix(ending).filter(|own| own.ends_with(".experts."))?, parts))
    });
    match (fused, tensor.shape) {
        (
            Some((start, parts)),
            &[experts @ 1..=crate::checkpoint::MOST_LAYERS, outputs, inputs],
        ) if outputs.is_multiple_of(parts.len()) => {
            let rows = outputs / parts.len();
            let piece = |at: usize| {
                let name =
                    format!("{start}{}.{}.weight", at / parts.len(), parts[at % parts.len()]);
                (name, Piece { tensor, first: at * rows * inputs, shape: vec![rows, inputs] })
            };
            (0..experts * parts.len()).map(piece).collect()
        }
        _ => vec![(name, Piece { tensor, first: 0, shape: tensor.shape.to_vec() })],
    }
}

impl<'a> Piece<'a> {
    /// `name` is what errors call it.
    pub fn shaped(&self, name: &str, shape: &[usize]) -> Result<Source<'a>> {
        require!(
            self.shape == shape,
            "tensor {name} has shape {:?}, but the configuration needs {shape:?}",
            self.shape
        );
        Ok(Source::new(name, self.tensor)?.starting_at(self.first))
    }
}
