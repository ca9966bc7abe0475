//! Matrix products through cuBLASLt. Its choice of algorithm is closed, so it is asked once for
//! each shape, and always finds the same alignment and the same room to work in.

use std::collections::HashMap;
use std::ffi::c_void;

use candle_core::cuda::cudarc::cublaslt::result::{self, CublasError};
use candle_core::cuda::cudarc::cublaslt::sys;
use candle_core::{DType, Error, Tensor};
use sys::cublasLtMatmulDescAttributes_t as Attribute;
use sys::cublasLtMatmulPreferenceAttributes_t as Preference;

use super::memory::Address;
use super::{Gpu, lock};
use crate::{MOST_LANES, Result};

/// What the library assumes of every address unless it is told otherwise.
pub(super) const ALIGNMENT: u64 = 256;

/// NVIDIA's advice for Hopper.
const WORKSPACE_BYTES: usize = 32 << 20;
const MOST_PLANS: usize = 4096;

/// What happens to the sums before they are rounded.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Epilogue {
    pub bias: bool,
    /// In its tanh form.
    pub gelu: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Problem {
    pub rows: usize,
    pub inputs: usize,
    pub outputs: usize,
    pub epilogue: Epilogue,
}

/// `output = epilogue(scale · x·weightᵀ + output)`. All are contiguous, aligned, row-major bf16.
#[derive(Clone, Copy)]
pub(super) struct Operands {
    pub x: Address,
    pub weight: Address,
    pub bias: Address,
    pub output: Address,
    pub scale: f32,
    /// Otherwise what the output holds is not read.
    pub accumulate: bool,
}

/// One of the library's objects, and the function that destroys it.
struct Owned<T: Copy>(T, unsafe fn(T) -> Result<(), CublasError>);

// SAFETY: the objects belong to no thread, and a lock keeps their uses apart.
unsafe impl<T: Copy> Send for Owned<T> {}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object was created for this owner, and is destroyed once.
        unsafe { self.1(self.0) }.ok();
    }
}

struct Plan {
    operation: Owned<sys::cublasLtMatmulDesc_t>,
    /// Of the weight, the input and the output.
    layouts: [Owned<sys::cublasLtMatrixLayout_t>; 3],
    algorithm: sys::cublasLtMatmulAlgo_t,
}

pub(super) struct Products {
    /// `None` for a problem that the library has no kernel for.
    plans: HashMap<Problem, Option<Plan>>,
    /// One for each lane, since lanes run at the same time. Other work uses the first.
    workspaces: Vec<Tensor>,
    handle: Owned<sys::cublasLtHandle_t>,
}

fn failure(error: CublasError) -> Error {
    Error::msg(format!("cuBLASLt failed: {:?}", error.0))
}

/// # Safety
///
/// `T` must be the attribute's type.
unsafe fn set<T>(
    operation: &Owned<sys::cublasLtMatmulDesc_t>,
    attribute: Attribute,
    value: T,
) -> Result<(), CublasError> {
    let value = (&raw const value).cast();
    // SAFETY: the descriptor is alive, and the value is copied before the call returns.
    unsafe { result::set_matmul_desc_attribute(operation.0, attribute, value, size_of::<T>()) }
}

impl Products {
    pub fn new() -> Result<Self> {
        let handle = Owned(result::create_handle().map_err(failure)?, result::destroy_handle);
        Ok(Self { plans: HashMap::new(), workspaces: Vec::new(), handle })
    }

    pub fn reserve_workspaces(&mut self, gpu: &Gpu) -> Result<()> {
        if !self.workspaces.is_empty() {
            return Ok(());
        }
        let bytes = (MOST_LANES * WORKSPACE_BYTES) as u64;
        if gpu.make_room(bytes)?.free < bytes {
            return Err(gpu.out_of_memory("hold cuBLASLt's workspaces".to_owned(), Some(bytes)));
        }
        let workspace = |_| gpu.empty(&[WORKSPACE_BYTES / 4], DType::F32);
        self.workspaces = (0..MOST_LANES).map(workspace).collect::<Result<_>>()?;
        Ok(())
    }

    pub fn release_workspaces(&mut self) {
        self.workspaces.clear();
    }

