//! Results that are kept so that identical work is done once. Every cache has a bound.

mod recent;

pub use recent::Recent;
