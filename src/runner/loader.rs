//! Loading a model. Its configuration is read first, so that a wrong request or a model that cannot
//! fit fails before minutes of downloading.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};

use super::attention_backend::choose_cudnn;
use super::hardware::{ComputePool, Hardware};
use super::llm_config::LlmConfig;
use super::model_runner::ModelRunner;
use super::offload::OffloadPlan;
use super::sharding;
use super::store::WeightStore;
use super::update::{ScaledAdapter, WeightUpdater};
use crate::cache::Calibration;
use crate::checkpoint::Checkpoint;
use crate::error::{Result, failed, require};
use crate::files;
use crate::lora::BaseModel;
use crate::memory::DeviceBudget;
use crate::options::{EngineOptions, KernelChoice, SleepTo};
use crate::pipelines::{CALIBRATION_FILE, Model, Pipeline, Selection};
use crate::progress::Report;
use crate::request::{EngineInfo, Provenance};
use crate::weights::{
    AdapterTable, LoadOptions, Plan, Precision, SwapFile, WeightFile, WeightLoader, WeightStream,
};

/// A model whose configuration has been read, but none of its weights.
pub struct ModelLoader<'a> {
    pub options: &'a EngineOptions,
    pub checkpoint: Checkpoint<'a>,
    pub hardware: Hardware,
    pub plan: Plan,
    pub model: Model,
    pub llm: LlmConfig,
    offload: OffloadPlan,
    /// What stands in for components, by their names.
    replacements: BTreeMap<String, WeightFile>,
    /// Its version, if attention uses it. It takes a second to load, so inspecting a model does not.
    cudnn: OnceLock<Option<String>>,
}

pub struct LoadedModel {
    pub runner: ModelRunner,
    pub updater: WeightUpdater,
    /// Those that `--lora` names. They have been read, but not applied.
    pub adapters: Vec<ScaledAdapter>,
}

impl<'a> ModelLoader<'a> {
    pub fn open(
        options: &'a EngineOptions,
        selection: Selection,
        report: Report<'a>,
    ) -> Result<Self> {
        let hardware = Hardware::open(options)?;
        let checkpoint = Checkpoint::open(&options.model, options.revision.as_deref(), report)?;
        Self::new(checkpoint, hardware, options, &selection)
    }

    pub fn new(
        mut checkpoint: Checkpoint<'a>,
        hardware: Hardware,
        options: &'a EngineOptions,
        selection: &Selection,
    ) -> Result<Self> {
        checkpoint.replace_components(&options.component_paths()?)?;
        let mut plan = Plan::default();
        let mut model = Model::build(&checkpoint, selection, &mut plan)?;
        sharding::shard(&mut model, &mut plan, &options.parallel)?;
        let replacements = plan.survey(&checkpoint, options.quantization)?;
        let kernels = &hardware.kernels;
        let shared = || failed!("a new model is already shared");
        let (offload, llm) = match &mut model {
            Model::Diffusion(pipeline) => {
                let pipeline = Arc::get_mut(pipeline).ok_or_else(shared)?;
                load_calibration(pipeline, &checkpoint, options, &plan)?;
                let offload = OffloadPlan::for_pipeline(kernels, options.offload, &plan, pipeline)?;
                (offload, LlmConfig::default())
            }
            Model::Language(language) => {
                let is_calibrated = options.teacache_calibration.is_some();
                require!(!is_calibrated, "teacache_calibration applies only to a diffusion model");
                let offload = OffloadPlan::for_language_model(kernels, options.offload, &plan)?;
                let language = Arc::get_mut(language).ok_or_else(shared)?;
                let weight_bytes = plan.gpu_bytes(|_| true) + offload.working_bytes;
                (offload, LlmConfig::new(language, options, kernels, weight_bytes)?)
            }
        };
        Ok(Self {
            options,
            checkpoint,
            hardware,
            plan,
            model,
            llm,
            offload,
            replacements,
            cudnn: OnceLock::new(),
        })
    }

