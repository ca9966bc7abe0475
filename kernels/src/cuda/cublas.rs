//! GEMMs through cuBLASLt. Its choice of algorithm is opaque, so the heuristic is asked once for
//! each problem, and always with the same alignment and workspace size.

use std::collections::HashMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::PathBuf;
use std::ptr::null_mut;

use candle_core::{DType, Error};
use cudarc::cublaslt::sys;
use sys::cublasLtMatmulDescAttributes_t as Attribute;
use sys::cublasLtMatmulPreferenceAttributes_t as Preference;

use super::libraries::{self, Loaded, Version, functions};
use super::memory::Address;
use super::{Gpu, lock};
use crate::{MAX_STREAMS, Result, Tensor};

/// What the library assumes of every address unless it is told otherwise.
pub(super) const ALIGNMENT: u64 = 256;

/// NVIDIA's advice for Hopper and Blackwell.
const WORKSPACE_BYTES: usize = 32 << 20;
const MAX_PLANS: usize = 4096;

const BLACKWELL: Version = Version { major: 10, minor: 0 };
const FIRST_FOR_BLACKWELL: Version = Version { major: 12, minor: 8 };

/// A handle, a descriptor, a layout or a preference.
type Object = *mut c_void;
type Status = c_int;
type Input = *const c_void;

const BIAS_POINTER: Attribute = Attribute::CUBLASLT_MATMUL_DESC_BIAS_POINTER;
const SUCCESS: Status = sys::cublasStatus_t::CUBLAS_STATUS_SUCCESS as Status;
const NOT_SUPPORTED: Status = sys::cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED as Status;
const INVALID_VALUE: Status = sys::cublasStatus_t::CUBLAS_STATUS_INVALID_VALUE as Status;

functions!(Functions {
    fn cublasLtGetVersion() -> usize;
    fn cublasLtGetStatusName(Status) -> *const c_char;
    fn cublasLtCreate(*mut Object) -> Status;
    fn cublasLtDestroy(Object) -> Status;
    fn cublasLtMatrixLayoutCreate(*mut Object, sys::cudaDataType, u64, u64, i64) -> Status;
    fn cublasLtMatrixLayoutDestroy(Object) -> Status;
    fn cublasLtMatmulDescCreate(*mut Object, sys::cublasComputeType_t, sys::cudaDataType) -> Status;
    fn cublasLtMatmulDescSetAttribute(Object, Attribute, Input, usize) -> Status;
    fn cublasLtMatmulDescDestroy(Object) -> Status;
    fn cublasLtMatmulPreferenceCreate(*mut Object) -> Status;
    fn cublasLtMatmulPreferenceSetAttribute(Object, Preference, Input, usize) -> Status;
    fn cublasLtMatmulPreferenceDestroy(Object) -> Status;
    fn cublasLtMatmulAlgoGetHeuristic(
        Object, Object, Object, Object, Object, Object, Object, c_int, *mut Heuristic, *mut c_int
    ) -> Status;
    fn cublasLtMatmul(
        Object, Object, Input, Input, Object, Input, Object, Input, Input, Object, *mut c_void, Object,
        *const Algorithm, *mut c_void, usize, *mut c_void
    ) -> Status;
});

type Algorithm = [u64; 8];

/// `cublasLtMatmulHeuristicResult_t`, with a status that may be any number.
#[repr(C)]
#[derive(Default)]
struct Heuristic {
    algorithm: Algorithm,
    workspace_bytes: usize,
    state: Status,
    waves: f32,
    reserved: [c_int; 4],
}

pub struct CublasLt {
    functions: Functions,
    /// Such as `13.4.3`. Bits are the same only within one version.
    pub version: String,
    pub path: PathBuf,
}

impl CublasLt {
    pub fn load(driver: Version, capability: Version) -> Result<Self> {
        let accept = |Loaded { library, path }| {
            let functions = Functions::load(library)?;
            // SAFETY: it has no precondition.
            let code = unsafe { (functions.cublasLtGetVersion)() } as u32;
            let release = Version { major: code / 10_000, minor: code / 100 % 100 };
            if capability >= BLACKWELL && release < FIRST_FOR_BLACKWELL {
                return Err(format!(
                    "it is {release}, and this GPU needs {FIRST_FOR_BLACKWELL} or later"
                ));
            }
            Ok(Self { functions, version: format!("{release}.{}", code % 100), path })
        };
        libraries::load_toolkit_library("cuBLASLt", "libcublasLt", driver, accept)
            .map_err(Error::msg)
    }

    fn check(&self, status: Status) -> Result<()> {
        if status == SUCCESS {
            return Ok(());
        }
        // SAFETY: the result is a static string, for any code.
        let name = unsafe { CStr::from_ptr((self.functions.cublasLtGetStatusName)(status)) };
        Err(Error::msg(format!("cuBLASLt {} failed: {}", self.version, name.to_string_lossy())))
    }

