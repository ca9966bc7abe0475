//! What a trainer changes between rollouts: weights, adapters, the version, sleep. A change happens
//! whole or not at all. It has the engine to itself, unless it is to adapters that no request is using.

mod adapters;
mod library;
mod shipping;
mod sleep;
mod stager;
mod versions;

use std::sync::Arc;
use std::time::Instant;

use rollflow_kernels::Tensor;

use super::ranks::{Among, Duty, lead};
use super::{Engine, Runner};
use crate::error::{Computed, Result, failed, require};
use crate::logging::seconds_since;
use crate::parallel::Mesh;
use crate::pipelines::is_text_encoder;
use crate::rollout::request::Lora;
use crate::sync::lock;
use crate::weights::{
    AdapterMetadata, Catalog, ChecksumKind, LANGUAGE_MODEL, StagedWeights, SwapTarget, Vote,
    tensor_checksum,
};
pub use adapters::{Activation, Adapters, Edit};
pub use sleep::Tag;
pub use stager::Stager;
pub use versions::Versions;

const MOST_VERSION_BYTES: usize = 256;

/// Those that change a result take a weight version, and otherwise count it up.
pub enum Change {
    Weights(StagedWeights, Option<String>),
    Adapters(Edit, Option<String>),
    Version(String),
    /// No tags mean all. With `discards`, weights that a trainer has sent are not kept.
    Sleep {
        tags: Vec<Tag>,
        discards: bool,
    },
    Wake(Vec<Tag>),
}

/// The state that the last change left.
#[derive(Clone)]
pub struct Status {
    /// Of the last commit.
    pub version: String,
    pub asleep: Vec<Tag>,
    /// Why nothing can be generated, if that is so.
    pub obstacle: Option<String>,
    pub adapters: Vec<Arc<AdapterMetadata>>,
    pub active: Vec<Lora>,
}

/// A change that is being made. It borrows nothing, so the change may have the engine to itself.
struct Commit {
    event: &'static str,
    subject: Option<String>,
    start: Instant,
    /// Absent if it needs no other rank.
    mesh: Option<Arc<Mesh>>,
    runner: Arc<Runner>,
    catalog: Arc<Catalog>,
}

impl Commit {
    fn on_all_ranks(
        &self,
        change: Change,
        enact: impl FnOnce(Change, Vote) -> Result<()>,
    ) -> Result<()> {
        let Some(mesh) = &self.mesh else { return enact(change, &|| Ok(())) };
        lead(mesh, Among::All, Duty::Change, &[], || {
            for peer in mesh.peers(mesh.topology.world_size()) {
                change.ship(mesh, &self.runner.kernels, &self.catalog, peer)?;
            }
            enact(change, &|| mesh.vote())
        })
    }

    fn log(&self, outcome: &Result<()>, weight_version: &str) {
        let Self { event, subject, start, .. } = self;
        match outcome {
            Ok(()) => {
                tracing::info!(subject, weight_version, seconds = seconds_since(*start), "{event}")
            }
            Err(error) => tracing::warn!(subject, %error, "{event} failed"),
        }
    }
}

impl Engine {
    pub(crate) fn status(&self) -> Status {
        Status {
            version: lock(&self.versions).latest().to_owned(),
            asleep: self.asleep.clone(),
            obstacle: self.check_ready().err().map(|error| error.to_string()),
            adapters: self.adapters.loaded(),
            active: self.adapters.active(),
        }
    }

    /// Refuses what can be refused without trying, so that no request is ended for nothing.
    pub(super) fn allows(&self, change: &Change) -> Result<()> {
        let version = match change {
            Change::Weights(_, version) => version.as_ref(),
            Change::Adapters(edit, version) => {
                edit.add.iter().try_for_each(|adapter| adapter.check_base(&self.weights))?;
                self.adapters.active_after(edit).map(|_| version.as_ref())?
            }
            Change::Version(version) => Some(version),
            Change::Sleep { .. } | Change::Wake(_) => None,
        };
        require!(
            version.is_none_or(|own| (1..=MOST_VERSION_BYTES).contains(&own.len())),
            "a weight version has 1 to {MOST_VERSION_BYTES} bytes"
        );
        Ok(())
    }

    /// For an engine that has no thread of its own.
    pub(crate) fn change(&mut self, change: Change) -> Result<()> {
        self.runner.clone().run(|| self.apply(change))
    }

    pub(super) fn apply(&mut self, change: Change) -> Result<()> {
        let commit = self.begin(&change)?;
        let outcome = commit.on_all_ranks(change, |change, vote| self.enact(change, vote));
        lock(&self.versions).latest().clone_into(&mut self.provenance.weight_version);
        commit.log(&outcome, &self.provenance.weight_version);
        outcome
    }

    /// Beside running requests, none of which may use an adapter that the change touches.
    pub(super) fn apply_to_adapters(&self, change: Change) -> Result<()> {
        let commit = self.begin(&change)?;
        let outcome = commit.on_all_ranks(change, |change, vote| match change {
            Change::Adapters(edit, version) => self.edit_adapters(edit, version, vote),
            _ => Err(failed!("the engine is in use")),
        });
        commit.log(&outcome, lock(&self.versions).latest());
        outcome
    }

