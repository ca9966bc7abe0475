//! Changing a runner's weights, in two halves.
//!
//! 1. [`WeightUpdater`] reads, checks and packs what a trainer sends. It needs only the catalog of
//!    names and shapes, so requests go on running meanwhile.
//! 2. [`ModelRunner::apply`] makes the change on one rank. It first does all that can fail without
//!    altering anything that is read, then votes with the other ranks, and only then swaps.

use std::sync::Arc;

use serde_json::Value;

use super::hardware::Hardware;
use super::model_runner::{MemoryTag, ModelRunner};
use crate::checkpoint::{Checkpoint, Tensors, WeightPath};
use crate::error::{Computed, Result, wrong_state};
use crate::lora::{AdapterLimits, AdapterLoader, AdapterSpec, BaseModel, KeyMap, TargetExpert};
use crate::memory;
use crate::options::{EngineOptions, LoraScaling};
use crate::progress::{Report, SILENT};
use crate::weights::{
    Adapter, Catalog, LANGUAGE_MODEL, SharedBucket, StagedWeights, SwapTarget, Vote,
};

pub struct WeightUpdater {
    pub catalog: Arc<Catalog>,
    /// Loads an adapter whether or not this engine takes adapters.
    pub adapter_loader: AdapterLoader,
    options: EngineOptions,
}

/// An adapter from `--lora`, and the scale that it is to be active at.
pub struct ScaledAdapter {
    pub adapter: Adapter,
    pub scale: f64,
}

impl WeightUpdater {
    pub fn new(
        catalog: Catalog,
        base: BaseModel,
        key_map: KeyMap,
        options: &EngineOptions,
    ) -> Result<Self> {
        let limits = AdapterLimits {
            target_modules: options.lora_target_modules.clone(),
            is_extended: options.lora_scaling == LoraScaling::Extended,
            max_rank: options.max_lora_rank,
        };
        let catalog = Arc::new(catalog);
        let adapter_loader = AdapterLoader::new(catalog.clone(), base, key_map, limits)?;
        Ok(Self { catalog, adapter_loader, options: options.clone() })
    }

    pub fn check_takes_adapters(&self) -> Result<()> {
        self.options.takes_adapters().then_some(()).ok_or_else(|| {
            wrong_state!("this engine takes full weights, not adapters; send merged weights, or start it with --enable-lora")
        })
    }

    pub fn check_takes_weights(&self) -> Result<()> {
        let takes_both = self.catalog.component(LANGUAGE_MODEL).is_ok();
        (takes_both || !self.options.takes_adapters()).then_some(()).ok_or_else(|| {
            wrong_state!(
                "this engine takes adapters, not full weights; send an adapter to PUT /v1/adapters/NAME, \
                 or start it without --enable-lora and --lora"
            )
        })
    }

    /// The runner's threads are busy with requests, so staging starts its own.
    fn in_new_pool<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        Hardware::threads(&self.options)?.install(work)
    }

    pub fn stage_tensors(
        &self,
        tensors: &Tensors,
        targets: Option<&[String]>,
    ) -> Result<StagedWeights> {
        self.check_takes_weights()?;
        self.in_new_pool(|| self.catalog.stage(tensors, targets))
    }

    pub fn stage_checkpoint(
        &self,
        model: &str,
        targets: Option<&[String]>,
    ) -> Result<StagedWeights> {
        self.check_takes_weights()?;
        self.in_new_pool(|| {
            // The engine's own model is read at its revision, and with whatever stood in for a component.
            if model == self.options.model {
                return self
                    .catalog
                    .stage_checkpoint(&self.adapter_loader.base.checkpoint()?, targets);
            }
            match WeightPath::of_file(model, None, SILENT)?
                .map(|path| path.file())
                .transpose()?
                .flatten()
            {
                Some(file) => self.catalog.stage_file(&file, targets),
                None => {
                    self.catalog.stage_checkpoint(&Checkpoint::open(model, None, SILENT)?, targets)
                }
            }
        })
    }

    pub fn stage_adapter(
        &self,
        name: &str,
        tensors: &Tensors,
        peft_config: &Value,
    ) -> Result<Adapter> {
        self.check_takes_adapters()?;
        self.in_new_pool(|| self.adapter_loader.load_tensors(name, tensors, peft_config))
    }

    /// For `tensors` that lie in `bucket`. It uses the GPU, so it runs between two batches.
    pub fn stage_shared_adapter(
        &self,
        name: &str,
        tensors: &Tensors,
        peft_config: &Value,
        bucket: SharedBucket,
    ) -> Result<Adapter> {
        self.check_takes_adapters()?;
        self.adapter_loader.load_shared(name, tensors, peft_config, bucket)
    }

    pub fn stage_adapter_file(
        &self,
        name: &str,
        path: &str,
        expert: TargetExpert,
        alpha: Option<f64>,
        report: Report,
    ) -> Result<Adapter> {
        self.check_takes_adapters()?;
        self.in_new_pool(|| self.adapter_loader.load_file(name, path, expert, alpha, report))
    }

    /// Takes adapters as `--lora` names them.
    pub fn stage_adapter_specs(
        &self,
        specs: &[String],
        report: Report,
    ) -> Result<Vec<ScaledAdapter>> {
        let stage = |spec: &String| {
            let AdapterSpec { name, path, experts, scale } = AdapterSpec::parse(spec)?;
            let adapter = self.stage_adapter_file(name, path, experts, None, report)?;
            Ok(ScaledAdapter { adapter, scale: scale.unwrap_or(1.0) })
        };
        specs.iter().map(stage).collect()
    }
}

