//! Low-rank pairs beside a model's linear layers, and offsets to its vectors. They are weights like
//! any others.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use rollflow_kernels::Kernels;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{
    Catalog, Layout, Location, MatrixId, ParamInfo, ParamSpec, Precision, Slot, StagedWeights,
    SwapTarget, TensorId, TensorSource, Weights,
};
use crate::error::{Result, require};
use crate::parallel::Mesh;

/// An adapter's matrices for one layer, before they are read.
#[derive(Clone)]
pub struct LoraPair<'a> {
    pub layer: (MatrixId, &'a ParamInfo),
    pub rank: usize,
    pub scale: f32,
    pub down: TensorSource<'a>,
    pub up: TensorSource<'a>,
    /// Added to the layer's outputs, times `scale`. The layer needs no bias of its own.
    pub bias: Option<TensorSource<'a>>,
}

/// What an adapter adds to a bias, a norm's weight or a table of modulations, before it is read.
#[derive(Clone)]
pub struct Offset<'a> {
    pub vector: (TensorId, &'a ParamInfo),
    pub values: TensorSource<'a>,
}

#[derive(Default, Serialize)]
pub struct AdapterMetadata {
    pub name: String,
    /// The file or hub id that it came from.
    pub path: Option<String>,
    /// SHA-256 of each layer's name, scale, A and B, and then of the biases, as they were given.
    pub checksum: String,
    pub layers: usize,
    /// Biases, norms and tables that it adds to.
    pub offsets: usize,
    pub components: Vec<&'static str>,
    /// By `{component}.{module}`.
    pub modules: BTreeMap<String, Bound>,
    /// Keys of its file that were passed over: the model lacks their layers, or they add zero.
    pub ignored_keys: Vec<String>,
}

impl AdapterMetadata {
    pub fn layer_scales(&self) -> Vec<f64> {
        let mut scales: Vec<f64> = self.modules.values().map(|own| own.scale.into()).collect();
        scales.sort_by(f64::total_cmp);
        scales.dedup();
        scales
    }
}

#[derive(Serialize)]
pub struct Bound {
    rank: usize,
    scale: f32,
}

pub struct Adapter {
    pub metadata: Arc<AdapterMetadata>,
    /// For each adapted layer, its pairs' numbers and scales.
    pairs: HashMap<MatrixId, Vec<(usize, f32)>>,
    offsets: HashMap<TensorId, TensorId>,
    /// For each layer whose pair has a bias, that and its scale.
    biases: HashMap<MatrixId, (usize, f32)>,
    /// The handles of the checkpoint's parameters that it came with copies of, and their keys.
    pub base_copies: Vec<(usize, String)>,
    /// Each pair's down and up, then the pairs' biases, then the offsets.
    pub weights: Weights,
    /// Its values, until it is committed.
    staged: StagedWeights,
}

/// What another rank needs to know of an adapter, with layers and vectors by their full names.
#[derive(Serialize, Deserialize)]
struct Outline {
    name: String,
    specs: Vec<ParamSpec>,
    pairs: Vec<(String, Vec<(usize, f32)>)>,
    offsets: Vec<(String, usize)>,
    biases: Vec<(String, (usize, f32))>,
}

