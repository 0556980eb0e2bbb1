//! Real Debian hosts on one machine.

mod image;

pub use image::image;
