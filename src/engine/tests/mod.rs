//! The engine with small models in it. The schedulers have tests of their own, without weights.

mod changes;
mod fairness;
mod serving;
mod support;
