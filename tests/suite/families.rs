//! The lifecycle on every family, and what only some families have.

use rollflow::{Array, Engine, Trajectory};
use safetensors::Dtype;
use serde_json::json;

use crate::support::*;
use crate::twin::{MODELS, Twin, linears};

const A14B: &str = "wan2.2-t2v-a14b";
const SCHEDULER: &str = "scheduler/scheduler_config.json";

fn fields() -> serde_json::Value {
    json!({"prompts": ["a", "two blue cats on the moon"], "sde": {}})
}

#[test]
fn an_update_of_any_component_gives_a_fresh_engines_bits_and_survives_sleep() {
    for twin in MODELS.map(Twin::new).into_iter().skip(1) {
        let mut engine = twin.engine();
        let mut before = twin.roll(&engine, fields());
        engine.update_weights(&twin.all_weights().bytes()).unwrap();
        assert_same_tensors(&twin.roll(&engine, fields()), &before);

        let listed = read_json(twin.path("weights.json"));
        for file in listed.as_object().unwrap().keys().filter(|file| !file.contains("fp16")) {
            twin.edit_weights(file, |document| {
                let matrices =
                    document.tensors.values_mut().filter(|(_, shape, _)| shape.len() > 1);
                for (dtype, _, bytes) in matrices {
                    bytes.rotate_left(dtype.bitsize() / 8);
                }
            });
            let (mut update, component) = (twin.all_weights(), file.split('/').next().unwrap());
            update.tensors.retain(|name, _| name.starts_with(&format!("{component}.")));
            engine.update_weights(&update.bytes()).unwrap();
            let after = twin.roll(&engine, fields());
            assert_ne!(after.tensor("pixels"), before.tensor("pixels"), "{}: {file}", twin.1);
            assert_same_tensors(&after, &twin.roll(&twin.engine(), fields()));
            before = after;
        }
        engine.sleep().unwrap();
        assert_refused(engine.rollout(&twin.request(fields())), "asleep");
        engine.wake().unwrap();
        assert_same_tensors(&twin.roll(&engine, fields()), &before);
    }
}

#[test]
fn an_adapted_sample_replays_exactly_and_is_the_same_alone() {
    for twin in MODELS.map(Twin::new) {
        let (weights, base) = (twin.all_weights(), twin.roll(&twin.engine(), fields()));
        let mut layers = linears(&weights);
        layers.retain(|(name, _)| name.starts_with("transformer") && name.ends_with(".weight"));
        let mut engine = twin.load(|own| own.enable_lora = true).unwrap();
        engine.load_adapter(&twin.adapter("policy", &layers, 0.1)).unwrap();
        let adapted = twin.roll(&engine, fields());
        assert_ne!(adapted.tensor("latents"), base.tensor("latents"), "{}", twin.1);
        assert_eq!(engine.replay(&adapted).unwrap().drift().max, 0.0);
        let slice = adapted.select(&[1]).unwrap();
        assert_same_tensors(&engine.rollout(&slice.request()).unwrap(), &slice);
        engine.unload_adapter("policy").unwrap();
        assert_same_tensors(&twin.roll(&engine, fields()), &base);
    }
}

#[test]
fn an_update_lands_on_both_experts_or_on_neither() {
    let twin = Twin::new(A14B);
    let mut engine = twin.engine();
    let (before, mut update) = (twin.roll(&engine, fields()), twin.all_weights());
    update.tensors.retain(|name, _| name.ends_with("proj_out.bias"));
    update.tensors.values_mut().for_each(|(.., bytes)| bytes.fill(0));
    update.tensors.get_mut("transformer_2.proj_out.bias").unwrap().2.fill(0xff);
    assert_refused(engine.update_weights(&update.bytes()), "transformer_2.proj_out.bias");
    assert_same_tensors(&twin.roll(&engine, fields()), &before);
}

