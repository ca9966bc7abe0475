//! Reading and checking what a trainer sends. It needs no engine, so requests run meanwhile.

use std::sync::Arc;

use serde_json::Value;

use super::{Activation, Edit};
use crate::checkpoint::{Checkpoint, Tensors};
use crate::engine::Hardware;
use crate::error::{Result, wrong_state};
use crate::lora::{AdapterLimits, AdapterLoader, AdapterSpec, BaseModel, KeyMap, TargetExpert};
use crate::options::{EngineOptions, LoraScaling};
use crate::progress::{Report, SILENT};
use crate::rollout::request::Lora;
use crate::weights::{Adapter, Catalog, LANGUAGE_MODEL, StagedWeights};

pub struct Stager {
    pub catalog: Arc<Catalog>,
    /// It does not mind the sync mode.
    pub binder: AdapterLoader,
    options: EngineOptions,
}

impl Stager {
    pub fn new(catalog: Catalog, key_map: KeyMap, options: &EngineOptions) -> Result<Self> {
        let rules = AdapterLimits {
            target_modules: options.lora_target_modules.clone(),
            is_extended: options.lora_scaling == LoraScaling::Extended,
            max_rank: options.max_lora_rank,
        };
        let catalog = Arc::new(catalog);
        let base = BaseModel { name: options.model.clone(), revision: options.revision.clone() };
        let binder = AdapterLoader::new(catalog.clone(), base, key_map, rules)?;
        Ok(Self { catalog, binder, options: options.clone() })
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

    /// On threads of its own, as the engine's are busy, or one of them is waiting for work.
    fn run<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        Hardware::threads(&self.options)?.install(work)
    }

    pub fn weights(&self, tensors: &Tensors, targets: Option<&[String]>) -> Result<StagedWeights> {
        self.check_takes_weights()?;
        self.run(|| self.catalog.stage(tensors, targets))
    }

    pub fn checkpoint(&self, model: &str, targets: Option<&[String]>) -> Result<StagedWeights> {
        self.check_takes_weights()?;
        // The engine's own model is read at its own revision.
        let revision = self.options.revision.as_deref().filter(|_| model == self.options.model);
        self.run(|| {
            self.catalog.stage_checkpoint(&Checkpoint::open(model, revision, SILENT)?, targets)
        })
    }

    pub fn trained(&self, name: &str, tensors: &Tensors, peft_config: &Value) -> Result<Adapter> {
        self.check_takes_adapters()?;
        self.run(|| self.binder.load_tensors(name, tensors, peft_config))
    }

    pub fn published(
        &self,
        name: &str,
        path: &str,
        experts: TargetExpert,
        alpha: Option<f64>,
        report: Report,
    ) -> Result<Adapter> {
        self.check_takes_adapters()?;
        self.run(|| self.binder.load_file(name, path, experts, alpha, report))
    }

    /// Loads adapters as `--lora` names them, to be the active ones.
    pub fn listed(&self, specs: &[String], report: Report) -> Result<Edit> {
        let (mut add, mut active) = (Vec::new(), Vec::new());
        for spec in specs {
            let AdapterSpec { name, path, experts, scale } = AdapterSpec::parse(spec)?;
            add.push(self.published(name, path, experts, None, report)?);
            active.push(Lora { name: name.to_owned(), scale: scale.unwrap_or(1.0) });
        }
        Ok(Edit { add, remove: None, activation: Activation::Only(active) })
    }
}
