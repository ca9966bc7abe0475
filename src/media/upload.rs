//! Reading pictures as people have them.

use std::io::Cursor;

use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Rgb, RgbImage};

use crate::error::{Result, invalid, require};
use crate::memory;

/// A 200-megapixel phone photograph fits. A small file can claim far more.
const MOST_PIXELS: u64 = 1 << 28;

/// The decoder fills in what is missing with grey. A thumbnail has an end marker of its own, so the
/// segments before the first scan are stepped over.
fn reaches_its_end(mut jpeg: &[u8]) -> bool {
    jpeg = &jpeg[2..];
    while let [0xff, 0xc0..=0xcf | 0xdb..=0xfe, high, low, ..] = *jpeg {
        jpeg = jpeg.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    jpeg.windows(2).any(|marker| marker == [0xff, 0xd9])
}

/// Upright, in 8-bit RGB, and laid over white where it is transparent.
pub fn read_picture(bytes: &[u8]) -> Result<RgbImage> {
    let is_known = |format: &ImageFormat| {
        [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP, ImageFormat::Gif].contains(format)
    };
    let format = image::guess_format(bytes)
        .ok()
        .filter(is_known)
        .ok_or_else(|| invalid!("it is not a PNG, JPEG, WebP or GIF picture"))?;
    require!(
        format != ImageFormat::Jpeg || reaches_its_end(bytes),
        "the picture cannot be read: the JPEG is cut short"
    );
    let broken = |error| invalid!("the picture cannot be read: {error}");
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    let mut limits = image::Limits::default();
    limits.max_alloc = Some(8 * MOST_PIXELS);
    reader.limits(limits);
    let mut decoder = reader.into_decoder().map_err(broken)?;
    let (width, height) = decoder.dimensions();
    let pixels = u64::from(width) * u64::from(height);
    require!(
        (1..=MOST_PIXELS).contains(&pixels),
        "the picture is {width}x{height}; at most {MOST_PIXELS} pixels are read"
    );
    memory::require(
        (2 * decoder.total_bytes() + 8 * pixels) as f64,
        "the picture",
        "send a smaller one",
    )?;
    let orientation = decoder.orientation().unwrap_or(image::metadata::Orientation::NoTransforms);
    let mut picture = DynamicImage::from_decoder(decoder).map_err(broken)?;
    picture.apply_orientation(orientation);
    if !picture.color().has_alpha() {
        return Ok(picture.into_rgb8());
    }
    let layer = picture.into_rgba8();
    Ok(RgbImage::from_fn(layer.width(), layer.height(), |x, y| {
        let [red, green, blue, alpha] = layer.get_pixel(x, y).0.map(u32::from);
        Rgb([red, green, blue].map(|own| ((own * alpha + 255 * (255 - alpha) + 127) / 255) as u8))
    }))
}
