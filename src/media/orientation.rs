//! Which way up an image is, from the places where Pillow looks.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{ImageDecoder, ImageFormat};
use regex::bytes::regex;

/// EXIF wins over XMP. Damaged metadata counts as none.
pub fn of(file: &[u8], format: ImageFormat, decoder: &mut impl ImageDecoder) -> Orientation {
    let exif = match format {
        ImageFormat::Png => png_exif_chunk(file).or_else(|| png_exif_text(file)),
        _ => decoder.exif_metadata().ok().flatten(),
    };
    exif.and_then(|exif| in_exif(&exif))
        .or_else(|| in_xmp(&decoder.xmp_metadata().ok()??))
        .unwrap_or(Orientation::NoTransforms)
}

fn in_exif(mut exif: &[u8]) -> Option<Orientation> {
    // libvips and others keep JPEG's label in every format.
    while let Some(rest) = exif.strip_prefix(b"Exif\0\0") {
        exif = rest;
    }
    Orientation::from_exif_chunk(exif)
}

fn in_xmp(xmp: &[u8]) -> Option<Orientation> {
    let field = regex!(r#"tiff:Orientation(?:="|>)([0-9])"#);
    Orientation::from_exif(field.captures(xmp)?[1][0] - b'0')
}

/// The chunk may follow the pixels, where the decoder does not look before it has read them.
fn png_exif_chunk(file: &[u8]) -> Option<Vec<u8>> {
    const SIGNATURE_BYTES: usize = 8;
    const CHECKSUM_BYTES: usize = 4;
    let mut rest = file.get(SIGNATURE_BYTES..)?;
    loop {
        let (length, named) = rest.split_first_chunk()?;
        let (name, body) = named.split_first_chunk()?;
        let (data, after) = body.split_at_checked(u32::from_be_bytes(*length) as usize)?;
        if name == b"eXIf" {
            return Some(data.to_vec());
        }
        rest = after.get(CHECKSUM_BYTES..)?;
    }
}

/// ImageMagick's older form: hexadecimal text, after three lines of heading.
fn png_exif_text(file: &[u8]) -> Option<Vec<u8>> {
    const KEYWORD: &str = "Raw profile type exif";
    let mut decoder = png::Decoder::new(Cursor::new(file));
    decoder.set_ignore_iccp_chunk(true);
    let reader = decoder.read_info().ok()?;
    let info = reader.info();
    let plain = info.uncompressed_latin1_text.iter().find(|chunk| chunk.keyword == KEYWORD);
    let text = plain.map(|chunk| chunk.text.clone()).or_else(|| {
        let packed = info.compressed_latin1_text.iter().find(|chunk| chunk.keyword == KEYWORD);
        let mut packed = packed?.clone();
        // Unlike `get_text`, this bounds what it inflates.
        packed.decompress_text().and_then(|()| packed.get_text()).ok()
    })?;
    let digits: String = text.split('\n').skip(3).collect();
    let byte = |start| u8::from_str_radix(digits.get(start..start + 2)?, 16).ok();
    (0..digits.len()).step_by(2).map(byte).collect()
}
