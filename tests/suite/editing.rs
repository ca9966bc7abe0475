//! Masks and reference images.

use image::{GrayImage, Luma, Rgba, RgbaImage};
use rollflow::{Array, ElementType, Request, Trajectory};
use serde_json::{Value, json};

use crate::support::*;
use crate::twin::{EDITORS, ENGINE, MODELS, Records, Twin};

const SHAPE: [usize; 4] = [2, 32, 64, 3];

/// Two prompts with different masks, two samples each.
fn masked(twin: &Twin, changes: Value) -> Request {
    let fields = json!({
        "prompts": ["a red circle", "two cats"], "samples_per_prompt": 2, "width": 64, "height": 32,
        "steps": 4, "sde": {},
    });
    let request = twin.request(merged(fields, changes));
    request.with_tensor("image", ramps(&SHAPE)).with_tensor("mask", ramps(&SHAPE[..3]))
}

fn inpainters() -> impl Iterator<Item = Twin> {
    let takes_mask = |model: &&str| !model.starts_with("wan") && *model != "flux.1-fill";
    MODELS.into_iter().filter(takes_mask).map(Twin::new)
}

#[test]
fn a_masked_rollout_replays_exactly_and_a_sample_is_the_same_alone() {
    for twin in inpainters() {
        let engine = twin.engine();
        for (latent_dtype, strength) in [("f32", 1.0), ("bf16", 0.8)] {
            let fields =
                json!({"latent_dtype": latent_dtype, "strength": strength, "outputs": ["means"]});
            let trajectory = engine.rollout(&masked(&twin, fields)).unwrap();
            assert!(!header(&trajectory)["warnings"].to_string().contains("no effect"));
            let replay = engine.replay_with_means(&trajectory).unwrap();
            assert_eq!(replay.drift().max, 0.0, "{}", twin.1);
            assert_eq!(replay.means(), trajectory.tensor("means"));
            let slice = trajectory.select(&[3]).unwrap();
            assert_same_tensors(&engine.rollout(&slice.request()).unwrap(), &slice);
        }
    }
}

#[test]
fn only_the_masked_part_is_sampled_and_scored() {
    let fields = json!({"outputs": ["means", "conditions"], "sde": {"constants": false}});
    let trajectory = ENGINE.rollout(&masked(&Twin::medium(), fields)).unwrap();
    let [latents, means, masks, images, log_probs] =
        ["latents", "means", "latent_mask", "conditions.image_latent", "log_probs"]
            .map(|name| floats(&trajectory, name));
    let (area, size) = (4 * 8, 16 * 4 * 8);
    for (sample, latents) in latents.chunks(5 * size).enumerate() {
        let is_sampled = |index: &usize| masks[sample / 2 * area + index % area] == 1.0;
        let (sampled, kept): (Vec<_>, Vec<_>) = (0..size).partition(is_sampled);
        assert!(!sampled.is_empty() && !kept.is_empty());
        let last = &latents[4 * size..];
        assert!(kept.iter().all(|&index| last[index] == images[sample / 2 * size + index]));
        for step in 0..4 {
            let (next, mean) =
                (&latents[(step + 1) * size..], &means[(4 * sample + step) * size..]);
            let squares = sampled.iter().map(|&index| f64::from(next[index] - mean[index]).powi(2));
            let expected = -squares.sum::<f64>() / sampled.len() as f64;
            assert!((f64::from(log_probs[4 * sample + step]) - expected).abs() < 1e-7);
        }
    }
}

#[test]
fn two_halves_of_a_masked_rollout_equal_the_whole() {
    let twin = Twin::medium();
    let roll = |fields, start: Option<&Trajectory>| {
        let request = masked(&twin, merged(json!({"keep": [], "sde": {"steps": [1]}}), fields));
        let Some(start) = start else { return ENGINE.rollout(&request).unwrap() };
        let latents = Vec::from_iter((0..4).flat_map(|sample| ending(start, sample)));
        let latents = Array::new(ElementType::F32, &[4, 16, 4, 8], latents).unwrap();
        ENGINE.rollout(&request.with_tensor("initial_latents", latents)).unwrap()
    };
    let first = roll(json!({"stop_step": 2}), None);
    let second = roll(json!({"start_step": 2}), Some(&first));
    assert_eq!(second.tensor("pixels"), roll(json!({}), None).tensor("pixels"));
}

