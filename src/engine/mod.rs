//! The engine: a loaded model that runs requests.

pub(crate) mod ar;
mod blueprint;
mod calibrate;
mod diffusion;
mod experts;
mod hardware;
mod lifecycle;
mod queue;
pub(crate) mod ranks;
mod registry;
mod service;
mod work;

use std::borrow::Cow;

use std::sync::{Arc, Mutex, MutexGuard};

use rollflow_kernels::Kernels;

use crate::cache::{LruCache, PagePool};
use crate::error::Result;
use crate::interrupt::{CancelFlag, Interrupt};
use crate::layers::ForwardContext;
use crate::options::EngineOptions;
use crate::pipelines::{EncodedPrompt, Model, Pipeline, is_text_encoder};
use crate::progress::{Report, SILENT};
use crate::rollout::request::Lora;
use crate::rollout::{AdapterInfo, Provenance, Replay, Request, Trajectory};
use crate::sync::lock;
use crate::weights::{LoraStack, SwapFile, Weights};
pub(crate) use blueprint::Blueprint;
pub(crate) use calibrate::GOOD_PSNR;
pub(crate) use diffusion::{
    Extras, INTERNALS, Preview, Previews, ReplyCost, replay_selection, resolved,
};
use experts::Rotation;
pub(crate) use hardware::Hardware;
pub(crate) use lifecycle::{Activation, Change, Edit, Stager, Status, Tag};
use lifecycle::{Adapters, Versions};
pub(crate) use queue::{Accepted, Pause, RequestMemory};
use ranks::{Crew, Member};
pub(crate) use service::{Capacity, Service, SharedBucket};
use work::Task;
pub(crate) use work::{Order, Outcome};

/// Encoded prompts are kept up to this size: about fifty of SD3's.
const PROMPT_CACHE_BYTES: usize = 256 << 20;

/// A model with its weights in memory. Nothing of the checkpoint's files is held open.
pub struct Engine {
    /// Its other ranks, which are dismissed before anything is freed.
    crew: Option<Crew>,
    members: Vec<Member>,
    pub(crate) model: Model,
    text: ar::Settings,
    /// A language model's, unless its KV cache is asleep.
    pool: Mutex<Option<PagePool>>,
    weights: Weights,
    rotation: Rotation,
    adapters: Adapters,
    shelf: Option<Arc<SwapFile>>,
    asleep: Vec<Tag>,
    versions: Mutex<Versions>,
    interrupt: Arc<Interrupt>,
    pub(crate) stager: Arc<Stager>,
    runner: Arc<Runner>,
    pub(crate) cuda_graphs: bool,
    provenance: Provenance,
    encoded: Mutex<LruCache<PromptKey, EncodedPrompt>>,
}

/// A prompt, its `max_sequence_length`, and the checksums and scales of the encoders' adapters.
type PromptKey = (String, usize, Vec<(String, f32)>);

/// The device and the threads, which work holds on to while it changes the engine.
struct Runner {
    kernels: Kernels,
    threads: rayon::ThreadPool,
    /// Ranks work through one caller's rounds at a time.
    turn: Option<Mutex<()>>,
}

impl Runner {
    fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        // Outside the pool, whose threads take on other work while they wait.
        let _ranks = self.turn.as_ref().map(lock);
        let _gpu = self.kernels.take_turn();
        self.threads.install(work)
    }
}

impl Engine {
    /// Loads the components that `options` names, or all of them.
    pub fn load(options: &EngineOptions) -> Result<Self> {
        Blueprint::open(options, options.selection(true, true), SILENT)?.load()
    }

    pub fn rollout(&self, request: &Request) -> Result<Trajectory> {
        self.rollout_reporting(request, SILENT)
    }

    /// Scores a trajectory's stochastic steps, or its tokens, under this engine's weights.
    pub fn replay(&self, trajectory: &Trajectory) -> Result<Replay> {
        self.replay_reporting(trajectory, false, None, SILENT)
    }

    /// [`replay`](Self::replay), also returning each step's mean.
    pub fn replay_with_means(&self, trajectory: &Trajectory) -> Result<Replay> {
        self.replay_reporting(trajectory, true, None, SILENT)
    }

    pub(crate) fn rollout_reporting(
        &self,
        request: &Request,
        report: Report,
    ) -> Result<Trajectory> {
        Ok(self
            .run_alone(Order::Rollout(Cow::Borrowed(request), Extras::default()), report)?
            .rolled()?
            .0)
    }

