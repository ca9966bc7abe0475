//! New values that have been checked and cast, and wait to be committed.

use std::collections::BTreeMap;
use std::sync::Arc;

use rayon::prelude::*;
use serde::Serialize;

use super::pieces::{EMBED_TOKENS, LM_HEAD, Piece, is_tied, pieces};
use super::sources::match_shards;
use super::{Catalog, Component, ParamSpec, Precision, TensorSource, Value};
use crate::checkpoint::{Checkpoint, Shards, Tensors};
use crate::error::{Result, invalid, listed, require};
use crate::memory;

/// A clone shares the values.
#[derive(Clone, Default)]
pub struct StagedWeights {
    /// By handle.
    pub(super) values: BTreeMap<usize, Arc<Value>>,
    /// A tied model's head, with its table's handle. The two may come in different messages, so it
    /// is the commit that compares them.
    pub(super) tied_head: Option<(usize, Arc<Value>)>,
    /// The other ranks' partition, by rank.
    pub(super) others: BTreeMap<usize, StagedWeights>,
    /// Tensors that the model is known not to use, such as a vision tower.
    pub unused: usize,
    /// Of a single message. `extend` drops those of later ones.
    pub placements: Vec<Placement>,
}

/// The parameter that a sent tensor fills, so that its sender can work out its checksum.
#[derive(Clone, Serialize)]
pub struct Placement {
    from: String,
    /// Where it starts among the sent elements, as fused experts fill several.
    offset: usize,
    module: &'static str,
    name: String,
    shape: Vec<usize>,
    dtype: Precision,
}

/// A parameter's handle and spec, and its new values.
pub(super) type Part<'a> = (usize, &'a ParamSpec, TensorSource<'a>);

/// A message's tensors, each with the parameter that it fills. No value has been read.
pub(super) struct Matches<'a> {
    pub parts: Vec<Part<'a>>,
    /// A tied model's head, if the message has it.
    pub head: Vec<Part<'a>>,
    placements: Vec<Placement>,
    unused: usize,
}

