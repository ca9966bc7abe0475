//! A decoder as a pipeline's text encoder: one whole prompt in, hidden states out.

use std::ops::Range;

use candle_core::Result;
use rollflow_kernels::Tensor;

use super::Decoder;
use crate::layers::ForwardContext;
use crate::models::vision::ImageFeatures;

impl Decoder {
    /// The hidden states after each of `layers`, which count from 1 and rise. As in transformers, the
    /// last layer's have the final norm. The ids outside `unpadded` are padding.
    pub fn hidden_states(
        &self,
        ctx: ForwardContext,
        ids: &[u32],
        unpadded: Range<usize>,
        layers: &[usize],
    ) -> Result<Vec<Tensor>> {
        // Padding on the left attends to nothing, so its rows are all equal and one is computed.
        let skipped = unpadded.start.saturating_sub(1);
        let rows = Vec::from_iter((0..ids.len()).map(|row| row.saturating_sub(skipped) as u32));
        let unpadded = unpadded.start - skipped..unpadded.end - skipped;
        let [mut x, cos_sin] = self.embed(ctx, &ids[skipped..], skipped..ids.len())?;
        let mut states = Vec::new();
        for index in 0..layers.last().copied().unwrap_or(0) {
            x = self.layer(ctx, index, &x, &cos_sin, unpadded.clone())?;
            if layers.contains(&(index + 1)) {
                states.push(if skipped > 0 { ctx.kernels.gather(&x, &rows)? } else { x.clone() });
            }
        }
        Ok(states)
    }

    /// The last hidden states of a prompt that has an image's tokens between each two of `texts`,
    /// none of which is empty.
    pub fn hidden_states_with_images(
        &self,
        ctx: ForwardContext,
        texts: &[&[u32]],
        images: &[ImageFeatures],
        mrope_axes: &[usize],
    ) -> Result<Tensor> {
        // Puts one of each image's outputs between the texts' rows.
        let interleave = |level: usize, of_text: &dyn Fn(&[u32]) -> Result<Tensor>| {
            let mut parts = vec![of_text(texts[0])?];
            for (image, text) in images.iter().zip(&texts[1..]) {
                parts.extend([ctx.kernels.upload(&image.levels[level])?, of_text(text)?]);
            }
            ctx.kernels.concat(&parts, 0)
        };
        let mut x = interleave(0, &|ids| self.lookup(ctx, ids))?;
        let (rows, hidden_size) = x.dims2()?;
        let cos_sin = self.rope.multimodal_cos_sin(ctx, &positions(texts, images), mrope_axes)?;
        let num_levels = images.first().map_or(0, |image| image.levels.len());
        for index in 0..self.num_layers() {
            x = self.layer(ctx, index, &x, &cos_sin, 0..rows)?;
            if index + 1 < num_levels {
                let zeros = |ids: &[u32]| ctx.kernels.zeros(&[ids.len(), hidden_size]);
                x = ctx.kernels.add(&x, &interleave(index + 1, &zeros)?)?;
            }
        }
        Ok(x)
    }
}

/// Text counts up on all three axes. An image has a grid there, and text resumes past its corner.
fn positions(texts: &[&[u32]], images: &[ImageFeatures]) -> Vec<[usize; 3]> {
    let mut positions = Vec::new();
    let mut start = 0;
    for (index, text) in texts.iter().enumerate() {
        positions.extend((start..start + text.len()).map(|position| [position; 3]));
        start += text.len();
        if let Some(&ImageFeatures { grid: (rows, columns), .. }) = images.get(index) {
            let cell = |token: usize| [start, start + token / columns, start + token % columns];
            positions.extend((0..rows * columns).map(cell));
            start += rows.max(columns);
        }
    }
    positions
}
