//! Compiles and caches the kernels as a first start does, for `tools/check-cuda`, and prints the seconds.
//!
//! `cubin CUDA_MAJOR ARCHITECTURE FILE`, as in `cubin 13 90 kernels.cubin`. It needs no GPU.

use std::error::Error;
use std::time::Instant;

use rollflow_kernels::{Nvrtc, Target, Version, cache_kernels};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [major, architecture, path] = &arguments[..] else {
        return Err("usage: cubin CUDA_MAJOR ARCHITECTURE FILE".into());
    };
    let nvrtc = Nvrtc::load(Version { major: major.parse()?, minor: 0 })?;
    let target = Target::Cubin(architecture.parse()?);
    let start = Instant::now();
    let compiled = nvrtc.compile(target)?;
    println!(
        "NVRTC {} took {:.1} s for sm_{architecture}",
        nvrtc.version,
        start.elapsed().as_secs_f64()
    );
    cache_kernels(&nvrtc, target, &compiled.image)?;
    std::fs::write(path, compiled.image)?;
    if compiled.warnings.is_empty() { Ok(()) } else { Err(compiled.warnings.into()) }
}
