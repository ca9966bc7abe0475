//! Updates, sleep and wake happen whole or not at all.

use std::collections::{BTreeMap, HashMap};

use serde_json::json;

use super::support::{adapter, engine, message, put, scaled};
use crate::checkpoint::Checkpoint;
use crate::engine::{AdapterEdit, Change, Engine};
use crate::error::{ErrorKind, Result};
use crate::options::{Device, EngineOptions};
use crate::pipelines::Selection;
use crate::progress::SILENT;
use crate::request::{Array, Arrays, RawRequest};
use crate::runner::{Hardware, MemoryTag, ModelLoader};
use crate::testing;

const HEAD: &str = "transformer.proj_out.weight";
const POOL: &str = "text_encoder.text_projection.weight";

fn sample(engine: &Engine) -> Result<Arrays> {
    let fields = json!({"prompts": ["a red circle"], "width": 8, "height": 8, "steps": 1, "seed": 1, "cfg_scale": 1, "pixel_dtype": "f32"});
    Ok(engine.rollout(&RawRequest::from_json(&fields.to_string()).unwrap())?.tensors)
}

fn fail_after(engine: &Engine, count: Option<usize>) {
    *engine.state.runner().weights.swap_file.as_ref().unwrap().fails_after.lock().unwrap() = count;
}

/// Fails `change` at each of its reads and writes in turn, and returns their number.
fn fail_everywhere(
    engine: &mut Engine,
    change: impl Fn(&Engine) -> Change,
    check: impl Fn(&mut Engine),
) -> usize {
    let before = engine.state.status();
    (0..)
        .find(|&point| {
            fail_after(engine, Some(point));
            let outcome = engine.change(change(engine));
            fail_after(engine, None);
            let Err(error) = outcome else { return true };
            let after = engine.state.status();
            assert_eq!(error.kind(), ErrorKind::DiskFull);
            assert_eq!(
                (&after.version, &after.asleep, &after.active),
                (&before.version, &before.asleep, &before.active)
            );
            check(engine);
            false
        })
        .unwrap()
}

#[test]
fn a_failure_at_any_point_of_sleep_or_wake_leaves_the_earlier_state() {
    let mut engine = engine();
    engine.change(put(adapter(&engine.updater, "policy", 0))).unwrap();
    let (expected, tensors) = (sample(&engine).unwrap(), engine.updater.catalog.entries.len());
    let sleep = |_: &Engine| Change::Sleep { tags: Vec::new(), discards: false };
    let points =
        fail_everywhere(&mut engine, sleep, |engine| assert!(sample(engine).unwrap() == expected));
    assert!(points > tensors);
    let is_all_away = |engine: &mut Engine| {
        assert!(
            engine.state.runner().weights.base.swapped_bytes(false)
                == engine
                    .updater
                    .catalog
                    .entries
                    .iter()
                    .map(|parameter| parameter.spec.bytes())
                    .sum::<usize>()
        );
    };
    assert_eq!(fail_everywhere(&mut engine, |_| Change::Wake(Vec::new()), is_all_away), points);
    assert!(sample(&engine).unwrap() == expected);

    // Only what has changed is written again.
    engine.change(Change::Weights(scaled(&[HEAD, POOL], 2.0), None)).unwrap();
    fail_after(&engine, Some(2));
    engine.sleep().unwrap();
}

#[test]
fn a_failure_at_any_point_of_an_update_leaves_the_earlier_state() {
    let mut engine = engine();
    engine.change(put(adapter(&engine.updater, "policy", 0))).unwrap();
    type Update<'a> = &'a dyn Fn(&Engine) -> Change;
    let updates: [Update; 2] =
        [&|_| Change::Weights(scaled(&[HEAD, POOL], 2.0), None), &|engine| {
            put(adapter(&engine.updater, "policy", 1))
        }];
    for update in updates {
        let expected = sample(&engine).unwrap();
        engine.sleep().unwrap();
        let points = fail_everywhere(&mut engine, update, |engine| {
            engine.wake().unwrap();
            assert!(sample(engine).unwrap() == expected);
            engine.sleep().unwrap();
        });
        engine.wake().unwrap();
        assert!(points >= 2 && sample(&engine).unwrap() != expected);
    }
}

/// What the engine should be, in the plainest terms.
#[derive(Clone, Default)]
struct Expected {
    version: u64,
    /// Those that were replaced, each with its factor unless it has been discarded.
    weights: BTreeMap<&'static str, Option<u8>>,
    adapter: Option<usize>,
    asleep: [bool; 3],
}

