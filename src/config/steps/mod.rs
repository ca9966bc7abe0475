//! The steps, in the order that they depend on each other.

mod machine;
mod model;
mod network;

use super::Draft;
use crate::error::Result;

pub struct Step {
    pub name: &'static str,
    pub reads: &'static [&'static str],
    pub sets: &'static [&'static str],
    /// A placeholder model stops before the first step that does.
    pub needs_model: bool,
    pub run: fn(&mut Draft) -> Result<()>,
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
