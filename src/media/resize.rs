//! Resizing 8-bit images to the very values that Pillow and torchvision give. A reference image that
//! is a level off in many pixels changes an edit by far more than rounding does.

use std::f64::consts::PI;

use image::{DynamicImage, ImageBuffer};

#[derive(Clone, Copy, PartialEq)]
pub enum Filter {
    /// Pillow's, which diffusers uses.
    Lanczos,
    /// torchvision's, which transformers' image processors use.
    Bicubic,
}

impl Filter {
    fn radius(self) -> f64 {
        if self == Self::Lanczos { 3.0 } else { 2.0 }
    }

    fn weight(self, distance: f64) -> f64 {
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { libm::sin(PI * x) / (PI * x) };
        let x = distance.abs();
        match self {
            _ if x >= self.radius() => 0.0,
            Self::Lanczos => sinc(x) * sinc(x / 3.0),
            Self::Bicubic if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            Self::Bicubic => -0.5 * (((x - 5.0) * x + 8.0) * x - 4.0),
        }
    }
}

/// Each output's first input and its weights, in fixed point with this many bits of fraction.
struct Taps {
    outputs: Vec<(usize, Vec<i32>)>,
    bits: u32,
}

impl Taps {
    fn new(filter: Filter, from: usize, to: usize) -> Self {
        const PILLOW_BITS: u32 = 22;
        let scale = from as f64 / to as f64;
        // The filter widens when it shrinks an image.
        let width = scale.max(1.0);
        let exact = |output: usize| {
            let centre = (output as f64 + 0.5) * scale;
            let [start, end] =
                [-1.0, 1.0].map(|side| (centre + side * filter.radius() * width + 0.5) as usize);
            let weight = |input| filter.weight((input as f64 - centre + 0.5) / width);
            let weights = Vec::from_iter((start..end.min(from)).map(weight));
            let total: f64 = weights.iter().sum();
            (start, Vec::from_iter(weights.iter().map(|weight| weight / total)))
        };
        let exact = Vec::from_iter((0..to).map(exact));
        let fixed = |weight: f64, bits: u32| (weight * f64::from(1 << bits)).round() as i32;
        // torchvision keeps its weights in 16 bits.
        let largest = exact.iter().flat_map(|(_, weights)| weights).copied().fold(0.0, f64::max);
        let fits = |&bits: &u32| filter == Filter::Lanczos || fixed(largest, bits) < 1 << 15;
        let bits = (1..=PILLOW_BITS).rfind(fits).unwrap_or(1);
        let rounded = |(start, weights): (usize, Vec<f64>)| {
            (start, weights.into_iter().map(|weight| fixed(weight, bits)).collect())
        };
        Self { outputs: exact.into_iter().map(rounded).collect(), bits }
    }

    /// Resizes the middle axis of `[any, from, inner]`.
    fn apply(&self, values: &[u8], from: usize, inner: usize) -> Vec<u8> {
        let mut resized = Vec::with_capacity(values.len() / from * self.outputs.len());
        let mut sums = vec![0; inner];
        for line in values.chunks(from * inner) {
            for (start, weights) in &self.outputs {
                sums.fill(1 << (self.bits - 1));
                for (inputs, weight) in line[start * inner..].chunks(inner).zip(weights) {
                    sums.iter_mut().zip(inputs).for_each(|(sum, &x)| *sum += weight * i32::from(x));
                }
                resized.extend(sums.iter().map(|sum| (sum >> self.bits).clamp(0, 255) as u8));
            }
        }
        resized
    }
}

/// Takes 8-bit grey, RGB or RGBA. It resizes one axis at a time, and rounds after each.
pub fn resize(
    image: DynamicImage,
    (width, height): (usize, usize),
    filter: Filter,
) -> DynamicImage {
    let (from_width, from_height) = (image.width() as usize, image.height() as usize);
    if (from_width, from_height) == (width, height) {
        return image;
    }
    let channels = usize::from(image.color().channel_count());
    let mut values = image.into_bytes();
    let map_colours = |values: &mut [u8], change: fn(u32, u32) -> u32| {
        for [colours @ .., alpha] in values.as_chunks_mut::<4>().0 {
            *colours = colours.map(|colour| change(colour.into(), (*alpha).into()).min(255) as u8);
        }
    };
    // Colours are weighted by their alpha meanwhile, so that hidden ones do not show at an edge.
    if channels == 4 {
        map_colours(&mut values, |colour, alpha| (colour * alpha + 127) / 255);
    }
    let along = |values: Vec<u8>, from: usize, to: usize, inner: usize| match from == to {
        true => values,
        false => Taps::new(filter, from, to).apply(&values, from, inner),
    };
    // Pillow 13 starts with the height if that loses more than twice as many pixels as the width.
    let loses_height = from_height > height && from_height + 2 * width > 2 * from_width + height;
    values = if filter == Filter::Lanczos && loses_height {
        let shorter = along(values, from_height, height, from_width * channels);
        along(shorter, from_width, width, channels)
    } else {
        along(along(values, from_width, width, channels), from_height, height, width * channels)
    };
    if channels == 4 {
        map_colours(&mut values, |colour, alpha| {
            (255 * colour).checked_div(alpha).unwrap_or(colour)
        });
    }
    from_bytes(values, (width, height))
}

/// Grey, RGB or RGBA, by how many bytes there are.
pub fn from_bytes(bytes: Vec<u8>, (width, height): (usize, usize)) -> DynamicImage {
    let channels = bytes.len() / (width * height);
    let (width, height) = (width as u32, height as u32);
    let image = match channels {
        1 => ImageBuffer::from_raw(width, height, bytes).map(DynamicImage::ImageLuma8),
        4 => ImageBuffer::from_raw(width, height, bytes).map(DynamicImage::ImageRgba8),
        _ => ImageBuffer::from_raw(width, height, bytes).map(DynamicImage::ImageRgb8),
    };
    image.expect("an image has one, three or four channels")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing;

    #[test]
    fn resized_images_have_the_values_of_pillow_and_torchvision() {
        let records = testing::tensors("resized.safetensors");
        let image = |name: &str| {
            let (height, width, _) = records[name].dims3().unwrap();
            from_bytes(records[name].flatten_all().unwrap().to_vec1().unwrap(), (width, height))
        };
        let results = Vec::from_iter(records.keys().filter(|name| name.contains('.')));
        assert!(results.len() > 10);
        for name in results {
            let expected = image(name);
            let size = (expected.width() as usize, expected.height() as usize);
            let filter = if name.contains("bicubic") { Filter::Bicubic } else { Filter::Lanczos };
            let source = image(name.split('.').next().unwrap());
            assert!(resize(source, size, filter) == expected, "{name}");
        }
    }
}
