//! H.264 in MP4, and GIF.

use std::io::{self, Write};
use std::path::Path;

use image::codecs::gif::{GifEncoder, Repeat};
use image::{Delay, DynamicImage, Frame, RgbImage};
use muxide::api::{MuxerBuilder, VideoCodec};
use openh264::OpenH264API;
use openh264::encoder::{
    BitRate, Encoder, EncoderConfig, FrameRate, FrameType, IntraFramePeriod, QpRange,
    RateControlMode, VuiConfig,
};
use openh264::formats::YUVBuffer;

use crate::error::{Result, require, require_field};
use crate::files;

/// OpenH264's highest.
const MAX_FPS: usize = 60;

/// H.264's quantisation parameter, at which the loss stops being visible.
const QP: u8 = 18;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Container {
    Mp4,
    Gif,
}

impl Container {
    pub fn of(path: &Path) -> Option<Self> {
        match files::extension(path).as_str() {
            "mp4" => Some(Self::Mp4),
            "gif" => Some(Self::Gif),
            _ => None,
        }
    }

    /// Called before generation, so that no video is made that cannot be written.
    pub fn check(self, width: usize, height: usize, fps: usize) -> Result<()> {
        let is_in_range = (1..=MAX_FPS).contains(&fps);
        require_field!("fps", is_in_range, "must be from 1 to {MAX_FPS}, not {fps}");
        let longer = width.max(height);
        match self {
            Self::Mp4 => require!(
                (16..=2160).contains(&width.min(height))
                    && longer <= 3840
                    && (width | height).is_multiple_of(2),
                "an MP4 has an even size from 16x16 to 3840x2160, not {width}x{height}"
            ),
            Self::Gif => {
                // Browsers slow down any frame of less than two hundredths of a second.
                require!(fps <= 50, "a GIF's fps must be at most 50, not {fps}");
                require!(longer <= u16::MAX.into(), "a GIF cannot have the size {width}x{height}")
            }
        }
        Ok(())
    }

    pub fn write(
        self,
        frames: impl Iterator<Item = DynamicImage>,
        fps: usize,
        writer: &mut dyn Write,
    ) -> io::Result<()> {
        let frames = frames.map(super::over_white);
        match self {
            Self::Mp4 => writer.write_all(&encode_mp4(frames, fps)?),
            Self::Gif => write_gif(frames, fps, writer).map_err(io::Error::other),
        }
    }
}

fn encode_mp4(frames: impl Iterator<Item = RgbImage>, fps: usize) -> io::Result<Vec<u8>> {
    let mut frames = frames.peekable();
    let (width, height) = frames.peek().map_or((0, 0), RgbImage::dimensions);
    let bit_rate = (width * height).saturating_mul(fps as u32).clamp(1 << 20, 50 << 20);
    // The modes that aim at a bit rate warn unless they may drop frames.
    let config = EncoderConfig::new()
        .skip_frames(false)
        .rate_control_mode(RateControlMode::Bufferbased)
        .qp(QpRange::new(QP, QP))
        .bitrate(BitRate::from_bps(bit_rate))
        .max_frame_rate(FrameRate::from_hz(fps as f32))
        .intra_frame_period(IntraFramePeriod::from_num_frames(2 * fps as u32))
        .num_threads(1)
        .vui(VuiConfig::bt709());
    let mut encoder =
        Encoder::with_api_config(OpenH264API::from_source(), config).map_err(io::Error::other)?;
    let mut file = Vec::new();
    let muxer = MuxerBuilder::new(&mut file).video(VideoCodec::H264, width, height, fps as f64);
    let mut muxer = muxer.with_fast_start(true).build().map_err(io::Error::other)?;
    let mut count = 0;
    for frame in frames {
        let coded = encoder.encode(&to_yuv(&frame)).map_err(io::Error::other)?;
        let is_key = coded.frame_type() == FrameType::IDR;
        let seconds = count as f64 / fps as f64;
        muxer.write_video(seconds, &coded.to_vec(), is_key).map_err(io::Error::other)?;
        count += 1;
    }
    muxer.finish().map_err(io::Error::other)?;
    if count == 1 {
        fix_single_frame_duration(&mut file, fps as u32)
            .ok_or_else(|| io::Error::other("the MP4 has no header"))?;
    }
    Ok(file)
}

/// The muxer takes a frame's duration from its distance to another, so a lone frame gets one tick.
fn fix_single_frame_duration(file: &mut [u8], fps: u32) -> Option<()> {
    const MOVIE_TICKS: u32 = 1000;
    const MEDIA_TICKS: u32 = 90_000;
    // Each box with a duration, where that lies after the box's name, and its ticks in a second.
    let durations = [
        (b"mvhd", 20, MOVIE_TICKS),
        (b"tkhd", 24, MOVIE_TICKS),
        (b"mdhd", 20, MEDIA_TICKS),
        (b"stts", 16, MEDIA_TICKS),
    ];
    for (name, offset, ticks) in durations {
        let start = file.windows(4).position(|bytes| bytes == name)? + offset;
        file.get_mut(start..start + 4)?.copy_from_slice(&((ticks + fps / 2) / fps).to_be_bytes());
    }
    Some(())
}

/// 4:2:0 in BT.709's limited range, which is what players assume of a stream at these sizes.
fn to_yuv(frame: &RgbImage) -> YUVBuffer {
    const LUMA: [f32; 3] = [0.2126, 0.7152, 0.0722];
    let luma = |rgb: [f32; 3]| (0..3).map(|channel| LUMA[channel] * rgb[channel]).sum::<f32>();
    let byte = |offset: f32, range: f32, value: f32| (offset + range * value / 255.0).round() as u8;
    let mut bytes: Vec<u8> =
        frame.pixels().map(|pixel| byte(16.0, 219.0, luma(pixel.0.map(f32::from)))).collect();
    let evens = |side: u32| (0..side).step_by(2);
    let corners = evens(frame.height()).flat_map(|y| evens(frame.width()).map(move |x| (x, y)));
    for channel in [2, 0] {
        for (x, y) in corners.clone() {
            let cell = [(x, y), (x + 1, y), (x, y + 1), (x + 1, y + 1)]
                .map(|(x, y)| frame.get_pixel(x, y).0);
            let rgb = std::array::from_fn(|index| {
                cell.iter().map(|pixel| f32::from(pixel[index])).sum::<f32>() / 4.0
            });
            bytes.push(byte(128.0, 112.0, (rgb[channel] - luma(rgb)) / (1.0 - LUMA[channel])));
        }
    }
    YUVBuffer::from_vec(bytes, frame.width() as usize, frame.height() as usize)
}

fn write_gif(
    frames: impl Iterator<Item = RgbImage>,
    fps: usize,
    writer: &mut dyn Write,
) -> image::ImageResult<()> {
    let mut encoder = GifEncoder::new_with_speed(writer, 10);
    encoder.set_repeat(Repeat::Infinite)?;
    // Delays are whole hundredths of a second, so they vary to keep the clip's length.
    let start = |number: usize| ((100 * number + fps / 2) / fps) as u32;
    frames.enumerate().try_for_each(|(number, frame)| {
        let delay = Delay::from_numer_denom_ms(10 * (start(number + 1) - start(number)), 1);
        encoder.encode_frame(Frame::from_parts(DynamicImage::from(frame).into_rgba8(), 0, 0, delay))
    })
}
