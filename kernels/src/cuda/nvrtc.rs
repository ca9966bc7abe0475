//! Compiling our kernels with NVRTC, for the GPU that is there.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::PathBuf;

use candle_core::{Error, bail};

use super::libraries::{self, Loaded, Version, functions};
use crate::Result;

macro_rules! sources {
    ($($name:literal),* $(,)?) => {
        [$(($name, include_str!(concat!("../../cuda/", $name)))),*]
    };
}

/// Each file by the name that others include it under. The first includes the rest.
#[rustfmt::skip]
pub(super) const SOURCES: &[(&str, &str)] = &sources![
    "all.cu", "activation.cuh", "ptx.cuh", "softmax.cuh", "tiles.cuh", "values.cuh",
    "attention.cu", "conv.cu", "copy.cu", "elementwise.cu", "gemm.cu", "group_norm.cu", "latents.cu",
    "moe.cu", "noise.cu", "norm.cu", "paged_attention.cu", "sampling.cu", "step.cu",
    "norm.cuh", "proof.cu", "qk_norm.cu", "quantized.cuh", "dequantize.cu", "gemm.cuh", "gemm_quantized.cu",
];

/// Without `--fmad=false` the compiler would choose which multiply-adds are fused.
/// Without the last option, NVRTC 12.6 takes a generic lambda for a host function.
const OPTIONS: [&str; 4] =
    ["--std=c++17", "--fmad=false", "--generate-line-info", "--device-as-default-execution-space"];

type Program = *mut c_void;
type Text = *const c_char;
type GetSize = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type GetBytes = unsafe extern "C" fn(Program, *mut c_char) -> c_int;

functions!(Functions {
    fn nvrtcVersion(*mut c_int, *mut c_int) -> c_int;
    fn nvrtcGetErrorString(c_int) -> Text;
    fn nvrtcGetNumSupportedArchs(*mut c_int) -> c_int;
    fn nvrtcGetSupportedArchs(*mut c_int) -> c_int;
    fn nvrtcCreateProgram(*mut Program, Text, Text, c_int, *const Text, *const Text) -> c_int;
    fn nvrtcCompileProgram(Program, c_int, *const Text) -> c_int;
    fn nvrtcGetProgramLogSize(Program, *mut usize) -> c_int;
    fn nvrtcGetProgramLog(Program, *mut c_char) -> c_int;
    fn nvrtcGetCUBINSize(Program, *mut usize) -> c_int;
    fn nvrtcGetCUBIN(Program, *mut c_char) -> c_int;
    fn nvrtcGetPTXSize(Program, *mut usize) -> c_int;
    fn nvrtcGetPTX(Program, *mut c_char) -> c_int;
    fn nvrtcDestroyProgram(*mut Program) -> c_int;
});

pub struct Nvrtc {
    functions: Functions,
    pub version: Version,
    pub path: PathBuf,
}

/// What the compiler is asked for. Architectures are numbered as in `sm_90`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    Cubin(u32),
    /// For a GPU that is newer than NVRTC. Its driver is then newer too, and compiles this further.
    Ptx(u32),
}

/// Jetson's architectures, whose cubins run on no other GPU.
const EMBEDDED: [u32; 3] = [87, 101, 110];

impl Target {
    /// A cubin runs on its own major version, from its own minor version on.
    fn choose(capability: Version, known: &[u32]) -> Option<Self> {
        let wanted = 10 * capability.major + capability.minor;
        let suits = |&architecture: &u32| {
            architecture == wanted || architecture < wanted && !EMBEDDED.contains(&architecture)
        };
        let nearest = known.iter().copied().filter(suits).max()?;
        Some(if nearest / 10 == capability.major {
            Self::Cubin(nearest)
        } else {
            Self::Ptx(nearest)
        })
    }

    pub(super) fn options(self) -> Vec<String> {
        let architecture = match self {
            Self::Cubin(number) => format!("--gpu-architecture=sm_{number}"),
            Self::Ptx(number) => format!("--gpu-architecture=compute_{number}"),
        };
        OPTIONS.map(str::to_owned).into_iter().chain([architecture]).collect()
    }
}

pub struct Compiled {
    pub image: Vec<u8>,
    pub warnings: String,
}

fn c_strings(texts: impl IntoIterator<Item = impl Into<Vec<u8>>>) -> Result<Vec<CString>> {
    texts.into_iter().map(|text| CString::new(text).map_err(Error::msg)).collect()
}

fn pointers(texts: &[CString]) -> Vec<Text> {
    texts.iter().map(|text| text.as_ptr()).collect()
}

