//! Giving memory back, and taking it again.

use serde::{Deserialize, Serialize};

use crate::engine::Engine;
use crate::error::{Result, listed, wrong_state};
use crate::memory::{self, DeviceBudget};
use crate::weights::{SwapTarget, Vote, Weights};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Tag {
    Weights,
    KvCache,
    CudaGraph,
}

impl Tag {
    pub const ALL: [Self; 3] = [Self::Weights, Self::KvCache, Self::CudaGraph];

    pub fn name(self) -> &'static str {
        match self {
            Self::Weights => "weights",
            Self::KvCache => "kv_cache",
            Self::CudaGraph => "cuda_graph",
        }
    }
}

fn is_among(tag: Tag, tags: &[Tag]) -> bool {
    tags.is_empty() || tags.contains(&tag)
}

impl Engine {
    /// The model's weights and each adapter's, and whether a trainer is expected to send them again.
    fn stores(&mut self) -> impl Iterator<Item = (&mut Weights, bool)> {
        let adapters = self.adapters.table.iter_mut().map(|adapter| (&mut adapter.weights, false));
        [(&mut self.weights, true)].into_iter().chain(adapters)
    }

    pub(super) fn fall_asleep(
        &mut self,
        home: SwapTarget,
        tags: &[Tag],
        discards: bool,
        vote: Vote,
    ) -> Result<()> {
        if is_among(Tag::Weights, tags) && !self.asleep.contains(&Tag::Weights) {
            let copied = self
                .stores()
                .try_for_each(|(own, is_synced)| own.swap_out(home, discards && is_synced))
                .and_then(|()| vote());
            copied.inspect_err(|_| self.stores().for_each(|(own, _)| own.drop_swapped()))?;
            self.stores().for_each(|(own, is_synced)| own.release(discards && is_synced));
        } else {
            vote()?;
        }
        self.pool().take_if(|_| is_among(Tag::KvCache, tags));
        // All else is made again when it is needed, so any tag frees it.
        self.forget_prompts();
        self.asleep = Tag::ALL
            .into_iter()
            .filter(|&tag| is_among(tag, tags) || self.asleep.contains(&tag))
            .collect();
        Ok(())
    }

    pub(super) fn wake_up(&mut self, home: SwapTarget, tags: &[Tag], vote: Vote) -> Result<()> {
        let lacks_pool = is_among(Tag::KvCache, tags) && self.asleep.contains(&Tag::KvCache);
        let language = self.model.language().ok().filter(|_| lacks_pool);
        let pool = language.map(|own| self.text.pool(own, home.kernels)).transpose()?;
        let mut fetched = Vec::new();
        if is_among(Tag::Weights, tags) {
            let [on_host, on_gpu] = [false, true].map(|on_gpu| {
                self.stores().map(|(own, _)| own.swapped_bytes(on_gpu)).sum::<usize>()
            });
            let advice = "free some, and wake it again";
            memory::require(on_host as f64, "waking", advice)?;
            DeviceBudget::new(home.kernels).require_on_gpu(on_gpu as f64, "waking", advice)?;
            fetched =
                self.stores().map(|(own, _)| own.swap_in(home.kernels)).collect::<Result<_>>()?;
        }
        vote()?;
        self.stores().zip(fetched).for_each(|((own, _), fetched)| own.install(fetched));
        if pool.is_some() {
            *self.pool() = pool;
        }
        self.asleep.retain(|&tag| !is_among(tag, tags));
        Ok(())
    }

    pub(super) fn release_spare_memory(&self) {
        // It fails only for a GPU that is lost, which the next use of it reports.
        self.kernels().release_working_memory().ok();
        self.runner.threads.broadcast(|_| memory::trim_allocators());
        memory::release_huge_pages();
    }

    /// Why nothing can be generated, if that is so.
    pub(in crate::engine) fn check_ready(&self) -> Result<()> {
        if !self.asleep.is_empty() {
            let tags = serde_json::json!(self.asleep);
            return Err(wrong_state!("the engine is asleep, with the tags {tags}; wake it first"));
        }
        self.check_whole()
    }

    pub(super) fn check_whole(&self) -> Result<()> {
        let entries = &self.stager.catalog.entries;
        let missing: Vec<_> = self.weights.discarded().map(|at| &entries[at]).collect();
        if missing.is_empty() {
            return Ok(());
        }
        let components = missing.chunk_by(|one, next| one.component.name == next.component.name);
        let counts: Vec<String> =
            components.map(|own| format!("{} of {}", own.len(), own[0].component.name)).collect();
        let names: Vec<String> = missing.iter().map(|entry| entry.full_name()).collect();
        Err(wrong_state!(
            "sleep at level 2 discarded tensors that have not been sent again ({}): {}",
            counts.join(", "),
            listed(&names)
        ))
    }
}
