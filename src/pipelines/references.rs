//! The sizes that editing pipelines give their reference images.

use super::Pipeline;

/// A width and a height.
pub type Size = (usize, usize);

/// The side of the square whose area diffusers' pipelines resize references to.
pub const REFERENCE_RESOLUTION: usize = 1024;

/// The sizes that FLUX.1 Kontext was trained at, from the tallest to the widest.
const KONTEXT_SIDES: [usize; 17] =
    [672, 688, 720, 752, 800, 832, 880, 944, 1024, 1104, 1184, 1248, 1328, 1392, 1456, 1504, 1568];

/// The size with the area of a square of this side, at the same aspect, in multiples of 32.
pub fn fit_area((width, height): Size, resolution: usize) -> Size {
    let aspect = width as f64 / height as f64;
    let width = (resolution.pow(2) as f64 * aspect).sqrt();
    let rounded = |side: f64| 32 * ((side / 32.0).round_ties_even() as usize).max(1);
    (rounded(width), rounded(width / aspect))
}

impl Pipeline {
    /// The size at which a reference is encoded, at a `reference_resolution` above 0.
    pub fn reference_size(&self, source: Size, resolution: usize) -> Size {
        if !self.defaults.has_size_buckets {
            return fit_area(source, resolution);
        }
        // As in diffusers, the aspect is that of the source cut to whole tokens.
        let multiple = self.geometry.size_multiple;
        let whole = |side: usize| (side / multiple).max(1) * multiple;
        let aspect = |(width, height): Size| width as f64 / height as f64;
        let wanted = aspect((whole(source.0), whole(source.1)));
        let distance = |size: &Size| (aspect(*size) - wanted).abs();
        let buckets = KONTEXT_SIDES.into_iter().zip(KONTEXT_SIDES.into_iter().rev());
        let nearest = buckets.min_by(|one, other| distance(one).total_cmp(&distance(other)));
        let (width, height) = nearest.unwrap_or_default();
        let scaled = |side: usize| whole(side * resolution / REFERENCE_RESOLUTION);
        (scaled(width), scaled(height))
    }
}
