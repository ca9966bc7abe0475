//! Decoding a user's image within a known amount of memory.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{ColorType, DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader};

use super::jpeg::JpegLayout;
use super::{from_bytes, orientation};
use crate::error::{Error, Result, invalid, require};
use crate::memory;

/// A 200-megapixel phone photograph fits. A small file can claim far more.
const MAX_PIXELS: u64 = 1 << 28;

/// For a decoder's tables, and metadata that it inflates.
const METADATA_BYTES: u64 = 4 << 20;

/// For the rows that a decoder works on, by the image's width.
const BYTES_PER_COLUMN: u64 = 1 << 10;

/// An image whose header has been read.
struct Opened<Decoder> {
    decoder: Decoder,
    orientation: Orientation,
    pixels: u64,
    /// What the decoder holds beside its output.
    working_bytes: u64,
}

/// The most memory that [`decode_image`] holds at once for `file`, with its result and without the
/// file itself. No pixel is decoded.
pub fn decoding_bytes(file: &[u8]) -> Result<u64> {
    open(file).map(|opened| opened.peak_bytes())
}

/// Upright, in 8-bit RGB, or in RGBA if the file has an alpha channel.
pub fn decode_image(file: &[u8]) -> Result<DynamicImage> {
    memory::require(decoding_bytes(file)? as f64, "the image", "send a smaller one")?;
    let opened = open(file)?;
    let mut buffer = vec![0; opened.buffer_bytes() as usize];
    let Opened { decoder, orientation, pixels, .. } = opened;
    let (width, height) = decoder.dimensions();
    let color = decoder.color_type();
    let decoded_bytes = decoder.total_bytes() as usize;
    decoder.read_image(&mut buffer[..decoded_bytes]).map_err(broken)?;
    convert_to_8_bits(&mut buffer, color, pixels as usize);
    buffer.truncate(decoded_channels(color) * pixels as usize);
    let mut image = from_bytes(buffer, (width as usize, height as usize));
    image.apply_orientation(orientation);
    Ok(image)
}

fn decoded_channels(color: ColorType) -> usize {
    3 + usize::from(color.has_alpha())
}

fn broken(error: ImageError) -> Error {
    invalid!("the image cannot be read: {error}")
}

fn open(file: &[u8]) -> Result<Opened<impl ImageDecoder>> {
    use ImageFormat::{Gif, Jpeg, Png, WebP};
    let format =
        image::guess_format(file).ok().filter(|kind| [Png, Jpeg, WebP, Gif].contains(kind));
    let format = format.ok_or_else(|| invalid!("it is not a PNG, JPEG, WebP or GIF image"))?;
    let jpeg = (format == Jpeg).then(|| JpegLayout::of(file));
    let is_whole = jpeg.as_ref().is_none_or(|jpeg| jpeg.is_whole);
    require!(is_whole, "the image cannot be read: the JPEG is cut short");
    // Decoders copy the file, or the metadata in it.
    let header_bytes = METADATA_BYTES + 2 * file.len() as u64;
    let mut reader = ImageReader::with_format(Cursor::new(file), format);
    reader.limits(limited_to(header_bytes));
    let mut decoder = reader.into_decoder().map_err(broken)?;
    let (width, height) = decoder.dimensions();
    let pixels = u64::from(width) * u64::from(height);
    let fits = (1..=MAX_PIXELS).contains(&pixels);
    require!(fits, "the image is {width}x{height}; at most {MAX_PIXELS} pixels are read");
    let plane_bytes = match format {
        Jpeg => jpeg.map_or(0, |jpeg| jpeg.coefficient_bytes(width, height)),
        WebP => pixels * webp_bytes_per_pixel(file, decoder.color_type()),
        // A first frame that does not span the image is decoded apart.
        Gif => 4 * pixels,
        _ => 0,
    };
    let working_bytes = header_bytes + plane_bytes + BYTES_PER_COLUMN * u64::from(width);
    decoder.set_limits(limited_to(working_bytes)).map_err(broken)?;
    let orientation = orientation::of(file, format, &mut decoder);
    Ok(Opened { decoder, orientation, pixels, working_bytes })
}

fn limited_to(bytes: u64) -> image::Limits {
    let mut limits = image::Limits::default();
    limits.max_alloc = Some(bytes);
    limits
}

impl<Decoder: ImageDecoder> Opened<Decoder> {
    fn result_bytes(&self) -> u64 {
        decoded_channels(self.decoder.color_type()) as u64 * self.pixels
    }

    /// One buffer holds the decoder's output, and then the result.
    fn buffer_bytes(&self) -> u64 {
        self.decoder.total_bytes().max(self.result_bytes())
    }

