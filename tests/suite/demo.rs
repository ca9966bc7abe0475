//! The demo model draws what it is asked for.

use rollflow::{Engine, EngineOptions};
use serde_json::json;

use crate::support::*;

const SIDE: usize = 64;
const COLOURS: [(&str, [f32; 3]); 8] = [
    ("red", [0.86, 0.14, 0.14]),
    ("green", [0.14, 0.68, 0.22]),
    ("blue", [0.14, 0.28, 0.88]),
    ("yellow", [0.95, 0.86, 0.14]),
    ("orange", [0.96, 0.53, 0.10]),
    ("purple", [0.56, 0.18, 0.74]),
    ("cyan", [0.14, 0.80, 0.86]),
    ("pink", [0.96, 0.50, 0.72]),
];

/// Whether a point of the square from −1 to 1 is inside a shape that fills that square.
type Outline = fn(f32, f32) -> bool;
const SHAPES: [(&str, Outline); 3] = [
    ("circle", |x, y| x.hypot(y) <= 1.0),
    ("square", |_, _| true),
    ("triangle", |x, y| 2.0 * x.abs() <= y + 1.0),
];

/// Names the coloured figure on a grey background, if it closely follows a known outline.
fn recognise(picture: &[f32]) -> Option<String> {
    let pixel = |x: usize, y: usize| &picture[(y * SIDE + x) * 3..][..3];
    let is_coloured =
        |x, y| (0..3).any(|c| (pixel(x, y)[c] - pixel(x, y)[(c + 1) % 3]).abs() > 0.25);
    let figure: Vec<(usize, usize)> = (0..SIDE * SIDE)
        .map(|at| (at % SIDE, at / SIDE))
        .filter(|&(x, y)| is_coloured(x, y))
        .collect();
    let (left, right) =
        (figure.iter().map(|at| at.0).min()?, figure.iter().map(|at| at.0).max()? + 1);
    let (top, bottom) = (figure.first()?.1, figure.last()?.1 + 1);
    let (width, height) = ((right - left) as f32, (bottom - top) as f32);

    let overlap = |outline: Outline| {
        let (mut both, mut either) = (0.0, 0.0);
        for (x, y) in (top..bottom).flat_map(|y| (left..right).map(move |x| (x, y))) {
            let inside = outline(
                (2 * (x - left) + 1) as f32 / width - 1.0,
                (2 * (y - top) + 1) as f32 / height - 1.0,
            );
            both += f32::from(inside && is_coloured(x, y));
            either += f32::from(inside || is_coloured(x, y));
        }
        both / either
    };
    let (shape, fit) = SHAPES
        .map(|(name, outline)| (name, overlap(outline)))
        .into_iter()
        .max_by(|a, b| a.1.total_cmp(&b.1))?;
    let mean =
        |c: usize| figure.iter().map(|&(x, y)| pixel(x, y)[c]).sum::<f32>() / figure.len() as f32;
    let distance = |rgb: [f32; 3]| (0..3).map(|c| (mean(c) - rgb[c]).powi(2)).sum::<f32>();
    let (colour, _) = COLOURS.into_iter().min_by(|a, b| distance(a.1).total_cmp(&distance(b.1)))?;
    let is_regular = width.min(height) >= 12.0 && width.min(height) >= 0.8 * width.max(height);
    (fit >= 0.85 && is_regular).then(|| format!("a {colour} {shape}"))
}

#[test]
fn nine_pictures_in_ten_have_the_asked_colour_and_shape() {
    const EACH: usize = 8;
    let prompts: Vec<String> = COLOURS
        .iter()
        .flat_map(|(colour, _)| SHAPES.map(|(shape, _)| format!("a {colour} {shape}")))
        .collect();
    let fields =
        json!({"prompts": prompts, "samples_per_prompt": EACH, "seed": 0, "pixel_dtype": "f32"});
    let trajectory =
        Engine::load(&EngineOptions::default()).unwrap().rollout(&request(&fields)).unwrap();
    let pixels = floats(&trajectory, "pixels");
    let pictures = pixels.chunks(SIDE * SIDE * 3).enumerate();
    let right = pictures
        .filter(|(row, picture)| recognise(picture).as_ref() == Some(&prompts[row / EACH]))
        .count();
    println!("{right} of {} pictures are right", trajectory.rows());
    assert!(right * 10 >= trajectory.rows() * 9, "{right} of {}", trajectory.rows());
}