impl Adapter {
    /// Reads the pairs onto the host. A CPU keeps them in the types that they come in.
    pub fn stage(
        name: &str,
        path: Option<&str>,
        mut pairs: Vec<LoraPair>,
        mut offsets: Vec<Offset>,
        ignored_keys: &[&str],
    ) -> Result<Self> {
        let full_name =
            |pair: &LoraPair| format!("{}.{}", pair.layer.1.component.name, pair.layer.1.module());
        pairs.sort_by_cached_key(full_name);
        let (mut hasher, mut modules, mut components) =
            (Sha256::new(), BTreeMap::new(), Vec::new());
        let (mut by_layer, mut by_vector) = (HashMap::<_, Vec<_>>::new(), HashMap::new());
        let (mut specs, mut sources) = (Vec::new(), Vec::new());
        for (number, pair) in pairs.iter().cloned().enumerate() {
            hasher.update(full_name(&pair));
            hasher.update(pair.scale.to_le_bytes());
            modules.insert(full_name(&pair), Bound { rank: pair.rank, scale: pair.scale });
            let LoraPair {
                layer: (id, ParamInfo { component, spec: base, .. }),
                rank,
                scale,
                down,
                up,
                ..
            } = pair;
            let (outputs, inputs) = (base.shape[0], base.elements() / base.shape[0]);
            let halves = [
                (down, vec![rank, inputs], base.partition.beside(rank)),
                (up, vec![outputs, rank], base.partition.clone()),
            ];
            for (source, shape, partition) in halves {
                let spec = ParamSpec { shape, partition, ..beside(base, &source) };
                hasher.update(source.bytes(spec.elements())?);
                specs.push(spec);
                sources.push(source);
            }
            by_layer.entry(id).or_default().push((number, scale));
            components.push(component.name);
        }
        let mut biases = HashMap::new();
        for LoraPair { layer: (id, ParamInfo { spec: base, .. }), scale, bias, .. } in pairs {
            let Some(bias) = bias else { continue };
            let outputs = base.shape[0];
            hasher.update(bias.bytes(outputs)?);
            biases.insert(id, (specs.len(), scale));
            specs.push(ParamSpec {
                shape: vec![outputs],
                layout: Layout::Vector,
                partition: base.partition.beside(outputs),
                ..beside(base, &bias)
            });
            sources.push(bias);
        }
        offsets.sort_by_cached_key(|offset| offset.vector.1.full_name());
        for Offset { vector: (id, entry), values } in offsets {
            hasher.update(entry.full_name());
            hasher.update(values.bytes(entry.spec.elements())?);
            by_vector.insert(id, TensorId(specs.len()));
            specs.push(beside(&entry.spec, &values));
            sources.push(values);
            components.push(entry.component.name);
        }
        components.sort_unstable();
        components.dedup();
        let parts = specs.iter().zip(sources).enumerate().map(|(at, (spec, own))| (at, spec, own));
        let staged = StagedWeights::read(&parts.collect::<Vec<_>>())?;
        let metadata = AdapterMetadata {
            name: name.to_owned(),
            path: path.map(str::to_owned),
            checksum: format!("{:x}", hasher.finalize()),
            layers: modules.len(),
            offsets: by_vector.len() + biases.len(),
            components,
            modules,
            ignored_keys: ignored_keys.iter().map(|&key| key.to_owned()).collect(),
        };
        let slots = specs.into_iter().map(|spec| Slot::new(spec, None)).collect();
        Ok(Self {
            metadata: Arc::new(metadata),
            pairs: by_layer,
            offsets: by_vector,
            biases,
            base_copies: Vec::new(),
            weights: Weights { slots },
            staged,
        })
    }

    /// Its copies were compared with the checkpoint, which says nothing of weights that came later.
    pub fn check_base(&self, base: &Weights) -> Result<()> {
        for (parameter, key) in &self.base_copies {
            require!(
                !base.slots[*parameter].is_replaced,
                "{key} is a copy of a weight that has been updated since the model was loaded; \
                 save the adapter with save_embedding_layers=False"
            );
        }
        Ok(())
    }

    /// Puts its values in their place.
    pub fn commit(&mut self, home: SwapTarget, is_asleep: bool) -> Result<()> {
        self.weights.commit(home, &std::mem::take(&mut self.staged), is_asleep, &|| Ok(()))
    }

