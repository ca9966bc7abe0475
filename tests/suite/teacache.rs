//! TeaCache skips steps, and leaks into nothing else.

use image::{Rgb, RgbImage};
use rollflow::{Engine, EngineOptions, Trajectory};
use serde_json::{Value, json};

use crate::support::*;
use crate::twin::{EDITORS, ENGINE, MODELS, Twin};

/// Gives a twin a calibration by which every step adds 0.1, so that what is skipped is known.
fn calibrated(model: &'static str, more_flags: &str) -> Twin {
    let (twin, shell) = (Twin::new(model), Shell::new());
    let mut flags = format!(
        "--model {} --size 32x32 --frames 1 --steps 8 --max-sequence-length 8",
        twin.folder()
    );
    RgbImage::from_pixel(32, 32, Rgb([200; 3])).save(shell.path("a.png")).unwrap();
    flags += match model {
        "flux.1-fill" => " --image a.png --mask a.png",
        _ if EDITORS.contains(&model) => " --image a.png --reference-resolution 32",
        _ if model.contains("i2v") => " --image a.png",
        _ => "",
    };
    std::fs::write(twin.path("teacache.json"), "one that is stale must not stop a new one")
        .unwrap();
    shell.run(&format!("calibrate --prompt a -n 1 --thresholds 0.1 -o c.json {flags}{more_flags}"));
    let mut calibration = read_json(shell.path("c.json"));
    let constant = json!({"coefficients": [0, 0, 0, 0, 0.1], "range": null});
    calibration["curves"].as_array_mut().unwrap().fill(constant);
    std::fs::write(twin.path("teacache.json"), calibration.to_string()).unwrap();
    twin
}

fn evaluations(trajectory: &Trajectory) -> f64 {
    header(trajectory)["denoiser_evaluations"].as_f64().unwrap()
}

#[test]
fn no_bit_depends_on_the_batch_or_on_earlier_requests() {
    for twin in MODELS.map(|model| calibrated(model, "")) {
        let engine = twin.engine();
        let base = json!({"prompts": ["a", "two blue cats"], "samples_per_prompt": 2, "steps": 7, "shared_noise": true, "sde": {"steps": [2]}});
        let roll = |changes: Value| twin.roll(&engine, merged(base.clone(), changes));
        let (plain, at_zero) = (roll(json!({})), roll(json!({"teacache": 0})));
        assert!(plain.tensors().all(|(name, x)| at_zero.tensor(name) == Some(x)), "{}", twin.1);

        let first = roll(json!({"teacache": 0.25}));
        assert!(evaluations(&first) < evaluations(&plain), "{}", twin.1);
        let warns = |own| header(own)["warnings"].to_string().contains("skipped no step");
        let too_low = roll(json!({"teacache": 0.01}));
        assert_eq!([&at_zero, &too_low, &first].map(warns), [false, true, false], "{}", twin.1);
        assert_ne!(first.tensor("pixels"), plain.tensor("pixels"));
        roll(json!({"teacache": 0.5, "seed": 9}));
        assert_same_tensors(&roll(json!({"teacache": 0.25})), &first);
        assert_eq!(engine.replay(&first).unwrap().drift().max, 0.0);
        for slice in [0, 3].map(|row| first.select(&[row]).unwrap()) {
            assert_same_tensors(&engine.rollout(&slice.request()).unwrap(), &slice);
        }
    }
}

#[test]
fn the_ends_stochastic_steps_and_an_experts_first_are_always_computed() {
    let twin = calibrated("wan2.2-t2v-a14b", "");
    let sigmas = [1.0, 0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.0];
    let fields = json!({"steps": 8, "sigmas": sigmas, "teacache": 100, "sde": {"steps": [5]}});
    let trajectory = twin.roll(&twin.engine(), fields);
    assert_eq!(floats(&trajectory, "skipped"), [0.0, 1.0, 1.0, 0.0, 1.0, 0.0, 1.0, 0.0].repeat(2));
    assert_eq!(evaluations(&trajectory), 8.0);
}