    fn peak_bytes(&self) -> u64 {
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        // Only a quarter turn needs a second image, and the decoder is gone by then.
        let is_turned =
            matches!(self.orientation, Rotate90 | Rotate90FlipH | Rotate270 | Rotate270FlipH);
        self.buffer_bytes()
            + self.working_bytes.max(if is_turned { self.result_bytes() } else { 0 })
    }
}

/// In place: forwards if pixels shrink and backwards if they grow, so none is overwritten unread.
fn convert_to_8_bits(buffer: &mut [u8], color: ColorType, pixels: usize) {
    let stride = usize::from(color.bytes_per_pixel());
    let channels = usize::from(color.channel_count());
    let kept = decoded_channels(color);
    let convert = |pixel: usize| {
        let stored = &buffer[pixel * stride..][..stride];
        let sample = |channel: usize| match stride / channels {
            1 => u32::from(stored[channel]),
            _ => {
                let wide = u16::from_ne_bytes([stored[2 * channel], stored[2 * channel + 1]]);
                (u32::from(wide) + 128) / 257
            }
        };
        let [red, green, blue] =
            if color.has_color() { [0, 1, 2].map(sample) } else { [sample(0); 3] };
        let rgba = [red, green, blue, sample(channels - 1)].map(|value| value as u8);
        buffer[kept * pixel..][..kept].copy_from_slice(&rgba[..kept]);
    };
    match color {
        ColorType::Rgb8 | ColorType::Rgba8 => {}
        _ if stride < kept => (0..pixels).rev().for_each(convert),
        _ => (0..pixels).for_each(convert),
    }
}

/// The planes that the decoder fills before its output.
fn webp_bytes_per_pixel(file: &[u8], color: ColorType) -> u64 {
    const ANIMATED: u8 = 2;
    match file.get(12..21) {
        Some([b'V', b'P', b'8', b' ', ..]) => 2,
        Some([b'V', b'P', b'8', b'L', ..]) if color.has_alpha() => 2,
        Some([b'V', b'P', b'8', b'X', .., flags]) if flags & ANIMATED != 0 => 15,
        Some([b'V', b'P', b'8', b'X', ..]) if color.has_alpha() => 8,
        _ => 5,
    }
}

#[cfg(test)]
mod tests {
    use image::Rgba;

    use super::*;

    fn encoded(image: &DynamicImage, format: ImageFormat) -> Vec<u8> {
        let mut file = Cursor::new(Vec::new());
        image.write_to(&mut file, format).unwrap();
        file.into_inner()
    }

    #[test]
    fn every_color_type_becomes_the_librarys_rgb_over_white() {
        let pixel = |x: u32, y: u32| {
            Rgba([x * 4099, y * 8191, x * y * 577, x * 997 + y * 7919].map(|value| value as u16))
        };
        let wide = DynamicImage::from(image::ImageBuffer::from_fn(15, 7, pixel));
        let images: [DynamicImage; 8] = [
            wide.to_luma8().into(),
            wide.to_luma16().into(),
            wide.to_luma_alpha8().into(),
            wide.to_luma_alpha16().into(),
            wide.to_rgb8().into(),
            wide.to_rgb16().into(),
            wide.to_rgba8().into(),
            wide.clone(),
        ];
        for image in images {
            let read = decode_image(&encoded(&image, ImageFormat::Png)).unwrap();
            assert_eq!(read.to_rgba8(), image.to_rgba8(), "{:?}", image.color());
            let read = crate::media::over_white(read);
            for (found, original) in read.pixels().zip(image.to_rgba8().pixels()) {
                let [red, green, blue, alpha] = original.0;
                let share = f64::from(alpha) / 255.0;
                let blend =
                    |value| (f64::from(value) * share + 255.0 * (1.0 - share)).round() as u8;
                assert_eq!(found.0, [red, green, blue].map(blend), "{:?}", image.color());
            }
        }
    }

    #[test]
    fn decoding_takes_no_more_than_was_estimated_and_no_less_than_half() {
        let rgb = DynamicImage::new_rgb8(1200, 2400);
        let files = [
            encoded(&rgb, ImageFormat::Png),
            encoded(&DynamicImage::new_rgba8(1200, 2400), ImageFormat::Png),
            encoded(&rgb, ImageFormat::Jpeg),
            encoded(&rgb, ImageFormat::WebP),
        ];
        for file in files {
            let estimate = decoding_bytes(&file).unwrap();
            let taken = allocation_counter::measure(|| _ = decode_image(&file).unwrap()).bytes_max;
            assert!((estimate / 2..=estimate).contains(&taken), "{taken} of {estimate}");
        }
    }
}
