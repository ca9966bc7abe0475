//! Which layer a key names, in any dialect.

use std::collections::HashMap;

use crate::weights::{Catalog, MatrixId, ParamInfo, TensorId};

/// What a family's layers are called elsewhere.
#[derive(Clone, Copy)]
pub struct KeyMap {
    /// What keys start with, beside a component's own name and the usual ones for a denoiser, and
    /// the component that is meant.
    pub prefixes: &'static [(&'static str, &'static str)],
    /// A layer's name in its makers' code, which kohya and ComfyUI use, where that differs.
    pub original: fn(&ParamInfo) -> Option<Original>,
    /// One more name for a layer, which only some trainer uses.
    pub alias: fn(&ParamInfo) -> Option<Original>,
    /// Layers that only related models have. A file's keys for them are passed over, as in diffusers.
    pub absent: &'static [&'static str],
}

impl KeyMap {
    pub const NONE: Self = Self { prefixes: &[], original: |_| None, alias: |_| None, absent: &[] };

    /// Every name that keys may have for the layer of `entry`.
    fn names(self, entry: &ParamInfo) -> impl Iterator<Item = Original> {
        let whole = |name: &str| Original { name: name.to_owned(), part: Part::Whole };
        let published = module_names(entry).map(whole);
        published.chain((self.original)(entry)).chain((self.alias)(entry))
    }
}

/// What PyTorch calls the module of `entry`. Since transformers 5, CLIP may lack `text_model`.
pub fn module_names(entry: &ParamInfo) -> impl Iterator<Item = &str> {
    [entry.module()].into_iter().chain(entry.module().strip_prefix("text_model."))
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

/// Where a parameter's rows lie in a tensor of an adapter. They wrap around at its end.
#[derive(Clone, Copy)]
pub struct Rows {
    pub first: usize,
    pub total: usize,
}

impl Part {
    /// For a layer whose weight has this shape.
    fn rows(self, shape: &[usize]) -> Rows {
        let outputs = shape[0];
        match self {
            Self::Whole => Rows { first: 0, total: outputs },
            Self::Fused { index, of } => Rows { first: index * outputs, total: of * outputs },
            Self::After { widths } => {
                Rows { first: widths * shape[1], total: widths * shape[1] + outputs }
            }
            Self::Swapped => Rows { first: outputs / 2, total: outputs },
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Down,
    Up,
    /// The bias of the up matrix, which PEFT's `lora_bias` trains.
    Bias,
    Alpha,
}

const ENDINGS: [(&str, Role); 14] = [
    (".lora_A.weight", Role::Down),
    (".lora_B.weight", Role::Up),
    (".lora_down.weight", Role::Down),
    (".lora_up.weight", Role::Up),
    (".lora.down.weight", Role::Down),
    (".lora.up.weight", Role::Up),
    (".lora_linear_layer.down.weight", Role::Down),
    (".lora_linear_layer.up.weight", Role::Up),
    (".down.weight", Role::Down),
    (".up.weight", Role::Up),
    (".lora_B.bias", Role::Bias),
    (".lora.up.bias", Role::Bias),
    (".lora_linear_layer.up.bias", Role::Bias),
    (".alpha", Role::Alpha),
];

/// The part of a key that names a layer, and what the tensor is to that layer.
pub fn split(key: &str) -> Option<(&str, Role)> {
    let plain = ENDINGS.iter().find_map(|&(ending, role)| Some((key.strip_suffix(ending)?, role)));
    // A live PEFT model's keys have the adapter's name too: `.lora_A.default.weight`.
    plain.or_else(|| {
        let mut parts = key.rsplitn(4, '.');
        let role = match [parts.next()?, parts.next()?, parts.next()?] {
            ["weight", _, "lora_A"] => Role::Down,
            ["weight", _, "lora_B"] => Role::Up,
            ["bias", _, "lora_B"] => Role::Bias,
            _ => return None,
        };
        Some((parts.next()?, role))
    })
}

/// The endings for what is added to a whole parameter, and what they mean of the layer.
const DENSE: [(&str, &str); 4] =
    [(".scale.diff", ""), (".diff", ""), (".diff_b", ".bias"), (".diff_m", ".modulation")];

pub fn dense(key: &str) -> Option<String> {
    DENSE.iter().find_map(|(ending, meant)| Some(format!("{}{meant}", key.strip_suffix(ending)?)))
}

/// kohya writes dots as underscores, so all names are compared that way.
fn flat(name: &str) -> String {
    name.replace('.', "_")
}

/// Whether `layer` is among the dotted parts of `key`.
pub fn mentions(key: &str, layer: &str) -> bool {
    format!("_{}_", flat(key)).contains(&format!("_{}_", flat(layer)))
}

pub type Target<'a, Id = MatrixId> = ((Id, &'a ParamInfo), Rows);

pub struct Names<'a> {
    prefixes: Vec<(String, &'static str)>,
    layers: HashMap<(&'static str, String), Vec<Target<'a>>>,
    vectors: HashMap<(&'static str, String), Vec<Target<'a, TensorId>>>,
}

impl<'a> Names<'a> {
    pub fn new(catalog: &'a Catalog, key_map: KeyMap) -> Self {
        let own = catalog.components().into_iter().map(|own| (format!("{}_", own.name), own.name));
        let foreign = DENOISER_PREFIXES
            .map(|prefix| (prefix, DENOISER))
            .into_iter()
            .chain(key_map.prefixes.iter().copied());
        let foreign = foreign.map(|(prefix, component)| (flat(prefix), component));
        let mut layers: HashMap<_, Vec<Target>> = HashMap::new();
        for layer @ (_, entry) in catalog.linears() {
            for Original { name, part } in key_map.names(entry) {
                let targets = layers.entry((entry.component.name, flat(&name))).or_default();
                targets.push((layer, part.rows(&entry.spec.shape)));
            }
        }
        // A language model mixes adapters in a batch, and a VAE's fused norms look for no offsets.
        let takes_offsets = |entry: &ParamInfo| {
            [DENOISER, "text_encoder"].iter().any(|kind| entry.component.name.starts_with(kind))
        };
        let mut vectors: HashMap<_, Vec<_>> = HashMap::new();
        for vector @ (_, entry) in catalog.vectors().filter(|(_, entry)| takes_offsets(entry)) {
            let ending = if entry.name.ends_with(".bias") { ".bias" } else { "" };
            // A bias is fused and split as its layer's weight is.
            let weight = catalog.find(entry.component, &format!("{}.weight", entry.module()));
            let weight = weight.map_or(entry, |place| &catalog.entries[place]);
            for Original { name, part } in key_map.names(weight) {
                let name = flat(&format!("{name}{ending}"));
                let targets = vectors.entry((entry.component.name, name)).or_default();
                targets.push((vector, part.rows(&weight.spec.shape)));
            }
        }
        Self { prefixes: own.chain(foreign).collect(), layers, vectors }
    }

    /// Several, for a layer that is fused elsewhere.
    pub fn find(&self, stem: &str) -> Option<&[Target<'a>]> {
        self.look_up(&self.layers, stem).map(Vec::as_slice)
    }

    pub fn find_vectors(&self, name: &str) -> Option<&[Target<'a, TensorId>]> {
        self.look_up(&self.vectors, name).map(Vec::as_slice)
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
