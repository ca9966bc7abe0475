//! Which layer a key names, in any dialect.

use std::collections::HashMap;

use crate::weights::{Catalog, Entry, MatrixId, TensorId};

/// What a family's layers are called elsewhere.
#[derive(Clone, Copy)]
pub struct Dialects {
    /// What keys start with, beside a component's own name and the usual ones for a denoiser, and
    /// the component that is meant.
    pub prefixes: &'static [(&'static str, &'static str)],
    /// A layer's name in its makers' code, which kohya and ComfyUI use, where that differs.
    pub original: fn(&Entry) -> Option<Original>,
}

pub struct Original {
    pub name: String,
    pub part: Part,
}

/// Our names, the original ones, and which part of those ours are.
type Table = [(&'static str, &'static str, Part)];

impl Original {
    pub fn among(table: &Table, module: &str) -> Option<Self> {
        let &(_, name, part) = table.iter().find(|(ours, ..)| *ours == module)?;
        Some(Self { name: name.to_owned(), part })
    }

    /// For a module in a numbered list, which has our name and an original one.
    pub fn in_block([ours, theirs]: [&str; 2], table: &Table, module: &str) -> Option<Self> {
        let (number, leaf) = module.strip_prefix(ours)?.strip_prefix('.')?.split_once('.')?;
        Self::among(table, leaf)
            .map(|own| Self { name: format!("{theirs}.{number}.{}", own.name), ..own })
    }
}

pub const DENOISER: &str = "transformer";

const DENOISER_PREFIXES: [&str; 5] =
    ["", "lora_unet_", "lora_transformer_", "diffusion_model.", "model.diffusion_model."];

/// Which of the original layer's outputs are ours.
#[derive(Clone, Copy)]
pub enum Part {
    Whole,
    /// One of several equal parts, such as the keys of a fused `qkv`.
    Fused {
        index: usize,
        of: usize,
    },
    /// All that follow this many times the layer's inputs.
    After {
        widths: usize,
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

/// lightx2v's endings for what is added to a whole parameter, and what they mean of the layer.
const DENSE: [(&str, &str); 3] = [(".diff", ""), (".diff_b", ".bias"), (".diff_m", ".modulation")];

pub fn dense(key: &str) -> Option<String> {
    DENSE.iter().find_map(|(ending, meant)| Some(format!("{}{meant}", key.strip_suffix(ending)?)))
}

/// kohya writes dots as underscores, so all names are compared that way.
fn flat(name: &str) -> String {
    name.replace('.', "_")
}

pub type Target<'a> = ((MatrixId, &'a Entry), Part);

pub struct Names<'a> {
    prefixes: Vec<(String, &'static str)>,
    layers: HashMap<(&'static str, String), Vec<Target<'a>>>,
    vectors: HashMap<(&'static str, String), (TensorId, &'a Entry)>,
}

impl<'a> Names<'a> {
    pub fn new(catalog: &'a Catalog, dialects: Dialects) -> Self {
        let own = catalog.components().into_iter().map(|own| (format!("{}_", own.name), own.name));
        let foreign = DENOISER_PREFIXES
            .map(|prefix| (prefix, DENOISER))
            .into_iter()
            .chain(dialects.prefixes.iter().copied());
        let foreign = foreign.map(|(prefix, component)| (flat(prefix), component));
        let mut layers: HashMap<_, Vec<Target>> = HashMap::new();
        for layer @ (_, entry) in catalog.linears() {
            let published = Original { name: entry.module().to_owned(), part: Part::Whole };
            for Original { name, part } in [published].into_iter().chain((dialects.original)(entry))
            {
                layers.entry((entry.component.name, flat(&name))).or_default().push((layer, part));
            }
        }
        let mut vectors = HashMap::new();
        // Only a denoiser's norms and biases look for offsets.
        for vector @ (_, entry) in
            catalog.vectors().filter(|(_, own)| own.component.name.starts_with(DENOISER))
        {
            let ending = if entry.name.ends_with(".bias") { ".bias" } else { "" };
            let original = (dialects.original)(entry).filter(|own| matches!(own.part, Part::Whole));
            for name in
                [entry.module()].into_iter().chain(original.as_ref().map(|own| own.name.as_str()))
            {
                vectors.insert((entry.component.name, flat(&format!("{name}{ending}"))), vector);
            }
        }
        Self { prefixes: own.chain(foreign).collect(), layers, vectors }
    }

    /// Several, for a layer that is fused elsewhere.
    pub fn find(&self, stem: &str) -> Option<&[Target<'a>]> {
        self.look_up(&self.layers, stem).map(Vec::as_slice)
    }

    pub fn find_vector(&self, name: &str) -> Option<(TensorId, &'a Entry)> {
        self.look_up(&self.vectors, name).copied()
    }

    fn look_up<'t, T>(
        &self,
        table: &'t HashMap<(&'static str, String), T>,
        name: &str,
    ) -> Option<&'t T> {
        let name = flat(&name.replacen("base_model.model.", "", 1));
        self.prefixes.iter().find_map(|(prefix, component)| {
            table.get(&(*component, name.strip_prefix(prefix)?.to_owned()))
        })
    }
}
