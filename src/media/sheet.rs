//! Contact sheets: one captioned row of images for each group.

use image::RgbImage;
use image::imageops::{replace, thumbnail};

use super::font::{BACKGROUND, GLYPH, write};

const GAP: u32 = 4;
const CAPTION_HEIGHT: u32 = GLYPH + GAP;
const MIN_WIDTH: u32 = 256;

/// Images are shrunk to keep a sheet's sides near this, which every format and viewer takes.
const MAX_SIDE: u32 = 8192;

/// Lays out `image(row)`, each `size` large, with `columns` to each caption.
pub fn contact_sheet(
    captions: &[String],
    columns: usize,
    size: (u32, u32),
    image: impl Fn(usize) -> RgbImage,
) -> RgbImage {
    let [across, down] = [columns, captions.len()].map(|count| count as u32);
    let longest = (u64::from(size.0) * u64::from(across)).max(u64::from(size.1) * u64::from(down));
    let shrink = longest.div_ceil(u64::from(MAX_SIDE)) as u32;
    let [width, height] = [size.0, size.1].map(|side| (side / shrink).max(1));
    let step_x = width + GAP;
    let step_y = CAPTION_HEIGHT + height + GAP;

    let sheet_width = (GAP + across * step_x).max(MIN_WIDTH);
    let mut sheet = RgbImage::from_pixel(sheet_width, GAP + down * step_y, BACKGROUND);
    for (group, caption) in captions.iter().enumerate() {
        let top = GAP + group as u32 * step_y;
        write(&mut sheet, (GAP, top), 1, caption);
        for column in 0..across {
            let mut image = image(group * columns + column as usize);
            if shrink > 1 {
                image = thumbnail(&image, width, height);
            }
            let left = GAP + column * step_x;
            replace(&mut sheet, &image, left.into(), (top + CAPTION_HEIGHT).into());
        }
    }
    sheet
}
