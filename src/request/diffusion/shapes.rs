//! The shapes that a request's tensors are held to.

use crate::error::{Result, require};
use crate::request::array::Array;

pub struct Shapes {
    pub num_prompts: usize,
    /// Over all prompts. A result has a row for each.
    pub num_samples: usize,
    /// Of one sample.
    pub latent: Vec<usize>,
    /// `[frames, height, width, channels]`.
    pub pixels: Vec<usize>,
}

/// `axes` are one prompt's. An axis that is `None` may have any length, and the error calls it `free`.
pub(super) fn check_shape(
    name: &str,
    array: &Array,
    num_prompts: usize,
    axes: &[Option<usize>],
    free: &str,
) -> Result<()> {
    let needed = [&[Some(num_prompts)], axes].concat();
    let shape = array.shape();
    let fits = |(&size, needed): (&usize, &Option<usize>)| {
        needed.map_or(size > 0, |needed| needed == size)
    };
    let described: Vec<String> =
        needed.iter().map(|axis| axis.map_or(free.to_owned(), |size| size.to_string())).collect();
    require!(
        field = name,
        shape.len() == needed.len() && shape.iter().zip(&needed).all(fits),
        "tensor {name} has shape {shape:?}, but the request needs [{}]",
        described.join(", ")
    );
    Ok(())
}
