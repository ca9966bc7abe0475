//! Refusing work that cannot fit, before the system kills the process for trying.

use indicatif::HumanBytes;
use rollflow_kernels::Kernels;
use sysinfo::System;

use crate::error::{Computed, Error, ErrorKind, Result};

/// What can still be allocated, or `None` where the system does not say.
fn available() -> Option<u64> {
    let mut system = System::new();
    system.refresh_memory();
    // A container's file cache counts against its limit but gives way, so only its RSS is taken.
    let container =
        system.cgroup_limits().map(|group| group.total_memory.saturating_sub(group.rss));
    let host = Some(system.available_memory()).filter(|&bytes| bytes > 0);
    host.into_iter().chain(container).min()
}

/// `bytes` is a float so that estimates from absurd sizes cannot overflow.
pub fn require(bytes: f64, what: &str, advice: &str) -> Result<()> {
    refuse_above(available(), "memory", bytes, what, advice)
}

/// Passes if the kernels are not a GPU's.
pub fn require_on_gpu(kernels: &Kernels, bytes: f64, what: &str, advice: &str) -> Result<()> {
    let free = kernels.gpu_memory(bytes as u64).computed()?.map(|memory| memory.free);
    refuse_above(free, "GPU memory", bytes, what, advice)
}

fn refuse_above(
    available: Option<u64>,
    kind: &str,
    bytes: f64,
    what: &str,
    advice: &str,
) -> Result<()> {
    match available {
        Some(available) if bytes > available as f64 => {
            let (needed, available) = (HumanBytes(bytes as u64), HumanBytes(available));
            let message = format!(
                "{what} needs about {needed} of {kind} but {available} is available; {advice}"
            );
            Err(Error::new(ErrorKind::TooLarge, message))
        }
        _ => Ok(()),
    }
}
