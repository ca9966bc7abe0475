//! Which layer a key names, in any dialect.

use std::collections::HashMap;

use crate::weights::{Catalog, Entry, MatrixId};

/// What a family's layers are called elsewhere.
#[derive(Clone, Copy)]
pub struct Dialects {
    /// What keys start with, beside a component's own name, and the component that is meant.
    pub prefixes: &'static [(&'static str, &'static str)],
    /// A layer's name in its makers' code, which kohya and ComfyUI use, where that differs.
    pub original: fn(&Entry) -> Option<Original>,
}

pub struct Original {
    pub name: String,
    pub part: Part,
}

/// Which of the original layer's outputs are ours.
#[derive(Clone, Copy)]
pub enum Part {
    Whole,
    /// One of several equal parts, such as the keys of a fused `qkv`.
    Fused {
        index: usize,
        of: usize,
    },
    /// All of them, with the two halves exchanged.
    Swapped,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Down,
    Up,
    Alpha,
}

const ENDINGS: [(&str, Role); 9] = [
    (".lora_A.weight", Role::Down),
    (".lora_B.weight", Role::Up),
    (".lora_down.weight", Role::Down),
    (".lora_up.weight", Role::Up),
    (".lora.down.weight", Role::Down),
    (".lora.up.weight", Role::Up),
    (".lora_linear_layer.down.weight", Role::Down),
    (".lora_linear_layer.up.weight", Role::Up),
    (".alpha", Role::Alpha),
];

/// The part of a key that names a layer, and what the tensor is to that layer.
pub fn split(key: &str) -> Option<(&str, Role)> {
    let plain = ENDINGS.iter().find_map(|&(ending, role)| Some((key.strip_suffix(ending)?, role)));
    // A live PEFT model's keys have the adapter's name too: `.lora_A.default.weight`.
    plain.or_else(|| {
        let (rest, _) = key.strip_suffix(".weight")?.rsplit_once('.')?;
        let halves = [(".lora_A", Role::Down), (".lora_B", Role::Up)];
        halves.iter().find_map(|&(ending, role)| Some((rest.strip_suffix(ending)?, role)))
    })
}

/// kohya writes dots as underscores, so all names are compared that way.
fn flat(name: &str) -> String {
    name.replace('.', "_")
}

pub type Target<'a> = ((MatrixId, &'a Entry), Part);

pub struct Names<'a> {
    prefixes: Vec<(String, &'static str)>,
    layers: HashMap<(&'static str, String), Vec<Target<'a>>>,
}

impl<'a> Names<'a> {
    pub fn new(catalog: &'a Catalog, dialects: Dialects) -> Self {
        let own = catalog.components().into_iter().map(|own| (format!("{}_", own.name), own.name));
        let foreign =
            dialects.prefixes.iter().map(|&(prefix, component)| (flat(prefix), component));
        let mut layers: HashMap<_, Vec<Target>> = HashMap::new();
        for layer @ (_, entry) in catalog.linears() {
            let published = Original { name: entry.module().to_owned(), part: Part::Whole };
            for Original { name, part } in [published].into_iter().chain((dialects.original)(entry))
            {
                layers.entry((entry.component.name, flat(&name))).or_default().push((layer, part));
            }
        }
        Self { prefixes: own.chain(foreign).collect(), layers }
    }

    /// Several, for a layer that is fused elsewhere.
    pub fn find(&self, stem: &str) -> Option<&[Target<'a>]> {
        let stem = flat(&stem.replacen("base_model.model.", "", 1));
        let found = self.prefixes.iter().find_map(|(prefix, component)| {
            self.layers.get(&(*component, stem.strip_prefix(prefix)?.to_owned()))
        });
        found.map(Vec::as_slice)
    }
}
