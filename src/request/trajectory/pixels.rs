//! A trajectory's pixels as images.

use image::{DynamicImage, RgbImage};
use serde::Serialize;

use super::file::Trajectory;
use crate::error::{Result, failed};
use crate::media;
use crate::request::array::{Array, ElementType, Slice};
use crate::request::fields::RequestFields;
use crate::request::header::{Header, Provenance};

/// What a PNG says of itself: enough to make it again.
#[derive(Serialize)]
struct Settings<'a> {
    request: RequestFields,
    #[serde(flatten)]
    provenance: &'a Provenance,
    text_encoders: &'a [String],
    /// The input images and other tensors, which the file does not hold.
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    given: &'a [String],
}

/// Takes one frame, `[height, width, channels]`.
pub fn to_image(frame: Slice) -> DynamicImage {
    let bytes = match frame.element {
        ElementType::U8 => frame.bytes.to_vec(),
        _ => frame.values().iter().map(|value| (value * 255.0).round_ties_even() as u8).collect(),
    };
    media::from_bytes(bytes, (frame.shape[1], frame.shape[0]))
}

pub struct Pixels<'a> {
    trajectory: &'a Trajectory,
    pixels: &'a Array,
}

impl<'a> Pixels<'a> {
    pub fn of(trajectory: &'a Trajectory) -> Result<Self> {
        Ok(Self { trajectory, pixels: trajectory.required("pixels")? })
    }

    pub fn size(&self) -> (u32, u32) {
        (self.pixels.shape()[3] as u32, self.pixels.shape()[2] as u32)
    }

    pub fn row(&self, row: usize) -> DynamicImage {
        to_image(self.pixels.at(&[row, 0]))
    }

    pub fn frames(&self, row: usize) -> impl ExactSizeIterator<Item = DynamicImage> {
        (0..self.pixels.shape()[1]).map(move |frame| to_image(self.pixels.at(&[row, frame])))
    }

    /// The JSON for the PNG of the row that has this seed.
    pub fn settings(&self, seed: u64) -> Result<String> {
        let header = &self.trajectory.header;
        // Only what follows from the rest is left out, so the same image is always the same file.
        let request = RequestFields {
            id: None,
            samples_per_prompt: None,
            seed: Some(seed),
            seeds: None,
            sigmas: header.request.sigmas.clone().filter(|_| header.request.shift.is_none()),
            timesteps: header.request.timesteps.clone().filter(|_| header.request.shift.is_none()),
            ..header.request.clone()
        };
        let Header { provenance, text_encoders, given, .. } = header;
        serde_json::to_string(&Settings { request, provenance, text_encoders, given })
            .map_err(|error| failed!("cannot describe an image: {error}"))
    }

    pub fn sheet(&self) -> RgbImage {
        let request = &self.trajectory.header.request;
        let groups = 0..self.trajectory.rows() / request.group_size();
        let numbered = || groups.map(|group| format!("group {group}")).collect();
        let captions: Vec<String> = request.prompts.clone().unwrap_or_else(numbered);
        let middle =
            |row| media::over_white(to_image(self.pixels.at(&[row, self.pixels.shape()[1] / 2])));
        media::contact_sheet(&captions, request.group_size(), self.size(), middle)
    }
}
