//! Each key of each configuration, changed alone, gives the reference's result or is refused by
//! name. `tools/records/sweep` chooses the changes, and records those results.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::support::*;
use crate::twin::{LANGUAGE_MODELS, MODELS, Twin};

const TOLERANCE: f32 = 2e-4;

/// Keys that can make the reference fail although nothing that we compute depends on them. The
/// result must then be the unchanged checkpoint's.
const HARMLESS: &[&str] =
    &["return_dict", "model_max_length", "tie_word_embeddings", "vision_config"];

#[derive(Deserialize)]
struct Subject {
    twin: String,
    /// Written over the twin's.
    files: BTreeMap<String, Value>,
    request: Value,
    result: Vec<f32>,
    cases: Vec<Map<String, Value>>,
}

/// The rest of a case is `value`, which is absent for a key that is removed.
#[derive(Deserialize)]
struct Case {
    file: String,
    path: Vec<String>,
    /// Whether a refusal is a fault.
    #[serde(default)]
    required: bool,
    /// Absent if it is the subject's.
    result: Option<Vec<f32>>,
    /// Why the reference has no result.
    fails: Option<String>,
    /// A file to make anew, and the shapes that change in it.
    weights: Option<String>,
    #[serde(default)]
    shapes: Vec<(Value, Vec<Value>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Outcome {
    /// The reference's result, which the change has moved.
    Obeyed,
    /// The reference's result, which is the same as before.
    Inert,
    Refused,
    RefusedLikeTheReference,
    Harmless,
}

/// Evenly spaced pixels; or the prompt's ids, and then the log-probabilities.
fn result(twin: &Twin, subject: &Subject) -> rollflow::Result<Vec<f32>> {
    let engine = twin.load(|options| options.threads = Some(1))?;
    let trajectory = engine.rollout(&request(&subject.request))?;
    let Some(pixels) = trajectory.tensor("pixels").map(|pixels| pixels.to_f32()) else {
        let ids = header(&trajectory)["request"]["input_ids"][0].clone();
        let ids: Vec<f32> = serde_json::from_value(ids).unwrap();
        return Ok([ids, floats(&trajectory, "log_probs")].concat());
    };
    Ok(pixels.iter().copied().step_by(pixels.len() / subject.result.len() + 1).collect())
}

fn is_close(ours: &[f32], theirs: &[f32]) -> bool {
    ours.len() == theirs.len() && ours.iter().zip(theirs).all(|(a, b)| (a - b).abs() <= TOLERANCE)
}

fn changed_result(
    twin: &Twin,
    subject: &Subject,
    case: &Case,
    value: Option<&Value>,
) -> rollflow::Result<Vec<f32>> {
    let touched = [&case.file].into_iter().chain(&case.weights).map(|file| twin.path(file));
    let originals: Vec<_> = touched.map(|path| (fs::read(&path).unwrap(), path)).collect();

    let mut config = read_json(twin.path(&case.file));
    let (key, outer) = case.path.split_last().unwrap();
    let keys =
        outer.iter().fold(&mut config, |inner, key| &mut inner[key]).as_object_mut().unwrap();
    match value {
        Some(value) => keys.insert(key.clone(), value.clone()),
        None => keys.shift_remove(key),
    };
    fs::write(twin.path(&case.file), config.to_string()).unwrap();
    if let Some(file) = &case.weights {
        let mut listed = read_json(twin.path("weights.json"))[file].take();
        let tensors = listed["tensors"].as_object_mut().unwrap();
        let names: Vec<String> = tensors.keys().cloned().collect();
        for (shape, named) in &case.shapes {
            for tensor in named {
                let name =
                    tensor.as_str().unwrap_or_else(|| &names[tensor.as_u64().unwrap() as usize]);
                tensors.insert(name.to_owned(), shape.clone());
            }
        }
        tensors.retain(|_, shape| !shape.is_null());
        twin.write_weights(file, &listed);
    }

    let result = result(twin, subject);
    originals.into_iter().for_each(|(bytes, path)| fs::write(path, bytes).unwrap());
    result
}

fn judge(
    ours: rollflow::Result<Vec<f32>>,
    subject: &Subject,
    case: &Case,
) -> Result<Outcome, String> {
    let key = &case.path[case.path.len() - 1];
    let theirs = case.result.as_ref().unwrap_or(&subject.result);
    match (ours, &case.fails) {
        (Err(error), _) if case.required => Err(format!("refused: {error}")),
        (Err(error), _) if !names(&error.to_string(), key) => Err(format!("not named: {error}")),
        (Err(_), None) => Ok(Outcome::Refused),
        (Err(_), Some(_)) => Ok(Outcome::RefusedLikeTheReference),
        (Ok(ours), None) if !is_close(&ours, theirs) => Err(format!("{ours:?}, not {theirs:?}")),
        (Ok(_), None) => Ok(if case.result.is_some() { Outcome::Obeyed } else { Outcome::Inert }),
        (Ok(ours), Some(_)) if HARMLESS.contains(&key.as_str()) && is_close(&ours, theirs) => {
            Ok(Outcome::Harmless)
        }
        (Ok(ours), Some(why)) => Err(format!(
            "accepted (same: {}), but the reference fails: {why}",
            is_close(&ours, theirs)
        )),
    }
}

/// As a whole word.
fn names(message: &str, key: &str) -> bool {
    message.split(|letter: char| !letter.is_alphanumeric() && letter != '_').any(|word| word == key)
}

#[test]
fn each_key_gives_the_references_result_or_is_refused_by_name() {
    let (mut counts, mut keys, mut faults) = (BTreeMap::new(), BTreeSet::new(), Vec::new());
    for entry in fs::read_dir(in_repository("tests/records/sweep")).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().display();
        let subject: Subject = serde_json::from_value(read_json(&path)).unwrap();
        let model = MODELS.into_iter().chain(LANGUAGE_MODELS).find(|model| *model == subject.twin);
        let twin = Twin::new(model.unwrap());
        for (file, json) in &subject.files {
            fs::write(twin.path(file), json.to_string()).unwrap();
        }
        match result(&twin, &subject) {
            Ok(ours) if is_close(&ours, &subject.result) => {}
            other => {
                faults.push(format!("{name}, unchanged: {other:?}, not {:?}", subject.result));
                continue;
            }
        }
        for fields in &subject.cases {
            let case: Case = serde_json::from_value(fields.clone().into()).unwrap();
            let value = fields.get("value");
            let place = format!("{name}/{}: {}", case.file, case.path.join("."));
            let outcome = judge(changed_result(&twin, &subject, &case, value), &subject, &case);
            let change = value.map_or("removed".to_owned(), |value| format!("= {value}"));
            println!("{place} {change}: {outcome:?}");
            match outcome {
                Ok(outcome) => *counts.entry(outcome).or_insert(0) += 1,
                Err(fault) => faults.push(format!("{place} {change}: {fault}")),
            }
            keys.insert(place);
        }
    }
    println!("{} keys: {counts:?}", keys.len());
    assert!(faults.is_empty(), "{} faults:\n{}", faults.len(), faults.join("\n"));
}
