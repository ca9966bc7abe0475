//! A rank's weights and adapters, and moving them off the device and back.

use std::sync::{Arc, Mutex};

use rollflow_kernels::Kernels;

use crate::error::{Computed, Result, listed, wrong_state};
use crate::memory::{self, DeviceBudget};
use crate::pipelines::EXPERTS;
use crate::sync::lock;
use crate::weights::{AdapterTable, Catalog, SwapFile, SwapTarget, Vote, WeightStream, Weights};

pub struct WeightStore {
    pub base: Weights,
    /// Each adapter keeps its slot, so one can change while requests use the others.
    pub adapters: AdapterTable,
    pub catalog: Arc<Catalog>,
    /// Where weights sleep, unless they go to pinned host memory.
    pub swap_file: Option<Arc<SwapFile>>,
    /// The size of one expert, if only the one at work is on the GPU.
    pub(super) offloaded_expert_bytes: Option<f64>,
    /// Present if the denoiser's blocks stream from the host.
    pub(super) stream: Option<WeightStream>,
    /// What a pass takes for copies of weights.
    pub(super) working_bytes: f64,
    /// Offloaded experts always stay on the host too, so evicting one costs no copy.
    pub(super) uploaded_expert: Mutex<Option<UploadedExpert>>,
}

pub struct UploadedExpert {
    expert: usize,
    weights: Arc<Weights>,
}

impl WeightStore {
    pub fn uploaded_expert(&self) -> Option<usize> {
        lock(&self.uploaded_expert).as_ref().map(|uploaded| uploaded.expert)
    }

    /// Frees the GPU's copies of weights that live on the host.
    pub(super) fn evict_copies(&self) {
        lock(&self.uploaded_expert).take();
        self.stream.iter().for_each(WeightStream::clear);
    }

    /// The weights with this expert on the GPU, or `None` if experts are not offloaded.
    pub(super) fn upload_expert(
        &self,
        kernels: &Kernels,
        expert: usize,
    ) -> candle_core::Result<Option<Arc<Weights>>> {
        if self.offloaded_expert_bytes.is_some() && self.uploaded_expert() != Some(expert) {
            // Graphs hold the addresses of the weights that are about to leave.
            kernels.forget_graphs()?;
            self.evict_copies();
            let weights = self.base.with_uploaded(kernels, &self.catalog, EXPERTS[expert])?.into();
            *lock(&self.uploaded_expert) = Some(UploadedExpert { expert, weights });
        }
        Ok(lock(&self.uploaded_expert).as_ref().map(|uploaded| uploaded.weights.clone()))
    }

    /// What copies of weights will take, and an offloaded expert if none is on the GPU yet.
    pub(super) fn pending_bytes(&self) -> f64 {
        let expert = self.offloaded_expert_bytes.filter(|_| self.uploaded_expert().is_none());
        self.working_bytes + expert.unwrap_or(0.0)
    }

    /// The base weights first, then each adapter's.
    fn all(&mut self) -> impl Iterator<Item = &mut Weights> {
        let adapters = self.adapters.iter_mut().map(|adapter| &mut adapter.weights);
        [&mut self.base].into_iter().chain(adapters)
    }

    /// With `discards`, base weights that a trainer has sent are dropped, since it will send them again.
    pub(super) fn swap_out(&mut self, kernels: &Kernels, discards: bool, vote: Vote) -> Result<()> {
        let swap_file = self.swap_file.clone();
        let target = SwapTarget { kernels, swap_file: swap_file.as_ref() };
        let copy =
            |(index, weights): (_, &mut Weights)| weights.swap_out(target, discards && index == 0);
        let copied = self.all().enumerate().try_for_each(copy);
        let copied = copied.and_then(|()| kernels.synchronize().computed());
        copied.and_then(|()| vote()).inspect_err(|_| self.all().for_each(Weights::drop_swapped))?;
        self.all().enumerate().for_each(|(index, weights)| weights.release(discards && index == 0));
        Ok(())
    }

    pub(super) fn swap_in(&mut self, kernels: &Kernels, vote: Vote) -> Result<()> {
        let [host_bytes, gpu_bytes] = [false, true].map(|on_gpu| {
            self.all().map(|weights| weights.swapped_bytes(on_gpu)).sum::<usize>() as f64
        });
        let advice = "free some, and wake it again";
        memory::require(host_bytes, "waking", advice)?;
        DeviceBudget::new(kernels).require_on_gpu(gpu_bytes, "waking", advice)?;
        let loaded =
            self.all().map(|weights| weights.swap_in(kernels)).collect::<Result<Vec<_>>>()?;
        kernels.synchronize().computed()?;
        vote()?;
        self.all().zip(loaded).for_each(|(weights, loaded)| weights.install(loaded));
        Ok(())
    }

    /// Fails if a sleep at level 2 has discarded weights that have not been sent again.
    pub fn check_complete(&self) -> Result<()> {
        let missing: Vec<_> =
            self.base.discarded().map(|index| &self.catalog.entries[index]).collect();
        if missing.is_empty() {
            return Ok(());
        }
        let counts: Vec<String> = missing
            .chunk_by(|one, next| one.component.name == next.component.name)
            .map(|run| format!("{} of {}", run.len(), run[0].component.name))
            .collect();
        let names: Vec<String> = missing.iter().map(|parameter| parameter.full_name()).collect();
        Err(wrong_state!(
            "sleep at level 2 discarded tensors that have not been sent again ({}): {}",
            counts.join(", "),
            listed(&names)
        ))
    }
}
