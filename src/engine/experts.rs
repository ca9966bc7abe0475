//! Where a denoiser's weights are when its turn comes. Experts that are offloaded take turns on the
//! GPU, and always stay on the host too, so leaving costs no copy.

use std::sync::{Arc, Mutex, MutexGuard};

use candle_core::Result;

use super::Engine;
use crate::layers::ForwardContext;
use crate::memory::DeviceBudget;
use crate::models::denoisers::Denoiser;
use crate::pipelines::EXPERTS;
use crate::sync::lock;
use crate::weights::{LoraStack, Weights};

#[derive(Default)]
pub struct Rotation {
    /// The size of one expert, if they take turns.
    bytes: Option<f64>,
    seated: Mutex<Option<(usize, Arc<Weights>)>>,
}

impl Rotation {
    pub fn new(bytes: Option<f64>) -> Self {
        Self { bytes, ..Self::default() }
    }

    fn seated(&self) -> MutexGuard<'_, Option<(usize, Arc<Weights>)>> {
        lock(&self.seated)
    }

    /// The copy is of the weights as they were.
    pub fn unseat(&self) {
        self.seated().take();
    }
}

/// An expert that is ready to run.
pub struct Seat<'a> {
    pub denoiser: &'a dyn Denoiser,
    engine: &'a Engine,
    uploaded: Option<Arc<Weights>>,
}

impl Seat<'_> {
    /// `stacks` has one for each sample.
    pub fn pass<'a>(&'a self, stacks: &'a [LoraStack]) -> ForwardContext<'a> {
        let mut pass = self.engine.divided_pass(stacks);
        pass.weights = self.uploaded.as_deref().unwrap_or(pass.weights);
        pass
    }
}

impl Engine {
    pub(super) fn seat(&self, expert: usize) -> Result<Seat<'_>> {
        if self.rotation.bytes.is_some() && self.seated() != Some(expert) {
            // Graphs hold the addresses of the weights that are about to leave.
            self.kernels().forget_graphs()?;
            self.rotation.unseat();
            let weights = self.weights.with_uploaded(
                self.kernels(),
                &self.stager.catalog,
                EXPERTS[expert],
            )?;
            *self.rotation.seated() = Some((expert, Arc::new(weights)));
        }
        let uploaded = self.rotation.seated().as_ref().map(|(_, weights)| weights.clone());
        Ok(Seat { denoiser: self.pipeline().experts[expert].as_ref(), engine: self, uploaded })
    }

    pub(super) fn seated(&self) -> Option<usize> {
        self.rotation.seated().as_ref().map(|(expert, _)| *expert)
    }

    /// Where requests run, less the room for an expert if none is there yet.
    pub(super) fn room(&self) -> DeviceBudget<'_> {
        let promised = self.rotation.bytes.filter(|_| self.seated().is_none());
        DeviceBudget {
            pending_weight_bytes: promised.unwrap_or(0.0),
            ..DeviceBudget::new(self.kernels())
        }
    }
}