    /// The library is column-major, so it computes `outputᵀ = weight·xᵀ`.
    fn plan(&self, problem: Problem, bias: Address) -> Result<Plan, CublasError> {
        const TRANSPOSE: i32 = 1;
        // A sum that is split must be finished in f32, and not by atomics.
        const REDUCTION: u32 =
            sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        let Problem { rows, inputs, outputs, epilogue } = problem;
        let layout = |height: usize, width: usize| {
            let bf16 = sys::cudaDataType::CUDA_R_16BF;
            let made =
                result::create_matrix_layout(bf16, height as u64, width as u64, height as i64);
            Ok(Owned(made?, result::destroy_matrix_layout))
        };
        let layouts = [layout(inputs, outputs)?, layout(inputs, rows)?, layout(outputs, rows)?];
        let sums = sys::cublasComputeType_t::CUBLAS_COMPUTE_32F;
        let operation = result::create_matmul_desc(sums, sys::cudaDataType::CUDA_R_32F)?;
        let operation = Owned(operation, result::destroy_matmul_desc);
        let preference = Owned(result::create_matmul_pref()?, result::destroy_matmul_pref);
        let epilogue = match (epilogue.bias, epilogue.gelu) {
            (false, false) => sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_DEFAULT,
            (true, false) => sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS,
            (false, true) => sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_GELU,
            (true, true) => sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_GELU_BIAS,
        };
        let [weight, x, y] = [0, 1, 2].map(|at| layouts[at].0);
        // SAFETY: every object is alive, and each value has the type that cublasLt.h gives it.
        let found = unsafe {
            set(&operation, Attribute::CUBLASLT_MATMUL_DESC_TRANSA, TRANSPOSE)?;
            set(&operation, Attribute::CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue as u32)?;
            if problem.epilogue.bias {
                set(&operation, Attribute::CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias)?;
            }
            let prefer = |attribute, value: &[u8]| {
                let start = value.as_ptr().cast();
                result::set_matmul_pref_attribute(preference.0, attribute, start, value.len())
            };
            let room = (WORKSPACE_BYTES as u64).to_ne_bytes();
            prefer(Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &room)?;
            prefer(
                Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                &REDUCTION.to_ne_bytes(),
            )?;
            result::get_matmul_algo_heuristic(
                self.handle.0,
                operation.0,
                weight,
                x,
                y,
                y,
                preference.0,
            )?
        };
        Ok(Plan { operation, layouts, algorithm: found.algo })
    }
}

impl Gpu {
    /// Returns false, having queued nothing, if the library has no kernel for the problem.
    ///
    /// # Safety
    ///
    /// The operands must have the problem's sizes. Only an unused bias may be absent.
    pub(super) unsafe fn multiply(&self, problem: Problem, at: Operands) -> Result<bool> {
        self.bind()?;
        let mut products = lock(&self.products);
        products.reserve_workspaces(self)?;
        if !products.plans.contains_key(&problem) {
            if products.plans.len() == MOST_PLANS {
                products.plans.clear();
            }
            let plan = if_supported(products.plan(problem, at.bias))?;
            products.plans.insert(problem, plan);
        }
        let Some(plan) = &products.plans[&problem] else { return Ok(false) };
        let workspace = self.address(&products.workspaces[lock(&self.capturing).unwrap_or(0)])?;
        let (alpha, beta) = (at.scale, f32::from(at.accumulate));
        let [weight, x, y] = [0, 1, 2].map(|at| plan.layouts[at].0);
        let pointer = |address: Address| address as *mut c_void;
        // SAFETY: the plan's objects are alive, and the caller vouches for the operands.
        let queued = unsafe {
            if problem.epilogue.bias {
                set(&plan.operation, Attribute::CUBLASLT_MATMUL_DESC_BIAS_POINTER, at.bias)
                    .map_err(failure)?;
            }
            result::matmul(
                products.handle.0,
                plan.operation.0,
                (&raw const alpha).cast(),
                (&raw const beta).cast(),
                pointer(at.weight),
                weight,
                pointer(at.x),
                x,
                pointer(at.output),
                y,
                pointer(at.output),
                y,
                &plan.algorithm,
                pointer(workspace),
                WORKSPACE_BYTES,
                self.stream.cu_stream().cast(),
            )
        };
        // It has been known to refuse an algorithm that it proposed itself.
        let is_queued = if_supported(queued)?.is_some();
        if !is_queued {
            products.plans.insert(problem, None);
        }
        Ok(is_queued)
    }
}

fn if_supported<T>(result: Result<T, CublasError>) -> Result<Option<T>> {
    match result {
        Err(CublasError(sys::cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED)) => Ok(None),
        result => result.map(Some).map_err(failure),
    }
}
