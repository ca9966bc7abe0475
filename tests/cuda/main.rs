//! The engine on a GPU, or on the emulator that `tools/check-cuda` preloads. The kernels and the
//! promises themselves are `rollflow check`'s to test.

mod engine;
mod gpu;
mod language;
mod lifecycle;
mod memory;
mod served;
#[allow(dead_code, reason = "the CPU's suite uses the rest")]
#[path = "../suite/support.rs"]
mod support;
#[allow(dead_code, reason = "the CPU's suite uses the rest")]
#[path = "../suite/twin.rs"]
mod twin;
