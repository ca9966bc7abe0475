//! A language model's trajectory: completions as tokens, padded to the most that were allowed.

use serde::{Deserialize, Serialize};

use super::{Array, Arrays, ElementType, Header, Trajectory};
use crate::error::{Result, require};

const PADDING: f32 = -1.0;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Completion {
    pub text: String,
    pub finish_reason: Finish,
}

/// In SGLang's shape.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Finish {
    /// At a token or a string.
    Stop {
        matched: serde_json::Value,
    },
    Length {
        length: usize,
    },
    Abort {
        message: String,
    },
}

/// `tokens`, `log_probs` and `lengths`, of rows of tokens with their log-probabilities.
pub fn padded(rows: &[Vec<(u32, f32)>], width: usize) -> Result<Arrays> {
    let places = || rows.iter().flat_map(|row| (0..width).map(|at| row.get(at)));
    let tokens =
        places().flat_map(|own| own.map_or(PADDING as i64, |own| own.0.into()).to_le_bytes());
    let log_probs: Vec<f32> = places().map(|own| own.map_or(0.0, |own| own.1)).collect();
    let tensors = [
        ("tokens", Array::new(ElementType::I64, &[rows.len(), width], tokens.collect())?),
        ("log_probs", Array::from_f32(&[rows.len(), width], &log_probs)?),
        ("lengths", Array::indices(rows.iter().map(Vec::len))),
    ];
    Ok(tensors.map(|(name, array)| (name.to_owned(), array)).into())
}

impl Header {
    pub fn is_text(&self) -> bool {
        self.completions.is_some()
    }
}

impl Trajectory {
    /// Each row's tokens and their log-probabilities.
    pub(crate) fn written(&self) -> Result<Vec<Vec<(u32, f32)>>> {
        let (tokens, log_probs) = (self.required("tokens")?, self.required("log_probs")?);
        let row = |row| {
            let pairs = tokens.at(&[row]).values().into_iter().zip(log_probs.at(&[row]).values());
            pairs
                .take_while(|(token, _)| *token != PADDING)
                .map(|(token, log_prob)| (token as u32, log_prob))
                .collect()
        };
        Ok((0..self.rows()).map(row).collect())
    }

    pub(super) fn check_text(&self) -> Result<()> {
        let (request, rows) = (&self.header.request, self.rows());
        request.check_kind(true)?;
        for name in ["input_ids", "max_new_tokens", "temperature"] {
            require!(
                request.given().any(|own| own == name),
                "the trajectory's request has no `{name}`"
            );
        }
        let groups = rows / request.group_size();
        let lists = [
            ("input_ids", request.input_ids.as_ref().map(Vec::len), groups),
            ("prompts", request.prompts.as_ref().map(Vec::len), groups),
            ("messages", request.messages.as_ref().map(Vec::len), groups),
            ("completions", self.header.completions.as_ref().map(Vec::len), rows),
        ];
        for (name, length, expected) in lists {
            require!(
                length.is_none_or(|own| own == expected),
                "the trajectory needs {expected} {name}"
            );
        }
        let shape = [rows, request.max_new_tokens.unwrap_or(0)];
        for name in ["tokens", "log_probs"] {
            let found = self.required(name)?;
            require!(
                found.shape() == shape,
                "tensor {name} is {found:?}, but the request makes it {shape:?}"
            );
        }
        self.required("log_probs")?.check_finite("log_probs")?;
        let expected = padded(&self.written()?, shape[1])?;
        for name in
            self.tensors.keys().chain(expected.keys()).filter(|name| *name != "prompt_index")
        {
            require!(
                expected.get(name) == Some(self.required(name)?),
                "tensor {name} does not belong with the trajectory's tokens"
            );
        }
        Ok(())
    }
}