impl Matches<'_> {
    pub fn read_with(
        self,
        read: impl Fn(&[Part]) -> Result<StagedWeights>,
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
fn read_shares(spec: &ParamSpec, source: &TensorSource) -> Result<Vec<Arc<Value>>> {
    let (rows, mut values) = (spec.partition.by_rank(), Vec::<Arc<Value>>::new());
    for rank in 0..rows.len() {
        values.push(match rows[..rank].iter().position(|earlier| *earlier == rows[rank]) {
            Some(earlier) => values[earlier].clone(),
            None => Arc::new(spec.seen_by(rank).read(source)?),
        });
    }
    Ok(values)
}

impl StagedWeights {
    pub(super) fn read(parts: &[Part]) -> Result<Self> {
        let bytes: usize = parts.iter().map(|(_, spec, _)| spec.whole_bytes()).sum();
        memory::require(bytes as f64, "staging the update", "put the engine to sleep first")?;
        let by_rank = parts.par_iter().map(|(_, spec, source)| read_shares(spec, source));
        let mut staged = Self::default();
        for ((at, ..), values) in parts.iter().zip(by_rank.collect::<Result<Vec<_>>>()?) {
            for (rank, value) in values.into_iter().enumerate() {
                match (rank, &*value) {
                    (0, _) => staged.values.insert(*at, value),
                    (_, Value::Elsewhere) => None,
                    _ => staged.others.entry(rank).or_default().values.insert(*at, value),
                };
            }
        }
        Ok(staged)
    }

    pub fn count(&self) -> usize {
        self.values.len()
    }

    /// Later values win.
    pub fn extend(&mut self, later: Self) {
        self.values.extend(later.values);
        self.tied_head = later.tied_head.or(self.tied_head.take());
        self.unused += later.unused;
        for (rank, share) in later.others {
            self.others.entry(rank).or_default().extend(share);
        }
    }

    /// Takes its one value for a tied head.
    fn into_tied_head(mut self) -> Self {
        let others = self.others.into_iter().map(|(rank, own)| (rank, own.into_tied_head()));
        Self { tied_head: self.values.pop_first(), others: others.collect(), ..Self::default() }
    }

    pub fn components(&self, catalog: &Catalog) -> Vec<&'static str> {
        let mut names: Vec<_> =
            self.values.keys().map(|&at| catalog.entries[at].component.name).collect();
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
        let implied = components
            .first()
            .filter(|own| own.folder().is_empty() || targets.is_some_and(|names| names.len() == 1));
        let (mut parts, mut strays, mut unused) = (Vec::new(), Vec::new(), 0);
        let (mut placements, mut head) = (Vec::new(), Vec::new());
        for (name, tensor) in tensors.iter() {
            let named = components
                .iter()
                .find_map(|own| Some((own, name.strip_prefix(own.name)?.strip_prefix('.')?)));
            let Some((&component, rest)) = named.or(implied.map(|own| (own, name))) else {
                strays.push(name);
                continue;
            };
            if rest == LM_HEAD
                && is_tied(&component)
                && let Some(at) = self.find(component, EMBED_TOKENS)
            {
                let spec = &self.entries[at].spec;
                head.push((at, spec, Piece::whole(tensor).shaped(name, &spec.shape)?));
            }
            let pieces = pieces(&component, rest, tensor);
            unused += usize::from(pieces.is_empty());
            for (published, piece) in pieces {
                let Some(at) = self.find(component, &published) else {
                    strays.push(name);
                    break;
                };
                let spec = &self.entries[at].spec;
                parts.push((at, spec, piece.shaped(name, &spec.shape)?));
                placements.push(Placement {
                    from: name.to_owned(),
                    offset: piece.first,
                    module: component.name,
                    name: published,
                    shape: spec.shape.clone(),
                    dtype: spec.precision,
                });
            }
        }
        let names: Vec<&str> = components.iter().map(|component| component.name).collect();
        require!(
            strays.is_empty(),
            "{} tensors have no place in the model, whose names start with one of [{}]: {}",
            strays.len(),
            names.join(", "),
            listed(&strays)
        );
        Ok(Matches { parts, head, placements, unused })
    }

    /// Stages whole components: the `targets`, or all that the checkpoint has a folder for. The
    /// files of a single target may also be the checkpoint's own.
    pub fn stage_checkpoint(
        &self,
        checkpoint: &Checkpoint,
        targets: Option<&[String]>,
    ) -> Result<StagedWeights> {
        let mut components = self.select_components(targets)?;
        components.retain(|own| targets.is_some() || checkpoint.may_have_folder(own.folder()));
        require!(
            !components.is_empty(),
            "{} has no folder of a loaded component; if it is one itself, name it in target_modules",
            checkpoint.name()
        );
        let open = |own: &Component| {
            let is_bare = components.len() == 1 && !checkpoint.may_have_folder(own.folder());
            let folder = if is_bare { "" } else { own.folder() };
            self.check_config(own, &checkpoint.folder(folder))?;
            Shards::open(checkpoint, folder, own.stem)
        };
        let shards = components.iter().map(open).collect::<Result<Vec<_>>>()?;
        let mut parts = Vec::new();
        for (&component, shards) in components.iter().zip(&shards) {
            let wanted =
                self.params_of(component).map(|(_, own)| (own.name.as_str(), &own.spec.shape[..]));
            let sources = self.params_of(component).zip(match_shards(&component, wanted, shards)?);
            parts.extend(sources.map(|((at, entry), source)| (at, &entry.spec, source)));
        }
        let staged = StagedWeights::read(&parts)?;
        shards.iter().try_for_each(Shards::check_unchanged).map(|()| staged)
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
            components.retain(|own| names.iter().any(|name| name == own.name));
        }
        Ok(components)
    }
}