    /// Before it is committed.
    pub fn send_to(
        &self,
        mesh: &Mesh,
        kernels: &Kernels,
        catalog: &Catalog,
        peer: usize,
    ) -> Result<()> {
        let named = |at: usize| {
            let entry = &catalog.entries[at];
            entry.spec.seen_by(peer).is_held().then(|| entry.full_name())
        };
        let outline = Outline {
            name: self.metadata.name.clone(),
            specs: self.weights.slots.iter().map(|slot| slot.spec.seen_by(peer)).collect(),
            pairs: self
                .pairs
                .iter()
                .filter_map(|(id, own)| Some((named(id.0)?, own.clone())))
                .collect(),
            offsets: self
                .offsets
                .iter()
                .filter_map(|(id, own)| Some((named(id.0)?, own.0)))
                .collect(),
            biases: self
                .biases
                .iter()
                .filter_map(|(id, bias)| Some((named(id.0)?, *bias)))
                .collect(),
        };
        mesh.send_json(peer, &outline)
            .and_then(|()| self.staged.ship_as(mesh, kernels, peer, |at| at))
    }

    pub fn receive(mesh: &Mesh, catalog: &Catalog) -> Result<Self> {
        let Outline { name, specs, pairs, offsets, biases } = mesh.receive_json(0)?;
        let biases =
            biases.iter().map(|(name, bias)| Ok((MatrixId(catalog.index_of(name)?), *bias)));
        let pairs =
            pairs.into_iter().map(|(name, own)| Ok((MatrixId(catalog.index_of(&name)?), own)));
        let offsets = offsets
            .iter()
            .map(|(name, own)| Ok((TensorId(catalog.index_of(name)?), TensorId(*own))));
        Ok(Self {
            metadata: Arc::new(AdapterMetadata { name, ..AdapterMetadata::default() }),
            pairs: pairs.collect::<Result<_>>()?,
            offsets: offsets.collect::<Result<_>>()?,
            biases: biases.collect::<Result<_>>()?,
            base_copies: Vec::new(),
            staged: StagedWeights::receive_as(mesh, |at: usize| Ok((at, &specs[at])))?,
            weights: Weights { slots: specs.into_iter().map(|own| Slot::new(own, None)).collect() },
        })
    }

    /// Its downs, ups and scales for a layer.
    pub fn pairs(
        &self,
        layer: MatrixId,
    ) -> impl Iterator<Item = ([&rollflow_kernels::Matrix; 2], f32)> {
        self.pairs.get(&layer).into_iter().flatten().map(|&(number, scale)| {
            ([0, 1].map(|half| self.weights.matrix(MatrixId(2 * number + half))), scale)
        })
    }

    /// The bias of its pair for a layer, and the pair's scale.
    pub fn bias(&self, layer: MatrixId) -> Option<(&rollflow_kernels::Tensor, f32)> {
        self.biases.get(&layer).map(|&(slot, scale)| (self.weights.tensor(TensorId(slot)), scale))
    }

    pub fn offset(&self, vector: TensorId) -> Option<&rollflow_kernels::Tensor> {
        self.offsets.get(&vector).map(|&own| self.weights.tensor(own))
    }
}

fn beside(base: &ParamSpec, source: &TensorSource) -> ParamSpec {
    let (place, precision) = match base.place {
        Location::Cpu => (Location::Cpu, source.precision),
        Location::Gpu | Location::Offloaded => (Location::Gpu, Precision::Bf16),
    };
    ParamSpec { precision, place, ..base.clone() }
}

/// The adapters that a sample runs with: each one's place among those that are loaded, and its
/// scale. They are summed in this order.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct LoraStack(pub Vec<(usize, f32)>);

impl LoraStack {
    /// As the settings of a graph.
    pub fn words(&self) -> impl Iterator<Item = usize> {
        self.0.iter().flat_map(|&(place, scale)| [place, scale.to_bits() as usize])
    }

    pub fn from_words(words: &[usize]) -> Self {
        let pairs = words.as_chunks().0.iter();
        Self(pairs.map(|&[place, scale]| (place, f32::from_bits(scale as u32))).collect())
    }
}