    pub(crate) fn replay_reporting(
        &self,
        trajectory: &Trajectory,
        means: bool,
        lora: Option<Vec<Lora>>,
        report: Report,
    ) -> Result<Replay> {
        self.run_alone(
            Order::Replay { trajectory: Cow::Borrowed(trajectory), means, lora },
            report,
        )?
        .replayed()
    }

    fn run_alone(&self, order: Order, report: Report) -> Result<Outcome> {
        self.check_ready()?;
        self.runner.run(|| {
            let mut running = Task::new(&self.model, self.room(), order)?.start(
                self,
                report,
                &CancelFlag::default(),
            );
            loop {
                work::tick(self, [&mut running].into_iter(), &|batch, lanes| {
                    diffusion::evaluate(self, batch, lanes)
                });
                if let Some(result) = running.result().take() {
                    return result;
                }
            }
        })
    }

    fn pipeline(&self) -> &Pipeline {
        match &self.model {
            Model::Diffusion(pipeline) => pipeline,
            Model::Language(_) => unreachable!("only a pipeline's tasks ask for it"),
        }
    }

    fn pool(&self) -> MutexGuard<'_, Option<PagePool>> {
        lock(&self.pool)
    }

    /// Drops what has been kept of earlier prompts.
    fn forget_prompts(&self) {
        self.prompts().clear();
        self.pool().iter_mut().for_each(PagePool::reset_prefix_cache);
    }

    /// What results call the model, in place of its path.
    pub(crate) fn rename_model(&mut self, name: &str) {
        name.clone_into(&mut self.provenance.model);
    }

    pub(crate) fn is_on_gpu(&self) -> bool {
        self.kernels().is_gpu()
    }

    fn kernels(&self) -> &Kernels {
        &self.runner.kernels
    }

    /// `stacks` has one for each sample.
    fn pass<'a>(&'a self, stacks: &'a [LoraStack]) -> ForwardContext<'a> {
        // A GPU is given a whole pass long before it has run it, so there is nothing to stop.
        let interrupt = (!self.is_on_gpu()).then_some(&*self.interrupt);
        ForwardContext::new(self.kernels(), &self.weights)
            .with_adapters(&self.adapters.table, stacks)
            .with_interrupt(interrupt)
    }

    /// The same for the denoiser or the language model, of which each rank has a share.
    fn divided_pass<'a>(&'a self, stacks: &'a [LoraStack]) -> ForwardContext<'a> {
        self.pass(stacks).with_mesh(self.mesh().map(Arc::as_ref))
    }

    /// What a request that asks for these adapters, or for none in particular, runs with now.
    fn choose(&self, wanted: Option<&[Lora]>) -> Result<(LoraStack, Provenance)> {
        let wanted = wanted.map_or_else(|| self.adapters.active(), <[Lora]>::to_vec);
        let stack = self.adapters.stack(&wanted)?;
        let loaded = self.adapters.table.read();
        let info = |(Lora { name, scale }, &(place, _)): (&Lora, &(usize, f32))| AdapterInfo {
            name: name.clone(),
            scale: *scale,
            checksum: loaded[place].metadata.checksum.clone(),
            layer_scales: loaded[place].metadata.layer_scales(),
        };
        let adapters = wanted.iter().zip(&stack.0).map(info).collect();
        let names = wanted.iter().map(|lora| lora.name.as_str());
        let weight_version = lock(&self.versions).of_policy(names).to_owned();
        Ok((stack, Provenance { adapters, weight_version, ..self.provenance.clone() }))
    }

    fn prompts(&self) -> MutexGuard<'_, LruCache<PromptKey, EncodedPrompt>> {
        // The lock is never held while encoding, so a poisoned one still guards a whole cache.
        lock(&self.encoded)
    }

    fn encode(
        &self,
        prompt: &str,
        max_sequence_length: usize,
        stack: &LoraStack,
    ) -> Result<EncodedPrompt> {
        let adapters = stack.0.iter().filter_map(|&(place, scale)| {
            let about = self.adapters.table.read()[place].metadata.clone();
            about
                .components
                .iter()
                .any(|own| is_text_encoder(own))
                .then(|| (about.checksum.clone(), scale))
        });
        let key = (prompt.to_owned(), max_sequence_length, adapters.collect());
        if let Some(encoded) = self.prompts().get(&key) {
            return Ok(encoded);
        }
        let encoded = self.pipeline().encode_prompt(
            self.pass(std::slice::from_ref(stack)),
            prompt,
            max_sequence_length,
        )?;
        let values: usize = encoded.conditions.values().map(|tensor| tensor.elem_count()).sum();
        self.prompts().insert(key, encoded.clone(), prompt.len() + values * size_of::<f32>());
        Ok(encoded)
    }
}
