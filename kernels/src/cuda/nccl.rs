//! NCCL's sends and receives, on the stream that all other work is queued on.
//!
//! They move bytes and add nothing up, so NCCL's choice of algorithm cannot show in a result.
//!
//! A transfer whose peer has died waits on the GPU for ever, until its communicator is aborted.
//! NCCL allows that only for a non-blocking communicator that no other thread is calling.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use candle_core::{Error, bail};

use super::driver::Driver;
use super::launch::to_i32;
use super::libraries::{self, Loaded, functions};
use super::{Gpu, lock};
use crate::Result;
use crate::peers::{IsLost, Transfer};

/// 2.18.0, as NCCL numbers it. Non-blocking communicators were unreliable before.
const OLDEST_VERSION: c_int = 21_800;

const SUCCESS: c_int = 0;
const IN_PROGRESS: c_int = 7;
const UINT8: c_int = 1;

const WATCH_INTERVAL: Duration = Duration::from_millis(100);

type Comm = *mut c_void;

#[repr(C)]
#[derive(Clone, Copy)]
struct UniqueId([u8; 128]);

/// `ncclConfig_t` as it was in 2.14. Later versions read its size and version, and fill in the rest.
#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
    /// Where later versions have `cgaClusterSize`.
    padding: c_int,
}

const NON_BLOCKING: Config = Config {
    size: size_of::<Config>(),
    magic: 0xcafe_beef,
    version: 21_400,
    blocking: 0,
    padding: c_int::MIN,
};

functions!(Functions {
    fn ncclGetVersion(*mut c_int) -> c_int;
    fn ncclGetErrorString(c_int) -> *const c_char;
    fn ncclGetUniqueId(*mut UniqueId) -> c_int;
    fn ncclCommInitRankConfig(*mut Comm, c_int, UniqueId, c_int, *mut Config) -> c_int;
    fn ncclCommGetAsyncError(Comm, *mut c_int) -> c_int;
    fn ncclCommAbort(Comm) -> c_int;
    fn ncclGroupStart() -> c_int;
    fn ncclGroupEnd() -> c_int;
    fn ncclSend(*mut c_void, usize, c_int, c_int, Comm, *mut c_void) -> c_int;
    fn ncclRecv(*mut c_void, usize, c_int, c_int, Comm, *mut c_void) -> c_int;
});

pub(crate) struct Nccl(Functions);

impl Nccl {
    pub fn get() -> Result<&'static Self> {
        static NCCL: OnceLock<Result<Nccl, String>> = OnceLock::new();
        let accept = |Loaded { library, path }| {
            let functions = Functions::load(library)?;
            let mut version = 0;
            // SAFETY: the pointer is to a live integer.
            unsafe { (functions.ncclGetVersion)(&raw mut version) };
            if version < OLDEST_VERSION {
                return Err("it is older than 2.18".to_owned());
            }
            tracing::debug!(version, path = %path.display(), "loaded NCCL");
            Ok(Self(functions))
        };
        let load = || {
            let driver = Driver::get().map_err(|why| why.reason().to_owned())?;
            libraries::load_nccl(driver.version, accept)
        };
        NCCL.get_or_init(load).as_ref().map_err(Error::msg)
    }

    fn check(&self, action: &str, status: c_int) -> Result<(), String> {
        if matches!(status, SUCCESS | IN_PROGRESS) {
            return Ok(());
        }
        // SAFETY: the result is a static string, for any code.
        let words = unsafe { CStr::from_ptr((self.0.ncclGetErrorString)(status)) };
        Err(format!(
            "NCCL failed to {action}: {}; NCCL_DEBUG=WARN makes it say why",
            words.to_string_lossy()
        ))
    }

    pub fn unique_id(&self) -> Result<Vec<u8>> {
        let mut id = UniqueId([0; 128]);
        // SAFETY: the pointer is to an id.
        self.check("start", unsafe { (self.0.ncclGetUniqueId)(&raw mut id) })
            .map_err(Error::msg)?;
        Ok(id.0.to_vec())
    }
}

pub(crate) struct Communicator {
    nccl: &'static Nccl,
    /// Empty once it has been aborted.
    handle: Mutex<Option<Handle>>,
    is_lost: IsLost,
    timeout: Duration,
    pub gpu: Arc<Gpu>,
}

struct Handle {
    comm: Comm,
    nccl: &'static Nccl,
}

// SAFETY: NCCL lets any thread use a communicator, one at a time, which the lock ensures.
unsafe impl Send for Handle {}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: this is its last use. Destroying it instead would wait for ranks that may be gone.
        unsafe { (self.nccl.0.ncclCommAbort)(self.comm) };
    }
}

