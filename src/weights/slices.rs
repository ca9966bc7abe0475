//! The parameters that a stored tensor holds: one, unless it fuses experts or projections.

use std::collections::{BTreeMap, HashMap};

use super::key_map::module_of;
use super::{Alias, Component, LANGUAGE_MODEL, Module, Rows, TensorSource};
use crate::checkpoint::{NamedTensors, Stored};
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
    const FUSED: [(&str, &[&str]); 4] = [
        ("gate_up_proj", &["gate_proj", "up_proj"]),
        ("gate_proj", &["gate_proj"]),
        ("up_proj", &["up_proj"]),
        ("down_proj", &["down_proj"]),
    ];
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

/// The parameters that each tensor would hold in the layout of the model's maker, by its name there.
fn original_names<'w>(
    component: &Component,
    wanted: &[Module<'w>],
) -> HashMap<String, Vec<(Module<'w>, Rows)>> {
    let shapes: HashMap<_, _> =
        wanted.iter().map(|parameter| (parameter.name, parameter.shape)).collect();
    let mut originals = HashMap::<_, Vec<_>>::new();
    for &parameter in wanted {
        let name = module_of(parameter.name);
        // A bias is fused and exchanged as its layer's weight is.
        let shape = shapes.get(&*format!("{name}.weight")).copied().unwrap_or(parameter.shape);
        let Some(Alias { name: original, part }) =
            (component.original_name)(Module { name, shape })
        else {
            continue;
        };
        let ending = &parameter.name[name.len()..];
        // Black Forest Labs calls a norm's weight its scale, and ComfyUI once did.
        for ending in [ending].into_iter().chain((ending == ".weight").then_some(".scale")) {
            originals
                .entry(format!("{original}{ending}"))
                .or_default()
                .push((parameter, part.rows(shape)));
        }
    }
    originals
}

/// Converters drop and add axes of one, and stable-diffusion.cpp folds the outer two of five.
fn is_written_as(stored: &[usize], shape: &[usize]) -> bool {
    let long = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&axis| axis != 1));
    long(stored) == long(shape)
        || matches!(*shape, [a, b, c, d, e] if long(stored) == long(&[a * b, c, d, e]))
}

/// All of a checkpoint's slices. Tied weights may be stored under either name, or alike under both.
pub(super) fn by_published_name<'a>(
    component: &Component,
    wanted: &[Module],
    tensors: &NamedTensors<'a>,
    is_single_file: bool,
) -> Result<BTreeMap<String, TensorSlice<'a>>> {
    let mut found = BTreeMap::<String, (&str, TensorSlice)>::new();
    let originals = if is_single_file { original_names(component, wanted) } else { HashMap::new() };
    for (name, &tensor) in tensors {
        let is_tied_head = name == LM_HEAD && is_tied(component);
        let stored_as = if is_tied_head { EMBED_TOKENS } else { name };
        let fused = |&(Module { name: published, shape }, rows): &(Module, Rows)| {
            let whole = [&[rows.total], &shape[1..]].concat();
            require!(
                is_written_as(tensor.shape, &whole),
                "tensor {name} has shape {:?}, but the configuration needs {whole:?}",
                tensor.shape
            );
            let first = rows.first * shape[1..].iter().product::<usize>();
            Ok((published.to_owned(), TensorSlice { tensor, first, shape: shape.to_vec() }))
        };
        let slices = match originals.get(name) {
            Some(parameters) => parameters.iter().map(fused).collect::<Result<_>>()?,
            None => slices(component, stored_as, tensor),
        };
        for (published, slice) in slices {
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
    for Module { name, shape } in wanted.iter().filter(|_| is_single_file) {
        if let Some((_, slice)) =
            found.get_mut(*name).filter(|(_, slice)| is_written_as(&slice.shape, shape))
        {
            slice.shape = shape.to_vec();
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