    fn begin(&self, change: &Change) -> Result<Commit> {
        self.allows(change)?;
        let (event, subject) = self.describe(change);
        Ok(Commit {
            event,
            subject,
            start: Instant::now(),
            mesh: self.mesh().filter(|_| !matches!(change, Change::Version(_))).cloned(),
            runner: self.runner.clone(),
            catalog: self.stager.catalog.clone(),
        })
    }

    /// What the log calls a change, and the components, adapters or tags that it is about.
    fn describe(&self, change: &Change) -> (&'static str, Option<String>) {
        let named = |tags: &[Tag]| {
            let tags = if tags.is_empty() { &Tag::ALL } else { tags };
            tags.iter().map(|tag| tag.name()).collect()
        };
        let (event, names): (_, Vec<&str>) = match change {
            Change::Weights(staged, _) => {
                ("weight commit", staged.components(&self.stager.catalog))
            }
            Change::Adapters(Edit { add, remove, .. }, _) => {
                let added = add.iter().map(|adapter| adapter.metadata.name.as_str());
                ("adapter commit", added.chain(remove.as_deref()).collect())
            }
            Change::Version(_) => ("version change", Vec::new()),
            Change::Sleep { tags, .. } => ("sleep", named(tags)),
            Change::Wake(tags) => ("wake", named(tags)),
        };
        (event, (!names.is_empty()).then(|| names.join(",")))
    }

    /// One rank's part of a change.
    pub(super) fn enact(&mut self, change: Change, vote: Vote) -> Result<()> {
        let (runner, shelf) = (self.runner.clone(), self.shelf.clone());
        let home = SwapTarget { kernels: &runner.kernels, swap_file: shelf.as_ref() };
        let is_asleep = self.asleep.contains(&Tag::Weights);
        // New weights are written in place, so graphs outlive a sync.
        if matches!(change, Change::Sleep { .. }) {
            home.kernels.forget_graphs().computed()?;
        }
        if matches!(change, Change::Weights(..) | Change::Sleep { .. }) {
            self.rotation.unseat();
        }
        let changed = match change {
            Change::Weights(staged, version) => {
                self.weights.commit(home, &staged, is_asleep, vote).map(|()| {
                    let reads_prompts = |name| is_text_encoder(name) || name == LANGUAGE_MODEL;
                    if staged.components(&self.stager.catalog).into_iter().any(reads_prompts) {
                        self.forget_prompts();
                    }
                    lock(&self.versions).commit_base_model(version)
                })
            }
            Change::Adapters(edit, version) => self.edit_adapters(edit, version, vote),
            Change::Version(version) => {
                lock(&self.versions).commit_base_model(Some(version));
                Ok(())
            }
            Change::Sleep { tags, discards } => self.fall_asleep(home, &tags, discards, vote),
            Change::Wake(tags) => self.wake_up(home, &tags, vote),
        };
        if !self.asleep.is_empty() {
            self.release_spare_memory();
        }
        changed
    }

    fn edit_adapters(&self, edit: Edit, version: Option<String>, vote: Vote) -> Result<()> {
        let home = SwapTarget { kernels: self.kernels(), swap_file: self.shelf.as_ref() };
        home.kernels.forget_graphs().computed()?;
        let added = edit.add.iter().map(|adapter| adapter.metadata.name.clone()).collect();
        let removed = edit.remove.clone();
        self.adapters.edit(edit, home, self.asleep.contains(&Tag::Weights), vote)?;
        lock(&self.versions).commit_adapters(version, added, removed.as_deref());
        Ok(())
    }

    /// For each of the named components, or of all.
    pub(crate) fn component_checksums(
        &self,
        names: Option<&[String]>,
    ) -> Result<Vec<(&'static str, String)>> {
        self.check_whole()?;
        let catalog = &self.stager.catalog;
        let components = catalog.select_components(names)?.into_iter();
        components.map(|own| Ok((own.name, catalog.checksum(own, |at| self.whole(at))?))).collect()
    }

    /// `None` if the component has no such tensor.
    pub(crate) fn tensor_checksum(
        &self,
        component: &str,
        name: &str,
        kind: ChecksumKind,
    ) -> Result<Option<String>> {
        self.check_whole()?;
        let component = self.stager.catalog.component(component)?;
        let at = (component.published_name)(name)
            .and_then(|own| self.stager.catalog.find(component, &own));
        let Some(at) = at else { return Ok(None) };
        let tensor = match self.weights.on_gpu(at)? {
            Some(tensor) if kind == ChecksumKind::Fingerprint => tensor,
            _ => self.whole(at)?,
        };
        tensor_checksum(self.kernels(), &tensor, kind).map(Some)
    }

    /// A parameter as a trainer would hold it.
    pub(crate) fn published(&self, at: usize) -> Result<Tensor> {
        self.runner.run(|| self.whole(at))
    }

    fn whole(&self, at: usize) -> Result<Tensor> {
        let entry = &self.stager.catalog.entries[at];
        let is_shared = entry.spec.partition.by_rank()[1..].iter().any(|own| !own.is_empty());
        match self.mesh().filter(|_| is_shared) {
            Some(mesh) => lead(mesh, Among::All, Duty::Publish(entry.full_name()), &[], || {
                self.weights.gather(mesh, self.kernels(), at)
            }),
            None => {
                let own = self.weights.local_shard(self.kernels(), at)?;
                own.ok_or_else(|| failed!("no rank holds {}", entry.full_name()))
            }
        }
    }
}

#[cfg(test)]
pub(super) mod tests;
