//! A JPEG's header segments, read to detect truncation and to estimate the decoder's memory.

#[derive(Default)]
pub struct JpegLayout {
    /// False if the file is truncated. The decoder would silently fill in the rest with grey.
    pub is_whole: bool,
    /// Whether the file has several scans, whose coefficients the decoder must all keep.
    has_scans: bool,
    /// Each component's blocks in one MCU.
    samples: Vec<u64>,
}

impl JpegLayout {
    pub fn of(file: &[u8]) -> Self {
        let mut layout = Self::default();
        let mut rest = &file[2..];
        while let [0xff, marker @ (0xc0..=0xcf | 0xdb..=0xfe), high, low, ..] = *rest {
            let length = usize::from(u16::from_be_bytes([high, low]));
            if let (0xc0..=0xc2, Some(components)) = (marker, rest.get(10..2 + length)) {
                let factors = components.iter().skip(1).step_by(3);
                layout.samples = factors.map(|byte| u64::from((byte >> 4) * (byte & 15))).collect();
                layout.has_scans = marker == 0xc2;
            }
            rest = rest.get(2 + length..).unwrap_or_default();
        }
        layout.has_scans |= match *rest {
            [0xff, 0xda, _, _, components, ..] => usize::from(components) < layout.samples.len(),
            _ => true,
        };
        // A thumbnail has an end marker of its own, which is why the segments were stepped over.
        layout.is_whole = rest.windows(2).any(|marker| marker == [0xff, 0xd9]);
        layout
    }

    pub fn coefficient_bytes(&self, width: u32, height: u32) -> u64 {
        const MAX_COMPONENTS: u64 = 4;
        let padded: u64 = [width, height].iter().map(|&side| u64::from(side) + 32).product();
        match self.samples.iter().max() {
            _ if !self.has_scans => 0,
            Some(&max @ 1..) => 2 * padded * self.samples.iter().sum::<u64>() / max,
            _ => 2 * padded * MAX_COMPONENTS,
        }
    }
}
