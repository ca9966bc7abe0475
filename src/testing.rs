//! Support for the unit tests.

use std::collections::HashMap;
use std::io::Write;
use std::path::PathBuf;

use rollflow_kernels::Tensor;
use serde::de::DeserializeOwned;
use tempfile::TempDir;

use crate::checkpoint::Checkpoint;
use crate::progress::SILENT;

/// The unit tests expect the CPU's results, even on a machine with a GPU.
#[ctor::ctor(unsafe)]
fn hide_gpus() {
    // SAFETY: it runs before `main`, so there is no other thread.
    unsafe { std::env::set_var("CUDA_VISIBLE_DEVICES", "") };
}

/// A file that `tools/records` wrote from the reference libraries.
pub fn record(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "tests/records", name].iter().collect()
}

pub fn json<T: DeserializeOwned>(name: &str) -> T {
    serde_json::from_slice(&std::fs::read(record(name)).unwrap()).unwrap()
}

/// The names and shapes of a component's tensors in the reference model.
pub fn published_shapes(model: &str, component: &str) -> Vec<(String, Vec<usize>)> {
    // Modules that are numbered in a row, such as blocks, have their numbers listed once.
    type Folded = HashMap<String, Vec<(Vec<usize>, Vec<usize>)>>;
    let components: HashMap<String, Folded> = json(&format!("published/{model}/shapes.json"));
    let mut tensors = Vec::new();
    for (pattern, variants) in &components[component] {
        for (shape, numbers) in variants {
            let named = |number: &usize| (pattern.replace('#', &number.to_string()), shape.clone());
            tensors.extend(numbers.iter().map(named));
        }
    }
    tensors
}

pub fn tensors(name: &str) -> HashMap<String, Tensor> {
    let loaded = candle_core::safetensors::load(record(name), &candle_core::Device::Cpu).unwrap();
    loaded.into_iter().map(|(name, tensor)| (name, tensor.into())).collect()
}

pub fn assert_close(got: &Tensor, want: &Tensor, tolerance: f32) {
    let difference = (got.host().unwrap() - want.host().unwrap()).unwrap();
    let gaps: Vec<f32> = difference.flatten_all().unwrap().to_vec1().unwrap();
    let largest = gaps.into_iter().map(f32::abs).max_by(f32::total_cmp).unwrap();
    assert!(largest <= tolerance, "the largest difference is {largest}");
}

/// Says that the test was skipped, past the harness's capture. In CI it fails instead.
pub fn skip(why: &str) {
    assert!(std::env::var_os("CI").is_none(), "CI may not skip this test: {why}");
    let test = std::thread::current();
    writeln!(std::io::stderr(), "SKIPPED {}: {why}", test.name().unwrap_or("a test")).unwrap();
}

/// The folder that `tools.tokenizers` writes.
pub fn real_tokenizers() -> Option<Checkpoint<'static>> {
    let unset = "ROLLFLOW_TOKENIZERS is not set (see docs/development.md)";
    let folder = std::env::var("ROLLFLOW_TOKENIZERS").inspect_err(|_| skip(unset)).ok()?;
    Some(Checkpoint::open(&folder, None, SILENT).unwrap())
}

/// `google/flan-t5-small`, which has T5-XXL's architecture and tokenizer, as a component `t5`.
pub fn flan_t5() -> Option<(TempDir, Checkpoint<'static>)> {
    let folder = tempfile::tempdir().unwrap();
    let component = folder.path().join("t5");
    std::fs::create_dir(&component).unwrap();
    let hub = Checkpoint::open("google/flan-t5-small", None, SILENT).unwrap();
    for file in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
        let path = hub.path(file).inspect_err(|error| skip(&error.to_string())).ok()?;
        std::os::unix::fs::symlink(path, component.join(file)).unwrap();
    }
    let checkpoint = Checkpoint::open(folder.path().to_str().unwrap(), None, SILENT).unwrap();
    Some((folder, checkpoint))
}
