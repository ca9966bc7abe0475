//! A language model's completions as tensors, padded to `max_new_tokens`.

use crate::error::Result;
use crate::request::array::{Array, Arrays, ElementType};

const PADDING: i64 = -1;

#[derive(Clone, Copy)]
pub struct ScoredToken {
    pub token: u32,
    pub log_prob: f32,
}

/// Returns `tokens`, `log_probs` and `lengths`.
pub fn token_tensors(rows: &[Vec<ScoredToken>], width: usize) -> Result<Arrays> {
    let cells = || rows.iter().flat_map(|row| (0..width).map(|index| row.get(index)));
    let tokens = cells().map(|cell| cell.map_or(PADDING, |scored| scored.token.into()));
    let tokens = tokens.flat_map(i64::to_le_bytes).collect();
    let log_probs: Vec<f32> =
        cells().map(|cell| cell.map_or(0.0, |scored| scored.log_prob)).collect();
    let tensors = [
        ("tokens", Array::new(ElementType::I64, &[rows.len(), width], tokens)?),
        ("log_probs", Array::from_f32(&[rows.len(), width], &log_probs)?),
        ("lengths", Array::indices(rows.iter().map(Vec::len))),
    ];
    Ok(tensors.map(|(name, array)| (name.to_owned(), array)).into())
}

/// The reverse of [`token_tensors`], for two matrices of the same shape.
pub fn unpadded(tokens: &Array, log_probs: &Array) -> Vec<Vec<ScoredToken>> {
    let row = |row| {
        let pairs = tokens.at(&[row]).values().into_iter().zip(log_probs.at(&[row]).values());
        let unpadded = pairs.take_while(|(token, _)| *token != PADDING as f32);
        unpadded.map(|(token, log_prob)| ScoredToken { token: token as u32, log_prob }).collect()
    };
    (0..tokens.shape()[0]).map(row).collect()
}