fn ending(trajectory: &Trajectory, sample: usize) -> Vec<u8> {
    let latents = row(trajectory, "latents", sample);
    latents[latents.len() - 4 * 16 * 4 * 8..].to_vec()
}

#[test]
fn wrong_images_and_masks_are_refused_with_their_cause() {
    let image = || filled(&[1, 32, 32, 3], 0.5);
    let mask = |value| filled(&[1, 32, 32], value);
    let mut dot = vec![0.0; 32 * 32];
    dot[33] = 1.0;
    let dot = Array::from_f32(&[1, 32, 32], &dot).unwrap();
    let latent = || filled(&[1, 16, 4, 4], 0.5);
    let refusals = [
        ("qwen-image-edit", vec![], "needs an image to edit"),
        (
            "qwen-image-edit",
            vec![("image", image()), ("image_2", image())],
            "at most 1 image, not 2",
        ),
        ("qwen-image-edit", vec![("conditions.image_latent", latent())], "not only its latent"),
        ("flux.1-kontext", vec![("image", image()), ("image_2", image())], "at most 1 image"),
        ("flux.1-kontext", vec![("image", filled(&[1, 32, 32, 4], 0.5))], "needs [1, any, any, 3]"),
        (
            "flux.1-kontext",
            vec![("conditions.image_latent", filled(&[1, 16, 3, 4], 0.5))],
            "multiples of 2",
        ),
        ("flux.1-fill", vec![("image", image())], "needs a mask"),
        ("flux.1-fill", vec![("image", image()), ("mask", mask(0.4))], "is empty"),
        (
            "flux.1-fill",
            vec![("conditions.image_latent", filled(&[1, 80, 4, 4], 0.0)), ("mask", mask(1.0))],
            "made with another mask",
        ),
        ("flux.1-kontext", vec![("image", filled(&[1, 70_000, 1, 3], 0.5))], "a side of more than"),
        ("flux.1-kontext", vec![("image", filled(&[1, 3, 32, 32], 0.5))], "needs [1, any, any, 3]"),
        ("sd3-medium", vec![("mask", mask(1.0))], "a mask needs an image"),
        (
            "sd3-medium",
            vec![("image", image()), ("mask", filled(&[1, 16, 32], 1.0))],
            "its image's size",
        ),
        ("sd3-medium", vec![("image", image()), ("mask", mask(2.0))], "between 0 and 1"),
        ("sd3-medium", vec![("image", image()), ("mask", dot)], "at least 8x8 pixels"),
        ("wan2.2-ti2v-5b", vec![("image", image()), ("mask", mask(1.0))], "only to image models"),
    ];
    for (model, tensors, expected) in refusals {
        let request = small(json!({"height": 32, "frames": 1}));
        let request =
            tensors.into_iter().fold(request, |request, (name, x)| request.with_tensor(name, x));
        assert_refused(Twin::new(model).engine().rollout(&request), expected);
    }
    assert_refused(ENGINE.rollout(&small(json!({"reference_resolution": 64}))), "applies only to");

    let twin = Twin::new("qwen-image-2.1");
    let engine = twin.engine();
    let encoded = twin.roll(&engine, json!({"outputs": ["conditions"]}));
    let marks = filled(encoded.tensor("conditions.image_mask").unwrap().shape(), 0.0);
    let unmarked = encoded.request().with_tensor("conditions.image_mask", marks);
    assert_refused(engine.rollout(&unmarked), "marks runs of [] tokens, but the images need [1]");
}

#[test]
fn an_edit_takes_its_size_from_its_last_reference() {
    for twin in EDITORS.map(Twin::new) {
        let fields = json!({"width": null, "height": null, "steps": 1, "reference_resolution": 64});
        let request = small(fields).with_tensor("image", ramps(&[1, 16, 64, 3]));
        let trajectory = twin.engine().rollout(&request).unwrap();
        // Kontext's widest size is 1568x672.
        let expected = if twin.1 == "flux.1-kontext" { [32, 96] } else { [32, 128] };
        assert_eq!(trajectory.tensor("pixels").unwrap().shape()[2..4], expected, "{}", twin.1);
    }
}

