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
    let trajectory = opened_whole("trajectory-1");
    assert!(ENGINE.replay(&trajectory).unwrap().drift().max <= 2e-6);
}

#[test]
fn a_slice_keeps_its_prompts_windows() {
    let whole = opened_whole("windows-1");
    let parts = [whole.select(&[3]).unwrap(), whole.select(&[0]).unwrap()];
    let joined = Trajectory::concat(&parts).unwrap();
    assert_eq!(floats(&joined, "sde_steps"), [2.0, 3.0, 1.0, 2.0]);
    assert!(row(&joined, "step_std", 0) == row(&whole, "step_std", 1));
    assert!(row(&joined, "velocities", 0) == row(&whole, "velocities", 3));
}

fn opened_whole(name: &str) -> Trajectory {
    let path = in_repository(&format!("tests/formats/{name}.safetensors"));
    let stored = Document::open(&path);
    let trajectory = Trajectory::load(&path).unwrap();
    let reread = Document::of(&trajectory);
    assert_eq!(reread.json, stored.json);
    assert!(reread.tensors == stored.tensors);
    trajectory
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

/// The damage that shows without a model is in `trajectory_cases.json`.
#[test]
fn a_file_that_does_not_fit_the_model_is_refused() {
    let trajectory = groups(json!({}));
    let replay = |damage: fn(&mut Document)| {
        let mut document = Document::of(&trajectory);
        damage(&mut document);
        Trajectory::from_bytes(&document.bytes()).and_then(|read| ENGINE.replay(&read))
    };
    let add_unknown_embedding = |file: &mut Document| {
        let pooled = file.tensors["negative.pooled"].clone();
        file.tensors.insert("negative.odd".into(), pooled);
    };
    assert_refused(replay(add_unknown_embedding), "negative.odd");
    let make_bytes = |file: &mut Document| {
        file.tensors.insert("negative.pooled".into(), (Dtype::U8, vec![2, 52], vec![0; 104]));
    };
    assert_refused(replay(make_bytes), "is u8");
    assert_refused(replay(|file| file.tensors.get_mut("step_std").unwrap().2[2] ^= 8), "step_std");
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
