//! The table of changed trajectory files, which the Python package's tests run too.

use rollflow::Trajectory;
use safetensors::Dtype;
use serde::Deserialize;
use serde_json::Value;

use crate::support::{Document, in_repository};

#[derive(Deserialize)]
struct TensorSpec {
    dtype: Dtype,
    shape: Vec<usize>,
    values: Vec<Value>,
}

impl TensorSpec {
    fn bytes(&self) -> Vec<u8> {
        let encode = |value: &Value| {
            let number: f32 = value.to_string().trim_matches('"').parse().unwrap();
            match self.dtype {
                Dtype::F32 => number.to_le_bytes().to_vec(),
                Dtype::BF16 => half::bf16::from_f32(number).to_le_bytes().to_vec(),
                Dtype::I64 => (number as i64).to_le_bytes().to_vec(),
                Dtype::U8 => vec![number as u8],
                other => panic!("the table has a tensor of {other}"),
            }
        };
        self.values.iter().cycle().take(self.shape.iter().product()).flat_map(encode).collect()
    }
}

fn apply_merge_patch(target: &mut Value, patch: &Value) {
    let Some(changes) = patch.as_object() else { return *target = patch.clone() };
    for (key, change) in changes {
        if change.is_null() {
            target.as_object_mut().unwrap().shift_remove(key).unwrap();
        } else {
            apply_merge_patch(&mut target[key], change);
        }
    }
}

fn changed_file(file: &str, case: &Value) -> Vec<u8> {
    let mut document = Document::open(in_repository(&format!("tests/formats/{file}.safetensors")));
    if let Some(patch) = case.get("json") {
        apply_merge_patch(&mut document.json, patch);
    }
    for (name, spec) in case["tensors"].as_object().into_iter().flatten() {
        document.tensors.remove(name);
        if let Some(spec) = Option::<TensorSpec>::deserialize(spec).unwrap() {
            document.tensors.insert(name.clone(), (spec.dtype, spec.shape.clone(), spec.bytes()));
        }
    }
    document.bytes()
}

#[test]
fn a_changed_file_opens_or_is_refused_as_the_table_says() {
    let table: Value =
        serde_json::from_str(include_str!("../records/trajectory_cases.json")).unwrap();
    for (file, cases) in table["files"].as_object().unwrap() {
        for case in cases.as_array().unwrap() {
            let error = Trajectory::from_bytes(&changed_file(file, case)).err();
            let message = error.map(|error| error.to_string());
            let agrees = match (&message, case["error"].as_str()) {
                (Some(message), Some(expected)) => message.contains(expected),
                (message, expected) => message.is_none() && expected.is_none(),
            };
            assert!(agrees, "{file} with {} gave {message:?}", case["change"]);
        }
    }
}
