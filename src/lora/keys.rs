//! Which layer an adapter's key names, in the formats of PEFT, diffusers, kohya, LyCORIS and ComfyUI.

use std::collections::HashMap;

use super::layer::Method;
use crate::weights::{Alias, Catalog, MatrixId, Module, ParamInfo, Part, Rename, Rows, TensorId};

/// The names that LoRA files use for a family's layers, other than diffusers' names.
#[derive(Clone, Copy)]
pub struct KeyMap {
    /// Key prefixes, each with the component that it means. Components' names and
    /// `DENOISER_PREFIXES` are always accepted.
    pub prefixes: &'static [(&'static str, &'static str)],
    /// A layer's name in the model's original code, which kohya and ComfyUI use, where that differs.
    pub original: Rename,
    /// One more name for a layer, for a trainer with a format of its own, such as XLabs.
    pub extra: Rename,
    /// Layers that only related models have. A file's keys for them are ignored, as in diffusers.
    pub absent: &'static [&'static str],
}

impl KeyMap {
    pub const NONE: Self = Self { prefixes: &[], original: |_| None, extra: |_| None, absent: &[] };

    /// Every name that keys may have for the layer of `entry`.
    fn names(self, entry: &ParamInfo) -> impl Iterator<Item = Alias> {
        let whole = |name: &str| Alias { name: name.to_owned(), part: Part::Whole };
        let published = module_names(entry).map(whole);
        let module = Module { name: entry.module(), shape: &entry.spec.shape };
        published.chain((self.original)(module)).chain((self.extra)(module))
    }
}

/// What PyTorch calls the module of `entry`. Since transformers 5, CLIP may lack `text_model`.
pub fn module_names(entry: &ParamInfo) -> impl Iterator<Item = &str> {
    [entry.module()].into_iter().chain(entry.module().strip_prefix("text_model."))
}

pub const DENOISER: &str = "transformer";

const DENOISER_PREFIXES: [&str; 6] = [
    "",
    "lora_unet_",
    "lora_transformer_",
    "lycoris_",
    "diffusion_model.",
    "model.diffusion_model.",
];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Down,
    Up,
    /// The bias of the up matrix, which PEFT's `lora_bias` trains.
    Bias,
    Alpha,
    /// DoRA's.
    Magnitude,
    /// Part of the first or of the second matrix that the method multiplies.
    LoKr(usize, Factor),
    LoHa(usize, Factor),
}

/// A matrix, or a half of the product that it is stored as.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Factor {
    Whole,
    A,
    B,
}

impl Role {
    /// `None` if several methods have it.
    pub fn method(self) -> Option<Method> {
        match self {
            Self::Down | Self::Up | Self::Bias => Some(Method::Lora),
            Self::LoKr(..) => Some(Method::LoKr),
            Self::LoHa(..) => Some(Method::LoHa),
            Self::Alpha | Self::Magnitude => None,
        }
    }
}

const ENDINGS: [(&str, Role); 27] = [
    (".dora_scale", Role::Magnitude),
    (".lora_magnitude_vector", Role::Magnitude),
    (".lora_magnitude_vector.weight", Role::Magnitude),
    (".lokr_w1", Role::LoKr(0, Factor::Whole)),
    (".lokr_w1_a", Role::LoKr(0, Factor::A)),
    (".lokr_w1_b", Role::LoKr(0, Factor::B)),
    (".lokr_w2", Role::LoKr(1, Factor::Whole)),
    (".lokr_w2_a", Role::LoKr(1, Factor::A)),
    (".lokr_w2_b", Role::LoKr(1, Factor::B)),
    (".hada_w1_a", Role::LoHa(0, Factor::A)),
    (".hada_w1_b", Role::LoHa(0, Factor::B)),
    (".hada_w2_a", Role::LoHa(1, Factor::A)),
    (".hada_w2_b", Role::LoHa(1, Factor::B)),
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
            ["weight", _, "lora_magnitude_vector"] => Role::Magnitude,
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
