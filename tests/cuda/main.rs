//! The engine on a GPU, or on the emulator that `tools/check-cuda` builds. The kernels and the
//! promises themselves are `rollflow check`'s to test.

mod attention;
mod batches;
mod engine;
mod gpu;
mod graphs;
mod ipc;
mod language;
mod lifecycle;
mod memory;
mod quantized;
mod ranks;
mod served;
mod sleep;
mod start;
#[allow(dead_code, reason = "the CPU's suite uses the rest")]
#[path = "../suite/support.rs"]
mod support;
mod syncs;
mod traffic;
#[allow(dead_code, reason = "the CPU's suite uses the rest")]
#[path = "../suite/twin.rs"]
mod twin;
