//! Builds the small twins of the published checkpoints, by the recipe of tools/records/recipe.py.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use half::{bf16, f16};
use rollflow::{Engine, EngineOptions, Request, Trajectory};
use safetensors::Dtype;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::support::{
    Document, assert_close, in_repository, merged, ramps, read_json, request, small,
};

pub const MODELS: [&str; 20] = [
    "sd3-medium",
    "sd3.5-medium",
    "sd3.5-large",
    "flux.1-dev",
    "flux.1-schnell",
    "klein-4b",
    "klein-base-9b",
    "qwen-image",
    "wan2.1-1.3b",
    "wan2.2-t2v-a14b",
    "wan2.2-i2v-a14b",
    "wan2.2-ti2v-5b",
    "wan2.1-i2v-14b",
    "flux.1-kontext",
    "flux.1-fill",
    "flux.2-dev",
    "qwen-image-edit",
    "qwen-image-edit-2511",
    "qwen-image-2.1",
    "z-image",
];

/// Those that resize their references.
pub const EDITORS: [&str; 4] =
    ["flux.1-kontext", "qwen-image-edit", "qwen-image-edit-2511", "qwen-image-2.1"];

pub const LANGUAGE_MODELS: [&str; 5] = ["llama3", "llama-biased", "qwen2.5", "qwen3", "qwen3-moe"];

/// The twin of SD3.5-medium, which has every feature. Its files are gone by the time it is used.
pub static ENGINE: LazyLock<Engine> = LazyLock::new(|| Twin::medium().engine());

pub struct Twin(tempfile::TempDir, pub &'static str);

impl Twin {
    pub fn new(model: &'static str) -> Self {
        let twin = Self(tempfile::tempdir().unwrap(), model);
        copy_folder(&in_repository("tests/records/twins").join(model), twin.0.path());
        for (file, listed) in read_json(twin.path("weights.json")).as_object().unwrap() {
            twin.write_weights(file, listed);
        }
        twin
    }

    /// `listed` is the file's entry in `weights.json`.
    pub fn write_weights(&self, file: &str, listed: &Value) {
        let dtype: Dtype = serde_json::from_value(listed["dtype"].clone()).unwrap();
        let tensors = listed["tensors"].as_object().unwrap().iter().map(|(name, shape)| {
            let shape: Vec<usize> = serde_json::from_value(shape.clone()).unwrap();
            if name == "bn.num_batches_tracked" {
                return (name.clone(), (Dtype::I64, shape, vec![0; 8]));
            }
            let bytes = encode(dtype, values(file, name, &shape));
            (name.clone(), (dtype, shape, bytes))
        });
        let document = Document { json: Value::Null, tensors: tensors.collect() };
        fs::write(self.path(file), document.bytes()).unwrap();
    }

    pub fn medium() -> Self {
        Self::new("sd3.5-medium")
    }

    /// The least side that it makes.
    pub fn side(&self) -> usize {
        if ["wan2.2-ti2v-5b", "qwen-image-2.1"].contains(&self.1) { 32 } else { 16 }
    }

    /// A quick request, with a picture for each group if this twin's denoiser would see one.
    pub fn request(&self, changes: Value) -> Request {
        let frames = if self.1.starts_with("wan") { 5 } else { 1 };
        let fields = merged(
            json!({"width": 32, "height": self.side(), "frames": frames, "pixel_dtype": "f32"}),
            changes,
        );
        let is_editor = EDITORS.contains(&self.1);
        let others = ["klein-4b", "flux.2-dev", "flux.1-fill", "wan2.2-ti2v-5b"];
        if !(is_editor || others.contains(&self.1) || self.1.contains("i2v")) {
            return small(fields);
        }
        let [height, width] =
            ["height", "width"].map(|side| fields[side].as_u64().unwrap() as usize);
        let shape = [fields["prompts"].as_array().map_or(1, Vec::len), height, width, 3];
        let resolution = json!({"reference_resolution": is_editor.then_some(32)});
        let request = small(merged(resolution, fields)).with_tensor("image", ramps(&shape));
        if self.1 == "flux.1-fill" {
            request.with_tensor("mask", ramps(&shape[..3]))
        } else {
            request
        }
    }

    pub fn roll(&self, engine: &Engine, changes: Value) -> Trajectory {
        engine.rollout(&self.request(changes)).unwrap_or_else(|error| panic!("{}: {error}", self.1))
    }

    pub fn folder(&self) -> &str {
        self.0.path().to_str().unwrap()
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    pub fn load(&self, change: impl FnOnce(&mut EngineOptions)) -> rollflow::Result<Engine> {
        let mut options = EngineOptions::new(self.folder());
        options.max_total_tokens = Some(4096);
        change(&mut options);
        Engine::load(&options)
    }

    pub fn engine(&self) -> Engine {
        self.load(|_| {}).unwrap()
    }

    pub fn edit_weights(&self, file: &str, edit: impl FnOnce(&mut Document)) {
        let mut document = Document::open(self.path(file));
        edit(&mut document);
        fs::write(self.path(file), document.bytes()).unwrap();
    }

    /// Every tensor in the files that are read, as `{component}.{name}`.
    pub fn all_weights(&self) -> Document {
        let listed = read_json(self.path("weights.json"));
        let files = listed.as_object().unwrap().keys().filter(|file| !file.contains("fp16"));
        let tensors = files.flat_map(|file| {
            let component =
                file.split_once('/').map_or(String::new(), |(own, _)| format!("{own}."));
            let tensors = Document::open(self.path(file)).tensors.into_iter();
            tensors.map(move |(name, tensor)| (format!("{component}{name}"), tensor))
        });
        Document { json: Value::Null, tensors: tensors.collect() }
    }

    /// Writes an adapter of rank 3 for these weights, with B times `size`, and returns its path.
    pub fn adapter(&self, name: &str, weights: &[(&String, &Vec<usize>)], size: f32) -> String {
        let pairs = weights.iter().flat_map(|(weight, shape)| {
            let halves = [('A', [&[3], &shape[1..]].concat(), 1.0), ('B', vec![shape[0], 3], size)];
            halves.map(|(half, shape, size)| {
                let key = format!("{}.lora_{half}.weight", weight.trim_end_matches(".weight"));
                let bytes =
                    values(name, &key, &shape).flat_map(|x| (size * x).to_le_bytes()).collect();
                (key, (Dtype::F32, shape, bytes))
            })
        });
        let path = self.path(&format!("{name}.safetensors"));
        fs::write(
            &path,
            Document { json: serde_json::json!({}), tensors: pairs.collect() }.bytes(),
        )
        .unwrap();
        path.to_str().unwrap().to_owned()
    }

    pub fn edit_json(&self, file: &str, key: &str, value: Value) {
        let mut json = read_json(self.path(file));
        json[key] = value;
        fs::write(self.path(file), json.to_string()).unwrap();
    }
}

/// The names and shapes of the linear layers that a picture passes through.
pub fn linears(weights: &Document) -> Vec<(&String, &Vec<usize>)> {
    let others = [
        "embedding",
        "shared",
        "embed_tokens",
        "attention_bias",
        "vae.encoder",
        "pos_embed.pos_embed",
    ];
    let all = weights.tensors.iter().map(|(name, (_, shape, _))| (name, shape));
    let matrices = all.filter(|(_, shape)| shape.len() > 1 && !shape.ends_with(&[3, 3]));
    matrices.filter(|(name, _)| !others.iter().any(|other| name.contains(other))).collect()
}

/// Requests to a twin, and what diffusers and PyTorch made of them.
pub struct Records {
    requests: Value,
    pub tensors: Document,
}

impl Records {
    pub fn of(model: &str) -> Self {
        let path = |extension| in_repository(&format!("tests/records/twins/{model}.{extension}"));
        Self { requests: read_json(path("json")), tensors: Document::open(path("safetensors")) }
    }

    /// Those that end in pixels.
    pub fn pictures(&self) -> Vec<&String> {
        let cases = self.requests.as_object().unwrap().iter();
        let cases: Vec<_> =
            cases.filter(|(_, own)| own["sde"].is_null()).map(|(case, _)| case).collect();
        assert!(cases.len() >= 3);
        cases
    }

    pub fn request(&self, case: &str) -> Request {
        let given =
            ["initial_latents", "step_noise", "image", "image_2", "image_3", "mask"].into_iter();
        let given =
            given.filter_map(|name| Some((name, self.tensors.array(&format!("{case}.{name}"))?)));
        given.fold(request(&self.requests[case]), |request, (name, tensor)| {
            request.with_tensor(name, tensor)
        })
    }

    pub fn hold(&self, engine: &Engine, case: &str, tolerances: &[(&str, f32)]) -> Trajectory {
        let trajectory = engine.rollout(&self.request(case)).unwrap();
        for (name, tolerance) in tolerances {
            let key = format!("{case}.{name}");
            assert_close(
                trajectory.tensor(name).unwrap(),
                &self.tensors.array(&key).unwrap(),
                *tolerance,
                &key,
            );
        }
        trajectory
    }
}

fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        if entry.path().is_dir() {
            copy_folder(&entry.path(), &to.join(entry.file_name()));
        } else {
            fs::copy(entry.path(), to.join(entry.file_name())).unwrap();
        }
    }
}

