//! Transparency, and mask files, whose conventions differ from one program to the next.

use image::{DynamicImage, GrayImage, Luma, RgbImage, Rgba};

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
    let is_clear = |pixel: &Rgba<u8>| pixel[3] < 128;
    let is_light = |pixel: &Rgba<u8>| pixel.0[..3].iter().all(|&colour| colour >= 128);
    let rgba = file.as_rgba8().filter(|rgba| rgba.pixels().any(is_clear));
    let (Some(rgba), MaskConvention::Transparent | MaskConvention::Either) = (rgba, convention)
    else {
        require!(
            convention != MaskConvention::Transparent,
            "the mask is empty: no part of it is transparent. A mask whose white part is repainted goes in mask_image"
        );
        let grey = file.to_luma_alpha8();
        let shown = |x, y| grey.get_pixel(x, y).0.map(u32::from).iter().product::<u32>() / 255;
        return Ok(GrayImage::from_fn(grey.width(), grey.height(), |x, y| {
            Luma([shown(x, y) as u8])
        }));
    };
    let mut opaque = rgba.pixels().filter(|pixel| !is_clear(pixel)).peekable();
    require!(
        convention == MaskConvention::Transparent
            || opaque.peek().is_none()
            || !opaque.all(is_light),
        "the mask has only white and transparent parts, and either could be the one to repaint; \
         save it with that part white and the rest black"
    );
    Ok(GrayImage::from_fn(rgba.width(), rgba.height(), |x, y| Luma([!rgba.get_pixel(x, y)[3]])))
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
