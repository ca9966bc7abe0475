//! Light text on dark images, in a font that needs no file.

use font8x8::{BASIC_FONTS, LATIN_FONTS, UnicodeFonts};
use image::{Rgb, RgbImage};

pub const GLYPH: u32 = 8;
pub const BACKGROUND: Rgb<u8> = Rgb([44, 48, 58]);
const TEXT_COLOR: Rgb<u8> = Rgb([235; 3]);

/// Writes as much of `text` as fits. The font has only Latin letters; others appear as `?`.
pub fn write(image: &mut RgbImage, (left, top): (u32, u32), scale: u32, text: &str) {
    let side = GLYPH * scale;
    for (place, character) in (0..image.width().saturating_sub(left) / side).zip(text.chars()) {
        let glyph =
            BASIC_FONTS.get(character).or(LATIN_FONTS.get(character)).or(BASIC_FONTS.get('?'));
        let rows = glyph.unwrap_or_default();
        for y in 0..side {
            for x in (0..side).filter(|x| rows[(y / scale) as usize] >> (x / scale) & 1 == 1) {
                image.put_pixel(left + place * side + x, top + y, TEXT_COLOR);
            }
        }
    }
}
