//! Results that are kept so that identical work is done once. Every cache has a bound.

mod calibration;
mod pool;
mod recent;
mod teacache;

pub use calibration::{Calibration, Curve};
pub use pool::{Page, Pool, Prefix};
pub use recent::Recent;
pub use teacache::TeaCache;