#[test]
fn each_expert_and_its_scale_act_only_on_their_side_of_the_boundary() {
    let twin = Twin::new(A14B);
    let steps = json!({"steps": 2, "sigmas": [0.875, 0.874, 0], "solver": "euler", "outputs": []});
    let positions = |engine: &Engine, changes| {
        let all = floats(&twin.roll(engine, merged(steps.clone(), changes)), "latents");
        all.chunks(all.len() / 3).map(<[f32]>::to_vec).collect::<Vec<_>>()
    };
    let (engine, weights) = (twin.engine(), twin.all_weights());
    let base = positions(&engine, json!({}));
    let first_changed = |other: Vec<Vec<f32>>| base.iter().zip(other).position(|(a, b)| *a != b);
    assert_eq!(first_changed(positions(&engine, json!({"cfg_scale_2": 3}))), Some(2));
    assert_eq!(first_changed(positions(&engine, json!({"boundary_ratio": 0.9}))), Some(1));

    let mut layers = linears(&weights);
    layers.retain(|(name, _)| *name == "transformer.proj_out.weight");
    let mut adapter = Document::open(twin.adapter("one", &layers, 1.0));
    let bare = adapter
        .tensors
        .into_iter()
        .map(|(key, x)| (key.replace("transformer.proj_out", "diffusion_model.head.head"), x));
    adapter.tensors = bare.collect();
    std::fs::write(twin.path("bare.safetensors"), adapter.bytes()).unwrap();
    for (expert, position) in [("", 1), ("@transformer_2", 2)] {
        let path = format!("{}/bare.safetensors{expert}", twin.folder());
        let adapted = twin.load(|own| own.lora = vec![path]).unwrap();
        assert_eq!(first_changed(positions(&adapted, json!({}))), Some(position));
    }
}

#[test]
fn qwen_images_masked_padding_changes_no_bit() {
    let twin = Twin::new("qwen-image");
    let engine = twin.engine();
    let roll = |length: usize| {
        twin.roll(&engine, json!({"max_sequence_length": length, "outputs": ["conditions"]}))
    };
    let (short, long) = (roll(12), roll(300));
    assert_eq!(short.tensor("latents"), long.tensor("latents"));

    let mask = floats(&long, "conditions.mask");
    assert_eq!(mask.iter().sum::<f32>(), 8.0);
    let mut embeds = floats(&long, "conditions.embeds");
    embeds[8 * 24..].fill(7.0);
    let request = twin
        .request(json!({"outputs": []}))
        .with_tensor("conditions.embeds", Array::from_f32(&[1, 300, 24], &embeds).unwrap())
        .with_tensor("conditions.mask", Array::from_f32(&[1, 300], &mask).unwrap());
    assert_eq!(engine.rollout(&request).unwrap().tensor("latents"), long.tensor("latents"));
}

#[test]
fn a_rollout_from_a_picture_starts_late_and_replays_exactly() {
    for twin in ["sd3.5-medium", "flux.1-dev", "klein-base-9b", "qwen-image"].map(Twin::new) {
        let request =
            twin.request(json!({"steps": 5, "strength": 0.6, "sde": {}, "samples_per_prompt": 2}));
        let engine = twin.engine();
        let trajectory =
            engine.rollout(&request.with_tensor("image", filled(&[1, 16, 32, 3], 0.25))).unwrap();
        assert_eq!(floats(&trajectory, "positions"), [2.0, 3.0, 4.0, 5.0]);
        assert_eq!(engine.replay(&trajectory).unwrap().drift().max, 0.0);
        let slice = trajectory.select(&[1]).unwrap();
        assert_same_tensors(&engine.rollout(&slice.request()).unwrap(), &slice);
    }
}

