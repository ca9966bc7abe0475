//! The parameters that a stored tensor holds: one, unless it fuses a layer's experts.

use std::collections::BTreeMap;

use super::{Component, LANGUAGE_MODEL, TensorSource};
use crate::checkpoint::Stored;
use crate::error::{Result, require};

pub(super) struct Piece<'a> {
    tensor: Stored<'a>,
    pub first: usize,
    pub shape: Vec<usize>,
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
        (Some((start, parts)), &[experts @ 1..=crate::checkpoint::MAX_LAYERS, outputs, inputs])
            if outputs.is_multiple_of(parts.len()) =>
        {
            let rows = outputs / parts.len();
            let piece = |at: usize| {
                let name =
                    format!("{start}{}.{}.weight", at / parts.len(), parts[at % parts.len()]);
                (name, Piece { tensor, first: at * rows * inputs, shape: vec![rows, inputs] })
            };
            (0..experts * parts.len()).map(piece).collect()
        }
        _ => vec![(name, Piece::whole(tensor))],
    }
}

pub const LM_HEAD: &str = "lm_head.weight";
pub const EMBED_TOKENS: &str = "model.embed_tokens.weight";

/// Whether it is a language model whose head is its table.
pub(super) fn is_tied(component: &Component) -> bool {
    component.name == LANGUAGE_MODEL && (component.published_name)(LM_HEAD).is_none()
}

/// A checkpoint's pieces. Tied weights may be stored under either name, or alike under both.
pub(super) fn by_published_name<'a>(
    component: &Component,
    tensors: &BTreeMap<&str, Stored<'a>>,
) -> Result<BTreeMap<String, Piece<'a>>> {
    let mut found = BTreeMap::<String, (&str, Piece)>::new();
    for (&name, &tensor) in tensors {
        let is_tied_head = name == LM_HEAD && is_tied(component);
        for (published, piece) in
            pieces(component, if is_tied_head { EMBED_TOKENS } else { name }, tensor)
        {
            if let Some((earlier, twin)) = found.get(&published) {
                let why = match published.as_str() {
                    EMBED_TOKENS => "the model's tie_word_embeddings is true",
                    _ => "they are one weight",
                };
                let is_same = twin.equals(earlier, &piece, name)?;
                require!(is_same, "{earlier} differs from {name}, but {why}");
            }
            found.insert(published, (name, piece));
        }
    }
    Ok(found.into_iter().map(|(published, (_, piece))| (published, piece)).collect())
}

impl<'a> Piece<'a> {
    pub fn whole(tensor: Stored<'a>) -> Self {
        Self { tensor, first: 0, shape: tensor.shape.to_vec() }
    }

    /// The names are what errors call the two.
    fn equals(&self, name: &str, other: &Self, other_name: &str) -> Result<bool> {
        const RUN: usize = 1 << 16;
        if self.shape != other.shape {
            return Ok(false);
        }
        let sources = [self.shaped(name, &self.shape)?, other.shaped(other_name, &self.shape)?];
        let count: usize = self.shape.iter().product();
        let run = |source: &TensorSource, first: usize| {
            let mut values = vec![0f32; RUN.min(count - first)];
            source.read(first, &mut values).map(|()| values)
        };
        for first in (0..count).step_by(RUN) {
            if run(&sources[0], first)? != run(&sources[1], first)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// `name` is what errors call it.
    pub fn shaped(&self, name: &str, shape: &[usize]) -> Result<TensorSource<'a>> {
        require!(
            self.shape == shape,
            "tensor {name} has shape {:?}, but the configuration needs {shape:?}",
            self.shape
        );
        Ok(TensorSource::new(name, self.tensor)?.starting_at(self.first))
    }
}
