//! The parameters that a stored tensor holds: one, unless it fuses a layer's experts.

use std::collections::BTreeMap;

use super::{Component, LANGUAGE_MODEL, TensorSource};
use crate::checkpoint::Stored;
use crate::error::{Result, require};

pub(super) struct TensorSlice<'a> {
    tensor: Stored<'a>,
    pub first: usize,
    pub shape: Vec<usize>,
}

/// Returns each slice with its published name. A tensor that is known to be unused has none.
pub(super) fn slices<'a>(
    component: &Component,
    name: &str,
    tensor: Stored<'a>,
) -> Vec<(String, TensorSlice<'a>)> {
    const FUSED: [(&str, &[&str]); 2] =
        [("gate_up_proj", &["gate_proj", "up_proj"]), ("down_proj", &["down_proj"])];
    let Some(name) = (component.published_name)(name) else { return Vec::new() };
    let fused = FUSED.iter().find_map(|(ending, parts)| {
        Some((name.strip_suffix(ending).filter(|prefix| prefix.ends_with(".experts."))?, parts))
    });
    match (fused, tensor.shape) {
        (Some((start, parts)), &[experts @ 1..=crate::checkpoint::MAX_LAYERS, outputs, inputs])
            if outputs.is_multiple_of(parts.len()) =>
        {
            let rows = outputs / parts.len();
            let slice = |index: usize| {
                let name =
                    format!("{start}{}.{}.weight", index / parts.len(), parts[index % parts.len()]);
                let first = index * rows * inputs;
                (name, TensorSlice { tensor, first, shape: vec![rows, inputs] })
            };
            (0..experts * parts.len()).map(slice).collect()
        }
        _ => vec![(name, TensorSlice::whole(tensor))],
    }
}

pub const LM_HEAD: &str = "lm_head.weight";
pub const EMBED_TOKENS: &str = "model.embed_tokens.weight";

/// Whether the component is a language model whose `lm_head` is its embedding.
pub(super) fn is_tied(component: &Component) -> bool {
    component.name == LANGUAGE_MODEL && (component.published_name)(LM_HEAD).is_none()
}

/// All of a checkpoint's slices. Tied weights may be stored under either name, or alike under both.
pub(super) fn by_published_name<'a>(
    component: &Component,
    tensors: &BTreeMap<&str, Stored<'a>>,
) -> Result<BTreeMap<String, TensorSlice<'a>>> {
    let mut found = BTreeMap::<String, (&str, TensorSlice)>::new();
    for (&name, &tensor) in tensors {
        let is_tied_head = name == LM_HEAD && is_tied(component);
        let stored_as = if is_tied_head { EMBED_TOKENS } else { name };
        for (published, slice) in slices(component, stored_as, tensor) {
            if let Some((earlier, duplicate)) = found.get(&published) {
                let why = match published.as_str() {
                    EMBED_TOKENS => "the model's tie_word_embeddings is true",
                    _ => "they are one weight",
                };
                let is_same = duplicate.equals(earlier, &slice, name)?;
                require!(is_same, "{earlier} differs from {name}, but {why}");
            }
            found.insert(published, (name, slice));
        }
    }
    Ok(found.into_iter().map(|(published, (_, slice))| (published, slice)).collect())
}

impl<'a> TensorSlice<'a> {
    pub fn whole(tensor: Stored<'a>) -> Self {
        Self { tensor, first: 0, shape: tensor.shape.to_vec() }
    }

    /// The names are for error messages.
    fn equals(&self, name: &str, other: &Self, other_name: &str) -> Result<bool> {
        if self.shape != other.shape {
            return Ok(false);
        }
        let source = self.shaped(name, &self.shape)?;
        source
            .equals_as::<f32>(&other.shaped(other_name, &self.shape)?, self.shape.iter().product())
    }

    /// `name` is for error messages.
    pub fn shaped(&self, name: &str, shape: &[usize]) -> Result<TensorSource<'a>> {
        require!(
            self.shape == shape,
            "tensor {name} has shape {:?}, but the configuration needs {shape:?}",
            self.shape
        );
        Ok(TensorSource::new(name, self.tensor)?.starting_at(self.first))
    }
}