#[test]
fn what_a_family_cannot_make_is_refused_with_the_nearest_that_it_can() {
    let refusals = [
        ("wan2.1-1.3b", json!({"frames": 8}), "the nearest are 5 and 9"),
        ("wan2.1-1.3b", json!({"frames": 0}), "the nearest is 1"),
        ("wan2.2-ti2v-5b", json!({"width": 80, "height": 32}), "the nearest size is 96x32"),
        ("wan2.2-i2v-a14b", json!({}), "needs an image"),
        (A14B, json!({"boundary_ratio": 2}), "from 0 to 1"),
        ("flux.1-schnell", json!({"embedded_guidance": 3}), "FLUX.1-dev"),
        ("klein-4b", json!({"width": 40}), "the nearest size is 48x16"),
        ("qwen-image", json!({"skip_layer_guidance": {}}), "only to SD3"),
    ];
    for (model, fields, expected) in refusals {
        assert_refused(Twin::new(model).engine().rollout(&small(fields)), expected);
    }
    let twin = Twin::new("klein-4b");
    twin.edit_json("model_index.json", "_class_name", json!("KandinskyPipeline"));
    assert_refused(
        twin.load(|_| {}),
        "KandinskyPipeline is not supported; rollflow runs StableDiffusion3Pipeline, FluxPipeline",
    );
}

#[test]
fn tensors_that_published_files_carry_unused_are_passed_over() {
    let twin = Twin::new("wan2.1-1.3b");
    let before = twin.roll(&twin.engine(), json!({}));
    twin.edit_weights("transformer/diffusion_pytorch_model.safetensors", |document| {
        let name = "blocks.0.attn2.norm_added_q.weight".to_owned();
        document.tensors.insert(name, (Dtype::F32, vec![48], vec![0; 4 * 48]));
    });
    assert_same_tensors(&twin.roll(&twin.engine(), json!({})), &before);
}

#[test]
fn a_given_shift_is_the_whole_schedule() {
    let twin = Twin::new("qwen-image");
    let lightning = twin.roll(&twin.engine(), json!({"steps": 4, "shift": 3}));
    assert_eq!(floats(&lightning, "sigmas"), [1.0, 0.9, 0.75, 0.5, 0.0]);

    let twin = Twin::medium();
    let plain = twin.roll(&twin.engine(), json!({"shift": 5}));
    for key in ["use_dynamic_shifting", "use_karras_sigmas"] {
        twin.edit_json(SCHEDULER, key, json!(true));
        assert_same_tensors(&twin.roll(&twin.engine(), json!({"shift": 5})), &plain);
    }
}

#[test]
fn an_echo_and_a_pngs_settings_give_the_same_bits_whatever_the_scheduler() {
    let changes = [
        ("qwen-image", "shift_terminal", json!(0.02)),
        ("flux.1-dev", "use_dynamic_shifting", json!(true)),
        ("sd3-medium", "use_dynamic_shifting", json!(true)),
        ("sd3-medium", "use_karras_sigmas", json!(true)),
    ];
    for (model, key, value) in changes {
        let (twin, shell) = (Twin::new(model), Shell::new());
        twin.edit_json(SCHEDULER, key, value);
        let engine = twin.engine();
        let first = twin.roll(&engine, json!({}));
        assert_same_tensors(&engine.rollout(&first.request()).unwrap(), &first);

        let flags = "--size 32x16 --steps 3 --max-sequence-length 8";
        shell.run(&format!("generate a --model {} {flags} -o a.png", twin.folder()));
        let settings: serde_json::Value =
            serde_json::from_str(&shell.run("inspect a.png --json")).unwrap();
        let again = engine.rollout(&request(&settings["request"])).unwrap();
        let pixels = image::open(shell.path("a.png")).unwrap().into_bytes();
        assert_eq!(again.tensor("pixels").unwrap().bytes(), pixels, "{model}: {key}");
    }
}

#[test]
fn a_stored_trajectory_with_a_shift_and_stretched_sigmas_replays_and_runs_again() {
    let stored =
        Trajectory::load(in_repository("tests/formats/earlier/qwen-image.safetensors")).unwrap();
    assert!(header(&stored)["request"]["shift"].is_f64());
    let engine = Twin::new("qwen-image").engine();
    assert!(engine.replay(&stored).unwrap().drift().max <= 2e-6);
    let again = engine.rollout(&stored.request()).unwrap();
    assert_eq!(again.tensor("sigmas"), stored.tensor("sigmas"));
    let [ours, theirs] = [&again, &stored].map(|one| one.tensor("latents").unwrap());
    assert_close(ours, theirs, 2e-4, "latents");
}
