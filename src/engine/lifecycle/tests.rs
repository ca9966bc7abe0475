use std::collections::{BTreeMap, HashMap};

use candle_core::DType;
use serde_json::json;

use super::*;
use crate::checkpoint::{Checkpoint, Tensors};
use crate::engine::{Blueprint, Hardware};
use crate::error::ErrorKind;
use crate::options::{Device, EngineOptions};
use crate::pipelines::Selection;
use crate::progress::SILENT;
use crate::rollout::{Array, Arrays, Message, Request, values};
use crate::testing;
use crate::weights::{Adapter, LoadOptions};

const HEAD: &str = "transformer.proj_out.weight";
const POOL: &str = "text_encoder.text_projection.weight";

pub fn engine() -> Engine {
    Engine::load(&EngineOptions { device: Device::Cpu, ..<_>::default() }).unwrap()
}

fn message(tensors: &Arrays) -> Tensors<'static> {
    let mut bytes = Vec::new();
    Message::write(&json!({}), tensors, &mut bytes).unwrap();
    Tensors::message(bytes.into()).unwrap().0
}

fn place(engine: &Engine, name: &str) -> usize {
    engine.stager.catalog.entries.iter().position(|own| own.full_name() == name).unwrap()
}

/// These weights of the demo model, times `factor`.
pub fn scaled(names: &[&str], factor: f64) -> StagedWeights {
    static ORIGINAL: std::sync::LazyLock<Engine> = std::sync::LazyLock::new(engine);
    let array = |name: &&str| {
        let weight = ORIGINAL.published(place(&ORIGINAL, name)).unwrap();
        let weight = weight.map_host(|weight| weight.to_dtype(DType::F32)? * factor).unwrap();
        (name.to_string(), Array::from_f32(weight.dims(), &values(&weight).unwrap()).unwrap())
    };
    ORIGINAL.stager.catalog.stage(&message(&names.iter().map(array).collect()), None).unwrap()
}

fn waves(shape: &[usize], phase: usize) -> Array {
    let values = (phase..).map(|at| 0.1 * (1.7 * at as f32).sin()).take(shape.iter().product());
    Array::from_f32(shape, &values.collect::<Vec<_>>()).unwrap()
}

/// On every linear layer of every component.
pub fn adapter(engine: &Engine, name: &str, phase: usize) -> Adapter {
    let pairs = engine.stager.catalog.linears().flat_map(|(_, own)| {
        let key = |half| format!("{}.{}.lora_{half}.weight", own.component.name, own.module());
        let down = [&[2], &own.spec.shape[1..]].concat();
        [(key('A'), waves(&down, phase)), (key('B'), waves(&[own.spec.shape[0], 2], phase))]
    });
    let config = json!({"r": 2, "lora_alpha": 1});
    engine.stager.binder.load_tensors(name, &message(&pairs.collect()), &config).unwrap()
}

pub fn put(adapter: Adapter) -> Change {
    let activation =
        Activation::Only(vec![Lora { name: adapter.metadata.name.clone(), scale: 1.0 }]);
    Change::Adapters(Edit { add: vec![adapter], remove: None, activation }, None)
}

fn sample(engine: &Engine) -> Result<Arrays> {
    let fields = json!({"prompts": ["a red circle"], "width": 8, "height": 8, "steps": 1, "seed": 1, "cfg_scale": 1, "pixel_dtype": "f32"});
    Ok(engine.rollout(&Request::from_json(&fields.to_string()).unwrap())?.tensors)
}

fn fail_after(engine: &Engine, count: Option<usize>) {
    *engine.shelf.as_ref().unwrap().fails_after.lock().unwrap() = count;
}

