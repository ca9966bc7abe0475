//! A model whose configuration has been read, but none of its weights.

use std::sync::Mutex;

use rollflow_kernels::{Isa, Kernels};

use super::{Device, Engine, EngineOptions, KernelChoice, PROMPT_CACHE_BYTES, diffusion};
use crate::cache::Recent;
use crate::checkpoint::Checkpoint;
use crate::error::{Result, failed, require};
use crate::pipelines::{self, Pipeline, Selection};
use crate::progress::Report;
use crate::rollout::{EngineInfo, Provenance, Request, Trajectory};
use crate::weights::{Plan, Sources};

const MOST_THREADS: usize = 1024;

/// Lets a wrong request fail before minutes of downloading and loading.
pub struct Blueprint<'a> {
    options: &'a EngineOptions,
    report: Report<'a>,
    checkpoint: Checkpoint<'a>,
    pub plan: Plan,
    pub pipeline: Box<dyn Pipeline>,
}

impl<'a> Blueprint<'a> {
    pub fn open(
        options: &'a EngineOptions,
        selection: Selection,
        report: Report<'a>,
    ) -> Result<Self> {
        require!(
            !matches!(options.device, Device::Cuda(_)),
            "this build of rollflow has no CUDA support; use the cpu device"
        );
        let threads = options.threads.unwrap_or(1);
        require!(
            (1..=MOST_THREADS).contains(&threads),
            "threads must be from 1 to {MOST_THREADS}, not {threads}"
        );
        let checkpoint = Checkpoint::open(&options.model, options.revision.as_deref(), report)?;
        let mut plan = Plan::default();
        let pipeline = pipelines::build(&checkpoint, &selection, &mut plan)?;
        Ok(Self { options, report, checkpoint, plan, pipeline })
    }

    pub fn check_rollout(&self, request: &Request) -> Result<()> {
        diffusion::check_rollout(self.pipeline.as_ref(), request)
    }

    pub fn check_replay(&self, trajectory: &Trajectory) -> Result<()> {
        diffusion::replay_recipe(self.pipeline.as_ref(), trajectory, false).map(drop)
    }

    pub fn sources(&self) -> Result<Sources<'_>> {
        Sources::open(&self.plan, &self.checkpoint)
    }

    pub fn load(self) -> Result<Engine> {
        let options = self.options;
        let threads =
            rayon::ThreadPoolBuilder::new().num_threads(options.threads.unwrap_or(0)).build();
        let threads = threads.map_err(|error| failed!("cannot start threads: {error}"))?;
        let sources = self.sources()?;
        let weights = threads.install(|| sources.load(options.dtype, self.report))?;
        let (kernels, kernels_name) = match options.kernels {
            KernelChoice::Fast => (Kernels::Fast(Isa::best()), "fast"),
            KernelChoice::Reference => (Kernels::Reference, "reference"),
        };
        let provenance = Provenance {
            model: self.checkpoint.name().to_owned(),
            revision: self.checkpoint.commit().map(str::to_owned),
            engine: EngineInfo {
                version: env!("CARGO_PKG_VERSION").to_owned(),
                device: "cpu".to_owned(),
                kernels: kernels_name.to_owned(),
                dtype: options.dtype,
            },
            weight_version: "0".to_owned(),
            adapters: Vec::new(),
        };
        let encoded = Mutex::new(Recent::new(PROMPT_CACHE_BYTES));
        Ok(Engine { pipeline: self.pipeline, weights, kernels, threads, provenance, encoded })
    }
}
