//! Loading a model on all ranks: they meet, make sure that it is one model, and load their shards.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::processes::{WorkerPhase, WorkerProcesses};
use crate::error::{Result, catch_panic, require};
use crate::options::EngineOptions;
use crate::parallel::{AgreedSettings, Mesh, ParallelConfig};
use crate::progress::SILENT;
use crate::runner::{LoadedModel, ModelLoader, ModelRunner, is_sharded};
use crate::weights::Quantization;

/// What `/server_info` says of a rank.
#[derive(Clone, Serialize, Deserialize)]
pub struct RankInfo {
    rank: usize,
    node: usize,
    pid: u32,
    device: String,
    weight_bytes: usize,
}

impl RankInfo {
    fn new(parallel: &ParallelConfig, runner: &ModelRunner) -> Self {
        Self {
            rank: parallel.rank,
            node: parallel.node(),
            pid: std::process::id(),
            device: runner.kernels().device_name(),
            weight_bytes: runner.weights.base.bytes(),
        }
    }
}

/// Rank 0's part.
pub fn launch(loader: ModelLoader) -> Result<(WorkerProcesses, LoadedModel, Vec<RankInfo>)> {
    let parallel = &loader.options.parallel;
    if parallel.topology.world_size() == 1 {
        let loaded = loader.load()?;
        let ranks = vec![RankInfo::new(parallel, &loaded.runner)];
        return Ok((WorkerProcesses::default(), loaded, ranks));
    }
    require!(parallel.rank == 0, "node_rank above 0 applies only to `rollflow serve`");
    let mut rendezvous = parallel.rendezvous()?;
    let settings = agreed_settings(&loader)?;
    let listener = rendezvous.open()?;
    let workers =
        WorkerProcesses::start(&loader, &rendezvous, 1..parallel.topology.ranks_per_node())?;
    let mesh = rendezvous.host(listener, &settings, || workers.phase().map(drop))?;
    let (loaded, ranks) = load_shard(loader, Arc::new(mesh))?;
    Ok((workers, loaded, ranks))
}

/// What must be equal on all ranks. The model's name need not be, since nodes may keep it in
/// different folders.
pub fn agreed_settings(loader: &ModelLoader) -> Result<AgreedSettings> {
    let mut configuration = Sha256::new();
    for (component, _) in &loader.plan.components {
        if is_sharded(component.name) {
            let json: Option<Value> =
                component.config_folder(&loader.checkpoint)?.optional_json("config.json")?;
            configuration.update(json.unwrap_or_default().to_string());
        }
    }
    let is_gpu = loader.hardware.kernels.is_gpu();
    let engine = loader.provenance()?.engine;
    let dtype = engine.dtype.filter(|_| !is_gpu);
    let settings = [
        ("rollflow", engine.version),
        ("model's architecture", loader.model.architecture().to_owned()),
        ("model's configuration", format!("{:.12x}", configuration.finalize())),
        ("device", if is_gpu { "cuda" } else { "cpu" }.to_owned()),
        ("cuBLASLt", engine.cublaslt.unwrap_or_default()),
        ("NVRTC", engine.nvrtc.unwrap_or_default()),
        ("attention backend", engine.attention_backend.unwrap_or_default()),
        ("cuDNN", engine.cudnn.unwrap_or("unused".to_owned())),
        ("dtype", dtype.map_or("auto".to_owned(), |dtype| dtype.to_string())),
        ("quantization", engine.quantization.map_or("none", Quantization::name).to_owned()),
        ("kernels", engine.kernels),
    ];
    let sizes =
        loader.options.parallel.topology.options().map(|(name, size)| (name, size.to_string()));
    Ok(settings.into_iter().chain(sizes).map(|(name, value)| (name.to_owned(), value)).collect())
}

/// Every rank's part, once they have met. Only rank 0 hears of all the ranks.
pub fn load_shard(
    mut loader: ModelLoader,
    mesh: Arc<Mesh>,
) -> Result<(LoadedModel, Vec<RankInfo>)> {
    let world_size = mesh.topology.world_size();
    let is_first_on_node = mesh.rank.is_multiple_of(mesh.topology.ranks_per_node());
    let download = || is_first_on_node.then(|| loader.weight_files()).transpose().map(drop);
    mesh.round(world_size, || catch_panic(download))?;
    mesh.round(world_size, || catch_panic(|| agree_on_weights(&mut loader, &mesh)))?;
    let load = || {
        let parallel = &loader.options.parallel;
        let loaded = loader.load()?;
        let mut ranks = vec![RankInfo::new(parallel, &loaded.runner)];
        if mesh.rank > 0 {
            mesh.send_json(0, &ranks[0])?;
        }
        for worker in mesh.peers(world_size).filter(|_| mesh.rank == 0) {
            ranks.push(mesh.receive_json(worker)?);
        }
        Ok((loaded, ranks))
    };
    let (mut loaded, ranks) = mesh.round(world_size, || catch_panic(load))?;
    loaded.runner.agree_on_graphs(&mesh)?;
    loaded.runner.mesh = Some(mesh);
    Ok((loaded, ranks))
}

/// Compares a sample of the weights. Rank 0 hands out KV pages by id, so all get as many as it has.
/// They also take its limit for graphs, since all must capture the same batches.
fn agree_on_weights(loader: &mut ModelLoader, mesh: &Mesh) -> Result<()> {
    let hash = loader.weight_files()?.sample_hash(is_sharded)?;
    if mesh.rank == 0 {
        for worker in mesh.peers(mesh.topology.world_size()) {
            mesh.send_json(worker, &(&hash, loader.llm.num_pages, loader.llm.max_graph_batch))?;
        }
    } else {
        let expected: String;
        (expected, loader.llm.num_pages, loader.llm.max_graph_batch) = mesh.receive_json(0)?;
        let name = loader.checkpoint.name();
        require!(hash == expected, "its model, {name}, has other weights than node 0's");
    }
    let kernels = &loader.hardware.kernels;
    if kernels.is_gpu() { mesh.join_gpus(kernels) } else { Ok(()) }
}

/// A node other than the first. All of its ranks are workers.
pub struct Node(WorkerProcesses);

impl Node {
    pub fn start(options: &EngineOptions) -> Result<Self> {
        let loader = ModelLoader::open(options, options.selection(false, false), SILENT)?;
        let parallel = &options.parallel;
        let ranks = parallel.topology.ranks_on_node(parallel.node());
        WorkerProcesses::start(&loader, &parallel.rendezvous()?, ranks).map(Self)
    }

    pub fn phase(&self) -> Result<WorkerPhase> {
        self.0.phase()
    }
}
