//! The parameters that a stored tensor holds: one, unless it fuses a layer's experts.

use super::{Component, LANGUAGE_MODEL, Source};
use crate::checkpoint::Stored;
use crate::error::{Result, require};

pub(super) struct Piece<'a> {
    tensor: Stored<'a>,
    pub first: usize,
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
        _ => vec![(name, Piece::whole(tensor))],
    }
}

pub const HEAD: &str = "lm_head.weight";
pub const TABLE: &str = "model.embed_tokens.weight";

/// Whether it is a language model whose head is its table.
pub(super) fn is_tied(component: &Component) -> bool {
    component.name == LANGUAGE_MODEL && (component.published_name)(HEAD).is_none()
}

/// Such a model passes over a checkpoint's head, which must then be the same.
pub(super) fn check_tied<'a>(
    component: &Component,
    tensors: impl Iterator<Item = (&'a str, Stored<'a>)>,
) -> Result<()> {
    const RUN: usize = 1 << 16;
    if !is_tied(component) {
        return Ok(());
    }
    let both: Vec<_> = tensors
        .filter(|(name, _)| name.ends_with(HEAD) || name.ends_with("embed_tokens.weight"))
        .collect();
    let [(name, one), (other_name, other)] = both[..] else { return Ok(()) };
    let (sources, count) = (
        [Source::new(name, one)?, Source::new(other_name, other)?],
        one.shape.iter().product::<usize>(),
    );
    let run = |source: &Source, first: usize| {
        let mut values = vec![0f32; RUN.min(count - first)];
        source.read(first, &mut values).map(|()| values)
    };
    for first in (0..count).step_by(RUN) {
        let is_same =
            one.shape == other.shape && run(&sources[0], first)? == run(&sources[1], first)?;
        require!(
            is_same,
            "{name} differs from {other_name}, but the model's tie_word_embeddings is true"
        );
    }
    Ok(())
}

impl<'a> Piece<'a> {
    pub fn whole(tensor: Stored<'a>) -> Self {
        Self { tensor, first: 0, shape: tensor.shape.to_vec() }
    }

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