/// One rank's part of a change. Weight versions, and which adapters are active, are the engine's.
pub enum ModelUpdate {
    Weights(StagedWeights),
    Adapters { add: Vec<Adapter>, remove: Option<String> },
    Sleep { tags: Vec<MemoryTag>, discards: bool },
    Wake(Vec<MemoryTag>),
}

impl ModelRunner {
    /// What staging full weights on the GPU leaves free, for the trainer and for running requests: a
    /// quarter of the memory that the weights and the KV cache do not hold.
    pub fn staging_reserve(&self) -> Result<usize> {
        let kernels = self.kernels();
        let total = kernels.gpu_memory(0).computed()?.map_or(0, |gpu| gpu.total as usize);
        let language = self.model.language().ok().filter(|_| self.kv_cache.is_some());
        let kv_cache =
            language.map_or(0, |model| self.llm.num_pages * model.page_shape.bytes(kernels));
        Ok(total.saturating_sub(self.weights.base.gpu_bytes() + kv_cache) / 4)
    }

    /// `vote` returns once every rank has come as far, and fails if one could not.
    pub fn apply(&mut self, update: ModelUpdate, vote: Vote) -> Result<()> {
        let applied = match update {
            ModelUpdate::Weights(staged) => self.apply_weights(staged, vote),
            ModelUpdate::Adapters { add, remove } => self.apply_adapters(add, remove, vote),
            ModelUpdate::Sleep { tags, discards } => self.sleep(&tags, discards, vote),
            ModelUpdate::Wake(tags) => self.wake(&tags, vote),
        };
        if !self.asleep.is_empty() {
            // This fails only for a GPU that is lost, which the next use of it reports.
            self.kernels().release_working_memory().ok();
            // Whoever sleeps to disk is short of host memory.
            if self.weights.swap_file.is_some() {
                self.kernels().release_pinned_pool();
            }
            self.compute.threads.broadcast(|_| memory::trim_allocators());
            memory::release_huge_pages();
        }
        applied
    }

    /// New weights are written in place, so CUDA graphs outlive a sync.
    fn apply_weights(&mut self, staged: StagedWeights, vote: Vote) -> Result<()> {
        let store = &mut self.weights;
        store.evict_copies();
        let target =
            SwapTarget { kernels: &self.compute.kernels, swap_file: store.swap_file.as_ref() };
        let is_asleep = self.asleep.contains(&MemoryTag::Weights);
        let prepared = store.base.prepare_commit(target, &staged, is_asleep)?;
        vote()?;
        store.base.commit(target.kernels, prepared)?;
        drop(staged);
        // Shards that came through NCCL lay in the pool, and the trainer needs that memory back.
        let is_worker = self.mesh.as_ref().is_some_and(|mesh| mesh.rank > 0);
        if is_worker { self.kernels().release_spare_memory().computed() } else { Ok(()) }
    }

    /// This may run between the batches of requests that use none of these adapters.
    pub fn apply_adapters(
        &self,
        add: Vec<Adapter>,
        remove: Option<String>,
        vote: Vote,
    ) -> Result<()> {
        let target =
            SwapTarget { kernels: self.kernels(), swap_file: self.weights.swap_file.as_ref() };
        let is_asleep = self.asleep.contains(&MemoryTag::Weights);
        self.weights.adapters.write().commit(target, add, remove.as_deref(), is_asleep, vote)
    }

    /// Graphs and an uploaded expert are made again when they are needed, so any tag frees them.
    fn sleep(&mut self, tags: &[MemoryTag], discards: bool, vote: Vote) -> Result<()> {
        self.kernels().forget_graphs().computed()?;
        self.weights.evict_copies();
        if MemoryTag::Weights.is_among(tags) {
            // If they are asleep already, this moves out what a sync has left on the GPU since.
            let discards = discards && !self.asleep.contains(&MemoryTag::Weights);
            self.weights.swap_out(&self.compute.kernels, discards, vote)?;
        } else {
            vote()?;
        }
        self.kv_cache.take_if(|_| MemoryTag::KvCache.is_among(tags));
        let is_asleep = |tag: &MemoryTag| tag.is_among(tags) || self.asleep.contains(tag);
        self.asleep = MemoryTag::ALL.into_iter().filter(is_asleep).collect();
        Ok(())
    }

    fn wake(&mut self, tags: &[MemoryTag], vote: Vote) -> Result<()> {
        let kernels = &self.compute.kernels;
        let needs_kv_cache = MemoryTag::KvCache.is_among(tags) && self.kv_cache.is_none();
        let language = self.model.language().ok().filter(|_| needs_kv_cache);
        let kv_cache =
            language.map(|model| self.llm.allocate_kv_cache(model, kernels)).transpose()?;
        if MemoryTag::Weights.is_among(tags) {
            self.weights.swap_in(kernels, vote)?;
        } else {
            vote()?;
        }
        self.kv_cache = self.kv_cache.take().or(kv_cache);
        self.asleep.retain(|tag| !tag.is_among(tags));
        Ok(())
    }
}
