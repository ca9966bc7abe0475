//! Finding a GPU, and the emulator's own controls.

use std::ffi::{CStr, c_char, c_void};
use std::io::Write;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rollflow_kernels::Kernels;

pub type Turn = MutexGuard<'static, ()>;

fn skip<T>(why: &str) -> Option<T> {
    // Past the harness's capture, which `eprintln!` would fall into.
    let (test, mut errors) = (std::thread::current(), std::io::stderr());
    writeln!(errors, "SKIPPED {}: {why}", test.name().unwrap_or("a test")).unwrap();
    None
}

/// Tests take turns, because some count or refuse the whole process's allocations.
pub fn gpu() -> Option<Turn> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    if Kernels::gpu_count() > 0 { Some(turn) } else { skip("there is no GPU") }
}

fn symbol(name: &CStr) -> *mut c_void {
    unsafe extern "C" {
        fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
    }
    // SAFETY: a null library means all that are loaded, and the name ends in a zero.
    unsafe { dlsym(std::ptr::null_mut(), name.as_ptr()) }
}

pub struct Emulator {
    _turn: Turn,
}

impl Emulator {
    pub fn find() -> Option<Self> {
        let _turn = gpu()?;
        if symbol(c"emulator_stalls").is_null() {
            skip("it needs the emulator")
        } else {
            Some(Self { _turn })
        }
    }

    pub fn read(&self, counter: &CStr) -> usize {
        // SAFETY: the emulator's counters are all functions of this type.
        unsafe { std::mem::transmute::<*mut c_void, extern "C" fn() -> usize>(symbol(counter))() }
    }

    pub fn set(&self, control: &CStr, value: usize) {
        // SAFETY: the emulator's controls are all functions of this type.
        unsafe { std::mem::transmute::<*mut c_void, extern "C" fn(usize)>(symbol(control))(value) }
    }
}

impl Drop for Emulator {
    fn drop(&mut self) {
        self.set(c"emulator_set_memory", 16 << 30);
        self.set(c"emulator_refuse_allocations_after", usize::MAX);
    }
}
