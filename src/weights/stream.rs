//! `--offload layers`: weights that stay on the host, and are copied to the GPU shortly before each use.
//!
//! No model says in which order it uses its weights, so that is learned: after a weight, the one that
//! followed it last time is fetched. A wrong guess costs a copy, and never changes a result.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;

use candle_core::Result;
use rollflow_kernels::{Kernels, Matrix, Upload};

use super::{Location, MatrixId, Weights};
use crate::sync::lock;

pub struct WeightStream {
    /// How much is copied ahead: a block.
    lookahead_bytes: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    successors: HashMap<MatrixId, MatrixId>,
    last: Option<MatrixId>,
    /// In the order that they are expected in.
    arriving: VecDeque<(MatrixId, Upload)>,
}

impl WeightStream {
    pub fn new(lookahead_bytes: usize) -> Self {
        Self { lookahead_bytes, state: Mutex::default() }
    }

    /// Frees what has been copied ahead, which a sync outdates.
    pub fn clear(&self) {
        lock(&self.state).arriving.clear();
    }

    /// A copy on the GPU for work that is queued next, or `None` if the weight is not streamed.
    pub fn fetch(
        &self,
        kernels: &Kernels,
        weights: &Weights,
        id: MatrixId,
    ) -> Result<Option<Matrix>> {
        let spec = |id: MatrixId| &weights.slots[id.0].spec;
        if spec(id).location != Location::Streamed {
            return Ok(None);
        }
        // The state is taken out of its lock, since copying lends this thread to the pool.
        let mut state = std::mem::take(&mut *lock(&self.state));
        let State { successors, last, arriving } = &mut state;
        successors.extend(last.replace(id).map(|last| (last, id)));
        let upload = |id: MatrixId| kernels.upload_ahead(weights.matrix(id).plain()?);
        let mut fetch = || {
            let passed_over = arriving.iter().take_while(|(expected, _)| *expected != id).count();
            arriving.drain(..passed_over);
            let wanted =
                arriving.pop_front().map_or_else(|| upload(id), |(_, upload)| Ok(upload))?;
            while arriving.iter().map(|&(id, _)| spec(id).bytes()).sum::<usize>()
                < self.lookahead_bytes
            {
                let newest = arriving.back().map_or(id, |&(id, _)| id);
                let is_new = |next: &&MatrixId| arriving.iter().all(|(id, _)| id != *next);
                let Some(&next) = successors.get(&newest).filter(is_new) else { break };
                arriving.push_back((next, upload(next)?));
            }
            wanted.join()
        };
        let values = fetch();
        *lock(&self.state) = state;
        Ok(Some(weights.matrix(id).moved_to(values?)))
    }
}
