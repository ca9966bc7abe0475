//! Staging a bucket: its tensors are matched to parameters by name, checked for shape and finiteness,
//! cast to the resident dtype, sharded for each rank and packed for the kernels.
//!
//! Only the catalog is read, never the running model, so requests continue meanwhile.

use std::collections::BTreeMap;
use std::sync::Arc;

use rayon::prelude::*;
use serde::Serialize;

use super::matching::match_shards;
use super::slices::{EMBED_TOKENS, LM_HEAD, TensorSlice, is_tied, slices};
use super::{Catalog, Component, ParamInfo, ParamSpec, Precision, TensorSource, Value};
use crate::checkpoint::{Checkpoint, Shards, Tensors, contents, scales};
use crate::error::{Result, invalid, listed, require};
use crate::memory;

/// A clone shares the values.
#[derive(Clone, Default)]
pub struct StagedWeights {
    /// By handle.
    pub(super) values: BTreeMap<usize, Arc<Value>>,
    /// A tied model's `lm_head`, with the embedding's handle. The two may come in different
    /// buckets, so the commit compares them.
    pub(super) tied_head: Option<(usize, Arc<Value>)>,
    /// The other ranks' shards.
    pub(super) by_peer: BTreeMap<usize, StagedWeights>,
    /// Counts tensors that the model is known not to use, such as a vision tower.
    pub unused: usize,
    /// For a single bucket's reply. `extend` does not merge them.
    pub placements: Vec<Placement>,
}

/// The parameter that a sent tensor fills, so that its sender can work out its checksum.
#[derive(Clone, Serialize)]
pub struct Placement {
    from: String,
    /// The parameter's first element in the sent tensor, since fused experts fill several.
    offset: usize,
    module: &'static str,
    name: String,
    shape: Vec<usize>,
    dtype: Precision,
    /// If so, no checksum of the sent tensor is the parameter's.
    quantized: bool,
}

/// A parameter and the source of its new values.
pub(super) struct Assignment<'a> {
    pub index: usize,
    pub spec: &'a ParamSpec,
    pub source: TensorSource<'a>,
}

/// A bucket's tensors, each with the parameter that it fills. No value has been read.
#[derive(Default)]
pub(super) struct Matches<'a> {
    pub parts: Vec<Assignment<'a>>,
    /// A tied model's `lm_head`, if the bucket has it.
    pub head: Vec<Assignment<'a>>,
    placements: Vec<Placement>,
    unused: usize,
}

impl Matches<'_> {
    pub fn read_with(
        self,
        read: impl Fn(&[Assignment]) -> Result<StagedWeights>,
    ) -> Result<StagedWeights> {
        let Self { parts, head, placements, unused } = self;
        let mut staged = StagedWeights { unused, placements, ..read(&parts)? };
        if !head.is_empty() {
            staged.extend(read(&head)?.into_tied_head());
        }
        Ok(staged)
    }
}

/// Each rank's value. Ranks that hold the same rows share one.
fn read_shards(spec: &ParamSpec, source: &TensorSource) -> Result<Vec<Arc<Value>>> {
    let mut values = Vec::<Arc<Value>>::new();
    for rank in 0..spec.partition.by_rank().len() {
        values.push(match values.get(spec.partition.first_holder(rank)) {
            Some(earlier) => earlier.clone(),
            None => Arc::new(spec.for_rank(rank).read(source)?),
        });
    }
    Ok(values)
}

impl StagedWeights {
    pub(super) fn read(parts: &[Assignment]) -> Result<Self> {
        let bytes: usize = parts.iter().map(|part| part.spec.full_bytes()).sum();
        memory::require(bytes as f64, "staging the update", "put the engine to sleep first")?;
        let by_rank = parts.par_iter().map(|part| read_shards(part.spec, &part.source));
        let mut staged = Self::default();
        for (part, values) in parts.iter().zip(by_rank.collect::<Result<Vec<_>>>()?) {
            for (rank, value) in values.into_iter().enumerate() {
                staged.insert(rank, part.index, value);
            }
        }
        Ok(staged)
    }

