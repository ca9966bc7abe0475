//! Images and videos as files.

mod chart;
mod decode;
mod encode;
mod font;
mod jpeg;
mod mask;
mod orientation;
mod resize;
mod sheet;
mod video;

pub use chart::bar_chart;
pub use decode::{decode_image, decoding_bytes};
pub use encode::{Format, JPEG_QUALITY, settings_in_png};
pub use mask::{MaskConvention, over_white, read_mask};
pub use resize::{Filter, from_bytes, resize};
pub use sheet::contact_sheet;
pub use video::Container;
