//! Every field of a request does what it says, is echoed, or is refused by name.

use rollflow::{ElementType, ErrorKind, Request};
use serde_json::{Value, json};

use crate::support::*;
use crate::twin::{ENGINE, Twin};

const LATENT: [usize; 3] = [16, 2, 4];

fn latents(leading: &[usize], value: f32) -> rollflow::Array {
    filled(&[leading, &LATENT].concat(), value)
}

#[test]
fn each_setting_changes_the_result_and_is_echoed() {
    let baseline = roll(&ENGINE, json!({}));
    let changes = json!({
        "prompts": ["two cats"], "negative_prompts": ["blurry"], "steps": 4, "shift": 2.0, "cfg_scale": 0.0,
        "max_sequence_length": 9, "sigmas": [0.9, 0.83333, 0.25, 0.0], "timesteps": [999.0, 750.0, 8.0],
        "latent_dtype": "bf16", "seed": 0, "seeds": [5], "initial_seeds": [5], "rng": "torch",
        "sde": {"rule": "dance", "noise_level": 0.3, "steps": [1], "constants": false},
        "skip_layer_guidance": {"layers": [0], "scale": 1.5, "start": 0.0, "stop": 1.0},
    });
    for (name, value) in changes.as_object().unwrap() {
        let changed = roll(&ENGINE, json!({name: value}));
        assert_ne!(changed.tensor("pixels"), baseline.tensor("pixels"), "{name}");
        assert_eq!(header(&changed)["request"][name], *value);
        assert_same_tensors(&ENGINE.rollout(&changed.request()).unwrap(), &changed);
    }
}

