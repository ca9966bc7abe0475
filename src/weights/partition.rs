//! Each rank's run of a parameter's first axis.

use std::ops::Range;

use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct Partition {
    /// By rank, and empty for one that holds nothing.
    rows: Vec<Range<usize>>,
    rank: usize,
}

impl Partition {
    pub fn new(rows: Vec<Range<usize>>, rank: usize) -> Self {
        Self { rows, rank }
    }

    pub(super) fn alone(rows: usize) -> Self {
        Self { rows: std::iter::once(0..rows).collect(), rank: 0 }
    }

    pub fn own(&self) -> Range<usize> {
        self.rows[self.rank].clone()
    }

    pub fn by_rank(&self) -> &[Range<usize>] {
        &self.rows
    }

    pub(super) fn seen_by(&self, rank: usize) -> Self {
        Self { rank, ..self.clone() }
    }

    /// All of another parameter's `rows`, for each rank that holds any of this one.
    pub(super) fn beside(&self, rows: usize) -> Self {
        let all = self.rows.iter().map(|own| 0..if own.is_empty() { 0 } else { rows });
        Self { rows: all.collect(), rank: self.rank }
    }
}
