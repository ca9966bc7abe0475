//! The engine as a library, and as commands use it: one request at a time, on the caller's thread.

use std::sync::{Arc, Mutex, mpsc};
use std::time::Instant;

use rollflow_kernels::Tensor;

use super::control::{self, Change};
use super::diffusion::{self, EncoderCache, Hooks};
use super::policy::{Activation, AdapterEdit, Policies};
use super::request::{EngineRequest, run_batch};
use super::state::EngineState;
use crate::cache::PagePool;
use crate::checkpoint::Tensors;
use crate::error::{Result, failed};
use crate::executor::{Executor, Launched};
use crate::interrupt::CancelFlag;
use crate::logging::seconds_since;
use crate::memory::Limits;
use crate::options::EngineOptions;
use crate::pipelines::Model;
use crate::progress::{Report, SILENT};
use crate::request::{self, Output, Params, RawRequest, Replay, ReplayOptions};
use crate::request::{RequestOutput, Trajectory};
use crate::runner::{ModelLoader, WeightUpdater};

/// A model with its weights in memory. A change to it that fails changes nothing.
pub struct Engine {
    pub(super) state: EngineState,
    pub(crate) updater: Arc<WeightUpdater>,
}

impl Engine {
    /// Loads the components that `options` names, or all of them.
    pub fn load(options: &EngineOptions) -> Result<Self> {
        Self::start(ModelLoader::open(options, options.selection(true, true), SILENT)?)
    }

    pub(crate) fn start(loader: ModelLoader) -> Result<Self> {
        let start = Instant::now();
        let provenance = loader.provenance()?;
        tracing::info!(
            model = provenance.model,
            revision = provenance.revision,
            device = provenance.engine.device,
            cublaslt = provenance.engine.cublaslt,
            cudnn = provenance.engine.cudnn,
            "loading"
        );
        let policies = Policies::new(provenance, loader.options.max_loaded_loras);
        let Launched { executor, updater, adapters } = Executor::launch(loader)?;
        let state = EngineState {
            page_pool: Mutex::new(PagePool::new(executor.runner.llm.num_pages)),
            executor: Arc::new(executor),
            policies,
            encoder_cache: Arc::new(EncoderCache::new(usize::MAX)),
        };
        let mut engine = Self { state, updater: Arc::new(updater) };
        if !adapters.is_empty() {
            let version = Some(engine.weight_version().to_owned());
            engine.change(Change::Adapters(AdapterEdit::activating(adapters), version))?;
        }
        tracing::info!(seconds = seconds_since(start), "loaded");
        Ok(engine)
    }

    pub fn rollout(&self, request: &RawRequest) -> Result<Trajectory> {
        self.rollout_reporting(request, SILENT)
    }

    pub(crate) fn rollout_reporting(
        &self,
        request: &RawRequest,
        report: Report,
    ) -> Result<Trajectory> {
        let params = request::check(self.model(), Limits::NONE, request.clone())?;
        let output = self.run(&params, report)?;
        params.into_trajectory(output)
    }

    /// Scores a trajectory's stochastic steps, or its tokens, under this engine's weights.
    pub fn replay(&self, trajectory: &Trajectory) -> Result<Replay> {
        self.replay_with(trajectory, ReplayOptions::default())
    }

    /// [`replay`](Self::replay), also returning each step's mean.
    pub fn replay_with_means(&self, trajectory: &Trajectory) -> Result<Replay> {
        self.replay_with(trajectory, ReplayOptions { outputs: vec![Output::Means], lora: None })
    }

    fn replay_with(&self, trajectory: &Trajectory, options: ReplayOptions) -> Result<Replay> {
        let params = request::check_replay(self.model(), Limits::NONE, trajectory, options)?;
        Replay::new(trajectory, self.run(&params, SILENT)?)
    }