/// Fails `change` at each of its reads and writes in turn, and returns their number.
fn fail_everywhere(
    engine: &mut Engine,
    change: impl Fn(&Engine) -> Change,
    check: impl Fn(&mut Engine),
) -> usize {
    let before = engine.status();
    (0..)
        .find(|&point| {
            fail_after(engine, Some(point));
            let outcome = engine.change(change(engine));
            fail_after(engine, None);
            let Err(error) = outcome else { return true };
            let after = engine.status();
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
    engine.change(put(adapter(&engine, "policy", 0))).unwrap();
    let (expected, tensors) = (sample(&engine).unwrap(), engine.stager.catalog.entries.len());
    let sleep = |_: &Engine| Change::Sleep { tags: Vec::new(), discards: false };
    let points =
        fail_everywhere(&mut engine, sleep, |engine| assert!(sample(engine).unwrap() == expected));
    assert!(points > tensors);
    let is_all_away = |engine: &mut Engine| {
        assert!(
            engine.weights.swapped_bytes(false)
                == engine.stager.catalog.entries.iter().map(|own| own.spec.bytes()).sum::<usize>()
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
    engine.change(put(adapter(&engine, "policy", 0))).unwrap();
    type Update<'a> = &'a dyn Fn(&Engine) -> Change;
    let updates: [Update; 2] =
        [&|_| Change::Weights(scaled(&[HEAD, POOL], 2.0), None), &|engine| {
            put(adapter(engine, "policy", 1))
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
struct Model {
    version: u64,
    /// Those that were replaced, each with its factor unless it has been discarded.
    weights: BTreeMap<&'static str, Option<u8>>,
    adapter: Option<usize>,
    asleep: [bool; 3],
}

#[test]
fn a_random_walk_with_failures_follows_a_simple_model() {
    const TAGS: [Tag; 3] = [Tag::Weights, Tag::KvCache, Tag::CudaGraph];
    let (mut engine, mut model, mut fresh) = (engine(), Model::default(), HashMap::new());
    let mut random = rand_mt::Mt::new(5);
    let mut below = |limit: usize| random.next_u32() as usize % limit;
    let (mut samples, mut failures) = (0, 0);
    for step in 0..1500 {
        let (mut next, chosen) = (model.clone(), [0, 0, below(8)][below(3)]);
        let tags = (0..3).filter(|at| chosen >> at & 1 == 1).map(|at| TAGS[at]).collect();
        let is_named = |at: usize| chosen == 0 || chosen >> at & 1 == 1;
        let change = match below(8) {
            0 | 1 => {
                let (names, factor) =
                    ([&[HEAD][..], &[POOL], &[HEAD, POOL]][below(3)], 1 + below(2) as u8);
                next.weights.extend(names.iter().map(|&name| (name, Some(factor))));
                Change::Weights(scaled(names, factor.into()), None)
            }
            2 => put(adapter(&engine, "policy", *next.adapter.insert(below(2)))),
            3 if next.adapter.take().is_some() => Change::Adapters(
                Edit { remove: Some("policy".to_owned()), ..Edit::default() },
                None,
            ),
            3 | 4 => {
                let discards = below(4) == 0;
                if discards && is_named(0) && !model.asleep[0] {
                    next.weights.values_mut().for_each(|factor| *factor = None);
                }
                next.asleep = [0, 1, 2].map(|at| model.asleep[at] || is_named(at));
                Change::Sleep { tags, discards }
            }
            _ => {
                next.asleep = [0, 1, 2].map(|at| model.asleep[at] && !is_named(at));
                Change::Wake(tags)
            }
        };
        next.version += u64::from(matches!(change, Change::Weights(..) | Change::Adapters(..)));
        let fault = (below(4) == 0).then(|| below(400) >> below(9));
        fail_after(&engine, fault);
        match engine.change(change) {
            Ok(()) => model = next,
            Err(error) => {
                failures += fault.map(|_| 1).unwrap_or_else(|| panic!("step {step}: {error}"))
            }
        }
        fail_after(&engine, None);

        assert_eq!(engine.weight_version(), model.version.to_string(), "step {step}");
        assert_eq!(TAGS.map(|tag| engine.asleep.contains(&tag)), model.asleep, "step {step}");
        let missing: Vec<_> = model.weights.iter().filter(|(_, own)| own.is_none()).collect();
        match sample(&engine) {
            Ok(got) => {
                assert!(missing.is_empty() && !engine.is_sleeping(), "step {step}");
                let expected =
                    fresh.entry((model.weights.clone(), model.adapter)).or_insert_with(|| {
                        let mut fresh = self::engine();
                        for (name, factor) in &model.weights {
                            fresh
                                .change(Change::Weights(
                                    scaled(&[name], factor.unwrap().into()),
                                    None,
                                ))
                                .unwrap();
                        }
                        model.adapter.inspect(|&phase| {
                            fresh.change(put(adapter(&fresh, "policy", phase))).unwrap()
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
    let blueprint =
        Blueprint::of(checkpoint.unwrap(), Hardware::open(&options).unwrap(), &options, &selection)
            .unwrap();
    let placement =
        LoadOptions { kernels: &blueprint.hardware.kernels, dtype: None, is_offloaded: &|_| false };
    let catalog = blueprint.sources().unwrap().catalog(placement).unwrap();
    let stager = Stager::new(catalog, blueprint.model.key_map(), &options).unwrap();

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
    let adapter = stager.binder.load_tensors(
        "policy",
        &message(&tensors),
        &json!({"r": 32, "lora_alpha": 64}),
    );
    assert_eq!((adapter.unwrap().metadata.layers, tensors.len()), (191, 2 * 191));
}
