//! Transparency, and mask files, whose conventions differ from one program to the next.

use image::{DynamicImage, GrayImage, Luma, RgbImage, Rgba, RgbaImage};

use crate::error::{Result, require};

/// Which part of a mask file is repainted.
#[derive(Clone, Copy, PartialEq)]
pub enum MaskConvention {
    /// OpenAI's.
    Transparent,
    /// diffusers' and SGLang's.
    White,
    /// The transparent part if there is one, or else the white part.
    Either,
}

/// Returns 255 where the image is repainted, and 0 where it is kept.
pub fn read_mask(file: DynamicImage, convention: MaskConvention) -> Result<GrayImage> {
    let rgba = file.as_rgba8().filter(|rgba| rgba.pixels().any(is_clear));
    let Some(rgba) = rgba else {
        require!(
            convention != MaskConvention::Transparent,
            "the mask is empty: no part of it is transparent. A mask whose white part is repainted goes in mask_image"
        );
        return Ok(file.into_luma8());
    };
    let advice = "save it with the part to repaint white and the rest black";
    require!(convention != MaskConvention::White, "the mask has transparent parts; {advice}");
    require!(
        convention == MaskConvention::Transparent || !has_brush_strokes(rgba),
        "the mask has both painted and transparent parts, and either could be the one to repaint; {advice}"
    );
    Ok(GrayImage::from_fn(rgba.width(), rgba.height(), |x, y| Luma([!rgba.get_pixel(x, y)[3]])))
}

fn is_clear(pixel: &Rgba<u8>) -> bool {
    pixel[3] < 128
}

/// OpenAI's masks are a picture, or black, with a hole. In a drawn one, nearly all that is not black
/// has one colour.
fn has_brush_strokes(mask: &RgbaImage) -> bool {
    const LEVELS: usize = 8;
    let mut counts = [0usize; LEVELS.pow(3)];
    for pixel in mask.pixels().filter(|pixel| pixel[3] > 0) {
        let levels = pixel.0[..3].iter().map(|&colour| usize::from(colour) * LEVELS / 256);
        counts[levels.fold(0, |bin, level| bin * LEVELS + level)] += 1;
    }
    let [black, colours @ ..] = counts;
    let (commonest, all) = (colours.into_iter().max().unwrap_or(0), colours.iter().sum::<usize>());
    let is_faint = black + all > 0 && mask.pixels().all(is_clear);
    is_faint || 10 * commonest > 9 * all
}

/// Lays an 8-bit image over white, in its own buffer.
pub fn over_white(image: DynamicImage) -> RgbImage {
    let DynamicImage::ImageRgba8(image) = image else { return image.into_rgb8() };
    let (width, height) = image.dimensions();
    let mut bytes = image.into_raw();
    let pixels = bytes.len() / 4;
    for pixel in 0..pixels {
        let alpha = u32::from(bytes[4 * pixel + 3]);
        for channel in 0..3 {
            let colour = u32::from(bytes[4 * pixel + channel]);
            bytes[3 * pixel + channel] = ((colour * alpha + 255 * (255 - alpha) + 127) / 255) as u8;
        }
    }
    bytes.truncate(3 * pixels);
    RgbImage::from_raw(width, height, bytes).expect("the buffer has three bytes for each pixel")
}
