//! The names and shapes that a model asks for.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Display;

use rollflow_kernels::QuantType;
use serde::{Deserialize, Serialize};

use super::{Module, Partition, Quantization, Rename, TensorSource, WeightFile};
use crate::checkpoint::{Checkpoint, Class, TRANSFORMERS_STEM, scales};
use crate::error::Result;

/// Handles count a plan's parameters, in the order that they were declared.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct MatrixId(pub(super) usize);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct TensorId(pub(super) usize);

/// A folder of a checkpoint that holds one model's weights.
#[derive(Clone, Copy)]
pub struct Component {
    pub name: &'static str,
    /// The prefix of the weight files' names.
    pub stem: &'static str,
    /// The class that reads `config.json`.
    pub class: &'static Class,
    /// The published name of a stored tensor, or `None` for one that is known to be unused.
    pub published_name: fn(&str) -> Option<String>,
    /// A layer's name in its maker's single files.
    pub original_name: Rename,
}

/// A language model is one component, whose files are the checkpoint's own.
pub const LANGUAGE_MODEL: &str = "language_model";

impl Component {
    pub fn transformers(
        name: &'static str,
        class: &'static Class,
        published_name: fn(&str) -> Option<String>,
    ) -> Self {
        Self { name, stem: TRANSFORMERS_STEM, class, published_name, original_name: |_| None }
    }

    pub fn folder(&self) -> &'static str {
        if self.name == LANGUAGE_MODEL { "" } else { self.name }
    }
}

/// How a CPU keeps a parameter. A GPU keeps all as they are published.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Layout {
    /// Packed for GEMM, with all axes after the first flattened.
    Matrix,
    /// Packed likewise, for a convolution or an expert, which take no adapter.
    Filter,
    /// Small and read by every row, so flattened and widened to f32.
    Vector,
    /// Large and read a few rows at a time, so left in its resident dtype.
    Embedding,
}

#[derive(Clone)]
pub struct Parameter {
    pub name: String,
    pub shape: Vec<usize>,
    pub layout: Layout,
    pub partition: Partition,
    /// A GPU keeps this parameter in f32, as the reference library does in a bf16 model.
    pub keeps_f32: bool,
    /// What it is expected to be kept in, for planning memory before its file has been downloaded.
    pub quantization: Option<QuantType>,
}

#[derive(Default)]
pub struct Plan {
    pub components: Vec<(Component, Vec<Parameter>)>,
    count: usize,
}

impl Plan {
    /// Builds one component's model, recording what it declares.
    pub fn component<M>(&mut self, component: Component, build: impl FnOnce(&Scope) -> M) -> M {
        self.components.push((component, Vec::new()));
        let plan = RefCell::new(std::mem::take(self));
        let model = build(&Scope { plan: &plan, prefix: String::new(), keeps_f32: false });
        *self = plan.into_inner();
        model
    }

    /// No rank will hold a module of a component. Its names and shapes are still checked.
    pub fn leave_out(&mut self, component: &str, module: &str) {
        let named = self.components.iter_mut().filter(|(candidate, _)| candidate.name == component);
        for parameter in named.flat_map(|(_, parameters)| parameters) {
            if parameter.name.split('.').next() == Some(module) {
                parameter.partition = parameter.partition.replicated(0);
            }
        }
    }

    /// Notes which parameters will be quantized, and returns what stands in for any component. Those
    /// files are downloaded now, since only their headers say how large they are.
    pub fn survey(
        &mut self,
        checkpoint: &Checkpoint,
        asked: Option<Quantization>,
    ) -> Result<BTreeMap<String, WeightFile>> {
        let mut files = BTreeMap::new();
        for (component, parameters) in &mut self.components {
            let config = component.config_folder(checkpoint)?.optional_json("config.json")?;
            let stored =
                scales::block_size(&config.unwrap_or_default())?.map(|_| Quantization::Fp8);
            for parameter in parameters.iter_mut() {
                parameter.quantization =
                    stored.or(asked).and_then(|asked| asked.type_for(parameter));
            }
            files.extend(
                component
                    .survey(checkpoint, parameters)?
                    .map(|file| (component.name.to_owned(), file)),
            );
        }
        Ok(files)
    }