#[test]
fn a_checkpoints_sample_sigmas_are_its_default_steps() {
    let twin = Twin::new("qwen-image-2.1");
    twin.edit_json("model_index.json", "sample_sigmas", json!([1, 0.5, 0.25]));
    let trajectory = twin.roll(&twin.engine(), json!({"steps": null, "shift": 3}));
    assert_eq!(floats(&trajectory, "sigmas"), [1.0, 0.75, 0.5, 0.0]);
}

#[test]
fn the_command_line_reads_either_kind_of_mask_and_refuses_one_that_could_be_both() {
    let shell = Shell::new();
    let is_hole = |x: u32, y: u32| (16..48).contains(&x) && y < 24;
    let with_hole = |rest: [u8; 4]| {
        RgbaImage::from_fn(64, 64, |x, y| Rgba(if is_hole(x, y) { [0; 4] } else { rest }))
    };
    RgbaImage::from_pixel(64, 64, Rgba([200, 30, 30, 255])).save(shell.path("image.png")).unwrap();
    with_hole([0, 0, 0, 255]).save(shell.path("transparent.png")).unwrap();
    with_hole([255; 4]).save(shell.path("both.png")).unwrap();
    let white = GrayImage::from_fn(64, 64, |x, y| Luma([255 * u8::from(is_hole(x, y))]));
    white.save(shell.path("white.png")).unwrap();
    let drawn = |name: &str, pixel: &dyn Fn(u32, u32) -> [u8; 4]| {
        RgbaImage::from_fn(64, 64, |x, y| Rgba(pixel(x, y))).save(shell.path(name)).unwrap()
    };
    drawn("stroke.png", &|x, y| if is_hole(x, y) { [255, 0, 0, 255] } else { [0; 4] });
    drawn("faint.png", &|x, y| if is_hole(x, y) { [0, 0, 0, 100] } else { [0; 4] });
    drawn("stray.png", &|x, y| match (x, y) {
        (40, 40) => [0; 4],
        _ if is_hole(x, y) => [255; 4],
        _ => [0, 0, 0, 255],
    });
    drawn("erased.png", &|x, y| [4 * x as u8, 4 * y as u8, 9, if is_hole(x, y) { 0 } else { 255 }]);
    GrayImage::new(32, 64).save(shell.path("narrow.png")).unwrap();

    let command = |mask| {
        format!(
            "generate a+blue+circle --model demo --seed 1 --steps 3 --image image.png --mask {mask}.png -o {mask}-out.png"
        )
    };
    let [one, other, erased] = ["white", "transparent", "erased"].map(|mask| {
        shell.run(&command(mask));
        image::open(shell.path(&format!("{mask}-out.png"))).unwrap().into_rgb8()
    });
    assert!(one == other && one == erased);
    let redness = |x, y| i32::from(one.get_pixel(x, y)[0]) - i32::from(one.get_pixel(x, y)[2]);
    assert!(redness(32, 56) > 100, "the image outside the mask must stay");
    let ambiguous = ["both", "stroke", "faint", "stray"].map(|mask| (mask, "either could be"));
    for (mask, expected) in
        ambiguous.into_iter().chain([("narrow", "32x64, but its image is 64x64")])
    {
        assert_fails(shell.command(&command(mask)).output().unwrap(), 2, expected);
    }
}

#[test]
fn a_file_with_transparency_gives_the_rgba_image_of_diffusers() {
    let (twin, shell) = (Twin::new("qwen-image-2.1"), Shell::new());
    let records = Records::of(twin.1).tensors;
    let source = records.array("edit_alpha.image").unwrap().bytes().to_vec();
    RgbaImage::from_raw(41, 50, source).unwrap().save(shell.path("in.png")).unwrap();
    let flags = "--size 64x32 --steps 5 --rng torch --seed 3 --reference-resolution 96";
    shell.run(&format!(
        "generate a+red+circle --model {} --image in.png {flags} -o out.png",
        twin.folder()
    ));
    let ours = image::open(shell.path("out.png")).unwrap().into_bytes();
    let theirs = records.array("edit_alpha.pixels").unwrap().to_f32();
    assert_eq!(ours.len(), theirs.len());
    assert!(
        ours.iter()
            .zip(theirs)
            .all(|(&ours, theirs)| (f32::from(ours) - 255.0 * theirs).abs() < 0.56)
    );
}
