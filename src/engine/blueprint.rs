//! A model whose configuration has been read, but none of its weights.

use std::borrow::Cow;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::hardware::Split;
use super::{Adapters, Change, Engine, Hardware, PROMPT_CACHE_BYTES, Rotation, Runner, Stager};
use super::{Edit, Extras, Order, Task, ar, ranks};
use crate::cache::{Calibration, LruCache};
use crate::checkpoint::Checkpoint;
use crate::error::{Result, failed, require};
use crate::files;
use crate::logging::seconds_since;
use crate::memory::DeviceBudget;
use crate::options::{EngineOptions, KernelChoice, SleepTo};
use crate::pipelines::{CALIBRATION_FILE, Model, Pipeline, Selection};
use crate::progress::Report;
use crate::rollout::{EngineInfo, Provenance, Request, Trajectory};
use crate::weights::{LoadOptions, Plan, Precision, SwapFile, WeightLoader};

/// Lets a wrong request fail before minutes of downloading and loading.
pub struct Blueprint<'a> {
    pub(super) options: &'a EngineOptions,
    pub(super) checkpoint: Checkpoint<'a>,
    pub hardware: Hardware,
    split: Split,
    pub plan: Plan,
    pub model: Model,
    pub text: ar::Settings,
}

impl<'a> Blueprint<'a> {
    pub fn open(
        options: &'a EngineOptions,
        selection: Selection,
        report: Report<'a>,
    ) -> Result<Self> {
        let hardware = Hardware::open(options)?;
        let checkpoint = Checkpoint::open(&options.model, options.revision.as_deref(), report)?;
        Self::of(checkpoint, hardware, options, &selection)
    }

    pub fn of(
        checkpoint: Checkpoint<'a>,
        hardware: Hardware,
        options: &'a EngineOptions,
        selection: &Selection,
    ) -> Result<Self> {
        let mut plan = Plan::default();
        let (mut model, mut text) =
            (Model::build(&checkpoint, selection, &mut plan)?, <_>::default());
        ranks::deal(&mut model, &mut plan, &options.parallel)?;
        let shared = || failed!("a new model is already shared");
        let split = match &mut model {
            Model::Diffusion(pipeline) => {
                Self::calibrate(
                    Arc::get_mut(pipeline).ok_or_else(shared)?,
                    &checkpoint,
                    options,
                    &plan,
                )?;
                hardware.split(options.offload, &plan, pipeline)?
            }
            Model::Language(language) => {
                require!(
                    options.teacache_calibration.is_none(),
                    "teacache_calibration applies only to a diffusion model"
                );
                let split = hardware.whole(options.offload, &plan)?;
                text = ar::Settings::new(
                    Arc::get_mut(language).ok_or_else(shared)?,
                    options,
                    &hardware.kernels,
                    plan.gpu_bytes(|_| true),
                )?;
                split
            }
        };
        Ok(Self { options, checkpoint, hardware, split, plan, model, text })
    }

    fn calibrate(
        pipeline: &mut Pipeline,
        checkpoint: &Checkpoint,
        options: &EngineOptions,
        plan: &Plan,
    ) -> Result<()> {
        let (place, json) = match &options.teacache_calibration {
            Some(path) => {
                let text = files::decode_text(&files::read(path)?);
                (path.display().to_string(), Some(text.and_then(|text| files::parse_json(&text))))
            }
            None if options.ignores_calibration => return Ok(()),
            None => (
                format!("{}/{CALIBRATION_FILE}", checkpoint.name()),
                checkpoint.local_json(CALIBRATION_FILE)?.map(Ok),
            ),
        };
        if let Some(json) = json {
            let taken = json
                .and_then(Calibration::from_json)
                .and_then(|own| pipeline.set_calibration(own, plan));
            taken.map_err(|error| error.within(place))?;
        }
        Ok(())
    }

