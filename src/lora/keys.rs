//! Which layer an adapter's key names, in the formats of PEFT, diffusers, kohya and ComfyUI.

use std::collections::HashMap;

use crate::weights::{Catalog, MatrixId, ParamInfo, TensorId};

/// The names that LoRA files use for a family's layers, other than diffusers' names.
#[derive(Clone, Copy)]
pub struct KeyMap {
    /// Key prefixes, each with the component that it means. Components' names and
    /// `DENOISER_PREFIXES` are always accepted.
    pub prefixes: &'static [(&'static str, &'static str)],
    /// A layer's name in the model's original code, which kohya and ComfyUI use, where that differs.
    pub original: fn(&ParamInfo) -> Option<Alias>,
    /// One more name for a layer, for a trainer with a format of its own, such as XLabs.
    pub extra: fn(&ParamInfo) -> Option<Alias>,
    /// Layers that only related models have. A file's keys for them are ignored, as in diffusers.
    pub absent: &'static [&'static str],
}

impl KeyMap {
    pub const NONE: Self = Self { prefixes: &[], original: |_| None, extra: |_| None, absent: &[] };

    /// Every name that keys may have for the layer of `entry`.
    fn names(self, entry: &ParamInfo) -> impl Iterator<Item = Alias> {
        let whole = |name: &str| Alias { name: name.to_owned(), part: Part::Whole };
        let published = module_names(entry).map(whole);
        published.chain((self.original)(entry)).chain((self.extra)(entry))
    }
}

/// What PyTorch calls the module of `entry`. Since transformers 5, CLIP may lack `text_model`.
pub fn module_names(entry: &ParamInfo) -> impl Iterator<Item = &str> {
    [entry.module()].into_iter().chain(entry.module().strip_prefix("text_model."))
}

/// Another format's name for one of our layers, which may be only a part of that format's layer.
pub struct Alias {
    pub name: String,
    pub part: Part,
}

/// Our names, the original ones, and which part of those ours are.
type NameTable = [(&'static str, &'static str, Part)];

impl Alias {
    pub fn find(table: &NameTable, module: &str) -> Option<Self> {
        let &(_, name, part) = table.iter().find(|(ours, ..)| *ours == module)?;
        Some(Self { name: name.to_owned(), part })
    }

    /// For a module in a numbered list of blocks, whose name is `ours` here and `theirs` there.
    pub fn in_block([ours, theirs]: [&str; 2], table: &NameTable, module: &str) -> Option<Self> {
        let (number, leaf) = module.strip_prefix(ours)?.strip_prefix('.')?.split_once('.')?;
        Self::find(table, leaf)
            .map(|leaf| Self { name: format!("{theirs}.{number}.{}", leaf.name), ..leaf })
    }
}

pub const DENOISER: &str = "transformer";

const DENOISER_PREFIXES: [&str; 5] =
    ["", "lora_unet_", "lora_transformer_", "diffusion_model.", "model.diffusion_model."];

/// Which of the original layer's outputs are ours.
#[derive(Clone, Copy)]
pub enum Part {
    /// All of them.
    Whole,
    /// One of several equal parts, such as the keys of a fused `qkv`.
    Fused { index: usize, of: usize },
    /// The outputs that follow the first `multiple × in_features`.
    After { multiple: usize },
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
    /// One of the three equal parts of a fused `qkv`.
    pub const fn qkv(index: usize) -> Self {
        Self::Fused { index, of: 3 }
    }

    /// For a layer whose weight has this shape.
    fn rows(self, shape: &[usize]) -> Rows {
        let outputs = shape[0];
        match self {
            Self::Whole => Rows { first: 0, total: outputs },
            Self::Fused { index, of } => Rows { first: index * outputs, total: of * outputs },
            Self::After { multiple } => {
                Rows { first: multiple * shape[1], total: multiple * shape[1] + outputs }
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

/// The endings of keys for full differences, each with the suffix of the parameter that it changes.
const DIFF_ENDINGS: [(&str, &str); 4] =
    [(".scale.diff", ""), (".diff", ""), (".diff_b", ".bias"), (".diff_m", ".modulation")];

pub fn dense(key: &str) -> Option<String> {
    let mut endings = DIFF_ENDINGS.iter();
    endings.find_map(|(ending, meant)| Some(format!("{}{meant}", key.strip_suffix(ending)?)))
}

/// kohya writes dots as underscores, so all names are compared that way.
fn underscored(name: &str) -> String {
    name.replace('.', "_")
}

/// Whether `layer` is among the dotted parts of `key`.
pub fn mentions(key: &str, layer: &str) -> bool {
    format!("_{}_", underscored(key)).contains(&format!("_{}_", underscored(layer)))
}

pub type Target<'a, Id = MatrixId> = ((Id, &'a ParamInfo), Rows);

/// By component, and by name with underscores for dots.
type Targets<'a, Id> = HashMap<(&'static str, String), Vec<Target<'a, Id>>>;

pub struct KeyIndex<'a> {
    prefixes: Vec<(String, &'static str)>,
    layers: Targets<'a, MatrixId>,
    vectors: Targets<'a, TensorId>,
}

impl<'a> KeyIndex<'a> {
    pub fn new(catalog: &'a Catalog, key_map: KeyMap) -> Self {
        let ours =
            catalog.components().into_iter().map(|model| (format!("{}_", model.name), model.name));
        let usual = DENOISER_PREFIXES.iter().map(|&prefix| (prefix, DENOISER));
        let foreign = usual.chain(key_map.prefixes.iter().copied());
        let foreign = foreign.map(|(prefix, component)| (underscored(prefix), component));
        let mut layers = Targets::new();
        for layer @ (_, entry) in catalog.linears() {
            for Alias { name, part } in key_map.names(entry) {
                let targets = layers.entry((entry.component.name, underscored(&name))).or_default();
                targets.push((layer, part.rows(&entry.spec.shape)));
            }
        }
        // A language model mixes adapters in a batch, and a VAE's fused norms look for no offsets.
        let takes_offsets = |entry: &ParamInfo| {
            [DENOISER, "text_encoder"].iter().any(|kind| entry.component.name.starts_with(kind))
        };
        let mut vectors = Targets::new();
        for vector @ (_, entry) in catalog.vectors().filter(|(_, entry)| takes_offsets(entry)) {
            let ending = if entry.name.ends_with(".bias") { ".bias" } else { "" };
            // A bias is fused and split as its layer's weight is.
            let weight = catalog.find(entry.component, &format!("{}.weight", entry.module()));
            let weight = weight.map_or(entry, |index| &catalog.entries[index]);
            for Alias { name, part } in key_map.names(weight) {
                let name = underscored(&format!("{name}{ending}"));
                let targets = vectors.entry((entry.component.name, name)).or_default();
                targets.push((vector, part.rows(&weight.spec.shape)));
            }
        }
        Self { prefixes: ours.chain(foreign).collect(), layers, vectors }
    }

    /// Returns several targets if the key names a fused layer.
    pub fn find(&self, stem: &str) -> Option<&[Target<'a>]> {
        self.look_up(&self.layers, stem)
    }

    pub fn find_vectors(&self, name: &str) -> Option<&[Target<'a, TensorId>]> {
        self.look_up(&self.vectors, name)
    }

    fn look_up<'t, T>(&self, table: &'t Targets<'a, T>, name: &str) -> Option<&'t [Target<'a, T>]> {
        let name = underscored(&name.replacen("base_model.model.", "", 1));
        self.prefixes.iter().find_map(|(prefix, component)| {
            table.get(&(*component, name.strip_prefix(prefix)?.to_owned())).map(Vec::as_slice)
        })
    }
}
