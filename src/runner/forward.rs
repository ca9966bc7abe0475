//! What a forward pass of the denoiser or the language model runs with on this rank.

use rollflow_kernels::Kernels;

use crate::layers::ForwardContext;
use crate::parallel::{Axis, Group, Mesh};
use crate::weights::{AdapterTable, LoraStack};

#[derive(Clone, Copy)]
pub struct Forward<'a> {
    /// Without adapters.
    pub base: ForwardContext<'a>,
    pub adapters: &'a AdapterTable,
    pub mesh: Option<&'a Mesh>,
    pub uses_graphs: bool,
}

impl<'a> Forward<'a> {
    /// `loras` has one for each sample.
    pub fn context(self, loras: &'a [LoraStack]) -> ForwardContext<'a> {
        self.base.with_adapters(self.adapters, loras).with_mesh(self.mesh)
    }

    pub fn kernels(self) -> &'a Kernels {
        self.base.kernels
    }

    /// `None` unless the model is parallel along this axis.
    pub fn group(self, axis: Axis) -> Option<Group<'a>> {
        self.mesh?.group(axis)
    }
}
