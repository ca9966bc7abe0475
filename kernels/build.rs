//! Compiles `cuda/` into one fat binary, if the `cuda` feature is on.

use std::env;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

/// Machine code for Ampere, Ada and Hopper, and PTX from which the driver makes that of later GPUs.
const TARGETS: [&str; 2] =
    ["-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=[sm_90,compute_90]"];

fn main() -> ExitCode {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return ExitCode::SUCCESS;
    }
    println!("cargo::rerun-if-changed=cuda");
    let output = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default()).join("kernels.fatbin");
    let status = Command::new("nvcc")
        .args(["--options-file", "cuda/nvcc.options", "--fatbin", "cuda/all.cu", "-o"])
        .arg(output)
        .args(TARGETS)
        // Flags that are meant for candle's kernels must not reach ours.
        .env_remove("NVCC_APPEND_FLAGS")
        .status();
    match status {
        Ok(status) if status.success() => return ExitCode::SUCCESS,
        Ok(status) => eprintln!("nvcc failed: {status}"),
        Err(error) => eprintln!("the cuda feature needs CUDA 13's nvcc on the PATH: {error}"),
    }
    ExitCode::FAILURE
}