    /// The size on a GPU of this rank's shards of the selected components.
    pub fn gpu_bytes(&self, is_selected: impl Fn(&str) -> bool) -> f64 {
        let components =
            self.components.iter().filter(|(component, _)| is_selected(component.name));
        let parameters = components.flat_map(|(_, parameters)| parameters);
        parameters.map(Parameter::gpu_bytes).sum()
    }

    /// The size of the whole model, in bf16 where it is not quantized, with each parameter counted once.
    pub fn bytes(&self) -> f64 {
        let parameters = self.components.iter().flat_map(|(_, parameters)| parameters);
        parameters.map(|parameter| parameter.row_bytes() * parameter.shape[0] as f64).sum()
    }
}

impl Parameter {
    pub fn as_module(&self) -> Module<'_> {
        Module { name: &self.name, shape: &self.shape }
    }

    /// The type of `source`, if this parameter can stay in it. Others are few, and are widened.
    pub(super) fn stored_quantization(&self, source: &TensorSource) -> Option<QuantType> {
        match self.shape[..] {
            [_, inputs] if self.layout != Layout::Vector && !self.keeps_f32 => {
                source.quantization_of_rows(inputs)
            }
            _ => None,
        }
    }

    /// The size on a GPU of this rank's shard.
    pub fn gpu_bytes(&self) -> f64 {
        let widening = if self.keeps_f32 { 2.0 } else { 1.0 };
        widening * self.row_bytes() * self.partition.local().len() as f64
    }

    fn row_bytes(&self) -> f64 {
        match self.quantization {
            Some(quantization) => quantization.row_bytes(self.shape[1]) as f64,
            None => 2.0 * self.shape[1..].iter().map(|&axis| axis as f64).product::<f64>(),
        }
    }
}

/// A prefix in a model's tree of modules, under which layers declare their parameters.
pub struct Scope<'a> {
    plan: &'a RefCell<Plan>,
    prefix: String,
    keeps_f32: bool,
}

impl Scope<'_> {
    pub fn at(&self, module: impl Display) -> Self {
        Self { prefix: format!("{}{module}.", self.prefix), ..*self }
    }

    /// For modules that are in diffusers' `_keep_in_fp32_modules`.
    pub fn in_f32(&self) -> Self {
        Self { prefix: self.prefix.clone(), keeps_f32: true, ..*self }
    }

    pub fn keeps_f32(&self) -> bool {
        self.keeps_f32
    }

    pub fn matrix(&self, name: &str, shape: &[usize]) -> MatrixId {
        MatrixId(self.declare(name, shape, Layout::Matrix))
    }

    pub fn filter(&self, name: &str, shape: &[usize]) -> MatrixId {
        MatrixId(self.declare(name, shape, Layout::Filter))
    }

    pub fn vector(&self, name: &str, length: usize) -> TensorId {
        self.flattened(name, &[length])
    }

    /// A vector that is published with more axes.
    pub fn flattened(&self, name: &str, shape: &[usize]) -> TensorId {
        TensorId(self.declare(name, shape, Layout::Vector))
    }

    pub fn embedding(&self, name: &str, shape: &[usize]) -> TensorId {
        TensorId(self.declare(name, shape, Layout::Embedding))
    }

    fn declare(&self, name: &str, shape: &[usize], layout: Layout) -> usize {
        let plan = &mut *self.plan.borrow_mut();
        let (_, parameters) = plan.components.last_mut().expect("a scope is made for a component");
        parameters.push(Parameter {
            name: format!("{}{name}", self.prefix),
            shape: shape.to_vec(),
            layout,
            partition: Partition::single_rank(shape[0]),
            keeps_f32: self.keeps_f32,
            quantization: None,
        });
        plan.count += 1;
        plan.count - 1
    }
}
