//! Low-rank pairs beside a model's linear layers. They are weights like any others.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use serde::Serialize;
use sha2::{Digest, Sha256};

use super::{Entry, Form, Home, Layout, MatrixId, Place, Precision, Slot, Source, Staged, Weights};
use crate::error::Result;

/// An adapter's matrices for one layer, before they are read.
pub struct Pair<'a> {
    pub layer: (MatrixId, &'a Entry),
    pub rank: usize,
    pub scale: f32,
    pub down: Source<'a>,
    pub up: Source<'a>,
}

#[derive(Serialize)]
pub struct About {
    pub name: String,
    /// The file or hub id that it came from.
    pub path: Option<String>,
    /// SHA-256 of each layer's name, scale, A and B, as they were given.
    pub checksum: String,
    pub layers: usize,
    pub components: Vec<&'static str>,
    /// By `{component}.{module}`.
    pub modules: BTreeMap<String, Bound>,
}

#[derive(Serialize)]
pub struct Bound {
    rank: usize,
    scale: f32,
}

pub struct Adapter {
    pub about: Arc<About>,
    /// For each adapted layer, its pair's number and scale.
    pairs: HashMap<MatrixId, (usize, f32)>,
    /// Each pair's down, then its up.
    pub weights: Weights,
    /// Its values, until it is committed.
    staged: Staged,
}

impl Adapter {
    /// Reads the pairs onto the host. A CPU keeps them in the types that they come in.
    pub fn stage(name: &str, path: Option<&str>, mut pairs: Vec<Pair>) -> Result<Self> {
        let full_name =
            |pair: &Pair| format!("{}.{}", pair.layer.1.component.name, pair.layer.1.module());
        pairs.sort_by_cached_key(full_name);
        let (mut hasher, mut modules, mut components) =
            (Sha256::new(), BTreeMap::new(), Vec::new());
        let (mut by_layer, mut forms, mut sources) = (HashMap::new(), Vec::new(), Vec::new());
        for (number, pair) in pairs.into_iter().enumerate() {
            hasher.update(full_name(&pair));
            hasher.update(pair.scale.to_le_bytes());
            modules.insert(full_name(&pair), Bound { rank: pair.rank, scale: pair.scale });
            let Pair { layer: (id, Entry { component, form: base, .. }), rank, scale, down, up } =
                pair;
            let (outputs, inputs) = (base.shape[0], base.elements() / base.shape[0]);
            for (source, shape) in [(down, vec![rank, inputs]), (up, vec![outputs, rank])] {
                let (place, precision) = match base.place {
                    Place::Cpu => (Place::Cpu, source.precision),
                    Place::Gpu | Place::Offloaded => (Place::Gpu, Precision::Bf16),
                };
                let form = Form { shape, layout: Layout::Matrix, precision, place };
                hasher.update(source.bytes(form.elements())?);
                forms.push(form);
                sources.push(source);
            }
            by_layer.insert(id, (number, scale));
            components.push(component.name);
        }
        components.dedup();
        let parts = forms.iter().zip(sources).enumerate().map(|(at, (form, own))| (at, form, own));
        let staged = Staged::read(&parts.collect::<Vec<_>>())?;
        let about = About {
            name: name.to_owned(),
            path: path.map(str::to_owned),
            checksum: format!("{:x}", hasher.finalize()),
            layers: modules.len(),
            components,
            modules,
        };
        let slots = forms.into_iter().map(|form| Slot::new(form, None)).collect();
        Ok(Self { about: Arc::new(about), pairs: by_layer, weights: Weights { slots }, staged })
    }

    /// Puts its values in their place.
    pub fn commit(&mut self, home: Home, is_asleep: bool) -> Result<()> {
        self.weights.commit(home, &std::mem::take(&mut self.staged), is_asleep)
    }

    /// Its down, up and scale for a layer.
    pub fn pair(&self, layer: MatrixId) -> Option<([&rollflow_kernels::Matrix; 2], f32)> {
        let &(number, scale) = self.pairs.get(&layer)?;
        Some(([0, 1].map(|half| self.weights.matrix(MatrixId(2 * number + half))), scale))
    }
}

/// The adapters that a sample runs with: each one's place among those that are loaded, and its
/// scale. They are summed in this order.
#[derive(Clone, Default, PartialEq)]
pub struct Stack(pub Vec<(usize, f32)>);

impl Stack {
    /// As the settings of a graph.
    pub fn words(&self) -> impl Iterator<Item = usize> {
        self.0.iter().flat_map(|&(place, scale)| [place, scale.to_bits() as usize])
    }

    pub fn from_words(words: &[usize]) -> Self {
        let pairs = words.as_chunks().0.iter();
        Self(pairs.map(|&[place, scale]| (place, f32::from_bits(scale as u32))).collect())
    }
}