impl Nvrtc {
    pub fn load(driver: Version) -> Result<Self> {
        let accept = |Loaded { library, path }| {
            let functions = Functions::load(library)?;
            let (mut major, mut minor) = (0, 0);
            // SAFETY: both pointers are to live integers.
            unsafe { (functions.nvrtcVersion)(&raw mut major, &raw mut minor) };
            let version = Version { major: major as u32, minor: minor as u32 };
            // NVRTC opens this by name as it compiles, and not every wheel tells the loader where
            // it is.
            let builtins = format!("libnvrtc-builtins.so.{version}");
            let is_in_a_folder = path.is_absolute();
            let opened = Loaded::open(&path.with_file_name(&builtins));
            if opened.or_else(|_| Loaded::open(builtins.as_ref())).is_err() && is_in_a_folder {
                return Err(format!("{builtins} is not beside it"));
            }
            Ok(Self { functions, version, path })
        };
        libraries::load_toolkit_library("NVRTC", "libnvrtc", driver, accept).map_err(Error::msg)
    }

    fn check(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the result is a static string, for any code.
        let name = unsafe { CStr::from_ptr((self.functions.nvrtcGetErrorString)(status)) };
        bail!("NVRTC {} failed: {}", self.version, name.to_string_lossy())
    }

    pub fn target(&self, capability: Version) -> Result<Target> {
        let mut count = 0;
        // SAFETY: the pointer is to a live integer.
        self.check(unsafe { (self.functions.nvrtcGetNumSupportedArchs)(&raw mut count) })?;
        let mut known = vec![0u32; count as usize];
        // SAFETY: there is room for that many.
        self.check(unsafe { (self.functions.nvrtcGetSupportedArchs)(known.as_mut_ptr().cast()) })?;
        Target::choose(capability, &known).ok_or_else(|| {
            Error::msg(format!(
                "NVRTC {} cannot compile for compute capability {capability}",
                self.version
            ))
        })
    }

    pub fn compile(&self, target: Target) -> Result<Compiled> {
        let names = c_strings(SOURCES.iter().map(|(name, _)| *name))?;
        let texts = c_strings(SOURCES.iter().map(|(_, text)| *text))?;
        let mut program = std::ptr::null_mut();
        // SAFETY: the lists have that many strings, which NVRTC copies.
        self.check(unsafe {
            (self.functions.nvrtcCreateProgram)(
                &raw mut program,
                texts[0].as_ptr(),
                names[0].as_ptr(),
                SOURCES.len() as c_int - 1,
                pointers(&texts[1..]).as_ptr(),
                pointers(&names[1..]).as_ptr(),
            )
        })?;
        let compiled = self.build(program, target);
        // SAFETY: this is the program's last use.
        unsafe { (self.functions.nvrtcDestroyProgram)(&raw mut program) };
        compiled
    }

    fn build(&self, program: Program, target: Target) -> Result<Compiled> {
        let functions = &self.functions;
        let read = |get_size: GetSize, get_bytes: GetBytes| {
            let mut size = 0;
            // SAFETY: the program is alive.
            self.check(unsafe { get_size(program, &raw mut size) })?;
            let mut bytes = vec![0u8; size];
            // SAFETY: the buffer has the size that was asked for.
            self.check(unsafe { get_bytes(program, bytes.as_mut_ptr().cast()) }).map(|()| bytes)
        };
        // From 12.9 on it would keep a second copy of the result, in the driver's cache.
        let has_cache = self.version >= Version { major: 12, minor: 9 };
        let options =
            target.options().into_iter().chain(has_cache.then(|| "--no-cache".to_owned()));
        let options = c_strings(options)?;
        let pointers = pointers(&options);
        // SAFETY: the program is alive, and the list has that many strings.
        let status = unsafe {
            (functions.nvrtcCompileProgram)(program, options.len() as c_int, pointers.as_ptr())
        };
        let log = read(functions.nvrtcGetProgramLogSize, functions.nvrtcGetProgramLog)?;
        let warnings = String::from_utf8_lossy(&log).trim_end_matches('\0').trim().to_owned();
        if let Err(error) = self.check(status) {
            let error = error.to_string();
            bail!("{}: {warnings}", error.lines().next().unwrap_or_default());
        }
        let image = match target {
            Target::Cubin(_) => read(functions.nvrtcGetCUBINSize, functions.nvrtcGetCUBIN),
            Target::Ptx(_) => read(functions.nvrtcGetPTXSize, functions.nvrtcGetPTX),
        };
        Ok(Compiled { image: image?, warnings })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_gets_a_cubin_of_its_own_generation_or_else_ptx() {
        let choose = |major, minor, known: &[u32]| Target::choose(Version { major, minor }, known);
        let cuda_12_6 = [75, 80, 86, 89, 90];
        let cuda_12_8 = [80, 86, 89, 90, 100, 101, 120];
        assert_eq!(choose(8, 9, &cuda_12_6), Some(Target::Cubin(89)));
        assert_eq!(choose(12, 0, &cuda_12_6), Some(Target::Ptx(90)));
        assert_eq!(choose(12, 1, &cuda_12_8), Some(Target::Cubin(120)));
        assert_eq!(choose(10, 3, &cuda_12_8), Some(Target::Cubin(100)));
        assert_eq!(choose(7, 0, &cuda_12_8), None);
    }
}
