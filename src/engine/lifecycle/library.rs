//! The lifecycle for programs that hold an engine themselves. A call that fails changes nothing.

use super::{Change, Edit};
use crate::checkpoint::Tensors;
use crate::engine::Engine;
use crate::error::Result;
use crate::progress::SILENT;

impl Engine {
    /// It starts at `0`, and each update of weights or adapters counts it up.
    pub fn weight_version(&self) -> &str {
        &self.provenance.weight_version
    }

    /// Replaces the weights that a safetensors document names as `{component}.{published name}`.
    pub fn update_weights(&mut self, safetensors: &[u8]) -> Result<()> {
        let staged = self.stager.weights(&Tensors::message(safetensors.into())?.0, None)?;
        self.change(Change::Weights(staged, None))
    }

    /// Loads a published adapter, `[NAME=]PATH[@EXPERT][:SCALE]`, as the only active one.
    pub fn load_adapter(&mut self, adapter: &str) -> Result<()> {
        let edit = self.stager.listed(&[adapter.to_owned()], SILENT)?;
        self.change(Change::Adapters(edit, None))
    }

    pub fn unload_adapter(&mut self, name: &str) -> Result<()> {
        self.change(Change::Adapters(
            Edit { remove: Some(name.to_owned()), ..Edit::default() },
            None,
        ))
    }

    /// Gives its memory back. Until it wakes, it takes updates and refuses requests.
    pub fn sleep(&mut self) -> Result<()> {
        self.change(Change::Sleep { tags: Vec::new(), discards: false })
    }

    pub fn wake(&mut self) -> Result<()> {
        self.change(Change::Wake(Vec::new()))
    }

    pub fn is_sleeping(&self) -> bool {
        !self.asleep.is_empty()
    }
}
