//! Pictures as files.

mod picture;
mod sheet;

pub use picture::{Format, JPEG_QUALITY, settings_in_png};
pub use sheet::contact_sheet;
