//! A sample depends only on its own inputs; replay equals rollout; identical work is done once.

use std::collections::HashSet;

use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rollflow::{Array, Precision};
use serde_json::{Value, json};

use crate::support::*;
use crate::twin::{ENGINE, MODELS, Twin};

#[test]
fn replay_equals_rollout_bit_for_bit() {
    for twin in MODELS.map(Twin::new) {
        let engine = twin.engine();
        for rule in ["flow", "dance", "cps"] {
            for latent_dtype in ["f32", "bf16", "f16"] {
                let skipping = json!({"skip_layer_guidance": {"layers": [1], "stop": 1}});
                let plain = [json!({"cfg_scale": 1}), json!({"cfg_scale": 4.5})];
                for guidance in
                    plain.into_iter().chain(twin.1.starts_with("sd3").then_some(skipping))
                {
                    let fields = json!({
                        "prompts": ["a red circle", "two cats"], "samples_per_prompt": 2,
                        "sde": {"rule": rule}, "latent_dtype": latent_dtype, "outputs": ["means"],
                    });
                    let trajectory = twin.roll(&engine, merged(fields, guidance));
                    let replay = engine.replay_with_means(&trajectory).unwrap();
                    assert_eq!(Some(replay.log_probs()), trajectory.tensor("log_probs"));
                    assert_eq!(replay.means(), trajectory.tensor("means"));
                    assert_eq!(replay.drift().max, 0.0);
                }
            }
        }
    }
}

#[test]
fn replay_sees_other_weights() {
    let trajectory = roll(&ENGINE, json!({"sde": {"steps": [1]}, "keep": []}));
    let drift = Twin::new("sd3.5-large").engine().replay(&trajectory).unwrap().drift().clone();
    assert!(drift.max > 1e-3 && drift.per_step == [drift.mean], "{drift:?}");
}

fn any_group(side: usize) -> impl Strategy<Value = Value> {
    let prompts =
        prop::collection::vec(select(vec!["", "a red circle", "two blue cats on the moon!"]), 1..4);
    let sampler = prop_oneof![
        2 => select(vec!["dpm2", "unipc"]).prop_map(|solver| json!({"solver": solver})),
        4 => (select(vec!["flow", "dance", "cps"]), subsequence(vec![0, 1, 2, 3], 0..=4))
            .prop_map(|(rule, steps)| json!({"sde": {"rule": rule, "steps": steps}})),
    ];
    let settings = (
        select(vec![1.0, 3.5]),
        select(vec!["f32", "bf16", "f16"]),
        select(vec!["chacha", "torch"]),
    );
    let shape = (1..4usize, 1..4usize, 1..4usize);
    (prompts, sampler, settings, shape, any::<bool>(), 0..1u64 << 63).prop_map(
        move |(prompts, sampler, (cfg_scale, latent_dtype, rng), (samples, across, down), shared_noise, seed)| {
            let fields = json!({
                "prompts": prompts, "samples_per_prompt": samples, "width": side * across, "height": side * down,
                "steps": 4, "cfg_scale": cfg_scale, "latent_dtype": latent_dtype, "rng": rng,
                "shared_noise": shared_noise, "seed": seed, "max_sequence_length": 20,
            });
            merged(fields, sampler)
        },
    )
}

#[test]
fn a_sample_is_the_same_alone_in_any_batch_and_on_any_threads() {
    for model in MODELS {
        let twin = Twin::new(model);
        let [one, two] =
            [1, 2].map(|threads| twin.load(|options| options.threads = Some(threads)).unwrap());
        let config = Config {
            cases: 12,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        };
        let property = |fields: Value| {
            let together = twin.roll(&two, fields.clone());
            assert_same_tensors(&twin.roll(&one, fields), &together);
            for index in 0..together.rows() {
                // Alone, a row shares no evaluation with its siblings.
                let slice = together.select(&[index]).unwrap();
                assert_same_tensors(
                    &[&one, &two][index % 2].rollout(&slice.request()).unwrap(),
                    &slice,
                );
            }
            Ok(())
        };
        TestRunner::new(config).run(&any_group(twin.side()), property).unwrap();
    }
}

