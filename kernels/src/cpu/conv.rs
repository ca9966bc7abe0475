//! 3×3 convolution by Winograd's method, a band of tiles at a time.
//!
//! Tiles are anchored at the image's origin and never blended, so how they are split into
//! bands cannot show in a result, and working memory does not grow with the image. Earlier
//! frames count as more input channels.

use std::ops::Range;

use candle_core::Result;
use fearless_simd::f32x16;
use fearless_simd::prelude::*;
use rayon::prelude::*;

use super::buffer::{Aligned, Output};
use super::gemm::{Gemm, PANEL_STRIPS, TILE_ROWS};
use super::group_norm::{self, Affine};
use super::simd::{Fma, Widen, load, prefetch, store, vectors};
use super::winograd::{self, POINTS, SIDE, TILE};
use super::{Isa, LANES, math};
use crate::matrix::with_strips;
use crate::operand::Floats;
use crate::{Conv3x3, Matrix, Tensor};

/// Every band streams the whole transformed filter, so it takes enough tiles to pay for that.
const BAND_TILES: usize = 12 * TILE_ROWS;

const PANEL_WIDTH: usize = PANEL_STRIPS * LANES;

pub(crate) fn run(isa: Isa, x: &Tensor, op: Conv3x3) -> Result<Tensor> {
    op.weight.check_floats()?;
    let (source_height, source_width, inputs) = x.dims3()?;
    let (height, width) = op.output_size(source_height, source_width);
    let outputs = op.weight.outputs();
    let frames = op.past_frames.iter().chain([x]).map(Floats::dense).collect::<Result<Vec<_>>>()?;
    let (frames, bias): (Vec<_>, _) =
        (frames.iter().map(Floats::values).collect(), Floats::dense(op.bias)?);
    let residual = op.residual.map(Floats::dense).transpose()?;
    let convolution = Convolution {
        isa,
        height,
        width,
        inputs,
        outputs,
        upsample: op.upsample,
        frames: &frames,
        norm: op.norm.map(|norm| group_norm::affine(isa, frames[0], norm)).transpose()?,
        weight: op.weight,
        live: op.live_frames(inputs),
        bias: bias.values(),
        residual: residual.as_ref().map(Floats::values),
        output: Output::new(height * width * outputs),
    };

    let tiles = height.div_ceil(TILE) * width.div_ceil(TILE);
    let threads = rayon::current_num_threads();
    let band_tiles = tiles.div_ceil(tiles.div_ceil(BAND_TILES).next_multiple_of(threads));
    let band_tiles = band_tiles.next_multiple_of(TILE_ROWS).min(tiles);
    let bands = (0..tiles).step_by(band_tiles).map(|first| first..(first + band_tiles).min(tiles));
    // Of the transformed inputs and filter, only the smaller is held whole, unless that would leave
    // threads idle.
    if tiles < outputs && threads <= outputs.div_ceil(PANEL_WIDTH) {
        convolution.by_panels(bands.collect(), band_tiles);
    } else {
        convolution.by_bands(bands.collect(), band_tiles);
    }
    // SAFETY: the bands covered every channel of every tile, and the tiles cover the image.
    let output = unsafe { convolution.output.into_values() };
    Tensor::from_vec(output, (height, width, outputs))
}

#[inline(always)]
fn transform_strip<S: Simd, W: Widen>(
    simd: S,
    taps: &[W],
    (inputs, live): (usize, &Range<usize>),
    transformed: &mut [f32],
    stride: usize,
) {
    let taps = taps.as_chunks().0;
    let frames = taps.len() / (9 * inputs);
    for input in 0..live.len() * inputs {
        let taps = &taps[9 * (input % inputs * frames + live.start + input / inputs)..][..9];
        let mut square = [[f32x16::splat(simd, 0.0); 3]; 3];
        for (vector, tap) in square.as_flattened_mut().iter_mut().zip(taps) {
            *vector = W::widen(simd, tap);
        }
        for (point, &vector) in
            winograd::transform_filter(&square).as_flattened().iter().enumerate()
        {
            store(vector, transformed, point * stride + input * LANES);
        }
    }
}

/// Strides between points have a spare vector, so that a tile's 36 fall in different cache sets.
fn filter_point_stride(inputs: usize) -> usize {
    (inputs + 1) * LANES
}

/// A band's transformed inputs, `[point][tile][input]`.
struct Band {
    tiles: Range<usize>,
    points: Aligned,
    point_stride: usize,
    tile_stride: usize,
}

