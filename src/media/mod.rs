//! Pictures and videos as files.

mod chart;
mod jpeg;
mod lettering;
mod orientation;
mod picture;
mod sheet;
mod upload;
mod video;

pub use chart::bar_chart;
pub use picture::{Format, JPEG_QUALITY, settings_in_png};
pub use sheet::contact_sheet;
pub use upload::{decoding_bytes, read_picture};
pub use video::Container;
