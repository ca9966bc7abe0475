//! Reading a stored tensor, or a slice of one, as floats or as quantized rows.

use std::ops::Range;
use std::sync::Arc;

use rollflow_kernels::{QuantType, Scaled};

use super::TensorSource;
use crate::checkpoint::{Stored, scales};
use crate::error::Result;

#[derive(Clone)]
pub(super) struct StoredValues<'a> {
    pub tensor: Stored<'a>,
    /// The element that reading starts at. After the last it goes on with the first.
    pub first: usize,
    pub quantization: Option<QuantType>,
    /// Those of an FP8 or int8 tensor, by rows of scales. A plain cast has a 1.
    scales: Arc<[f32]>,
}

impl<'a> StoredValues<'a> {
    pub fn new(name: &str, tensor: Stored<'a>) -> Result<Self> {
        let scaled = scales::byte_type(tensor.dtype).map(|byte| Scaled {
            byte,
            group_size: tensor.scales.and_then(|scales| scales.group_size),
            rotation: tensor.scales.and_then(|scales| scales.rotation),
        });
        let quantization = tensor.blocks.map(QuantType::Blocks).or(scaled.map(QuantType::Scaled));
        let scales = match tensor.scales.map(|scales| scales.tensor()) {
            Some(scales) => TensorSource::new(&format!("{name}'s scale"), scales)?
                .floats(scales.shape.iter().product())?,
            None => vec![1.0],
        };
        Ok(Self { tensor, first: 0, quantization, scales: scales.into() })
    }

    /// The stored elements behind `count` of ours from `offset` on, in order.
    pub fn runs(&self, offset: usize, count: usize) -> Vec<Range<usize>> {
        let elements: usize = self.tensor.shape.iter().product();
        let mut runs = Vec::new();
        let mut done = 0;
        while done < count {
            let at = (self.first + offset + done) % elements;
            let (start, length) = match self.tensor.interleaved_head_dim {
                None => (at, elements - at),
                Some(head_dim) => {
                    let width = elements / self.tensor.shape[0];
                    let (row, column) = (at / width, at % width);
                    let (within, half) = (row % head_dim, head_dim / 2);
                    let stored_row = row - within + within % half * 2 + within / half;
                    (stored_row * width + column, width - column)
                }
            };
            runs.push(start..start + length.min(count - done));
            done += length;
        }
        runs
    }

    /// The fewest weights that can be widened by themselves.
    pub fn unit(&self) -> usize {
        match self.quantization {
            Some(QuantType::Blocks(kind)) => kind.weights(),
            _ => self.tensor.shape.last().copied().unwrap_or(1),
        }
    }

    /// Fills `rows`, which are zero, with rows of `inputs` weights from the stored element `first` on.
    /// Returns whether they are finite.
    pub fn read_rows(
        &self,
        quantization: QuantType,
        first: usize,
        inputs: usize,
        rows: &mut [u8],
    ) -> Result<bool> {
        let stored_bytes = |weights: usize| match quantization {
            QuantType::Blocks(kind) => weights / kind.weights() * kind.bytes(),
            QuantType::Scaled(_) => weights,
        };
        let row_bytes = quantization.row_bytes(inputs);
        let mut stored = vec![0; rows.len() / row_bytes * stored_bytes(inputs)];
        self.tensor.read(stored_bytes(first), &mut stored)?;
        let rows_per_scale = self.tensor.scales.map_or(usize::MAX, |scales| scales.rows_per_scale);
        let rows = rows.chunks_mut(row_bytes).zip(stored.chunks(stored_bytes(inputs)));
        Ok(rows.zip(first / inputs..).all(|((row, stored), index)| {
            row[..stored.len()].copy_from_slice(stored);
            if let QuantType::Scaled(scaled) = quantization {
                let groups = scaled.groups(inputs);
                let scales = &self.scales[index / rows_per_scale * groups..][..groups];
                row[Scaled::scales_offset(inputs)..][..4 * groups]
                    .copy_from_slice(bytemuck::cast_slice(scales));
            }
            quantization.is_finite(row, inputs)
        }))
    }

    /// `None` if a value is not finite.
    pub fn dequantize(
        &self,
        quantization: QuantType,
        run: Range<usize>,
    ) -> Result<Option<Vec<f32>>> {
        let unit = self.unit();
        let first = run.start / unit * unit;
        let mut rows = vec![0; (run.end - first).div_ceil(unit) * quantization.row_bytes(unit)];
        let is_finite = self.read_rows(quantization, first, unit, &mut rows)?;
        Ok(is_finite.then(|| {
            quantization.dequantize(&rows, unit)[run.start - first..run.end - first].to_vec()
        }))
    }
}
