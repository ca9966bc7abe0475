//! The tensor-message reader, on damaged and on hostile input.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rollflow::{ErrorKind, Request, Trajectory};
use serde_json::{Value, json};

use crate::support::*;
use crate::twin::ENGINE;

fn runner() -> TestRunner {
    TestRunner::new(Config {
        cases: 1500,
        rng_seed: RngSeed::Fixed(2),
        failure_persistence: None,
        ..Config::default()
    })
}

/// Reading may fail, and so may running, but only for a fault of the message's.
fn is_read_or_refused(bytes: &[u8]) -> Result<(), TestCaseError> {
    let replayed = Trajectory::from_bytes(bytes).and_then(|trajectory| ENGINE.replay(&trajectory));
    for error in [replayed.err(), Request::from_bytes(bytes).err()].into_iter().flatten() {
        prop_assert_ne!(error.kind(), ErrorKind::Failed, "{}", error);
    }
    Ok(())
}

fn message() -> Document {
    let fields = json!({"width": 16, "steps": 2, "cfg_scale": 1, "sde": {"steps": [0]}, "outputs": ["conditions"]});
    Document::of(&roll(&ENGINE, fields))
}

/// A JSON pointer to every value in `json`.
fn places(json: &Value, here: &str) -> Vec<String> {
    let children: Vec<(String, &Value)> = match json {
        Value::Object(fields) => fields.iter().map(|(name, value)| (name.clone(), value)).collect(),
        Value::Array(items) => {
            items.iter().enumerate().map(|(at, item)| (at.to_string(), item)).collect()
        }
        _ => Vec::new(),
    };
    let below =
        children.into_iter().flat_map(|(name, child)| places(child, &format!("{here}/{name}")));
    below.chain([here.to_owned()]).collect()
}

#[test]
fn damaged_bytes_never_cause_a_panic() {
    let whole = message().bytes();
    let header = 8 + u64::from_le_bytes(whole[..8].try_into().unwrap()) as usize;
    let damage = (
        prop::collection::vec((any::<Index>(), any::<u8>()), 0..3),
        prop::option::weighted(0.2, any::<Index>()),
    );
    let property = |(changes, cut): (Vec<(Index, u8)>, Option<Index>)| {
        let mut bytes = whole.clone();
        changes.into_iter().for_each(|(at, byte)| bytes[at.index(header + 64)] = byte);
        is_read_or_refused(&bytes[..cut.map_or(whole.len(), |cut| cut.index(whole.len()))])
    };
    runner().run(&damage, property).unwrap();
}

#[test]
fn extreme_values_anywhere_in_a_header_never_cause_a_panic() {
    let whole = message().bytes();
    let length = u64::from_le_bytes(whole[..8].try_into().unwrap()) as usize;
    let mut header: Value = serde_json::from_slice(&whole[8..8 + length]).unwrap();
    header["__metadata__"]["rollflow"] = message().json;
    let extremes = json!([
        null,
        0,
        1,
        3,
        -1,
        1e300,
        u64::MAX,
        1u64 << 62,
        1u64 << 32,
        "",
        "F64",
        [],
        [0],
        [0, u64::MAX],
        {}
    ]);
    let changes = prop::collection::vec(
        (select(places(&header, "")), select(extremes.as_array().unwrap().clone())),
        1..3,
    );
    let property = |changes: Vec<(String, Value)>| {
        let mut header = header.clone();
        for (place, value) in changes {
            header.pointer_mut(&place).into_iter().for_each(|old| *old = value.clone());
        }
        if let Some(json) = header.pointer_mut("/__metadata__/rollflow") {
            *json = json.to_string().into();
        }
        let header = header.to_string().into_bytes();
        is_read_or_refused(
            &[&(header.len() as u64).to_le_bytes(), &header[..], &whole[8 + length..]].concat(),
        )
    };
    runner().run(&changes, property).unwrap();
}
