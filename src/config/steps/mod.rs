//! The steps, in the order that they depend on each other.

mod machine;
mod model;
mod network;

use super::Draft;
use crate::error::Result;
use crate::options::table::Spec;

pub struct Step {
    pub name: &'static str,
    pub reads: Reads,
    pub sets: &'static [&'static str],
    /// With a placeholder model, resolution stops before the first step that needs one.
    pub needs_model: bool,
    pub run: fn(&mut Draft) -> Result<()>,
}

pub enum Reads {
    Named(&'static [&'static str]),
    /// Every option that goes into `EngineOptions`.
    EngineOptions,
}

impl Reads {
    pub fn names(&self) -> Vec<&'static str> {
        match self {
            Self::Named(names) => names.to_vec(),
            Self::EngineOptions => Spec::of_engine().map(Spec::name).collect(),
        }
    }
}

pub fn in_order() -> [Step; 9] {
    [
        network::NETWORK,
        model::SOURCE,
        machine::HARDWARE,
        model::MODEL,
        machine::PARALLELISM,
        machine::KERNELS,
        machine::GRAPHS,
        machine::MEMORY,
        network::EXTRAS,
    ]
}