    /// Returns false if the library has no kernel for the problem. It says that in either of two ways.
    fn is_supported(&self, status: Status) -> Result<bool> {
        match status {
            NOT_SUPPORTED | INVALID_VALUE => Ok(false),
            _ => self.check(status).map(|()| true),
        }
    }

    fn create(
        &self,
        create: impl FnOnce(*mut Object) -> Status,
        destroy: Destroy,
    ) -> Result<Owned> {
        let mut object = null_mut();
        self.check(create(&raw mut object)).map(|()| Owned { object, destroy })
    }

    /// # Safety
    ///
    /// `T` must be the attribute's type.
    unsafe fn set<T>(&self, operation: &Owned, attribute: Attribute, value: T) -> Result<()> {
        let set = self.functions.cublasLtMatmulDescSetAttribute;
        let value = (&raw const value).cast();
        // SAFETY: the descriptor is alive, and the value is copied before the call returns.
        self.check(unsafe { set(operation.object, attribute, value, size_of::<T>()) })
    }
}

/// What is applied to the accumulators before they are rounded.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Epilogue {
    pub bias: bool,
    /// In its tanh form.
    pub gelu: bool,
}

/// All that the library may accept or refuse a GEMM for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Problem {
    pub rows: usize,
    pub inputs: usize,
    pub outputs: usize,
    pub epilogue: Epilogue,
    /// Otherwise what the output holds is not read.
    pub accumulate: bool,
}

/// `output = epilogue(scale · x·weightᵀ + output)`. All are contiguous, aligned, row-major bf16.
#[derive(Clone, Copy)]
pub(super) struct Operands {
    pub x: Address,
    pub weight: Address,
    pub bias: Address,
    pub output: Address,
    pub scale: f32,
}

type Destroy = unsafe extern "C" fn(Object) -> Status;

struct Owned {
    object: Object,
    destroy: Destroy,
}

// SAFETY: the objects belong to no thread, and a lock keeps their uses apart.
unsafe impl Send for Owned {}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the object was created for this owner, and is destroyed once.
        unsafe { (self.destroy)(self.object) };
    }
}

struct Plan {
    operation: Owned,
    /// The layouts of the weight, the input and the output.
    layouts: [Owned; 3],
    algorithm: Algorithm,
}

pub(super) struct GemmPlans {
    /// `None` for a problem that the library has no kernel for.
    plans: HashMap<Problem, Option<Plan>>,
    /// One for each stream of graphs, since they run at the same time. Other work uses the first.
    workspaces: Vec<Tensor>,
    handle: Owned,
    library: CublasLt,
}

impl GemmPlans {
    /// The GPU's context must be current.
    pub fn new(library: CublasLt) -> Result<Self> {
        let functions = &library.functions;
        // SAFETY: the pointer is to a live handle.
        let create = |out| unsafe { (functions.cublasLtCreate)(out) };
        let handle = library.create(create, functions.cublasLtDestroy)?;
        Ok(Self { plans: HashMap::new(), workspaces: Vec::new(), handle, library })
    }

    pub fn reserve_workspaces(&mut self, gpu: &Gpu) -> Result<()> {
        if !self.workspaces.is_empty() {
            return Ok(());
        }
        let bytes = (MAX_STREAMS * WORKSPACE_BYTES) as u64;
        if gpu.make_room(bytes)?.free < bytes {
            return Err(gpu.out_of_memory("hold cuBLASLt's workspaces".to_owned(), Some(bytes)));
        }
        let workspace = |_| gpu.empty(&[WORKSPACE_BYTES / 4], DType::F32);
        self.workspaces = (0..MAX_STREAMS).map(workspace).collect::<Result<_>>()?;
        Ok(())
    }

    pub fn release_workspaces(&mut self) {
        self.workspaces.clear();
    }

    fn layout(&self, height: usize, width: usize) -> Result<Owned> {
        let functions = &self.library.functions;
        let bf16 = sys::cudaDataType::CUDA_R_16BF;
        let [rows, columns] = [height, width].map(|size| size as u64);
        // SAFETY: the pointer is to a live handle.
        let create = |out| unsafe {
            (functions.cublasLtMatrixLayoutCreate)(out, bf16, rows, columns, rows as i64)
        };
        self.library.create(create, functions.cublasLtMatrixLayoutDestroy)
    }

    fn operation(&self, epilogue: Epilogue, bias: Address) -> Result<Owned> {
        const TRANSPOSE: i32 = 1;
        let library = &self.library;
        let functions = &self.library.functions;
        let compute_type = sys::cublasComputeType_t::CUBLAS_COMPUTE_32F;
        // SAFETY: the pointer is to a live handle.
        let create = |out| unsafe {
            (functions.cublasLtMatmulDescCreate)(out, compute_type, sys::cudaDataType::CUDA_R_32F)
        };
        let operation = library.create(create, functions.cublasLtMatmulDescDestroy)?;
        let code = match (epilogue.bias, epilogue.gelu) {
            (false, false) => sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_DEFAULT,
            (true, false) => sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS,
            (false, true) => sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_GELU,
            (true, true) => sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_GELU_BIAS,
        };
        // SAFETY: each value has the type that cublasLt.h gives it.
        unsafe {
            library.set(&operation, Attribute::CUBLASLT_MATMUL_DESC_TRANSA, TRANSPOSE)?;
            library.set(&operation, Attribute::CUBLASLT_MATMUL_DESC_EPILOGUE, code as u32)?;
            if epilogue.bias {
                library.set(&operation, BIAS_POINTER, bias)?;
            }
        }
        Ok(operation)
    }