    pub(super) fn insert(&mut self, rank: usize, index: usize, value: Arc<Value>) {
        match (rank, &*value) {
            (0, _) => self.values.insert(index, value),
            (_, Value::Remote) => None,
            _ => self.by_peer.entry(rank).or_default().values.insert(index, value),
        };
    }

    pub(super) fn get(&self, rank: usize, index: usize) -> Option<&Arc<Value>> {
        if rank == 0 { self } else { self.by_peer.get(&rank)? }.values.get(&index)
    }

    pub fn count(&self) -> usize {
        self.values.len()
    }

    /// Later values win.
    pub fn extend(&mut self, later: Self) {
        self.values.extend(later.values);
        self.tied_head = later.tied_head.or(self.tied_head.take());
        self.unused += later.unused;
        for (rank, shard) in later.by_peer {
            self.by_peer.entry(rank).or_default().extend(shard);
        }
    }

    /// Treats the only staged value as a tied head.
    fn into_tied_head(mut self) -> Self {
        let by_peer = self.by_peer.into_iter().map(|(rank, shard)| (rank, shard.into_tied_head()));
        Self { tied_head: self.values.pop_first(), by_peer: by_peer.collect(), ..Self::default() }
    }

    pub fn components(&self, catalog: &Catalog) -> Vec<&'static str> {
        let mut names: Vec<_> =
            self.values.keys().map(|&index| catalog.entries[index].component.name).collect();
        names.dedup();
        names
    }
}

impl Catalog {
    /// Stages tensors named `{component}.{published name}`. Any `targets` are the only components
    /// allowed, and the name of a single one, or of a language model, may be left out.
    pub fn stage(&self, tensors: &Tensors, targets: Option<&[String]>) -> Result<StagedWeights> {
        let staged = self.matches(tensors, targets)?.read_with(StagedWeights::read)?;
        tensors.check_unchanged().map(|()| staged)
    }

