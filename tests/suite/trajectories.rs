//! The trajectory file, and slicing and joining trajectories.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rollflow::Trajectory;
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::*;
use crate::twin::{ENGINE, Twin};

/// Two prompts with three samples each, and every optional tensor.
fn groups(changes: Value) -> Trajectory {
    let fields = json!({
        "prompts": ["a", "two cats"], "samples_per_prompt": 3, "shared_noise": true,
        "sde": {"steps": [0, 1]}, "outputs": ["pixels", "conditions", "means"],
    });
    roll(&ENGINE, merged(fields, changes))
}

#[test]
fn a_saved_trajectory_opens_unchanged() {
    let (shell, trajectory) = (Shell::new(), groups(json!({"latent_dtype": "bf16"})));
    trajectory.save(shell.path("t.safetensors")).unwrap();
    assert_eq!(Trajectory::load(shell.path("t.safetensors")).unwrap(), trajectory);
    assert_eq!(floats(&trajectory, "prompt_index"), [0.0, 0.0, 0.0, 1.0, 1.0, 1.0]);
}

#[test]
fn format_1_opens_whole_and_replays() {
    let path = in_repository("tests/formats/trajectory-1.safetensors");
    let (stored, trajectory) = (Document::open(&path), Trajectory::load(&path).unwrap());
    let reread = Document::of(&trajectory);
    assert_eq!(reread.json, stored.json);
    assert!(reread.tensors == stored.tensors);
    assert!(ENGINE.replay(&trajectory).unwrap().drift().max <= 2e-6);
}

#[test]
fn any_selection_keeps_its_rows_aligned_and_reproduces_itself() {
    let whole = groups(json!({}));
    for (rows, prompt_index) in [
        (vec![3, 4, 5], vec![0.0, 0.0, 0.0]),
        (vec![5, 4, 0, 2], vec![0.0, 0.0, 1.0, 1.0]),
        (vec![1, 2, 3], vec![0.0, 1.0, 2.0]),
    ] {
        let slice = whole.select(&rows).unwrap();
        assert_eq!(floats(&slice, "prompt_index"), prompt_index);
        for (new, &old) in rows.iter().enumerate() {
            for name in ["latents", "log_probs", "means", "pixels"] {
                assert!(row(&slice, name, new) == row(&whole, name, old), "{name}");
            }
            let prompt = prompt_index[new] as usize;
            assert!(
                row(&slice, "conditions.embeds", prompt)
                    == row(&whole, "conditions.embeds", old / 3)
            );
            assert_eq!(header(&slice)["request"]["prompts"][prompt], ["a", "two cats"][old / 3]);
        }
        assert_same_tensors(&ENGINE.rollout(&slice.request()).unwrap(), &slice);
        assert_eq!(ENGINE.replay(&slice).unwrap().drift().max, 0.0);
    }
    assert_refused(whole.select(&[6]), "row 6 is not among");
    assert_refused(whole.select(&[1, 1]), "row 1 is selected twice");
    assert_refused(whole.select(&[]), "at least one row");
}

#[test]
fn joined_trajectories_reproduce_themselves() {
    let whole = groups(json!({}));
    let halves = [whole.select(&[0, 1, 2]).unwrap(), whole.select(&[3, 4, 5]).unwrap()];
    assert_same_tensors(&Trajectory::concat(&halves).unwrap(), &whole);

    let other = groups(
        json!({"prompts": ["moon"], "samples_per_prompt": 2, "shared_noise": false, "seed": 9}),
    );
    let joined = Trajectory::concat(&[whole, other]).unwrap();
    assert_eq!(joined.rows(), 8);
    assert_same_tensors(&ENGINE.rollout(&joined.request()).unwrap(), &joined);
}

#[test]
fn unlike_trajectories_are_not_joined() {
    let unlike = [
        (json!({"shift": 2}), "`shift`"),
        (json!({"sigmas": [1, 0.5, 0.2, 0]}), "differ in"),
        (json!({"sde": {"steps": [0, 2]}}), "`sde`"),
        (json!({"outputs": ["pixels"]}), "`outputs`"),
        (json!({"latent_dtype": "f16"}), "`latent_dtype`"),
        (json!({"step_seeds": vec![[1, 2]; 6]}), "`step_seeds`"),
    ];
    let first = groups(json!({}));
    for (changes, expected) in unlike {
        assert_refused(Trajectory::concat(&[first.clone(), groups(changes)]), expected);
    }
    let other_model = Twin::medium().engine().rollout(&small(json!({}))).unwrap();
    assert_refused(Trajectory::concat(&[roll(&ENGINE, json!({})), other_model]), "`model`");
    assert_refused(Trajectory::concat(&[]), "no trajectories");
}

