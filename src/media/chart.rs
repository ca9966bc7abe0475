//! A bar chart.

use std::ops::Range;

use image::{Rgb, RgbImage};

use super::font::{BACKGROUND, GLYPH, write};

const SIZE: (u32, u32) = (960, 480);
const PLOT_X: Range<u32> = 144..928;
const PLOT_Y: Range<u32> = 64..400;
const SCALE: u32 = 2;
const LETTER: u32 = GLYPH * SCALE;
const GRID_LINES: u32 = 4;
const MAX_LABELS: usize = 10;
const BAR_COLOR: Rgb<u8> = Rgb([110, 168, 254]);
const GRID_COLOR: Rgb<u8> = Rgb([84, 90, 104]);

/// `bars` are rising x positions with heights. Where several share a pixel, the tallest shows.
pub fn bar_chart(title: &str, axis: &str, bars: &[(usize, f64)]) -> RgbImage {
    let mut chart = RgbImage::from_pixel(SIZE.0, SIZE.1, BACKGROUND);
    write(&mut chart, (PLOT_X.start, LETTER), SCALE, title);
    write_centered(&mut chart, (PLOT_X.start.midpoint(PLOT_X.end), SIZE.1 - 2 * LETTER), axis);

    let tallest = bars.iter().map(|bar| bar.1).fold(0.0, f64::max);
    let level = |fraction: f64| PLOT_Y.end - (fraction * PLOT_Y.len() as f64).round() as u32;
    for line in 0..=if tallest > 0.0 { GRID_LINES } else { 0 } {
        let fraction = f64::from(line) / f64::from(GRID_LINES);
        fill(&mut chart, PLOT_X, level(fraction)..level(fraction) + 1, GRID_COLOR);
        let label = if line == 0 { "0".to_owned() } else { format!("{:.1e}", fraction * tallest) };
        let left = (PLOT_X.start - GLYPH).saturating_sub(LETTER * label.len() as u32);
        write(&mut chart, (left, level(fraction) - GLYPH), SCALE, &label);
    }

    let (Some(&(first, _)), Some(&(last, _))) = (bars.first(), bars.last()) else { return chart };
    let positions = last - first + 1;
    let edge =
        |position: usize| PLOT_X.start + ((position - first) * PLOT_X.len() / positions) as u32;
    for &(position, height) in bars {
        let [left, right] = [position, position + 1].map(edge);
        let gap = (right - left) / 8;
        // A bar of no height still shows that it was measured, and any other stands above it.
        let top = match height > 0.0 {
            true => level(height / tallest).min(PLOT_Y.end - 5),
            false => PLOT_Y.end - 2,
        };
        fill(&mut chart, left + gap..(right - gap).max(left + 1), top..PLOT_Y.end, BAR_COLOR);
    }
    for position in (first..=last).step_by(positions.div_ceil(MAX_LABELS)) {
        let middle = edge(position).midpoint(edge(position + 1));
        write_centered(&mut chart, (middle, PLOT_Y.end + GLYPH), &position.to_string());
    }
    chart
}

fn write_centered(chart: &mut RgbImage, (middle, top): (u32, u32), text: &str) {
    write(chart, (middle.saturating_sub(LETTER * text.len() as u32 / 2), top), SCALE, text);
}

fn fill(chart: &mut RgbImage, xs: Range<u32>, ys: Range<u32>, color: Rgb<u8>) {
    ys.for_each(|y| xs.clone().for_each(|x| chart.put_pixel(x, y, color)));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn height(chart: &RgbImage, fraction: f64) -> usize {
        let x = PLOT_X.start + (fraction * PLOT_X.len() as f64) as u32;
        PLOT_Y.filter(|&y| *chart.get_pixel(x, y) == BAR_COLOR).count()
    }

    #[test]
    fn bars_are_in_proportion_and_in_their_positions() {
        let chart = bar_chart("", "", &[(2, 4e-7), (3, 1e-7), (5, 0.0)]);
        let heights = [0.125, 0.375, 0.625, 0.875].map(|fraction| height(&chart, fraction));
        assert_eq!(heights, [PLOT_Y.len(), PLOT_Y.len() / 4, 0, 2]);
    }

    #[test]
    fn one_tall_bar_shows_among_more_bars_than_pixels() {
        let bars: Vec<_> =
            (0..10_000).map(|index| (index, f64::from(u8::from(index == 5_000)))).collect();
        assert_eq!(height(&bar_chart("", "", &bars), 0.5), PLOT_Y.len());
    }
}
