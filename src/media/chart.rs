//! A bar chart.

use std::ops::Range;

use image::{Rgb, RgbImage};

use super::font::{GLYPH, SLATE, write};

const SIZE: (u32, u32) = (960, 480);
const ACROSS: Range<u32> = 144..928;
const DOWN: Range<u32> = 64..400;
const SCALE: u32 = 2;
const LETTER: u32 = GLYPH * SCALE;
const RULES: u32 = 4;
const MOST_LABELS: usize = 10;
const BAR: Rgb<u8> = Rgb([110, 168, 254]);
const RULE: Rgb<u8> = Rgb([84, 90, 104]);

/// `bars` are places, rising, with their heights. Where several share a pixel, the tallest shows.
pub fn bar_chart(title: &str, axis: &str, bars: &[(usize, f64)]) -> RgbImage {
    let mut chart = RgbImage::from_pixel(SIZE.0, SIZE.1, SLATE);
    write(&mut chart, (ACROSS.start, LETTER), SCALE, title);
    centre(&mut chart, (ACROSS.start.midpoint(ACROSS.end), SIZE.1 - 2 * LETTER), axis);

    let tallest = bars.iter().map(|bar| bar.1).fold(0.0, f64::max);
    let level = |share: f64| DOWN.end - (share * DOWN.len() as f64).round() as u32;
    for rule in 0..=if tallest > 0.0 { RULES } else { 0 } {
        let share = f64::from(rule) / f64::from(RULES);
        fill(&mut chart, ACROSS, level(share)..level(share) + 1, RULE);
        let label = if rule == 0 { "0".to_owned() } else { format!("{:.1e}", share * tallest) };
        let left = (ACROSS.start - GLYPH).saturating_sub(LETTER * label.len() as u32);
        write(&mut chart, (left, level(share) - GLYPH), SCALE, &label);
    }

    let (Some(&(first, _)), Some(&(last, _))) = (bars.first(), bars.last()) else { return chart };
    let places = last - first + 1;
    let edge = |place: usize| ACROSS.start + ((place - first) * ACROSS.len() / places) as u32;
    for &(place, height) in bars {
        let (left, right) = (edge(place), edge(place + 1));
        let gap = (right - left) / 8;
        // A bar of no height still shows that its place was measured, and any other stands above it.
        let top = match height > 0.0 {
            true => level(height / tallest).min(DOWN.end - 5),
            false => DOWN.end - 2,
        };
        fill(&mut chart, left + gap..(right - gap).max(left + 1), top..DOWN.end, BAR);
    }
    for place in (first..=last).step_by(places.div_ceil(MOST_LABELS)) {
        let middle = edge(place).midpoint(edge(place + 1));
        centre(&mut chart, (middle, DOWN.end + GLYPH), &place.to_string());
    }
    chart
}

fn centre(chart: &mut RgbImage, (middle, top): (u32, u32), text: &str) {
    write(chart, (middle.saturating_sub(LETTER * text.len() as u32 / 2), top), SCALE, text);
}

fn fill(chart: &mut RgbImage, across: Range<u32>, down: Range<u32>, colour: Rgb<u8>) {
    down.for_each(|y| across.clone().for_each(|x| chart.put_pixel(x, y, colour)));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn height(chart: &RgbImage, share: f64) -> usize {
        let x = ACROSS.start + (share * ACROSS.len() as f64) as u32;
        DOWN.filter(|&y| *chart.get_pixel(x, y) == BAR).count()
    }

    #[test]
    fn bars_are_in_proportion_and_in_their_places() {
        let chart = bar_chart("", "", &[(2, 4e-7), (3, 1e-7), (5, 0.0)]);
        let heights = [0.125, 0.375, 0.625, 0.875].map(|share| height(&chart, share));
        assert_eq!(heights, [DOWN.len(), DOWN.len() / 4, 0, 2]);
    }

    #[test]
    fn one_tall_bar_shows_among_more_bars_than_pixels() {
        let bars: Vec<_> = (0..10_000).map(|at| (at, f64::from(u8::from(at == 5_000)))).collect();
        assert_eq!(height(&bar_chart("", "", &bars), 0.5), DOWN.len());
    }
}
