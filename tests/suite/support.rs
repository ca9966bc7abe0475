use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use rollflow::{Array, ElementType, Engine, Request, Trajectory};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::Value;

pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// `base` with the fields of `changes` put in.
pub fn merged(mut base: Value, changes: Value) -> Value {
    base.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    base
}

/// A request that is quick on the twins, with `changes`.
pub fn small(changes: Value) -> Request {
    let base = serde_json::json!({
        "prompts": ["a red circle"], "width": 32, "height": 16, "steps": 3, "seed": 1,
        "max_sequence_length": 8, "cfg_scale": 2,
    });
    request(&merged(base, changes))
}

pub fn request(json: &Value) -> Request {
    Request::from_json(&json.to_string()).unwrap()
}

pub fn roll(engine: &Engine, changes: Value) -> Trajectory {
    engine.rollout(&small(changes)).unwrap()
}

pub fn header(trajectory: &Trajectory) -> Value {
    serde_json::from_str(&trajectory.json()).unwrap()
}

pub fn floats(trajectory: &Trajectory, name: &str) -> Vec<f32> {
    trajectory.tensor(name).unwrap().to_f32()
}

pub fn row<'a>(trajectory: &'a Trajectory, name: &str, row: usize) -> &'a [u8] {
    let tensor = trajectory.tensor(name).unwrap();
    let length = tensor.bytes().len() / tensor.shape()[0];
    &tensor.bytes()[row * length..][..length]
}

/// Of a 16-bit type.
pub fn negate(bytes: &mut [u8]) {
    bytes.iter_mut().skip(1).step_by(2).for_each(|high| *high ^= 0x80);
}

pub fn filled(shape: &[usize], value: f32) -> Array {
    Array::from_f32(shape, &vec![value; shape.iter().product()]).unwrap()
}

/// Values that rise from 0 to 1 again and again, for an image or a mask.
pub fn ramps(shape: &[usize]) -> Array {
    let values = (0..shape.iter().product()).map(|index: usize| (index % 101) as f32 / 100.0);
    Array::from_f32(shape, &values.collect::<Vec<_>>()).unwrap()
}

#[track_caller]
pub fn assert_same_tensors(got: &Trajectory, want: &Trajectory) {
    assert_eq!(got.tensors().collect::<Vec<_>>(), want.tensors().collect::<Vec<_>>());
}

#[track_caller]
pub fn assert_close(got: &Array, want: &Array, tolerance: f32, what: &str) {
    assert_eq!(got.shape(), want.shape(), "{what}");
    let gaps = got.to_f32().into_iter().zip(want.to_f32()).map(|(got, want)| (got - want).abs());
    let largest = gaps.max_by(f32::total_cmp).unwrap();
    println!("{what}: largest difference {largest:.1e}");
    assert!(largest <= tolerance, "{what}: largest difference {largest:e}");
}

#[track_caller]
pub fn assert_refused<T>(result: rollflow::Result<T>, expected: &str) {
    let Err(error) = result else { panic!("accepted, but expected: {expected}") };
    let message = error.to_string();
    assert!(
        message.contains(expected) && !message.contains('\n'),
        "{expected:?} is not in {message:?}"
    );
}

/// A safetensors file that a test can tamper with, read and written by the `safetensors` crate.
pub struct Document {
    pub json: Value,
    pub tensors: std::collections::BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>,
}

impl Document {
    pub fn parse(bytes: &[u8]) -> Self {
        let (_, metadata) = SafeTensors::read_metadata(bytes).unwrap();
        let json = metadata.metadata().as_ref().and_then(|entries| entries.get("rollflow"));
        let tensors = SafeTensors::deserialize(bytes).unwrap().tensors().into_iter();
        Self {
            json: json.map_or(Value::Null, |json| serde_json::from_str(json).unwrap()),
            tensors: tensors
                .map(|(name, view)| {
                    (name, (view.dtype(), view.shape().to_vec(), view.data().to_vec()))
                })
                .collect(),
        }
    }

    pub fn open(path: impl AsRef<Path>) -> Self {
        Self::parse(&std::fs::read(path).unwrap())
    }

    pub fn of(trajectory: &Trajectory) -> Self {
        let mut bytes = Vec::new();
        trajectory.write(&mut bytes).unwrap();
        Self::parse(&bytes)
    }

    pub fn array(&self, name: &str) -> Option<Array> {
        let (dtype, shape, bytes) = self.tensors.get(name)?;
        let kind = match dtype {
            Dtype::F32 => ElementType::F32,
            Dtype::U8 => ElementType::U8,
            other => panic!("{name} is {other:?}"),
        };
        Some(Array::new(kind, shape, bytes.clone()).unwrap())
    }

    pub fn bytes(&self) -> Vec<u8> {
        let views = self.tensors.iter().map(|(name, (dtype, shape, bytes))| {
            (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
        });
        safetensors::serialize(views, Some([("rollflow".to_owned(), self.json.to_string())].into()))
            .unwrap()
    }
}

/// A scratch folder in which the binary runs. It has an empty hub cache, and is offline.
pub struct Shell(tempfile::TempDir);

impl Shell {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn files(&self) -> Vec<String> {
        let entries = std::fs::read_dir(self.0.path()).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// Arguments are split at spaces; `+` stands for a space within one.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_rollflow"));
        command.args(line.split(' ').map(|word| word.replace('+', " "))).current_dir(self.0.path());
        command.env_clear().env("HF_HOME", self.path("hub")).env("HF_HUB_OFFLINE", "1");
        command.env("CUDA_VISIBLE_DEVICES", "");
        command
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        succeeded(self.command(line).output().unwrap())
    }
}

#[track_caller]
pub fn succeeded(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn assert_fails(output: Output, code: i32, expected: &str) {
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(code), "{message}");
    let lines: Vec<&str> = message.lines().filter(|line| !line.starts_with("info: ")).collect();
    assert!(
        matches!(lines[..], [line] if line.contains(expected)),
        "{expected:?} is not the line {message:?}"
    );
}