#[test]
fn a_misaligned_file_is_refused() {
    fn drop_a_row(document: &mut Document, name: &str) {
        let (_, shape, bytes) = document.tensors.get_mut(name).unwrap();
        bytes.truncate(bytes.len() / shape[0] * (shape[0] - 1));
        shape[0] -= 1;
    }
    type Damage = fn(&mut Document);
    let damages: [(Damage, &str); 15] = [
        (|file| file.tensors.retain(|name, _| !name.starts_with("negative")), "some are missing"),
        (
            |file| {
                drop(
                    file.tensors
                        .insert("negative.odd".into(), file.tensors["negative.pooled"].clone()),
                )
            },
            "negative.odd",
        ),
        (
            |file| {
                drop(
                    file.tensors
                        .insert("negative.pooled".into(), (Dtype::U8, vec![2, 52], vec![0; 104])),
                )
            },
            "is u8",
        ),
        (|file| file.tensors.get_mut("step_std").unwrap().2[2] ^= 8, "step_std"),
        (|file| file.json["request"]["sde"]["rule"] = json!(null), "no `sde.rule`"),
        (|file| drop(file.tensors.remove("step_std")), "no tensor step_std"),
        (|file| drop_a_row(file, "log_probs"), "tensor log_probs is f32 [5, 2]"),
        (|file| drop_a_row(file, "latents"), "tensor latents"),
        (|file| drop_a_row(file, "negative.pooled"), "there are 2 prompts"),
        (|file| file.tensors.get_mut("prompt_index").unwrap().2[0] = 7, "prompt_index"),
        (|file| file.tensors.get_mut("sigmas").unwrap().2[4] ^= 1, "sigmas"),
        (|file| file.tensors.get_mut("latents").unwrap().2[..4].fill(0xff), "NaN"),
        (
            |file| drop(file.tensors.insert("extra".into(), file.tensors["sigmas"].clone())),
            "tensor extra",
        ),
        (|file| file.json["request"]["prompts"] = json!(["a"]), "1 prompts where 2"),
        (|file| file.json["format"] = json!(2), "format 2"),
    ];
    let trajectory = groups(json!({}));
    for (damage, expected) in damages {
        let mut document = Document::of(&trajectory);
        damage(&mut document);
        assert_refused(
            Trajectory::from_bytes(&document.bytes()).and_then(|read| ENGINE.replay(&read)),
            expected,
        );
    }
    let bytes = Document::of(&trajectory).bytes();
    assert_refused(Trajectory::from_bytes(&bytes[..bytes.len() - 1]), "truncated");
    assert_refused(Trajectory::from_bytes(b"PK\x03\x04 a torch.save file"), "pickles");
}

#[test]
fn no_header_makes_reading_slicing_or_replay_panic() {
    let trajectory = groups(json!({"keep": [0]}));
    let fields: Vec<String> =
        header(&trajectory)["request"].as_object().unwrap().keys().cloned().collect();
    let values = vec![
        json!(null),
        json!(0),
        json!(1),
        json!(u64::MAX),
        json!(-1.5),
        json!(true),
        json!("all"),
        json!([]),
        json!([0]),
        json!([u64::MAX]),
        json!(["means"]),
        json!({}),
        json!({"steps": [u64::MAX]}),
        json!({"steps": [0, 1]}),
    ];
    let edits =
        prop::collection::vec((prop::sample::select(fields), prop::sample::select(values)), 1..3);
    let config = Config {
        cases: 600,
        rng_seed: RngSeed::Fixed(2),
        failure_persistence: None,
        ..Config::default()
    };
    let property = |edits: Vec<(String, Value)>| {
        let mut document = Document::of(&trajectory);
        edits.into_iter().for_each(|(field, value)| document.json["request"][field] = value);
        let used = Trajectory::from_bytes(&document.bytes())
            .and_then(|read| ENGINE.replay(&read.select(&[4, 1])?));
        prop_assert!(used.err().is_none_or(|error| error.kind() == rollflow::ErrorKind::Invalid));
        Ok(())
    };
    TestRunner::new(config).run(&edits, property).unwrap();
}
