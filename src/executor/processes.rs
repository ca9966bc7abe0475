//! A node's workers as child processes. Each reads its spec on standard input, where other users
//! cannot see the key, and reports its phase on standard output.

use std::io::{BufRead, BufReader, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind, Result};
use crate::logging;
use crate::options::{Device, EngineOptions};
use crate::parallel::{ParallelConfig, RemoteError, Rendezvous};
use crate::runner::ModelLoader;
use crate::sync::lock;

/// How long workers that have loaded get to free their GPUs before they are killed.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(5);

static EXECUTABLE: OnceLock<PathBuf> = OnceLock::new();

/// Workers will be this very program, rather than the `rollflow` on the path.
pub fn use_current_executable() {
    if let Ok(path) = std::env::current_exe() {
        EXECUTABLE.get_or_init(|| path);
    }
}

/// All that a worker is started with.
#[derive(Serialize, Deserialize)]
pub struct WorkerSpec {
    pub rendezvous: Rendezvous,
    pub options: EngineOptions,
    /// The configuration of a model with random weights, for `rollflow check`.
    pub random_files: Option<String>,
    pub logging: logging::Settings,
}

impl WorkerSpec {
    fn new(parent: &ModelLoader, rendezvous: &Rendezvous, rank: usize) -> Self {
        let ModelLoader { options, checkpoint, hardware, .. } = parent;
        let gpu = options.device.ordinal() + rank % rendezvous.topology.ranks_per_node();
        let parallel = options.parallel.with_topology(rendezvous.topology);
        // Only these options bear on a worker. Rank 0 limits adapters and sizes the KV cache.
        let options = EngineOptions {
            parallel: ParallelConfig { rank, ..parallel },
            revision: checkpoint.commit().map(str::to_owned),
            device: if hardware.kernels.is_gpu() { Device::Cuda(gpu) } else { Device::Cpu },
            threads: options.threads,
            transformer_path: options.transformer_path.clone(),
            component_path: options.component_path.clone(),
            dtype: options.dtype,
            quantization: options.quantization,
            kernels: options.kernels,
            attention_backend: options.attention_backend,
            offload: options.offload,
            cuda_graphs: options.cuda_graphs,
            ignores_calibration: true,
            sleep_to: options.sleep_to,
            state_dir: options.state_dir.clone(),
            ..EngineOptions::new(checkpoint.name())
        };
        Self {
            rendezvous: rendezvous.clone(),
            options,
            random_files: checkpoint.random_files().map(ToString::to_string),
            logging: logging::settings(),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum WorkerPhase {
    Starting,
    Serving,
    /// Rank 0 has shut down.
    Stopped,
}

pub type WorkerReport = Result<WorkerPhase, RemoteError>;

#[derive(Default)]
pub struct WorkerProcesses {
    children: Vec<Child>,
    reports: Arc<Mutex<Reports>>,
}

#[derive(Default)]
struct Reports {
    phases: Vec<WorkerPhase>,
    first_failure: Option<RemoteError>,
}

impl WorkerProcesses {
    pub fn start(
        parent: &ModelLoader,
        rendezvous: &Rendezvous,
        ranks: Range<usize>,
    ) -> Result<Self> {
        let mut workers = Self::default();
        let executable = EXECUTABLE.get_or_init(|| "rollflow".into());
        for rank in ranks {
            let spec = WorkerSpec::new(parent, rendezvous, rank);
            workers
                .spawn(executable, &spec, rendezvous.topology.rank_name(rank))
                .map_err(|error| Error::io("start a rank with", executable, &error))?;
        }
        Ok(workers)
    }

    fn spawn(&mut self, executable: &Path, spec: &WorkerSpec, name: String) -> std::io::Result<()> {
        let mut command = Command::new(executable);
        command.args(["rank", &std::process::id().to_string()]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let pipes = child.stdin.take().zip(child.stdout.take());
        let index = self.children.len();
        self.children.push(child);
        lock(&self.reports).phases.push(WorkerPhase::Starting);
        let (mut stdin, stdout) = pipes.ok_or(std::io::ErrorKind::BrokenPipe)?;
        let reports = self.reports.clone();
        std::thread::Builder::new().spawn(move || read_reports(stdout, &reports, index, &name))?;
        stdin.write_all(&serde_json::to_vec(spec)?)
    }

    /// The phase of the slowest worker, unless one has been told to stop.
    pub fn phase(&self) -> Result<WorkerPhase> {
        let Reports { phases, first_failure } = &*lock(&self.reports);
        match first_failure {
            _ if phases.contains(&WorkerPhase::Stopped) => Ok(WorkerPhase::Stopped),
            Some(failure) => Err(failure.clone().into_error()),
            None => Ok(phases.iter().copied().min().unwrap_or(WorkerPhase::Serving)),
        }
    }
}

fn read_reports(stdout: ChildStdout, reports: &Mutex<Reports>, index: usize, name: &str) {
    for line in BufReader::new(stdout).split(b'\n').map_while(std::io::Result::ok) {
        match serde_json::from_slice::<WorkerReport>(&line) {
            Ok(Ok(phase)) => lock(reports).phases[index] = phase,
            Ok(Err(failure)) => drop(lock(reports).first_failure.get_or_insert(failure)),
            // NCCL writes its log to standard output.
            Err(_) => drop(std::io::stderr().write_all(&[&line[..], b"\n"].concat())),
        }
    }
    let ended = Error::new(ErrorKind::Unavailable, format!("{name} is lost: its process ended"));
    lock(reports).first_failure.get_or_insert((&ended).into());
}

impl Drop for WorkerProcesses {
    fn drop(&mut self) {
        let has_loaded = !matches!(self.phase(), Ok(WorkerPhase::Starting));
        let deadline = Instant::now() + SHUTDOWN_GRACE;
        for child in &mut self.children {
            while has_loaded && matches!(child.try_wait(), Ok(None)) && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(2));
            }
            child.kill().and_then(|()| child.wait()).ok();
        }
    }
}