    /// Runs a checked request to its end.
    pub(crate) fn run(&self, params: &Params, report: Report) -> Result<RequestOutput> {
        let runner = self.state.runner();
        runner.check_ready()?;
        runner.compute.run(|| {
            let (sender, progress) = mpsc::channel();
            let on_progress = Box::new(move |progress| _ = sender.send(progress));
            let hooks = Hooks { on_progress: Some(on_progress), previews: None };
            let request = EngineRequest::new(params, hooks);
            let plan = request.plan(&runner.model, runner.budget())?;
            let mut running = request.start(plan, &self.state, &CancelFlag::default());
            loop {
                run_batch(&self.state, [&mut running].into_iter(), &diffusion::forward);
                progress.try_iter().for_each(report);
                if let Some(result) = running.result().take() {
                    return result;
                }
            }
        })
    }

    /// It starts at `0`, and each update of weights or adapters counts it up.
    pub fn weight_version(&self) -> &str {
        self.state.policies.latest_version()
    }

    /// Replaces the weights that a safetensors document names as `{component}.{published name}`.
    pub fn update_weights(&mut self, safetensors: &[u8]) -> Result<()> {
        let staged = self.updater.stage_tensors(&Tensors::message(safetensors.into())?.0, None)?;
        self.change(Change::Weights(staged, None))
    }

    /// Loads a published adapter, `[NAME=]PATH[@EXPERT][:SCALE]`, as the only active one.
    pub fn load_adapter(&mut self, adapter: &str) -> Result<()> {
        let adapters = self.updater.stage_adapter_specs(&[adapter.to_owned()], SILENT)?;
        self.change(Change::Adapters(AdapterEdit::activating(adapters), None))
    }

    /// Leaves only these of the loaded adapters active, without a new weight version.
    pub(crate) fn activate_only(&mut self, names: &[String]) -> Result<()> {
        let chosen = names.iter().map(|name| self.state.policies.at_last_scale(name)).collect();
        let edit = AdapterEdit { activation: Activation::Only(chosen), ..AdapterEdit::default() };
        self.change(Change::Adapters(edit, Some(self.weight_version().to_owned())))
    }

    pub fn unload_adapter(&mut self, name: &str) -> Result<()> {
        self.change(Change::Adapters(AdapterEdit::removing(name), None))
    }

    /// Gives its memory back. Until it wakes, it takes updates and refuses requests.
    pub fn sleep(&mut self) -> Result<()> {
        self.change(Change::Sleep { tags: Vec::new(), discards: false })
    }

    pub fn wake(&mut self) -> Result<()> {
        self.change(Change::Wake(Vec::new()))
    }

    pub fn is_sleeping(&self) -> bool {
        !self.state.runner().asleep.is_empty()
    }

    pub(crate) fn change(&mut self, change: Change) -> Result<()> {
        let compute = self.state.runner().compute.clone();
        compute.run(|| control::commit(&mut self.state, change))
    }

    pub(crate) fn model(&self) -> &Model {
        &self.state.runner().model
    }

    /// Changes what results call the model and its files.
    pub(crate) fn rename_paths(&mut self, rename: impl Fn(&str) -> String) {
        let provenance = &mut self.state.policies.provenance;
        let files = provenance.weight_files.values_mut().map(|file| &mut file.path);
        files.chain([&mut provenance.model]).for_each(|path| *path = rename(path));
    }

    pub(crate) fn is_on_gpu(&self) -> bool {
        self.state.runner().kernels().is_gpu()
    }

    pub(crate) fn set_cuda_graphs(&mut self, enabled: bool) -> Result<()> {
        let executor = Arc::get_mut(&mut self.state.executor);
        executor.ok_or_else(|| failed!("the engine is in use"))?.set_cuda_graphs(enabled)
    }

    /// The catalog's parameter at `index`, as a trainer would hold it.
    pub(crate) fn parameter(&self, index: usize) -> Result<Tensor> {
        self.state.runner().compute.run(|| self.state.executor.gather_parameter(index))
    }
}