    fn preference(&self) -> Result<Owned> {
        // A sum that is split must be finished in f32, and not by atomics.
        const REDUCTION: u32 =
            sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        let library = &self.library;
        let functions = &self.library.functions;
        // SAFETY: the pointer is to a live handle.
        let create = |out| unsafe { (functions.cublasLtMatmulPreferenceCreate)(out) };
        let preference = library.create(create, functions.cublasLtMatmulPreferenceDestroy)?;
        let prefer = |attribute, value: &[u8]| {
            let set = functions.cublasLtMatmulPreferenceSetAttribute;
            // SAFETY: the preference is alive, and the value has that many bytes.
            library.check(unsafe {
                set(preference.object, attribute, value.as_ptr().cast(), value.len())
            })
        };
        let workspace_bytes = (WORKSPACE_BYTES as u64).to_ne_bytes();
        prefer(Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace_bytes)?;
        prefer(Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &REDUCTION.to_ne_bytes())?;
        Ok(preference)
    }

    /// The library is column-major, so it computes `outputᵀ = weight·xᵀ`.
    fn plan(&self, problem: Problem, bias: Address) -> Result<Option<Plan>> {
        let Problem { rows, inputs, outputs, epilogue, .. } = problem;
        let layouts = [
            self.layout(inputs, outputs)?,
            self.layout(inputs, rows)?,
            self.layout(outputs, rows)?,
        ];
        let operation = self.operation(epilogue, bias)?;
        let preference = self.preference()?;
        let [weight, x, y] = layouts.each_ref().map(|layout| layout.object);
        let mut found = Heuristic::default();
        let mut count = 0;
        // SAFETY: every object is alive, and there is room for the one result that is asked for.
        let status = unsafe {
            (self.library.functions.cublasLtMatmulAlgoGetHeuristic)(
                self.handle.object,
                operation.object,
                weight,
                x,
                y,
                y,
                preference.object,
                1,
                &raw mut found,
                &raw mut count,
            )
        };
        let is_found = self.library.is_supported(status)? && count == 1 && found.state == SUCCESS;
        Ok(is_found.then_some(Plan { operation, layouts, algorithm: found.algorithm }))
    }
}

impl Gpu {
    /// Returns false, having queued nothing, if the library has no kernel for the problem.
    ///
    /// # Safety
    ///
    /// The operands must have the problem's sizes. Only an unused bias may be absent.
    pub(super) unsafe fn matmul(&self, problem: Problem, operands: Operands) -> Result<bool> {
        self.bind()?;
        let mut gemm_plans = lock(&self.gemm_plans);
        gemm_plans.reserve_workspaces(self)?;
        if !gemm_plans.plans.contains_key(&problem) {
            if gemm_plans.plans.len() == MAX_PLANS {
                gemm_plans.plans.clear();
            }
            let plan = gemm_plans.plan(problem, operands.bias)?;
            gemm_plans.plans.insert(problem, plan);
        }
        let Some(plan) = &gemm_plans.plans[&problem] else { return Ok(false) };
        let workspace =
            self.address(&gemm_plans.workspaces[self.stream.capturing().unwrap_or(0)])?;
        let alpha = operands.scale;
        let beta = f32::from(problem.accumulate);
        let [weight, x, y] = plan.layouts.each_ref().map(|layout| layout.object);
        let library = &gemm_plans.library;
        let pointer = |address: Address| address as *mut c_void;
        // SAFETY: the plan's objects are alive, and the caller vouches for the operands.
        let status = unsafe {
            if problem.epilogue.bias {
                library.set(&plan.operation, BIAS_POINTER, operands.bias)?;
            }
            (library.functions.cublasLtMatmul)(
                gemm_plans.handle.object,
                plan.operation.object,
                (&raw const alpha).cast(),
                pointer(operands.weight),
                weight,
                pointer(operands.x),
                x,
                (&raw const beta).cast(),
                pointer(operands.output),
                y,
                pointer(operands.output),
                y,
                &plan.algorithm,
                pointer(workspace),
                WORKSPACE_BYTES,
                self.stream.cu_stream().cast(),
            )
        };
        // The heuristic never sees beta, so the library may refuse an algorithm that it proposed.
        let is_queued = library.is_supported(status)?;
        if !is_queued {
            gemm_plans.plans.insert(problem, None);
        }
        Ok(is_queued)
    }
}