fn values(file: &str, name: &str, shape: &[usize]) -> impl Iterator<Item = f32> {
    let seed =
        u64::from_le_bytes(Sha256::digest(format!("{file}/{name}"))[..8].try_into().unwrap());
    let tables = [
        "embedding.weight",
        "shared.weight",
        "pos_embed",
        "attention_bias.weight",
        "embed_tokens.weight",
    ];
    let (scale, offset) = if shape.len() == 1 || name.ends_with("gamma") {
        (0.25, f32::from(["weight", "gamma", "running_var"].iter().any(|end| name.ends_with(end))))
    } else if tables.iter().any(|table| name.ends_with(table)) && !name.contains("patch") {
        (1.0, 0.0)
    } else {
        let gain = if name.ends_with(".q.weight") { 0.25 } else { 1.0 };
        ((gain * (3.0 / shape[1..].iter().product::<usize>() as f64).sqrt()) as f32, 0.0)
    };
    (1..=shape.iter().product::<usize>() as u64).map(move |step| {
        let z = seed.wrapping_add(step.wrapping_mul(0x9E37_79B9_7F4A_7C15));
        let z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        (((z ^ (z >> 31)) >> 40) as f32 / (1 << 23) as f32 - 1.0) * scale + offset
    })
}

pub fn encode(dtype: Dtype, values: impl IntoIterator<Item = f32>) -> Vec<u8> {
    let values = values.into_iter();
    match dtype {
        Dtype::BF16 => {
            Vec::from_iter(values.map(|x| bf16::from_f32(x).to_le_bytes())).into_flattened()
        }
        Dtype::F16 => {
            Vec::from_iter(values.map(|x| f16::from_f32(x).to_le_bytes())).into_flattened()
        }
        _ => Vec::from_iter(values.map(f32::to_le_bytes)).into_flattened(),
    }
}