impl Band {
    fn new(tiles: usize, frames: usize, inputs: usize) -> Self {
        // Each frame is written in whole vectors, and its ragged end is overwritten by the next.
        let tile_stride =
            ((frames - 1) * inputs + inputs.next_multiple_of(LANES)).next_multiple_of(LANES);
        let point_stride = tiles * tile_stride + LANES;
        let points = Aligned::zeros(POINTS * point_stride);
        Self { tiles: 0..0, points, point_stride, tile_stride }
    }
}

/// The output of a band's GEMMs with one panel of the filter, `[point][tile][output]`.
fn gemm_out(tiles: usize) -> Aligned {
    Aligned::zeros(POINTS * (tiles * PANEL_WIDTH + LANES))
}

struct Convolution<'a> {
    isa: Isa,
    height: usize,
    width: usize,
    inputs: usize,
    outputs: usize,
    upsample: bool,
    frames: &'a [&'a [f32]],
    norm: Option<Affine>,
    weight: &'a Matrix,
    live: Range<usize>,
    bias: &'a [f32],
    residual: Option<&'a [f32]>,
    output: Output,
}

impl Convolution<'_> {
    /// Bands are claimed one by one, so that each thread allocates its workspace once.
    fn by_bands(&self, bands: Vec<Range<usize>>, band_tiles: usize) {
        let transformed = |index| {
            let mut panel = self.panel(index);
            let strips = panel.par_chunks_mut(self.strip_stride()).enumerate();
            strips.for_each(|(strip, chunk)| self.transform(index * PANEL_STRIPS + strip, chunk));
            panel
        };
        let filter: Vec<_> = self.panels().into_par_iter().map(transformed).collect();
        bands.into_iter().par_bridge().for_each_init(
            || (Band::new(band_tiles, self.frames.len(), self.inputs), gemm_out(band_tiles)),
            |(band, gemm_out), tiles| {
                self.fill(band, tiles);
                for (index, panel) in filter.iter().enumerate() {
                    self.gemm_panel(band, index, panel, gemm_out);
                }
            },
        );
    }

    fn by_panels(&self, bands: Vec<Range<usize>>, band_tiles: usize) {
        let filled = |tiles| {
            let mut band = Band::new(band_tiles, self.frames.len(), self.inputs);
            self.fill(&mut band, tiles);
            band
        };
        let bands: Vec<_> = bands.into_par_iter().map(filled).collect();
        self.panels().par_bridge().for_each_init(
            || (self.panel(0), gemm_out(band_tiles)),
            |(panel, gemm_out), index| {
                let strips = index * PANEL_STRIPS..self.weight.strip_count();
                for (strip, chunk) in strips.zip(panel.chunks_mut(self.strip_stride())) {
                    self.transform(strip, chunk);
                }
                bands.iter().for_each(|band| self.gemm_panel(band, index, panel, gemm_out));
            },
        );
    }

    fn panels(&self) -> Range<usize> {
        0..self.outputs.div_ceil(PANEL_WIDTH)
    }

    fn depth(&self) -> usize {
        self.frames.len() * self.inputs
    }

    fn strip_stride(&self) -> usize {
        POINTS * filter_point_stride(self.depth())
    }

    /// A buffer for a panel of the transformed filter, `[strip][point][input][16]`. At eight times the
    /// size of 16-bit weights, that filter is too large to keep between calls.
    fn panel(&self, index: usize) -> Aligned {
        let strips = PANEL_STRIPS.min(self.weight.strip_count() - index * PANEL_STRIPS);
        Aligned::zeros(strips * self.strip_stride())
    }

    fn transform(&self, strip: usize, transformed: &mut [f32]) {
        let length = self.weight.inputs() * LANES;
        let stride = filter_point_stride(self.depth());
        with_strips!(self.weight, strips => {
            let taps = &strips[strip * length..][..length];
            vectorized!(self.isa, simd => transform_strip(simd, taps, (self.inputs, &self.live), transformed, stride))
        });
    }

    fn fill(&self, band: &mut Band, tiles: Range<usize>) {
        vectorized!(self.isa, simd => for (slot, tile) in tiles.clone().enumerate() {
            for (index, frame) in self.frames.iter().enumerate() {
                let first = slot * band.tile_stride + index * self.inputs;
                self.gather(simd, frame, tile, &mut band.points[first..], band.point_stride);
            }
        });
        band.tiles = tiles;
    }

    /// Writes the channels of one panel, for the tiles of one band.
    fn gemm_panel(&self, band: &Band, index: usize, panel: &[f32], gemm_out: &mut [f32]) {
        let channels = index * PANEL_WIDTH..((index + 1) * PANEL_WIDTH).min(self.outputs);
        let filter_stride = filter_point_stride(self.depth());
        let out_stride = gemm_out.len() / POINTS;
        // The outputs of vanishing points are never written, and stay zero.
        let points =
            || (0..POINTS).filter(|&p| !(self.upsample && winograd::vanishes_when_upsampled(p)));
        let mut next_points = points().skip(1);
        for point in points() {
            let gemm = Gemm {
                a: &band.points[point * band.point_stride..],
                lda: band.tile_stride,
                m: band.tiles.len(),
                k: self.depth(),
                strips: &panel[point * filter_stride..],
                strip_stride: self.strip_stride(),
                strip_count: channels.len().div_ceil(LANES),
                accumulate: false,
                prefetch_next: next_points.next().map(|point| &panel[point * filter_stride..]),
                ..Gemm::EMPTY
            };
            gemm.write(self.isa, &mut gemm_out[point * out_stride..], PANEL_WIDTH);
        }
        vectorized!(self.isa, simd => for (slot, tile) in band.tiles.clone().enumerate() {
            self.scatter(simd, tile, &channels, &gemm_out[slot * PANEL_WIDTH..], out_stride);
        });
    }

    fn corner(&self, tile: usize) -> (usize, usize) {
        let tiles_per_row = self.width.div_ceil(TILE);
        (tile / tiles_per_row * TILE, tile % tiles_per_row * TILE)
    }

    /// Transforms a tile's 6×6 inputs, normalising and upsampling them as they are read. A tile
    /// touches more streams of memory than hardware tracks, so it prefetches the next tile's.
    #[inline(always)]
    fn gather<S: Simd>(
        &self,
        simd: S,
        frame: &[f32],
        tile: usize,
        points: &mut [f32],
        stride: usize,
    ) {
        let (top, left) = self.corner(tile);
        let halve = usize::from(self.upsample);
        let mut pixels = [None; POINTS];
        for (point, pixel) in pixels.iter_mut().enumerate() {
            let y = (top + point / SIDE).wrapping_sub(1);
            let x = (left + point % SIDE).wrapping_sub(1);
            if y < self.height && x < self.width {
                let offset = (y >> halve) * (self.width >> halve) + (x >> halve);
                *pixel = Some(&frame[offset * self.inputs..][..self.inputs]);
            }
        }
        let mut square = [[f32x16::splat(simd, 0.0); SIDE]; SIDE];
        for i in vectors(self.inputs) {
            let norm = self.norm.as_ref().map(
                #[inline(always)]
                |norm| (load(simd, &norm.scale, i), load(simd, &norm.shift, i)),
            );
            for (vector, pixel) in square.as_flattened_mut().iter_mut().zip(&pixels) {
                if let Some(pixel) = pixel {
                    prefetch(pixel.as_ptr().wrapping_add(TILE * self.inputs + i));
                    let x = load(simd, pixel, i);
                    *vector = match norm {
                        Some((scale, shift)) => math::silu(x.fma(scale, shift)),
                        None => x,
                    };
                }
            }
            for (point, &vector) in
                winograd::transform_input(&square).as_flattened().iter().enumerate()
            {
                prefetch(points.as_ptr().wrapping_add(point * stride + i + self.inputs));
                store(vector, points, point * stride + i);
            }
        }
    }

    /// Transforms a tile's GEMM outputs back into pixels, and adds the bias and the residual.
    #[inline(always)]
    fn scatter<S: Simd>(
        &self,
        simd: S,
        tile: usize,
        channels: &Range<usize>,
        gemm_out: &[f32],
        stride: usize,
    ) {
        let (top, left) = self.corner(tile);
        let mut square = [[f32x16::splat(simd, 0.0); SIDE]; SIDE];
        for i in vectors(channels.len()) {
            for (point, vector) in square.as_flattened_mut().iter_mut().enumerate() {
                prefetch(gemm_out.as_ptr().wrapping_add(point * stride + i + PANEL_WIDTH));
                *vector = load(simd, gemm_out, point * stride + i);
            }
            let bias = load(simd, self.bias, channels.start + i);
            for (y, row) in (top..self.height).zip(&winograd::transform_output(&square)) {
                for (x, &sum) in (left..self.width).zip(row) {
                    let start = (y * self.width + x) * self.outputs + channels.start;
                    let ahead = start + i + TILE * self.outputs;
                    self.output.prefetch(ahead);
                    let mut value = sum + bias;
                    if let Some(residual) = self.residual {
                        prefetch(residual.as_ptr().wrapping_add(ahead));
                        value += load(simd, residual, start + i);
                    }
                    // SAFETY: a pixel belongs to one band and a channel to one panel, and each
                    // band meets each panel once.
                    unsafe {
                        self.output
                            .write(start + i, &value.as_slice()[..LANES.min(channels.len() - i)])
                    };
                }
            }
        }
    }
}