    fn room(&self) -> DeviceBudget<'_> {
        DeviceBudget {
            pending_weight_bytes: self.split.gpu_bytes,
            ..DeviceBudget::new(&self.hardware.kernels)
        }
    }

    pub fn check_rollout(&self, request: &Request) -> Result<()> {
        let order = Order::Rollout(Cow::Borrowed(request), Extras::default());
        Task::new(&self.model, self.room(), order).map(drop)
    }

    pub fn check_replay(&self, trajectory: &Trajectory) -> Result<()> {
        let order =
            Order::Replay { trajectory: Cow::Borrowed(trajectory), means: false, lora: None };
        Task::new(&self.model, self.room(), order).map(drop)
    }

    pub fn commit(&self) -> Option<&str> {
        self.checkpoint.commit()
    }

    pub fn sources(&self) -> Result<WeightLoader<'_>> {
        WeightLoader::open(&self.plan, &self.checkpoint)
    }

    pub fn load(self) -> Result<Engine> {
        let (start, libraries) = (Instant::now(), self.hardware.kernels.cuda_libraries());
        tracing::info!(
            model = self.checkpoint.name(),
            revision = self.checkpoint.commit(),
            device = self.device_name(),
            cublaslt = libraries.map(|libraries| &libraries.cublaslt),
            "loading"
        );
        let is_alone = self.options.parallel.topology.world_size() == 1;
        let (mut engine, adapters) = if is_alone { self.assemble() } else { self.muster() }?;
        if !adapters.add.is_empty() {
            engine.change(Change::Adapters(adapters, Some("0".to_owned())))?;
        }
        tracing::info!(seconds = seconds_since(start), "loaded");
        Ok(engine)
    }

    /// This rank's engine, and the adapters that it is to start with.
    pub(super) fn assemble(self) -> Result<(Engine, Edit)> {
        let (options, threads) = (self.options, Hardware::threads(self.options)?);
        let split = self.split;
        let placement = LoadOptions {
            kernels: &self.hardware.kernels,
            dtype: options.dtype,
            is_offloaded: &|component| split.offloads(component),
        };
        let (sources, report) = (self.sources()?, self.checkpoint.report());
        let shelves = options.sleep_to == SleepTo::Disk || !self.hardware.kernels.is_gpu();
        let shelf = shelves.then(|| Arc::new(SwapFile::new(options.swap_dir())));
        shelf.iter().filter(|_| options.state_dir.is_some()).try_for_each(|own| own.check())?;
        // Adapters come first, so that a wrong one is found before the wait for the weights.
        let catalog = sources.catalog(placement)?;
        let stager = Stager::new(catalog, self.model.key_map(), options)?;
        let first_adapters = stager.listed(&options.lora, report)?;
        let weights =
            threads.install(|| sources.load(placement.kernels, &stager.catalog, report))?;
        let provenance = Provenance {
            model: self.checkpoint.name().to_owned(),
            revision: self.checkpoint.commit().map(str::to_owned),
            engine: self.engine_info(),
            weight_version: "0".to_owned(),
            adapters: Vec::new(),
        };
        let pool = self
            .model
            .language()
            .ok()
            .map(|own| threads.install(|| self.text.pool(own, placement.kernels)));
        let turn = (options.parallel.topology.world_size() > 1).then(Mutex::default);
        let engine = Engine {
            crew: None,
            members: vec![self.member(weights.bytes())],
            pool: Mutex::new(pool.transpose()?),
            model: self.model,
            text: self.text,
            weights,
            rotation: Rotation::new(split.expert_bytes),
            adapters: Adapters::new(options.max_loaded_loras),
            shelf,
            asleep: Vec::new(),
            versions: Mutex::default(),
            interrupt: Arc::default(),
            stager: Arc::new(stager),
            runner: Arc::new(Runner { kernels: self.hardware.kernels, threads, turn }),
            cuda_graphs: options.cuda_graphs,
            provenance,
            encoded: Mutex::new(LruCache::new(PROMPT_CACHE_BYTES)),
        };
        Ok((engine, first_adapters))
    }

    fn engine_info(&self) -> EngineInfo {
        let kernels = &self.hardware.kernels;
        let kernels_name = match self.options.kernels {
            KernelChoice::Fast => "fast",
            KernelChoice::Reference => "reference",
        };
        EngineInfo {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            device: self.device_name(),
            kernels: kernels_name.to_owned(),
            dtype: kernels.is_gpu().then_some(Precision::Bf16).or(self.options.dtype),
            cublaslt: kernels.cuda_libraries().map(|libraries| libraries.cublaslt.clone()),
            nvrtc: kernels.cuda_libraries().map(|libraries| libraries.nvrtc.clone()),
        }
    }

    /// cuBLASLt chooses its algorithm by a product's shape, so on GPUs these sizes can change bits.
    fn device_name(&self) -> String {
        let (kernels, topology) = (&self.hardware.kernels, self.options.parallel.topology);
        match (topology.tp_size, topology.sp_size) {
            (tp, sp) if kernels.is_gpu() && tp * sp > 1 => {
                format!("{}, tp {tp}, sp {sp}", kernels.device_name())
            }
            _ => kernels.device_name(),
        }
    }
}
