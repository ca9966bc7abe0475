//! Contact sheets: one captioned row of pictures for each group.

use image::RgbImage;
use image::imageops::{replace, thumbnail};

use super::font::{GLYPH, SLATE, write};

const GAP: u32 = 4;
const CAPTION_HEIGHT: u32 = GLYPH + GAP;
const LEAST_WIDTH: u32 = 256;

/// Pictures are shrunk to keep a sheet's sides near this, which every format and viewer takes.
const LONGEST_SIDE: u32 = 8192;

/// Lays out `picture(row)`, each `size` large, with `columns` to each caption.
pub fn contact_sheet(
    captions: &[String],
    columns: usize,
    size: (u32, u32),
    picture: impl Fn(usize) -> RgbImage,
) -> RgbImage {
    let (across, down) = (columns as u32, captions.len() as u32);
    let longest = (u64::from(size.0) * u64::from(across)).max(u64::from(size.1) * u64::from(down));
    let shrink = longest.div_ceil(u64::from(LONGEST_SIDE)) as u32;
    let (width, height) = ((size.0 / shrink).max(1), (size.1 / shrink).max(1));
    let (step_x, step_y) = (width + GAP, CAPTION_HEIGHT + height + GAP);

    let mut sheet =
        RgbImage::from_pixel((GAP + across * step_x).max(LEAST_WIDTH), GAP + down * step_y, SLATE);
    for (group, caption) in captions.iter().enumerate() {
        let top = GAP + group as u32 * step_y;
        write(&mut sheet, (GAP, top), 1, caption);
        for column in 0..across {
            let mut picture = picture(group * columns + column as usize);
            if shrink > 1 {
                picture = thumbnail(&picture, width, height);
            }
            replace(
                &mut sheet,
                &picture,
                (GAP + column * step_x).into(),
                (top + CAPTION_HEIGHT).into(),
            );
        }
    }
    sheet
}
