//! Encoding PNG, JPEG and WebP, and the settings that a PNG carries.

use std::io::{self, Cursor, Write};
use std::path::Path;

use image::DynamicImage;
use image::codecs::jpeg::JpegEncoder;
use image::codecs::webp::WebPEncoder;

use super::over_white;
use crate::error::{Result, invalid};
use crate::files;

/// The PNG text chunk that holds an image's prompt, seed and settings, as JSON.
const SETTINGS_KEYWORD: &str = "rollflow";

pub const JPEG_QUALITY: u8 = 95;

#[derive(Clone, Copy)]
pub enum Format {
    Png,
    /// With a quality from 1 to 100.
    Jpeg(u8),
    WebP,
}

impl Format {
    pub fn of(path: &Path) -> Result<Self> {
        match files::extension(path).as_str() {
            "png" => Ok(Self::Png),
            "jpg" | "jpeg" => Ok(Self::Jpeg(JPEG_QUALITY)),
            "webp" => Ok(Self::WebP),
            _ => Err(invalid!("{} must end in .png, .jpg, .jpeg or .webp", path.display())),
        }
    }

    /// PNG and WebP are lossless, and keep an alpha channel. Only PNG keeps `settings`.
    pub fn write(
        self,
        image: &DynamicImage,
        settings: Option<&str>,
        writer: &mut dyn Write,
    ) -> io::Result<()> {
        match self {
            Self::Png => Ok(write_png(image, settings, writer)?),
            Self::Jpeg(quality) => over_white(image.clone())
                .write_with_encoder(JpegEncoder::new_with_quality(writer, quality)),
            Self::WebP => image.write_with_encoder(WebPEncoder::new_lossless(writer)),
        }
        .map_err(io::Error::other)
    }
}

fn write_png(
    image: &DynamicImage,
    settings: Option<&str>,
    writer: &mut dyn Write,
) -> io::Result<()> {
    let mut encoder = png::Encoder::new(writer, image.width(), image.height());
    encoder.set_color(if image.has_alpha() { png::ColorType::Rgba } else { png::ColorType::Rgb });
    if let Some(settings) = settings {
        encoder.add_itxt_chunk(SETTINGS_KEYWORD.to_owned(), settings.to_owned())?;
    }
    let mut writer = encoder.write_header()?;
    writer.write_image_data(image.as_bytes())?;
    Ok(writer.finish()?)
}

pub fn settings_in_png(bytes: &[u8]) -> Result<String> {
    let broken = |error| invalid!("not a readable PNG: {error}");
    let reader = png::Decoder::new(Cursor::new(bytes)).read_info().map_err(broken)?;
    let chunk = reader.info().utf8_text.iter().find(|chunk| chunk.keyword == SETTINGS_KEYWORD);
    let chunk = chunk.ok_or_else(|| invalid!("this PNG carries no rollflow settings"))?;
    chunk.get_text().map_err(broken)
}
