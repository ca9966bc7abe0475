//! The CUDA back end.
//!
//! Each operation's file mirrors its kernel's argument struct, and works out the grid.

pub(crate) mod attention;
mod attention_pass;
mod batched_gemm;
pub(crate) mod conv;
pub(crate) mod copy;
mod cublas;
mod cudnn;
pub(crate) mod dequantize;
pub(crate) mod driver;
pub(crate) mod elementwise;
pub(crate) mod gemm;
mod graphs;
pub(crate) mod ipc;
mod kernel_cache;
pub(crate) mod latents;
mod launch;
mod libraries;
pub(crate) mod linear;
mod memory;
pub(crate) mod moe;
pub(crate) mod nccl;
pub(crate) mod norm;
mod nvrtc;
pub(crate) mod paged;
pub(crate) mod pinned;
mod proof;
pub(crate) mod qk_norm;
pub(crate) mod residency;
pub(crate) mod sampling;
pub(crate) mod step;
mod stream;
pub(crate) mod transfer;
mod verdicts;

use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use candle_core::{Error, bail};
use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT as MULTIPROCESSORS;
use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaContext, CudaEvent, CudaFunction, CudaModule, CudaStream, DriverError};
use cudarc::nvrtc::Ptx;

use crate::{CudaLibraries, Result};
use cublas::CublasLt;
use driver::Driver;
pub use kernel_cache::cache_kernels;
pub use libraries::Version;
pub use nvrtc::{Nvrtc, Target};
pub(crate) use stream::Allocation;
use stream::MainStream;

/// Ampere, the first with bf16 tensor cores and `cp.async`.
const OLDEST_CAPABILITY: Version = Version { major: 8, minor: 0 };

/// Opening or closing a GPU waits for its whole context, and that breaks any capture that another
/// engine in the process has under way. So all three hold this.
static CONTEXT: Mutex<()> = Mutex::new(());

/// An open GPU.
pub struct Opened(ManuallyDrop<Arc<Gpu>>);

impl Opened {
    pub(crate) fn new(ordinal: usize) -> Result<Self> {
        let _context = lock(&CONTEXT);
        Ok(Self(ManuallyDrop::new(Arc::new(Gpu::open(ordinal)?))))
    }
}

impl Deref for Opened {
    type Target = Arc<Gpu>;

    fn deref(&self) -> &Arc<Gpu> {
        &self.0
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        // Queued work may still need the module and the pinned buffers.
        self.synchronize().ok();
        let _context = lock(&CONTEXT);
        // SAFETY: this is the field's last use.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}

pub struct Gpu {
    pub(crate) name: String,
    pub(crate) capability: Version,
    pub(crate) device_lock: Mutex<()>,
    pub(crate) libraries: CudaLibraries,
    multiprocessors: usize,
    stream: Arc<MainStream>,
    downloads: Arc<CudaStream>,
    /// For weights that are copied ahead of their use.
    uploads: Arc<CudaStream>,
    graphs: Mutex<graphs::Cache>,
    gemm_plans: Mutex<cublas::GemmPlans>,
    cudnn: OnceLock<cudnn::Cudnn>,
    verdicts: Mutex<verdicts::Verdicts>,
    pinned: Mutex<pinned::Pool>,
    functions: Mutex<HashMap<&'static str, CudaFunction>>,
    module: Arc<CudaModule>,
}

impl Gpu {
    fn open(ordinal: usize) -> Result<Self> {
        let driver = Driver::get().map_err(|why| Error::msg(why.reason()))?;
        match driver.gpus {
            1 if ordinal > 0 => bail!("the driver sees only GPU 0"),
            count if ordinal >= count => bail!("the driver sees only GPUs 0 to {}", count - 1),
            _ => {}
        }
        let failed = |error| failure("open the GPU", error);
        let context = CudaContext::new(ordinal).map_err(failed)?;
        let name = context.name().map_err(failed)?;
        let (major, minor) = context.compute_capability().map_err(failed)?;
        let capability = Version { major: major as u32, minor: minor as u32 };
        if capability < OLDEST_CAPABILITY {
            bail!(
                "{name} has compute capability {capability}, and {OLDEST_CAPABILITY} or later is needed"
            );
        }
        if !context.has_async_alloc() {
            bail!("{name} has no stream-ordered allocator, which graphs need");
        }
        let cublaslt = CublasLt::load(driver.version, capability)?;
        let nvrtc = Nvrtc::load(driver.version)?;
        tracing::debug!(
            driver = %driver.version,
            cublaslt = %cublaslt.path.display(),
            nvrtc = %nvrtc.path.display(),
            "loaded NVIDIA's libraries"
        );
        let image = Ptx::from_binary(kernel_cache::load_or_compile(&nvrtc, capability)?);
        memory::keep_freed_memory(&context).map_err(failed)?;
        // SAFETY: a download waits for the main stream, and keeps its tensor until it is done.
        unsafe { context.disable_event_tracking() };
        let new_stream = || context.new_stream().map_err(failed);
        let (_, total_bytes) = context.mem_get_info().map_err(failed)?;
        // A slice of a GPU has its name, but fewer multiprocessors, and so other kernels.
        let multiprocessors = context.attribute(MULTIPROCESSORS).map_err(failed)?;
        let versions = (driver.version, &cublaslt.version, nvrtc.version);
        let platform = format!("{name} {multiprocessors} {versions:?} {:?}", nvrtc::SOURCES);
        let gpu = Self {
            name,
            capability,
            device_lock: Mutex::default(),
            libraries: CudaLibraries {
                cublaslt: cublaslt.version.clone(),
                nvrtc: nvrtc.version.to_string(),
            },
            multiprocessors: multiprocessors.max(1) as usize,
            stream: Arc::new(MainStream::new(new_stream()?)),
            downloads: new_stream()?,
            uploads: new_stream()?,
            graphs: Mutex::new(graphs::Cache::new(total_bytes as u64)),
            gemm_plans: Mutex::new(cublas::GemmPlans::new(cublaslt)?),
            cudnn: OnceLock::new(),
            verdicts: Mutex::new(verdicts::Verdicts::open(&platform)),
            pinned: Mutex::default(),
            functions: Mutex::default(),
            module: context
                .load_module(image)
                .map_err(|error| failure("load rollflow's kernels", error))?,
        };
        lock(&gpu.gemm_plans).workspace(&gpu)?;
        Ok(gpu)
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        self.stream.wait_for(&self.mark(&self.stream)?)
    }

    /// An event that completes when all that `stream` has now is done.
    fn mark(&self, stream: &CudaStream) -> Result<CudaEvent> {
        self.checked("record an event", stream.record_event(None))
    }

    /// Makes the context current, as the driver's raw calls need.
    fn bind(&self) -> Result<()> {
        self.checked("reach the GPU", self.stream.context().bind_to_thread())
    }

    fn checked<T>(&self, action: &str, result: Result<T, DriverError>) -> Result<T> {
        result.map_err(|error| match error.0 {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => self.out_of_memory(action.to_owned(), None),
            _ => failure(action, error),
        })
    }
}

fn describe(error: DriverError) -> String {
    let words = error.error_string().map(|words| format!("{}, ", words.to_string_lossy()));
    format!("{}{:?}", words.unwrap_or_default(), error.0)
}

fn failure(action: &str, error: DriverError) -> Error {
    Error::msg(format!("CUDA failed to {action}: {}", describe(error)))
}

/// The guarded data is valid between any two statements, so lock poisoning is ignored.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
