//! A loaded adapter: LoRA pairs, Kronecker products and magnitudes for linear layers, and offsets to
//! vectors. They are stored, committed and swapped like any other weights.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rollflow_kernels::{Matrix, Tensor};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::checksum::hash_word_sums;
use super::staging::Assignment;
use super::{
    Catalog, ChecksumKind, Layout, Location, MatrixId, ParamInfo, ParamSpec, Peer, Precision, Rows,
    SharedBucket, StagedWeights, TensorId, TensorSource, Weights,
};
use crate::error::{Result, require};

/// Counts the adapters that have come through CUDA IPC.
static SHARED_COUNT: AtomicU64 = AtomicU64::new(0);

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

/// LoKr's change to a layer, `scale · (left ⊗ right)`, before it is read.
#[derive(Clone)]
pub struct Kronecker<'a> {
    pub layer: (MatrixId, &'a ParamInfo),
    pub scale: f32,
    /// Each factor with its shape.
    pub factors: [(TensorSource<'a>, [usize; 2]); 2],
    /// The layer's rows of the product, which may be a fused layer's.
    pub rows: Rows,
}

/// DoRA's change to the scale of each of a layer's outputs, or of each of its inputs.
#[derive(Clone)]
pub struct Magnitude<'a> {
    pub layer: (MatrixId, &'a ParamInfo),
    pub is_by_input: bool,
    pub values: TensorSource<'a>,
}

/// An adapter's tensors, once each has found its parameter.
#[derive(Default)]
pub struct AdapterParts<'a> {
    pub pairs: Vec<LoraPair<'a>>,
    pub kroneckers: Vec<Kronecker<'a>>,
    pub magnitudes: Vec<Magnitude<'a>>,
    pub offsets: Vec<Offset<'a>>,
}

#[derive(Default, Serialize)]
pub struct AdapterMetadata {
    pub name: String,
    /// The file or hub id that the adapter came from.
    pub path: Option<String>,
    /// SHA-256 of each layer's name, scale, A and B, and then of the biases, as they were given.
    pub checksum: String,
    /// An adapter that came through CUDA IPC has the word sums of its bf16 values in place of each
    /// tensor's bytes.
    pub checksum_kind: ChecksumKind,
    /// Stands for the adapter in caches. Two adapters could have the same word sums, so each that has
    /// a fingerprint gets a key of its own.
    #[serde(skip)]
    pub cache_key: String,
    pub layers: usize,
    /// How many biases, norm weights and modulation tables the adapter adds to.
    pub offsets: usize,
    pub components: Vec<&'static str>,
    /// By `{component}.{module}`.
    pub modules: BTreeMap<String, ModuleInfo>,
    /// Keys of the file that were skipped: the model lacks their layers, or they add zero.
    pub ignored_keys: Vec<String>,
}

impl AdapterMetadata {
    pub fn layer_scales(&self) -> Vec<f64> {
        let mut scales: Vec<f64> =
            self.modules.values().map(|module| module.scale.into()).collect();
        scales.sort_by(f64::total_cmp);
        scales.dedup();
        scales
    }
}

#[derive(Serialize)]
pub struct ModuleInfo {
    rank: usize,
    scale: f32,
}

pub struct Adapter {
    pub metadata: Arc<AdapterMetadata>,
    bindings: Bindings<usize>,
    /// The handles of the checkpoint's parameters that the adapter's file has copies of, and their keys.
    pub base_copies: Vec<(usize, String)>,
    /// Each pair's A and B, then the pairs' biases, the offsets, the Kronecker factors and the magnitudes.
    pub weights: Weights,
    /// Holds the values until the commit.
    pub(super) staged: StagedWeights,
}

/// Maps the base model's parameters to the adapter's slots. `Key` is a handle, or between ranks a
/// full name.
#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Bindings<Key: Eq + Hash> {
    /// A pair's B is in the slot after its A.
    pairs: HashMap<Key, Vec<ScaledSlot>>,
    biases: HashMap<Key, ScaledSlot>,
    offsets: HashMap<Key, usize>,
    /// The right factor is in the slot after the left. With them is the layer's first row.
    kroneckers: HashMap<Key, (ScaledSlot, usize)>,
    /// With whether each is by input.
    magnitudes: HashMap<Key, (usize, bool)>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct ScaledSlot {
    slot: usize,
    scale: f32,
}

impl<Key: Eq + Hash> Bindings<Key> {
    /// Leaves out the parameters for which `rekey` returns `None`.
    fn rekeyed<New: Eq + Hash>(&self, rekey: impl Fn(&Key) -> Option<New>) -> Bindings<New> {
        fn map<Key, New: Eq + Hash, T: Clone>(
            bound: &HashMap<Key, T>,
            rekey: &impl Fn(&Key) -> Option<New>,
        ) -> HashMap<New, T> {
            bound.iter().filter_map(|(key, value)| Some((rekey(key)?, value.clone()))).collect()
        }
        Bindings {
            pairs: map(&self.pairs, &rekey),
            biases: map(&self.biases, &rekey),
            offsets: map(&self.offsets, &rekey),
            kroneckers: map(&self.kroneckers, &rekey),
            magnitudes: map(&self.magnitudes, &rekey),
        }
    }
}

/// What another rank receives before an adapter's values.
#[derive(Serialize, Deserialize)]
struct Header {
    name: String,
    specs: Vec<ParamSpec>,
    bindings: Bindings<String>,
}

impl Adapter {
    /// Reads the pairs onto the host, or out of a `bucket` onto the GPU. A CPU keeps them in their
    /// stored dtypes.
    pub fn stage(
        name: &str,
        path: Option<&str>,
        parts: AdapterParts,
        ignored_keys: &[&str],
        bucket: Option<SharedBucket>,
    ) -> Result<Self> {
        let AdapterParts { mut pairs, kroneckers, magnitudes, mut offsets } = parts;
        let layer_name = |layer: &ParamInfo| format!("{}.{}", layer.component.name, layer.module());
        let full_name = |pair: &LoraPair| layer_name(pair.layer.1);
        pairs.sort_by_cached_key(full_name);
        offsets.sort_by_cached_key(|offset| offset.vector.1.full_name());
        // What the checksum has before a tensor, by its slot.
        let mut labels = HashMap::new();
        let mut modules = BTreeMap::new();
        let mut components = Vec::new();
        let mut bindings = Bindings::<usize>::default();
        let mut tensors: Vec<(ParamSpec, TensorSource)> = Vec::new();
        for pair in &pairs {
            let LoraPair { layer: (id, param), rank, scale, .. } = *pair;
            labels
                .insert(tensors.len(), [full_name(pair).as_bytes(), &scale.to_le_bytes()].concat());
            modules.insert(full_name(pair), ModuleInfo { rank, scale });
            components.push(param.component.name);
            bindings.pairs.entry(id.0).or_default().push(ScaledSlot { slot: tensors.len(), scale });
            let base = &param.spec;
            let outputs = base.shape[0];
            let inputs = base.inputs();
            let down = (&pair.down, vec![rank, inputs], base.partition.replicated(rank));
            let up = (&pair.up, vec![outputs, rank], base.partition.clone());
            for (source, shape, partition) in [down, up] {
                let spec = ParamSpec { shape, partition, ..adapter_spec(base, source) };
                tensors.push((spec, source.clone()));
            }
        }
        for LoraPair { layer: (id, ParamInfo { spec: base, .. }), scale, bias, .. } in pairs {
            let Some(bias) = bias else { continue };
            bindings.biases.insert(id.0, ScaledSlot { slot: tensors.len(), scale });
            tensors.push((replicated_spec(base, &bias, &base.shape[..1]), bias));
        }
        for Offset { vector: (id, param), values } in offsets {
            labels.insert(tensors.len(), param.full_name().into_bytes());
            components.push(param.component.name);
            bindings.offsets.insert(id.0, tensors.len());
            tensors.push((adapter_spec(&param.spec, &values), values));
        }
        for Kronecker { layer: (id, param), scale, factors, rows } in kroneckers {
            labels.insert(
                tensors.len(),
                [layer_name(param).as_bytes(), &scale.to_le_bytes()].concat(),
            );
            let rank = factors.iter().map(|(_, [outputs, inputs])| outputs.min(inputs)).product();
            modules.insert(layer_name(param), ModuleInfo { rank, scale });
            components.push(param.component.name);
            bindings
                .kroneckers
                .insert(id.0, (ScaledSlot { slot: tensors.len(), scale }, rows.first));
            for (source, shape) in factors {
                tensors.push((replicated_spec(&param.spec, &source, &shape), source));
            }
        }
        for Magnitude { layer: (id, param), is_by_input, values } in magnitudes {
            labels.insert(tensors.len(), layer_name(param).into_bytes());
            bindings.magnitudes.insert(id.0, (tensors.len(), is_by_input));
            let length = if is_by_input { param.spec.inputs() } else { param.spec.shape[0] };
            tensors.push((replicated_spec(&param.spec, &values, &[length]), values));
        }
        components.sort_unstable();
        components.dedup();
        let mut parts = Vec::new();
        for (index, (spec, source)) in tensors.iter().enumerate() {
            parts.push(Assignment { index, spec, source: source.clone() });
        }
        let staged = match bucket {
            Some(bucket) => bucket.read(&parts)?,
            None => StagedWeights::read(&parts)?,
        };
        let word_sums =
            bucket.map(|bucket| staged.word_sums(bucket.kernels, &parts)).transpose()?;
        let mut hasher = Sha256::new();
        for Assignment { index, spec, source } in &parts {
            hasher.update(labels.remove(index).unwrap_or_default());
            match &word_sums {
                Some(sums) => hash_word_sums(&sums[*index], &mut hasher),
                None => hasher.update(source.bytes(spec.elements())?),
            }
        }
        let checksum = format!("{:x}", hasher.finalize());
        let (checksum_kind, cache_key) = match bucket {
            Some(_) => (ChecksumKind::Fingerprint, SHARED_COUNT.fetch_add(1, Relaxed).to_string()),
            None => (ChecksumKind::Bytes, checksum.clone()),
        };
        let metadata = Arc::new(AdapterMetadata {
            name: name.to_owned(),
            path: path.map(str::to_owned),
            checksum,
            checksum_kind,
            cache_key,
            layers: modules.len(),
            offsets: bindings.offsets.len() + bindings.biases.len(),
            components,
            modules,
            ignored_keys: ignored_keys.iter().map(|&key| key.to_owned()).collect(),
        });
        let weights = Weights::empty(tensors.into_iter().map(|(spec, _)| spec));
        Ok(Self { metadata, bindings, base_copies: Vec::new(), weights, staged })
    }

    /// The copies were compared with the checkpoint, which says nothing about later updates.
    pub fn check_base(&self, base: &Weights) -> Result<()> {
        for (parameter, key) in &self.base_copies {
            require!(
                !base.slots[*parameter].is_replaced,
                "{key} is a copy of a weight that has been updated since the model was loaded; \
                 save the adapter with save_embedding_layers=False"
            );
        }
        let is_current =
            self.bindings.magnitudes.keys().all(|&layer| !base.slots[layer].is_replaced);
        require!(
            is_current,
            "DoRA's norms come from the model's files, and its weights have been updated since"
        );
        Ok(())
    }

    /// DoRA divides by norms of the base weights, which were worked out when it was loaded.
    pub fn check_survives(&self, update: &StagedWeights) -> Result<()> {
        let is_touched =
            self.bindings.magnitudes.keys().any(|layer| update.values.contains_key(layer));
        require!(
            !is_touched,
            "the adapter {} is a DoRA of weights that this update changes; unload it first",
            self.metadata.name
        );
        Ok(())
    }

    /// Whether a graph that was captured with one would launch the same work for the other, if its
    /// values lay at the same addresses.
    pub(super) fn is_laid_out_as(&self, other: &Self) -> bool {
        let [specs, other_specs] =
            [self, other].map(|adapter| adapter.weights.slots.iter().map(|slot| &slot.spec));
        self.bindings == other.bindings && specs.eq(other_specs)
    }

    /// Call this before the commit, which takes the staged values.
    pub fn send_to(&self, peer: Peer, catalog: &Catalog) -> Result<()> {
        let name_on_peer = |&index: &usize| {
            let param = &catalog.entries[index];
            param.spec.for_rank(peer.rank).is_local().then(|| param.full_name())
        };
        let header = Header {
            name: self.metadata.name.clone(),
            specs: self.weights.slots.iter().map(|slot| slot.spec.for_rank(peer.rank)).collect(),
            bindings: self.bindings.rekeyed(name_on_peer),
        };
        peer.mesh.send_json(peer.rank, &header)?;
        self.staged.send_keyed(peer, |index| index)
    }

    pub fn receive(from: Peer, catalog: &Catalog) -> Result<Self> {
        let Header { name, specs, bindings } = from.mesh.receive_json(from.rank)?;
        // A pair's bias and magnitude have the same key as the pair.
        for name in
            bindings.pairs.keys().chain(bindings.offsets.keys()).chain(bindings.kroneckers.keys())
        {
            catalog.index_of(name)?;
        }
        Ok(Self {
            metadata: Arc::new(AdapterMetadata { name, ..AdapterMetadata::default() }),
            bindings: bindings.rekeyed(|name| catalog.index_of(name).ok()),
            base_copies: Vec::new(),
            staged: StagedWeights::receive_keyed(from, 0, |slot: usize| Ok((slot, &specs[slot])))?,
            weights: Weights::empty(specs),
        })
    }

    /// A, B and the scale of each pair on a layer.
    pub fn pairs(&self, layer: MatrixId) -> impl Iterator<Item = ([&Matrix; 2], f32)> {
        self.bindings.pairs.get(&layer.0).into_iter().flatten().map(|pair| {
            ([0, 1].map(|half| self.weights.matrix(MatrixId(pair.slot + half))), pair.scale)
        })
    }

    /// The bias of a layer's pair, and the pair's scale.
    pub fn bias(&self, layer: MatrixId) -> Option<(&Tensor, f32)> {
        let bias = self.bindings.biases.get(&layer.0)?;
        Some((self.weights.tensor(TensorId(bias.slot)), bias.scale))
    }

    /// The two factors on a layer, their scale, and the row of their product that is the layer's first.
    pub fn kronecker(&self, layer: MatrixId) -> Option<([&Matrix; 2], f32, usize)> {
        let &(ScaledSlot { slot, scale }, first_row) = self.bindings.kroneckers.get(&layer.0)?;
        Some(([0, 1].map(|half| self.weights.matrix(MatrixId(slot + half))), scale, first_row))
    }

    pub fn magnitude(&self, layer: MatrixId, by_input: bool) -> Option<&Tensor> {
        let (slot, _) =
            self.bindings.magnitudes.get(&layer.0).filter(|bound| bound.1 == by_input)?;
        Some(self.weights.tensor(TensorId(*slot)))
    }

    /// Whether all that it does to a layer is to add LoRA pairs, which a GEMM takes for any of its rows.
    pub fn has_only_pairs(&self, layer: MatrixId) -> bool {
        let Bindings { biases, kroneckers, magnitudes, .. } = &self.bindings;
        !(biases.contains_key(&layer.0)
            || kroneckers.contains_key(&layer.0)
            || magnitudes.contains_key(&layer.0))
    }

    pub fn offset(&self, vector: TensorId) -> Option<&Tensor> {
        self.bindings.offsets.get(&vector.0).map(|&slot| self.weights.tensor(TensorId(slot)))
    }
}

/// An adapter stays on the GPU even when its base layer is offloaded.
fn adapter_spec(base: &ParamSpec, source: &TensorSource) -> ParamSpec {
    let (location, precision) = match base.location {
        Location::Cpu => (Location::Cpu, source.precision),
        _ => (Location::Gpu, Precision::Bf16),
    };
    ParamSpec { precision, location, quantization: None, ..base.clone() }
}

/// A vector or a matrix that is whole on every rank that has part of the layer.
fn replicated_spec(base: &ParamSpec, source: &TensorSource, shape: &[usize]) -> ParamSpec {
    ParamSpec {
        shape: shape.to_vec(),
        layout: if shape.len() == 1 { Layout::Vector } else { Layout::Matrix },
        partition: base.partition.replicated(shape[0]),
        ..adapter_spec(base, source)
    }
}

/// The adapters that a sample runs with: each one's slot in the adapter table, and its scale.
/// They are summed in this order.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct LoraStack(pub Vec<(usize, f32)>);