impl Communicator {
    pub fn open(
        gpu: &Arc<Gpu>,
        id: &[u8],
        [rank, count]: [usize; 2],
        timeout: Duration,
        is_lost: IsLost,
    ) -> Result<Arc<Self>> {
        let nccl = Nccl::get()?;
        let id = UniqueId(id.try_into().map_err(Error::msg)?);
        let mut comm = std::ptr::null_mut();
        let mut config = NON_BLOCKING;
        let [rank, count] = [to_i32(rank)?, to_i32(count)?];
        gpu.bind()?;
        // SAFETY: the pointers are to live values, and the GPU's context is current.
        let status = unsafe {
            (nccl.0.ncclCommInitRankConfig)(&raw mut comm, count, id, rank, &raw mut config)
        };
        let handle = Mutex::new((!comm.is_null()).then(|| Handle { comm, nccl }));
        let communicator = Arc::new(Self { nccl, handle, is_lost, timeout, gpu: gpu.clone() });
        nccl.check("join the GPUs", status).map_err(Error::msg)?;
        communicator.call(|comm| communicator.finish("join the GPUs", comm))?;

        let watched = Arc::downgrade(&communicator);
        std::thread::Builder::new()
            .name("nccl watchdog".to_owned())
            .spawn(move || watch(&watched))?;
        Ok(communicator)
    }

    /// Any failure aborts the communicator, since the ranks' transfers no longer pair up.
    fn call(&self, work: impl FnOnce(Comm) -> Result<(), String>) -> Result<()> {
        let mut handle = lock(&self.handle);
        if let Some(Handle { comm, .. }) = *handle {
            let Err(why) = work(comm) else { return Ok(()) };
            // First, because an aborted transfer ends as if it had succeeded.
            self.gpu.stream.poisoned.get_or_init(|| why);
            *handle = None;
        }
        bail!("{}", self.gpu.stream.poisoned.get().map_or("NCCL has stopped", String::as_str))
    }

    /// Whether the last call has finished its work on the host.
    fn poll(&self, action: &str, comm: Comm) -> Result<bool, String> {
        if let Some(why) = (self.is_lost)() {
            return Err(why);
        }
        let mut state = SUCCESS;
        // SAFETY: the communicator is alive, and the pointer is to a live integer.
        let status = unsafe { (self.nccl.0.ncclCommGetAsyncError)(comm, &raw mut state) };
        self.nccl.check(action, status)?;
        self.nccl.check(action, state).map(|()| state == SUCCESS)
    }

    fn finish(&self, action: &str, comm: Comm) -> Result<(), String> {
        let start = Instant::now();
        while !self.poll(action, comm)? {
            match start.elapsed() {
                waited if waited > self.timeout => {
                    let timeout = self.timeout;
                    return Err(format!(
                        "NCCL did not {action} within {timeout:?}; see NCCL_SOCKET_IFNAME"
                    ));
                }
                waited if waited > Duration::from_millis(10) => {
                    std::thread::sleep(Duration::from_millis(1))
                }
                _ => std::thread::yield_now(),
            }
        }
        Ok(())
    }

    pub fn exchange(&self, sends: &[Transfer], receives: &[Transfer]) -> Result<()> {
        const ACTION: &str = "exchange tensors";
        let nccl = self.nccl;
        let stream = self.gpu.stream.cu_stream().cast();
        let mut calls = Vec::new();
        for (function, transfers) in [(nccl.0.ncclSend, sends), (nccl.0.ncclRecv, receives)] {
            for (peer, x) in transfers.iter().filter(|(_, x)| x.elem_count() > 0) {
                let start = self.gpu.dense(x, x.dtype())?;
                calls.push((function, start, x.byte_count(), to_i32(*peer)?));
            }
        }
        self.gpu.bind()?;
        self.call(|comm| {
            // SAFETY: each tensor has that many bytes, and is freed on the same stream, so later.
            unsafe {
                nccl.check(ACTION, (nccl.0.ncclGroupStart)())?;
                let added = calls.into_iter().try_for_each(|(function, start, bytes, peer)| {
                    let status = function(start as *mut c_void, bytes, UINT8, peer, comm, stream);
                    nccl.check(ACTION, status)
                });
                added.and(nccl.check(ACTION, (nccl.0.ncclGroupEnd)()))?;
            }
            // The transfers are on the stream only once NCCL has finished.
            self.finish(ACTION, comm)
        })
    }
}

/// The thread that queues work may be stuck in the driver behind a transfer, so another one aborts it.
fn watch(watched: &Weak<Communicator>) {
    let is_healthy = |communicator: Arc<Communicator>| {
        communicator.call(|comm| communicator.poll("exchange tensors", comm).map(drop)).is_ok()
    };
    while watched.upgrade().is_some_and(is_healthy) {
        std::thread::sleep(WATCH_INTERVAL);
    }
}
