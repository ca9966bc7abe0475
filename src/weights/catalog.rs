//! The names, shapes and layouts of a loaded model's parameters. The catalog never changes, so
//! updates are checked and packed against it without the engine.

use std::collections::HashMap;

use super::key_map::module_of;
use super::{Component, Layout, MatrixId, Module, ParamSpec, TensorId};
use crate::checkpoint::Keys;
use crate::error::{Result, invalid};

pub struct ParamInfo {
    pub component: Component,
    pub name: String,
    pub spec: ParamSpec,
}

pub struct Catalog {
    /// In the order of their handles.
    pub entries: Vec<ParamInfo>,
    by_full_name: HashMap<String, usize>,
    /// Each component's `config.json`, as its class reads it.
    pub(super) configs: HashMap<&'static str, Keys>,
}

impl ParamInfo {
    pub fn full_name(&self) -> String {
        format!("{}.{}", self.component.name, self.name)
    }

    pub fn is_linear(&self) -> bool {
        self.spec.layout == Layout::Matrix
    }

    pub fn module(&self) -> &str {
        module_of(&self.name)
    }

    pub fn as_module(&self) -> Module<'_> {
        Module { name: &self.name, shape: &self.spec.shape }
    }
}

impl Catalog {
    pub fn new(entries: Vec<ParamInfo>, configs: HashMap<&'static str, Keys>) -> Self {
        let by_full_name = entries.iter().map(ParamInfo::full_name).zip(0..).collect();
        Self { entries, by_full_name, configs }
    }

    pub fn components(&self) -> Vec<Component> {
        let runs = self.entries.chunk_by(|param, next| param.component.name == next.component.name);
        runs.map(|run| run[0].component).collect()
    }

    pub fn component(&self, name: &str) -> Result<Component> {
        let components = self.components();
        components.iter().find(|component| component.name == name).copied().ok_or_else(|| {
            let names: Vec<&str> = components.iter().map(|component| component.name).collect();
            invalid!("there is no component `{name}`; those loaded are {}", names.join(", "))
        })
    }

    pub fn params_of(&self, component: Component) -> impl Iterator<Item = (usize, &ParamInfo)> {
        let params = self.entries.iter().enumerate();
        params.filter(move |(_, param)| param.component.name == component.name)
    }

    pub fn find(&self, component: Component, published_name: &str) -> Option<usize> {
        self.by_full_name.get(&format!("{}.{published_name}", component.name)).copied()
    }

    /// Ranks name parameters to each other by `full_name`.
    pub fn index_of(&self, full_name: &str) -> Result<usize> {
        let found = self.by_full_name.get(full_name).copied();
        found.ok_or_else(|| invalid!("there is no parameter {full_name}"))
    }

    pub fn vectors(&self) -> impl Iterator<Item = (TensorId, &ParamInfo)> {
        let params = self.entries.iter().enumerate();
        let vectors = params.filter(|(_, param)| param.spec.layout == Layout::Vector);
        vectors.map(|(index, param)| (TensorId(index), param))
    }

    pub fn linears(&self) -> impl Iterator<Item = (MatrixId, &ParamInfo)> {
        let params = self.entries.iter().enumerate();
        params.filter(|(_, param)| param.is_linear()).map(|(index, param)| (MatrixId(index), param))
    }
}
