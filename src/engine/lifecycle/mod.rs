//! What a trainer changes between rollouts: weights, adapters, the version, sleep. A change has the
//! engine to itself, and happens whole or not at all.

mod adapters;
mod library;
mod shipping;
mod sleep;
mod stager;

use std::sync::Arc;
use std::time::Instant;

use rollflow_kernels::Tensor;

use super::Engine;
use super::ranks::{Among, Duty, lead};
use crate::error::{Computed, Result, failed, require};
use crate::logging::seconds_since;
use crate::pipelines::is_text_encoder;
use crate::rollout::request::Lora;
use crate::weights::{About, ChecksumKind, Home, LANGUAGE_MODEL, Staged, Vote, tensor_checksum};
pub use adapters::{Activation, Adapters, Edit};
pub use sleep::Tag;
pub use stager::Stager;

const MOST_VERSION_BYTES: usize = 256;

/// Those that change a result take a weight version, and otherwise count it up.
pub enum Change {
    Weights(Staged, Option<String>),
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
    pub version: String,
    pub asleep: Vec<Tag>,
    /// Why nothing can be generated, if that is so.
    pub obstacle: Option<String>,
    pub adapters: Vec<Arc<About>>,
    pub active: Vec<Lora>,
}

impl Engine {
    pub(crate) fn status(&self) -> Status {
        Status {
            version: self.provenance.weight_version.clone(),
            asleep: self.asleep.clone(),
            obstacle: self.check_ready().err().map(|error| error.to_string()),
            adapters: self.adapters.loaded.iter().map(|own| own.about.clone()).collect(),
            active: self.adapters.active.clone(),
        }
    }

    /// Refuses what can be refused without trying, so that no request is ended for nothing.
    pub(super) fn allows(&self, change: &Change) -> Result<()> {
        let version = match change {
            Change::Weights(_, version) => version.as_ref(),
            Change::Adapters(edit, version) => {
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
        self.allows(&change)?;
        let (event, subject) = self.describe(&change);
        let start = Instant::now();
        let outcome = self.apply_on_all_ranks(change);
        let (weight_version, seconds) = (&self.provenance.weight_version, seconds_since(start));
        match &outcome {
            Ok(()) => tracing::info!(subject, weight_version, seconds, "{event}"),
            Err(error) => tracing::warn!(subject, %error, "{event} failed"),
        }
        outcome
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
                let added = add.iter().map(|adapter| adapter.about.name.as_str());
                ("adapter commit", added.chain(remove.as_deref()).collect())
            }
            Change::Version(_) => ("version change", Vec::new()),
            Change::Sleep { tags, .. } => ("sleep", named(tags)),
            Change::Wake(tags) => ("wake", named(tags)),
        };
        (event, (!names.is_empty()).then(|| names.join(",")))
    }

    fn apply_on_all_ranks(&mut self, change: Change) -> Result<()> {
        if let Change::Adapters(edit, _) = &change {
            edit.add.iter().try_for_each(|adapter| adapter.check_base(&self.weights))?;
        }
        let mesh = self.mesh().filter(|_| !matches!(change, Change::Version(_))).cloned();
        let Some(mesh) = mesh else { return self.enact(change, &|| Ok(())) };
        lead(&mesh, Among::All, Duty::Change, &[], || {
            for peer in mesh.peers(mesh.topology.ranks()) {
                change.ship(&mesh, self.kernels(), &self.stager.catalog, peer)?;
            }
            self.enact(change, &|| mesh.vote())
        })
    }

    /// One rank's part of a change.
    pub(super) fn enact(&mut self, change: Change, vote: Vote) -> Result<()> {
        let (runner, shelf) = (self.runner.clone(), self.shelf.clone());
        let home = Home { kernels: &runner.kernels, shelf: shelf.as_ref() };
        let is_asleep = self.asleep.contains(&Tag::Weights);
        // New weights are written in place, so graphs outlive a sync.
        if matches!(change, Change::Adapters(..) | Change::Sleep { .. }) {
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
                    self.set_version(version)
                })
            }
            Change::Adapters(edit, version) => {
                self.adapters.edit(edit, home, is_asleep, vote).map(|()| self.set_version(version))
            }
            Change::Version(version) => {
                self.set_version(Some(version));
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

    fn set_version(&mut self, given: Option<String>) {
        let version = given.unwrap_or_else(|| (self.last_version + 1).to_string());
        // Half the range, which counting up will never get through.
        let number = version
            .parse()
            .ok()
            .filter(|&number| number < u64::MAX / 2 || number == self.last_version + 1);
        self.last_version = self.last_version.max(number.unwrap_or(0));
        self.provenance.weight_version = version;
    }

    /// For each of the named components, or of all.
    pub(crate) fn component_checksums(
        &self,
        names: Option<&[String]>,
    ) -> Result<Vec<(&'static str, String)>> {
        self.check_whole()?;
        let catalog = &self.stager.catalog;
        let components = catalog.chosen(names)?.into_iter();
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
        let is_shared = entry.form.shares.by_rank()[1..].iter().any(|own| !own.is_empty());
        match self.mesh().filter(|_| is_shared) {
            Some(mesh) => lead(mesh, Among::All, Duty::Publish(entry.full_name()), &[], || {
                self.weights.assemble(mesh, self.kernels(), at)
            }),
            None => {
                let own = self.weights.published(self.kernels(), at)?;
                own.ok_or_else(|| failed!("no rank holds {}", entry.full_name()))
            }
        }
    }
}

#[cfg(test)]
pub(super) mod tests;
