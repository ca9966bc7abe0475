//! A trajectory's pixels as pictures.

use image::RgbImage;

use crate::error::Result;
use crate::media;
use crate::rollout::{Array, ElementType, Trajectory};

pub struct Pictures<'a> {
    trajectory: &'a Trajectory,
    pixels: &'a Array,
}

impl<'a> Pictures<'a> {
    pub fn of(trajectory: &'a Trajectory) -> Result<Self> {
        Ok(Self { trajectory, pixels: trajectory.required("pixels")? })
    }

    fn size(&self) -> (u32, u32) {
        (self.pixels.shape()[3] as u32, self.pixels.shape()[2] as u32)
    }

    pub fn row(&self, row: usize) -> RgbImage {
        let frame = self.pixels.at(&[row, 0]);
        let bytes = match self.pixels.element_type() {
            ElementType::U8 => frame.bytes.to_vec(),
            _ => {
                frame.values().iter().map(|value| (value * 255.0).round_ties_even() as u8).collect()
            }
        };
        let (width, height) = self.size();
        RgbImage::from_raw(width, height, bytes).expect("a trajectory's pixels have three channels")
    }

    pub fn sheet(&self) -> RgbImage {
        let request = &self.trajectory.header.request;
        let caption = |group: usize| {
            request
                .prompts
                .as_ref()
                .map_or(format!("group {group}"), |prompts| prompts[group].clone())
        };
        let captions: Vec<String> =
            (0..self.trajectory.rows() / request.group_size()).map(caption).collect();
        media::contact_sheet(&captions, request.group_size(), self.size(), |row| self.row(row))
    }
}