    pub(super) fn matches<'a>(
        &'a self,
        tensors: &'a Tensors,
        targets: Option<&[String]>,
    ) -> Result<Matches<'a>> {
        let components = self.select_components(targets)?;
        let implied = components.first().filter(|component| {
            component.folder().is_empty() || targets.is_some_and(|names| names.len() == 1)
        });
        let mut matches = Matches::default();
        let mut unexpected = Vec::new();
        for (name, tensor) in tensors.iter() {
            // Its scales could come in another bucket, or never.
            let is_plain = scales::byte_type(tensor.dtype).is_none();
            require!(
                is_plain,
                "tensor {name} is {}; weights must be F32, BF16 or F16, and an engine packs them itself",
                tensor.dtype
            );
            let named = components.iter().find_map(|component| {
                Some((component, name.strip_prefix(component.name)?.strip_prefix('.')?))
            });
            let Some((&component, rest)) = named.or(implied.map(|component| (component, name)))
            else {
                unexpected.push(name);
                continue;
            };
            if rest == LM_HEAD
                && is_tied(&component)
                && let Some(index) = self.find(component, EMBED_TOKENS)
            {
                let spec = &self.entries[index].spec;
                let source = TensorSlice::whole(tensor).shaped(name, &spec.shape)?;
                matches.head.push(Assignment { index, spec, source });
            }
            let slices = slices(&component, rest, tensor);
            matches.unused += usize::from(slices.is_empty());
            for (published, slice) in slices {
                let Some(index) = self.find(component, &published) else {
                    unexpected.push(name);
                    break;
                };
                let spec = &self.entries[index].spec;
                let source = slice.shaped(name, &spec.shape)?;
                matches.parts.push(Assignment { index, spec, source });
                matches.placements.push(Placement {
                    from: name.to_owned(),
                    offset: slice.first,
                    module: component.name,
                    name: published,
                    shape: spec.shape.clone(),
                    dtype: spec.precision,
                    quantized: spec.quantization.is_some(),
                });
            }
        }
        let names: Vec<&str> = components.iter().map(|component| component.name).collect();
        require!(
            unexpected.is_empty(),
            "{} tensors have no place in the model, whose names start with one of [{}]: {}",
            unexpected.len(),
            names.join(", "),
            listed(&unexpected)
        );
        Ok(matches)
    }

    /// Stages whole components: the `targets`, or all that the checkpoint has a folder for. The
    /// files of a single target may also be the checkpoint's own.
    pub fn stage_checkpoint(
        &self,
        checkpoint: &Checkpoint,
        targets: Option<&[String]>,
    ) -> Result<StagedWeights> {
        let mut components = self.select_components(targets)?;
        components.retain(|component| {
            let is_replaced = checkpoint.replaced_components().any(|name| name == component.name);
            targets.is_some() || is_replaced || checkpoint.may_have_folder(component.folder())
        });
        require!(
            !components.is_empty(),
            "{} has no folder of a loaded component; if it is one itself, name it in target_modules",
            checkpoint.name()
        );
        let open = |component: &Component| {
            if let Some(replacement) =
                checkpoint.replacement(component.name, component.stem, component.class)?
            {
                return Ok(replacement.shards);
            }
            let is_bare = components.len() == 1 && !checkpoint.may_have_folder(component.folder());
            let folder = if is_bare { "" } else { component.folder() };
            self.check_config(component, &checkpoint.folder(folder))?;
            Shards::open(checkpoint, folder, component.stem)
        };
        let shards = components.iter().map(open).collect::<Result<Vec<_>>>()?;
        self.stage_shards(components.into_iter().zip(&shards))
    }

    /// Stages the `targets` from a single file, or else every component that it has a part for.
    pub fn stage_file(&self, file: &Shards, targets: Option<&[String]>) -> Result<StagedWeights> {
        let mut components = self.select_components(targets)?;
        if targets.is_none() {
            let mut held = Vec::new();
            for part in contents::parts(&file.tensors()?) {
                let suited = Vec::from_iter(
                    components
                        .iter()
                        .filter(|component| part.suits(component.name, component.class)),
                );
                require!(
                    suited.len() < 2,
                    "{} suits several components; name one in target_modules",
                    file.entry
                );
                held.extend(suited);
            }
            require!(!held.is_empty(), "{} holds no loaded component", file.entry);
            components = held;
        }
        self.stage_shards(components.into_iter().map(|component| (component, file)))
    }

    /// Each of a component's parameters, with its handle and its values in `shards`.
    pub fn sources<'a>(
        &'a self,
        component: Component,
        shards: &'a Shards,
    ) -> Result<Vec<(usize, &'a ParamInfo, TensorSource<'a>)>> {
        let wanted = self.params_of(component).map(|(_, param)| param.as_module());
        let sources = self.params_of(component).zip(match_shards(&component, wanted, shards)?);
        Ok(sources.map(|((index, param), source)| (index, param, source)).collect())
    }

    fn stage_shards<'a>(
        &self,
        files: impl Iterator<Item = (Component, &'a Shards)> + Clone,
    ) -> Result<StagedWeights> {
        let mut parts = Vec::new();
        for (component, shards) in files.clone() {
            for (index, param, source) in self.sources(component, shards)? {
                parts.push(Assignment { index, spec: &param.spec, source });
            }
        }
        let staged = StagedWeights::read(&parts)?;
        files.into_iter().try_for_each(|(_, shards)| shards.check_unchanged()).map(|()| staged)
    }

    /// An update changes only weights, so a configuration that comes with it must be the loaded one.
    fn check_config(&self, component: &Component, folder: &Checkpoint) -> Result<()> {
        const FILE: &str = "config.json";
        let Some(config) = folder.optional_resolved(FILE, component.class)? else { return Ok(()) };
        component.class.check_alike(&self.configs[component.name], &config).map_err(|error| {
            let place = folder.place(FILE);
            invalid!("{place}: {error} as in the loaded model; an update changes only weights")
        })
    }

    /// The components with these names, or all.
    pub fn select_components(&self, names: Option<&[String]>) -> Result<Vec<Component>> {
        let mut components = self.components();
        if let Some(names) = names {
            require!(!names.is_empty(), "the list of modules is empty; leave it out to mean all");
            names.iter().try_for_each(|name| self.component(name).map(drop))?;
            components.retain(|component| names.iter().any(|name| name == component.name));
        }
        Ok(components)
    }
}