    /// The memory that requests will have once the weights are loaded.
    pub fn budget(&self) -> DeviceBudget<'_> {
        let pending_weight_bytes = self.offload.gpu_bytes;
        DeviceBudget { pending_weight_bytes, ..DeviceBudget::new(&self.hardware.kernels) }
    }

    /// Downloads the weights' files if need be.
    pub fn weight_files(&self) -> Result<WeightLoader<'_>> {
        WeightLoader::open(&self.plan, &self.checkpoint)
    }

    pub fn updater(&self, files: &WeightLoader) -> Result<WeightUpdater> {
        let options = self.options;
        let catalog = files.catalog(LoadOptions {
            kernels: &self.hardware.kernels,
            dtype: options.dtype,
            quantization: options.quantization,
            location: &|component, parameter| self.offload.location(component, parameter),
        })?;
        let base = BaseModel {
            name: options.model.clone(),
            revision: options.revision.clone(),
            paths: options.component_paths()?,
            stamps: files.stamps(),
        };
        WeightUpdater::new(catalog, base, self.model.key_map(), options)
    }

    /// Loads this rank's shard.
    pub fn load(self) -> Result<LoadedModel> {
        let options = self.options;
        let kernels = &self.hardware.kernels;
        let threads = Hardware::threads(options)?;
        let files = self.weight_files()?;
        let sleeps_to_disk = options.sleep_to == SleepTo::Disk || !kernels.is_gpu();
        let swap_file = sleeps_to_disk.then(|| Arc::new(SwapFile::new(options.swap_dir())));
        if let Some(swap_file) = swap_file.as_ref().filter(|_| options.state_dir.is_some()) {
            swap_file.check()?;
        }
        let updater = self.updater(&files)?;
        // Adapters come first, so that a wrong one is found before the wait for the weights.
        let report = self.checkpoint.report();
        let adapters = updater.stage_adapter_specs(&options.lora, report)?;
        let base = threads.install(|| files.load(kernels, &updater.catalog, report))?;
        let allocate = |language| threads.install(|| self.llm.allocate_kv_cache(language, kernels));
        let kv_cache = self.model.language().ok().map(|language| allocate(language)).transpose()?;

        let collectives = (options.parallel.topology.world_size() > 1).then(Mutex::default);
        let runner = ModelRunner {
            mesh: None,
            model: self.model,
            weights: WeightStore {
                base,
                adapters: AdapterTable::new(),
                catalog: updater.catalog.clone(),
                swap_file,
                offloaded_expert_bytes: self.offload.expert_bytes,
                stream: self.offload.block_bytes.map(|bytes| WeightStream::new(bytes as usize)),
                working_bytes: self.offload.working_bytes,
                uploaded_expert: Mutex::default(),
            },
            llm: self.llm,
            kv_cache,
            asleep: Vec::new(),
            cuda_graphs: options.cuda_graphs,
            ranks_allow_graphs: true,
            interrupt: Arc::default(),
            compute: Arc::new(ComputePool { kernels: self.hardware.kernels, threads, collectives }),
        };
        Ok(LoadedModel { runner, updater, adapters })
    }

    /// What results will say of the model as it is loaded. This settles the attention backend.
    pub fn provenance(&self) -> Result<Provenance> {
        let kernels = &self.hardware.kernels;
        let libraries = kernels.cuda_libraries();
        let topology = self.options.parallel.topology;
        let mut device = kernels.device_name();
        // cuBLASLt chooses its algorithm by a GEMM's shape, so on GPUs these sizes can change bits.
        if kernels.is_gpu() && topology.tp_size * topology.sp_size > 1 {
            device += &format!(", tp {}, sp {}", topology.tp_size, topology.sp_size);
        }
        let is_fast = self.options.kernels == KernelChoice::Fast;
        let mut provenance = Provenance {
            model: self.checkpoint.name().to_owned(),
            revision: self.checkpoint.commit().map(str::to_owned),
            weight_files: self.replacements.clone(),
            engine: EngineInfo {
                version: env!("CARGO_PKG_VERSION").to_owned(),
                device,
                kernels: if is_fast { "fast" } else { "reference" }.to_owned(),
                dtype: kernels.is_gpu().then_some(Precision::Bf16).or(self.options.dtype),
                quantization: self.options.quantization,
                cublaslt: libraries.map(|libraries| libraries.cublaslt.clone()),
                nvrtc: libraries.map(|libraries| libraries.nvrtc.clone()),
                ..EngineInfo::default()
            },
            weight_version: "0".to_owned(),
            adapters: Vec::new(),
        };
        if !kernels.is_gpu() {
            provenance.engine.set_compute_dtype(self.options.compute_dtype.unwrap_or_default());
        }
        if matches!(self.model, Model::Diffusion(_)) {
            let cudnn = match self.cudnn.get() {
                Some(chosen) => chosen.clone(),
                None => choose_cudnn(kernels, self.options.attention_backend)?,
            };
            if kernels.is_gpu() {
                provenance.engine.set_attention(self.cudnn.get_or_init(|| cudnn).clone());
            }
        }
        Ok(provenance)
    }
}

/// TeaCache's calibration, from the file that the options name or else from the checkpoint.
fn load_calibration(
    pipeline: &mut Pipeline,
    checkpoint: &Checkpoint,
    options: &EngineOptions,
    plan: &Plan,
) -> Result<()> {
    let (source, json) = match &options.teacache_calibration {
        Some(path) => {
            let text = files::decode_text(&files::read(path)?);
            (path.display().to_string(), text.and_then(|text| files::parse_json(&text)))
        }
        None if options.ignores_calibration => return Ok(()),
        None => match checkpoint.local_json(CALIBRATION_FILE)? {
            Some(json) => (format!("{}/{CALIBRATION_FILE}", checkpoint.name()), Ok(json)),
            None => return Ok(()),
        },
    };
    json.and_then(Calibration::from_json)
        .and_then(|calibration| pipeline.set_calibration(calibration, plan))
        .map_err(|error| error.within(source))
}
