//! The CUDA back end. candle's device owns tensors and their stream; none of its kernels is used.
//!
//! Each operation's file mirrors its kernel's argument struct, and works out the grid.

pub(crate) mod arrange;
pub(crate) mod attention;
pub(crate) mod conv;
mod cublas;
pub(crate) mod elementwise;
pub(crate) mod experts;
mod graphs;
pub(crate) mod latents;
mod launch;
pub(crate) mod linear;
mod memory;
#[cfg(feature = "nccl")]
pub(crate) mod nccl;
pub(crate) mod norm;
pub(crate) mod paged;
pub(crate) mod pinned;
pub(crate) mod product;
mod residency;
pub(crate) mod sampling;
pub(crate) mod step;
pub(crate) mod transfer;

use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use candle_core::cuda::cudarc;
use candle_core::{CudaDevice, Device, Error, bail};
use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaContext, CudaEvent, CudaFunction, CudaModule, CudaStream, DriverError};
use cudarc::nvrtc::Ptx;

use crate::{MOST_LANES, Result};

static FAT_BINARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin"));

/// Far longer than a step of any model takes.
const DEADLINE: Duration = Duration::from_secs(30 * 60);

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
    pub(crate) turn: Mutex<()>,
    device: Device,
    /// Where work is queued, and all tensors are allocated and freed.
    stream: Arc<CudaStream>,
    downloads: Arc<CudaStream>,
    lanes: Vec<Arc<CudaStream>>,
    /// The lane whose graph is being captured.
    capturing: Mutex<Option<usize>>,
    graphs: Mutex<graphs::Cache>,
    products: Mutex<cublas::Products>,
    pinned: Mutex<pinned::Pool>,
    functions: Mutex<HashMap<&'static str, CudaFunction>>,
    module: Arc<CudaModule>,
}

impl Gpu {
    pub(crate) fn count() -> Result<usize> {
        match CudaContext::device_count() {
            Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => Ok(0),
            count => Ok(count.map_err(|error| failure("start its driver", error))? as usize),
        }
    }

    fn open(ordinal: usize) -> Result<Self> {
        match Self::count()? {
            0 => bail!("the driver sees no GPU"),
            1 if ordinal > 0 => bail!("the driver sees only GPU 0"),
            count if ordinal >= count => bail!("the driver sees only GPUs 0 to {}", count - 1),
            _ => {}
        }
        let failed = |error| failure("open the GPU", error);
        let context = CudaContext::new(ordinal).map_err(failed)?;
        let name = context.name().map_err(failed)?;
        let (major, minor) = context.compute_capability().map_err(failed)?;
        if major < 8 {
            bail!("{name} has compute capability {major}.{minor}, and 8.0 or later is needed");
        }
        if !context.has_async_alloc() {
            bail!("{name} has no stream-ordered allocator, which graphs need");
        }
        memory::keep_freed_memory(&context).map_err(failed)?;

        let device = CudaDevice::new_with_stream(ordinal)?;
        // SAFETY: other streams use a tensor only between a fork from this one and a join with it.
        unsafe { device.disable_event_tracking() };
        let stream = device.cuda_stream();
        let context = stream.context();
        let module = context.load_module(Ptx::from_binary(FAT_BINARY.to_vec()));
        let gpu = Self {
            name,
            turn: Mutex::default(),
            downloads: context.new_stream().map_err(failed)?,
            lanes: (0..MOST_LANES)
                .map(|_| context.new_stream())
                .collect::<Result<_, _>>()
                .map_err(failed)?,
            capturing: Mutex::default(),
            graphs: Mutex::default(),
            products: Mutex::new(cublas::Products::new()?),
            pinned: Mutex::default(),
            functions: Mutex::default(),
            module: module.map_err(|error| failure("load rollflow's kernels", error))?,
            device: Device::Cuda(device),
            stream,
        };
        lock(&gpu.products).reserve_workspaces(&gpu)?;
        Ok(gpu)
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        wait(&self.mark(&self.stream)?)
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

fn failure(action: &str, error: DriverError) -> Error {
    let words = error.error_string().map(|words| format!("{}, ", words.to_string_lossy()));
    Error::msg(format!("CUDA failed to {action}: {}{:?}", words.unwrap_or_default(), error.0))
}

/// Polls, because the driver's own wait has no deadline.
fn wait(event: &CudaEvent) -> Result<()> {
    let start = Instant::now();
    while !event.try_is_complete().map_err(|error| failure("finish its work", error))? {
        match start.elapsed() {
            waited if waited > DEADLINE => bail!("the GPU has not answered for {DEADLINE:?}"),
            waited if waited > Duration::from_millis(1) => {
                std::thread::sleep(Duration::from_micros(50));
            }
            _ => std::hint::spin_loop(),
        }
    }
    Ok(())
}

/// All that these locks guard is whole between statements, so a panic elsewhere spoils nothing.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
