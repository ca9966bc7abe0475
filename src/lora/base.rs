//! The files that the model was loaded from, for adapters that depend on its weights' values.

use std::collections::HashMap;

use crate::checkpoint::{Checkpoint, Shards, Stamp};
use crate::error::{Result, require};
use crate::progress::SILENT;
use crate::weights::Component;

#[derive(Clone)]
pub struct BaseModel {
    pub name: String,
    pub revision: Option<String>,
    /// Pairs of a component and what stands in for it.
    pub paths: Vec<(String, String)>,
    /// Those of each component's files when they were loaded.
    pub stamps: HashMap<&'static str, Vec<Stamp>>,
}

impl BaseModel {
    /// The files as they are now.
    pub fn checkpoint(&self) -> Result<Checkpoint<'static>> {
        let mut checkpoint = Checkpoint::open(&self.name, self.revision.as_deref(), SILENT)?;
        checkpoint.replace_components(&self.paths).map(|()| checkpoint)
    }

    /// A component's files, if they are still those that were loaded.
    pub(super) fn unchanged(&self, component: &Component) -> Result<Shards> {
        let shards = component.open(&self.checkpoint()?)?;
        require!(
            self.stamps.get(component.name) == Some(&shards.stamps()),
            "this adapter needs the model's weights, and {} has changed since they were loaded",
            shards.entry
        );
        Ok(shards)
    }
}