#[test]
fn a_request_that_takes_several_waves_and_batches_changes_no_bit() {
    // Long conditions make an evaluation cost so much memory that few share a batch.
    let (groups, tokens) = (5, 30_000);
    let last_rows_equal = (0..groups * tokens * 72)
        .map(|at| ((at % (tokens * 72)).min(500) + at / (tokens * 72)) as f32 % 7.0 / 7.0);
    let embeds =
        Array::from_f32(&[groups, tokens, 72], &last_rows_equal.collect::<Vec<_>>()).unwrap();
    let request =
        small(json!({"prompts": null, "samples_per_prompt": 2, "cfg_scale": 1, "sde": {}}));
    let request = request
        .with_tensor("conditions.embeds", embeds)
        .with_tensor("conditions.pooled", filled(&[groups, 52], 0.5));
    let together = ENGINE.rollout(&request).unwrap();
    for index in [0, 5, 9] {
        let slice = together.select(&[index]).unwrap();
        assert_same_tensors(&ENGINE.rollout(&slice.request()).unwrap(), &slice);
    }
}

#[test]
fn siblings_share_evaluations_until_their_noise_differs() {
    let (k, t) = (4, 6);
    for (f, cfg_scale, branches) in [(0, 1, 1), (2, 3, 2), (5, 1, 1)] {
        let fields = json!({
            "prompts": ["a", "cats"], "samples_per_prompt": k, "steps": t, "cfg_scale": cfg_scale,
            "sde": {"steps": [f]}, "outputs": [],
        });
        let shared = roll(&ENGINE, merged(fields.clone(), json!({"shared_noise": true})));
        assert_eq!(
            header(&shared)["denoiser_evaluations"],
            2 * branches * ((f + 1) + k * (t - f - 1))
        );
        assert_eq!(header(&roll(&ENGINE, fields))["denoiser_evaluations"], 2 * branches * k * t);
        let distinct: HashSet<_> = (0..2 * k).map(|index| row(&shared, "latents", index)).collect();
        assert_eq!(distinct.len(), 2 * k, "siblings must part at the stochastic step");
        let replayed: Value =
            serde_json::from_str(&ENGINE.replay(&shared).unwrap().json()).unwrap();
        assert_eq!(replayed["denoiser_evaluations"], 2 * branches);
    }
}

#[test]
fn returned_conditions_give_the_same_bits_with_only_the_denoiser() {
    for model in MODELS {
        let twin = Twin::new(model);
        let fields = json!({"prompts": ["a", "two cats"], "samples_per_prompt": 2, "sde": {}, "outputs": ["conditions"]});
        let from_text = twin.roll(&twin.engine(), fields.clone());
        let rows = if model.starts_with("sd3") { 77 + 8 } else { 8 };
        let shape = from_text.tensor("negative.embeds").unwrap().shape();
        let has_images_in_prompt = model.starts_with("qwen-image-");
        assert_eq!((shape[0], shape[1].cmp(&rows)), (2, has_images_in_prompt.cmp(&false)));

        let experts =
            ["transformer", "transformer_2"].into_iter().filter(|own| twin.path(own).exists());
        let denoiser = twin
            .load(|options| options.components = Some(experts.map(str::to_owned).collect()))
            .unwrap();
        let conditions = from_text.tensors().filter(|(name, _)| name.contains('.'));
        let other_words = twin.request(merged(fields, json!({"prompts": ["conditions", "win"]})));
        let request = conditions
            .fold(other_words, |request, (name, tensor)| request.with_tensor(name, tensor.clone()));
        assert_same_tensors(&denoiser.rollout(&request).unwrap(), &from_text);
        assert_eq!(denoiser.replay(&from_text).unwrap().drift().max, 0.0);
        if from_text.tensor("conditions.image_latent").is_none() {
            assert_refused(denoiser.rollout(&twin.request(json!({"outputs": []}))), "text_encoder");
        }
        assert_refused(denoiser.rollout(&twin.request(json!({}))), "vae");
    }
}

#[test]
fn widening_the_weights_changes_no_bit() {
    let widened = Twin::medium().load(|options| options.dtype = Some(Precision::F32)).unwrap();
    assert_same_tensors(&roll(&widened, json!({})), &roll(&ENGINE, json!({})));
}