#[test]
fn whole_floats_and_features_that_are_off_are_accepted() {
    let spelled = json!({"width": 32.0, "seed": 1.0, "teacache": null});
    assert_eq!(small(spelled), small(json!({})));
    assert_refused(Request::from_json(r#"{"width": 32.5}"#), "width");
    assert_refused(Request::from_json(r#"{"seed": 1e18}"#), "seed");
}

#[test]
fn given_sigmas_are_used_verbatim_and_timesteps_are_not_rounded() {
    let trajectory = roll(&ENGINE, json!({"steps": null, "sigmas": [1, 0.83333, 0]}));
    assert_eq!(floats(&trajectory, "sigmas"), [1.0, 0.83333, 0.0]);
    assert_eq!(floats(&trajectory, "timesteps"), [1000.0, 0.83333f32 * 1000.0]);
}

#[test]
fn a_drawn_seed_is_returned_and_reproduces_the_result() {
    let first = roll(&ENGINE, json!({"seed": null}));
    let seed = header(&first)["request"]["seed"].as_u64().unwrap();
    assert!(seed < 1 << 53);
    assert_same_tensors(&roll(&ENGINE, json!({"seed": seed})), &first);
    assert_ne!(header(&roll(&ENGINE, json!({"seed": null})))["request"]["seed"], seed);
}

#[test]
fn tensors_override_seeds_for_one_draw_which_override_row_seeds() {
    let fields = json!({"samples_per_prompt": 2, "sde": {"steps": [1]}, "outputs": ["means"], "initial_seeds": [3, 4], "step_seeds": [[5], [6]]});
    let with_seed = |seed: u64| small(merged(fields.clone(), json!({"seed": seed})));
    assert_same_tensors(
        &ENGINE.rollout(&with_seed(1)).unwrap(),
        &ENGINE.rollout(&with_seed(2)).unwrap(),
    );

    let request = with_seed(1)
        .with_tensor("initial_latents", latents(&[1], 0.5))
        .with_tensor("step_noise", latents(&[2, 1], 0.0));
    let trajectory = ENGINE.rollout(&request).unwrap();
    let (positions, size) = (floats(&trajectory, "latents"), LATENT.iter().product());
    assert_eq!(positions[..size], vec![0.5; size]);
    assert_eq!(positions[2 * size..3 * size], floats(&trajectory, "means")[..size]);
    assert_eq!(row(&trajectory, "latents", 0), row(&trajectory, "latents", 1));
    assert_eq!(header(&trajectory)["given"], json!(["initial_latents", "step_noise"]));
}

#[test]
fn a_steps_noise_does_not_depend_on_which_other_steps_are_stochastic() {
    let noise_of_step_2 = |steps: Value| {
        let trajectory =
            roll(&ENGINE, json!({"steps": 4, "sde": {"steps": steps}, "outputs": ["means"]}));
        let (size, std) =
            (LATENT.iter().product::<usize>(), *floats(&trajectory, "step_std").last().unwrap());
        let (latents, means) = (floats(&trajectory, "latents"), floats(&trajectory, "means"));
        let noise = latents[3 * size..]
            .iter()
            .zip(&means[means.len() - size..])
            .map(|(next, mean)| (next - mean) / std);
        rollflow::Array::from_f32(&[size], &noise.collect::<Vec<_>>()).unwrap()
    };
    assert_close(&noise_of_step_2(json!([2])), &noise_of_step_2(json!([0, 1, 2])), 1e-5, "noise");
}

#[test]
fn kept_positions_include_both_ends_of_each_stochastic_step_and_the_last() {
    let fields = json!({"steps": 7, "sde": {"steps": [3]}, "latent_dtype": "f16", "keep": [1]});
    let trajectory = roll(&ENGINE, fields);
    assert_eq!(floats(&trajectory, "positions"), [1.0, 3.0, 4.0, 7.0]);
    let stored = trajectory.tensor("latents").unwrap();
    assert_eq!((stored.element_type(), stored.shape()), (ElementType::F16, &[1, 4, 16, 2, 4][..]));
    assert_eq!(ENGINE.replay(&trajectory).unwrap().drift().max, 0.0);

    let plain = roll(&ENGINE, json!({}));
    assert!(["log_probs", "sde_steps", "step_std"].iter().all(|name| plain.tensor(name).is_none()));
    assert_refused(ENGINE.replay(&plain), "no stochastic steps");
    let empty_window = roll(&ENGINE, json!({"sde": {"steps": []}}));
    assert_eq!(empty_window.tensor("log_probs").unwrap().shape(), [1, 0]);
    assert_eq!(empty_window.tensor("latents"), plain.tensor("latents"));
}

#[test]
fn flow_takes_a_sigma_just_below_one_for_one() {
    let std = |first: f32| {
        floats(&roll(&ENGINE, json!({"sigmas": [first, 0.8, 0.5, 0], "sde": {}})), "step_std")[0]
    };
    let twice_at_one = roll(&ENGINE, json!({"sigmas": [1, 0.999_995, 0.5, 0], "sde": {}}));
    assert!(floats(&twice_at_one, "step_std").iter().all(|&std| std < 1.0));
    assert!((std(0.999_999) - std(1.0)).abs() < 1e-5);
}

#[test]
fn what_had_no_effect_is_reported() {
    let warnings = |fields: Value| header(&roll(&ENGINE, fields))["warnings"].to_string();
    assert_eq!(warnings(json!({})), "[]");
    let long = warnings(json!({"prompts": ["a", "cats ".repeat(80)]}));
    assert!(
        long.contains("prompt 1 was truncated: 5 tokens past the 77 that text_encoder reads"),
        "{long}"
    );
    assert!(long.contains("73 tokens past the 8 that text_encoder_3 reads"), "{long}");
    assert!(
        warnings(json!({"negative_prompts": ["blurry"], "cfg_scale": 1})).contains("no effect")
    );
    assert!(warnings(json!({"seeds": [3]})).contains("seed has no effect"));
    assert!(warnings(json!({"timesteps": [1, 0.75, 0.01]})).contains("timesteps"));
    assert!(warnings(json!({"samples_per_prompt": 2, "shared_noise": true})).contains("identical"));
    assert!(warnings(json!({"skip_layer_guidance": {"layers": [1]}})).contains("no effect"));
}

#[test]
fn wrong_fields_are_refused_by_name() {
    let unreadable = [
        (json!({"guidance_scale": 4}), "use `cfg_scale`"),
        (json!({"promts": ["a"]}), "unknown field `promts`"),
        (json!({"sde": {"eta": 1}}), "unknown field `eta`"),
        (json!({"steps": -1}), "steps"),
        (json!({"solver": "heun"}), "solver"),
        (json!({"keep": "some"}), "keep"),
        (json!([]), "JSON object"),
    ];
    for (fields, expected) in unreadable {
        assert_refused(Request::from_json(&fields.to_string()), expected);
    }
    assert_refused(Request::from_bytes(b"\x80\x04K\x01."), "pickles");

    let impossible = [
        (json!({"lora": [{"name": "a"}]}), "no lora adapter `a`"),
        (json!({"steps": 0}), "steps must be from 1"),
        (json!({"strength": 0.5}), "strength"),
        (json!({"embedded_guidance": 3}), "applies only to FLUX.1-dev"),
        (json!({"cfg_scale_2": 3}), "applies only to a model with two experts"),
        (json!({"width": 50, "height": 0}), "the nearest size is 48x16"),
        (json!({"width": u64::MAX}), "the nearest size is 192x16"),
        (json!({"frames": 5}), "frames must be 1"),
        (json!({"prompts": []}), "at least one prompt"),
        (json!({"samples_per_prompt": 0}), "samples_per_prompt"),
        (json!({"samples_per_prompt": u64::MAX}), "limit"),
        (json!({"negative_prompts": ["a", "b"]}), "negative_prompts has 2 entries for 1"),
        (json!({"sigmas": [1, 0.5, 0.5, 0]}), "sigmas must fall"),
        (json!({"sigmas": [1, 0.6, 0.5, 0.1]}), "end in 0"),
        (json!({"sigmas": [2, 0.6, 0.5, 0]}), "start at 1 or below"),
        (json!({"sigmas": [1, 0]}), "3 steps need 4 sigmas"),
        (json!({"sigmas": [1, 0.6, 0.5, 0], "shift": 3}), "shift"),
        (json!({"shift": 0}), "shift"),
        (json!({"timesteps": [1, 2]}), "timesteps"),
        (json!({"cfg_scale": 1e300}), "cfg_scale"),
        (json!({"max_sequence_length": 513}), "max_sequence_length"),
        (json!({"sde": {"steps": [3]}}), "sde.steps has 3"),
        (json!({"sde": {"steps": [1, 1]}}), "without repeats"),
        (json!({"sde": {"noise_level": 0}}), "step 0 has no finite log-probability"),
        (
            json!({"sde": {"rule": "cps", "constants": true}}),
            "step 2 has no finite log-probability",
        ),
        (json!({"sde": {}, "solver": "dpm2"}), "euler"),
        (json!({"outputs": ["means"]}), "need `sde`"),
        (json!({"keep": [4]}), "keep has 4"),
        (json!({"seed": 1u64 << 63}), "below 2^63"),
        (json!({"seeds": [1, 2]}), "seeds has 2 entries for 1"),
        (json!({"sde": {}, "step_seeds": [[1]]}), "step_seeds"),
        (
            json!({"samples_per_prompt": 2, "shared_noise": true, "initial_seeds": [1, 2]}),
            "differ within a group",
        ),
        (json!({"skip_layer_guidance": {}}), "this model's are 0 to 3"),
        (json!({"skip_layer_guidance": {"layers": [1]}, "cfg_scale": 1}), "above 1"),
    ];
    for (fields, expected) in impossible {
        assert_refused(ENGINE.rollout(&small(fields)), expected);
    }
}

#[test]
fn wrong_tensors_are_refused_by_name() {
    let tensors = [
        ("initial_latents", latents(&[1], f32::NAN), "initial_latents holds NaN"),
        ("initial_latents", latents(&[3], 0.0), "initial_latents has shape [3, 16, 2, 4]"),
        ("step_noise", latents(&[1, 3], f32::INFINITY), "step_noise holds NaN or infinity"),
        ("step_noise", latents(&[1, 2], 0.0), "needs [1, 3, 16, 2, 4]"),
        ("conditions.embeds", filled(&[1, 5, 72], 0.0), "conditions.pooled is missing"),
        ("negative.embeds", filled(&[2, 5, 72], 0.0), "needs [1, tokens, 72]"),
        ("negative.embeds", filled(&[1, 0, 72], 0.0), "needs [1, tokens, 72]"),
        ("conditions.mask", filled(&[1, 5], 1.0), "unknown tensor conditions.mask"),
        ("image", filled(&[1, 16, 32, 3], 1.5), "lie between 0 and 1"),
        ("image", filled(&[1, 32, 32, 3], 0.0), "[1, 16, 32, 3]"),
        ("image_2", filled(&[1, 16, 32, 3], 0.0), "image"),
    ];
    for (name, tensor, expected) in tensors {
        assert_refused(
            ENGINE.rollout(&small(json!({"sde": {}})).with_tensor(name, tensor)),
            expected,
        );
    }
}

#[test]
fn an_overflow_is_an_error_and_never_a_black_picture() {
    assert_refused(ENGINE.rollout(&small(json!({"cfg_scale": 1e30}))), "NaN or infinity");
    assert_refused(ENGINE.rollout(&small(json!({"cfg_scale": 1e9, "latent_dtype": "f16"}))), "f16");
    let twin = Twin::medium();
    twin.edit_json("vae/config.json", "scaling_factor", json!(1e-38));
    assert_refused(twin.engine().rollout(&small(json!({}))), "decoding sample 0 gave NaN");
}

#[test]
fn a_request_too_large_for_memory_is_refused_before_it_starts() {
    let fields = json!({"samples_per_prompt": 100_000, "steps": 5000, "width": 192, "height": 192});
    let error = ENGINE.rollout(&small(fields)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TooLarge, "{error}");
}