#[test]
fn a_random_walk_with_failures_follows_a_simple_model() {
    const TAGS: [MemoryTag; 3] = [MemoryTag::Weights, MemoryTag::KvCache, MemoryTag::CudaGraph];
    let (mut engine, mut expected_state, mut fresh) =
        (engine(), Expected::default(), HashMap::new());
    let mut random = rand_mt::Mt::new(5);
    let mut below = |limit: usize| random.next_u32() as usize % limit;
    let (mut samples, mut failures) = (0, 0);
    for step in 0..1500 {
        let (mut next, chosen) = (expected_state.clone(), [0, 0, below(8)][below(3)]);
        let tags =
            (0..3).filter(|index| chosen >> index & 1 == 1).map(|index| TAGS[index]).collect();
        let is_named = |index: usize| chosen == 0 || chosen >> index & 1 == 1;
        let change = match below(8) {
            0 | 1 => {
                let (names, factor) =
                    ([&[HEAD][..], &[POOL], &[HEAD, POOL]][below(3)], 1 + below(2) as u8);
                next.weights.extend(names.iter().map(|&name| (name, Some(factor))));
                Change::Weights(scaled(names, factor.into()), None)
            }
            2 => put(adapter(&engine.updater, "policy", *next.adapter.insert(below(2)))),
            3 if next.adapter.take().is_some() => {
                Change::Adapters(AdapterEdit::removing("policy"), None)
            }
            3 | 4 => {
                let discards = below(4) == 0;
                if discards && is_named(0) && !expected_state.asleep[0] {
                    next.weights.values_mut().for_each(|factor| *factor = None);
                }
                next.asleep =
                    [0, 1, 2].map(|index| expected_state.asleep[index] || is_named(index));
                Change::Sleep { tags, discards }
            }
            _ => {
                next.asleep =
                    [0, 1, 2].map(|index| expected_state.asleep[index] && !is_named(index));
                Change::Wake(tags)
            }
        };
        next.version += u64::from(matches!(change, Change::Weights(..) | Change::Adapters(..)));
        let fault = (below(4) == 0).then(|| below(400) >> below(9));
        fail_after(&engine, fault);
        match engine.change(change) {
            Ok(()) => expected_state = next,
            Err(error) => {
                failures += fault.map(|_| 1).unwrap_or_else(|| panic!("step {step}: {error}"))
            }
        }
        fail_after(&engine, None);

        assert_eq!(engine.weight_version(), expected_state.version.to_string(), "step {step}");
        assert_eq!(
            TAGS.map(|tag| engine.state.runner().asleep.contains(&tag)),
            expected_state.asleep,
            "step {step}"
        );
        let missing: Vec<_> =
            expected_state.weights.iter().filter(|(_, factor)| factor.is_none()).collect();
        match sample(&engine) {
            Ok(got) => {
                assert!(missing.is_empty() && !engine.is_sleeping(), "step {step}");
                let expected = fresh
                    .entry((expected_state.weights.clone(), expected_state.adapter))
                    .or_insert_with(|| {
                        let mut fresh = self::engine();
                        for (name, factor) in &expected_state.weights {
                            fresh
                                .change(Change::Weights(
                                    scaled(&[name], factor.unwrap().into()),
                                    None,
                                ))
                                .unwrap();
                        }
                        expected_state.adapter.inspect(|&phase| {
                            fresh.change(put(adapter(&fresh.updater, "policy", phase))).unwrap()
                        });
                        sample(&fresh).unwrap()
                    });
                assert!(got == *expected, "step {step}");
                samples += 1;
            }
            Err(error) => {
                let is_listed = !missing.is_empty()
                    && missing.iter().all(|(name, _)| error.to_string().contains(**name));
                assert!(
                    error.kind() == ErrorKind::WrongState && (engine.is_sleeping() || is_listed),
                    "step {step}: {error}"
                );
            }
        }
    }
    assert!(samples > 300 && failures > 30, "{samples} samples, {failures} failures");
}

#[test]
fn the_usual_attention_adapter_binds_191_layers_of_sd35_medium() {
    let options = EngineOptions { device: Device::Cpu, ..<_>::default() };
    let checkpoint = Checkpoint::random(
        "full",
        include_str!("../../../assets/random/sd3.5-medium.json"),
        SILENT,
    );
    let selection = Selection::Needed { text_encoders: false, vae: false };
    let loader = ModelLoader::new(
        checkpoint.unwrap(),
        Hardware::open(&options).unwrap(),
        &options,
        &selection,
    )
    .unwrap();
    let updater = loader.updater(&loader.weight_files().unwrap()).unwrap();

    let leaves = [
        "to_q",
        "to_k",
        "to_v",
        "to_out.0",
        "add_q_proj",
        "add_k_proj",
        "add_v_proj",
        "to_add_out",
    ];
    let mut tensors = Arrays::new();
    for (name, shape) in testing::published_shapes("sd3.5-medium", "transformer") {
        if leaves.iter().any(|leaf| name.ends_with(&format!(".attn.{leaf}.weight"))) {
            let key = |half| {
                format!("transformer.{}", name.replace("weight", &format!("lora_{half}.weight")))
            };
            let zeros = |shape: [usize; 2]| Array::zeros(crate::ElementType::Bf16, &shape);
            tensors.extend([(key('A'), zeros([32, shape[1]])), (key('B'), zeros([shape[0], 32]))]);
        }
    }
    let adapter = updater.adapter_loader.load_tensors(
        "policy",
        &message(&tensors),
        &json!({"r": 32, "lora_alpha": 64}),
    );
    assert_eq!((adapter.unwrap().metadata.layers, tensors.len()), (191, 2 * 191));
}