#[test]
fn the_warm_up_is_a_share_of_the_steps_that_run() {
    let twin = calibrated("sd3.5-medium", " --teacache-warmup 0.3");
    let engine = twin.engine();
    let first_skipped = |changes: Value| {
        let fields = merged(json!({"steps": 10, "teacache": 100, "outputs": []}), changes);
        floats(&twin.roll(&engine, fields), "skipped")
            .iter()
            .position(|&is_skipped| is_skipped == 1.0)
    };
    assert_eq!(first_skipped(json!({})), Some(3));
    assert_eq!(first_skipped(json!({"teacache_warmup": 0})), Some(1));
    assert_eq!(first_skipped(json!({"teacache_warmup": 1})), None);
    for (field, value, expected) in [
        ("teacache_warmup", json!(5), "share of the steps from 0 to 1"),
        ("teacache_order", json!(4), "from 0 to 3"),
        ("use_ret_steps", json!(true), "only to WAN"),
    ] {
        assert_refused(engine.rollout(&small(json!({"teacache": 1, field: value}))), expected);
        assert_refused(engine.rollout(&small(json!({field: value}))), "`teacache` threshold");
    }
}

#[test]
fn wans_ret_mode_has_its_own_curve_and_computes_five_steps_first() {
    let twin = calibrated("wan2.1-1.3b", " --use-ret-steps");
    let engine = twin.engine();
    let fields = json!({"steps": 8, "teacache": 100, "outputs": []});
    let skipped = floats(&twin.roll(&engine, fields.clone()), "skipped");
    assert_eq!(skipped, [0.0, 0.0, 0.0, 0.0, 0.0, 1.0, 1.0, 0.0].repeat(2));
    let plain = twin.request(merged(fields, json!({"use_ret_steps": false})));
    assert_refused(engine.rollout(&plain), "this setting of use_ret_steps");
}

#[test]
fn a_model_never_borrows_coefficients() {
    assert_refused(ENGINE.rollout(&small(json!({"teacache": 0.1}))), "`rollflow calibrate`");
    let demos = in_repository("assets/demo/teacache.json");
    assert_refused(
        Twin::medium().load(|own| own.teacache_calibration = Some(demos)),
        "it was fitted on demo",
    );
}

#[test]
fn a_calibration_in_each_format_opens_whole() {
    for (format, warmup, order) in [(1, 0.0, 0), (2, 0.1, 1)] {
        let mut options = EngineOptions::default();
        let path = in_repository(&format!("tests/formats/calibration-{format}.json"));
        options.teacache_calibration = Some(path.clone());
        let fields = json!({"teacache": 0.1, "max_sequence_length": null});
        let header = header(&roll(&Engine::load(&options).unwrap(), fields));
        assert_eq!(header["teacache_calibration"], read_json(path));
        assert_eq!(header["request"]["teacache_warmup"], warmup);
        assert_eq!(header["request"]["teacache_order"], order);
    }
}

#[test]
fn the_demo_needs_half_the_evaluations_at_40_decibels() {
    let engine = Engine::load(&EngineOptions::default()).unwrap();
    // It was calibrated on none of these.
    let prompts = ["cyan", "pink", "blue", "yellow"].map(|colour| format!("a {colour} triangle"));
    let fields = json!({"prompts": prompts, "samples_per_prompt": 6, "steps": 50, "seed": 1, "pixel_dtype": "f32", "keep": []});
    let [whole, cached] = [0.0, 0.17].map(|threshold| {
        engine.rollout(&request(&merged(fields.clone(), json!({"teacache": threshold})))).unwrap()
    });
    let [want, got] = [&whole, &cached].map(|trajectory| floats(trajectory, "pixels"));
    let errors: Vec<f32> = want.iter().zip(got).map(|(want, got)| (want - got).powi(2)).collect();
    let psnr = |image: &[f32]| -10.0 * (image.iter().sum::<f32>() / image.len() as f32).log10();
    let psnrs: Vec<f32> = errors.chunks(64 * 64 * 3).map(psnr).collect();
    let mean = psnrs.iter().sum::<f32>() / psnrs.len() as f32;
    let changed = psnrs.iter().filter(|&&psnr| psnr < 30.0).count();
    let speed_up = evaluations(&whole) / evaluations(&cached);
    assert!(speed_up >= 2.0 && mean >= 40.0 && changed <= 1, "{speed_up}×: {psnrs:?}");
}
