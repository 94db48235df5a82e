//! Matmuls through cuBLASLt, with fp32 or 32-bit integer sums. It is column-major, so it computes our results
//! transposed: its A is our right operand and its B our left.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr::null_mut;

use lockstep_graph::DType;
use lockstep_nvidia::Library;
use lockstep_nvidia::cudarc::cublaslt::sys::{
    self, cublasLtMatmulAlgoConfigAttributes_t as Setting, cublasLtMatmulDescAttributes_t as Description,
    cublasLtMatmulPreferenceAttributes_t as Preference, cublasLtMatrixLayoutAttribute_t as Layout,
};

use super::Problem;
use crate::Error;
use crate::cuda::Cuda;
use crate::cuda::command::{Form, MatmulShape};
use crate::cuda::driver::{Memory, Stream};

/// What NVIDIA recommends for Hopper.
const WORKSPACE_BYTES: usize = 32 << 20;
/// `cublasOperation_t`, which cudarc binds only in its cuBLAS module.
const AS_STORED: i32 = 0;
const TRANSPOSED: i32 = 1;
/// The algorithm with known faults, from Hopper on; see [`CublasLt::is_known_to_fail`].
const FAULTY_ALGORITHM: i32 = 66;

/// Makes a call to cuBLASLt that must succeed.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        // SAFETY: the handles are alive, and each pointer is to a local of the stated size or to device memory.
        match unsafe { sys::$function($($argument),*) } {
            sys::cublasStatus_t::CUBLAS_STATUS_SUCCESS => Ok(()),
            status => Err(Error::Cuda {
                call: stringify!($function),
                message: format!("{status:?}"),
                out_of_memory: status == sys::cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED,
            }),
        }
    };
}

/// One way for cuBLASLt to run a matmul.
#[derive(Clone, Copy)]
pub struct Algorithm {
    raw: sys::cublasLtMatmulAlgo_t,
    /// Its place among the sound algorithms that the library offers, best first.
    pub index: usize,
    pub id: i32,
    pub tile: i32,
    /// The parts that the depth is split into.
    pub splits: i32,
}

struct Descriptors {
    description: sys::cublasLtMatmulDesc_t,
    /// The layouts of A, of B, and of both C and D.
    layouts: [sys::cublasLtMatrixLayout_t; 3],
}

pub struct CublasLt {
    handle: sys::cublasLtHandle_t,
    /// For the compute stream, and for the one beside it if that is used.
    workspaces: Vec<Memory>,
    tf32: bool,
    capability: u32,
    /// MPS gives this process only some of the GPU's multiprocessors.
    has_thread_limit: bool,
    chosen: HashMap<Problem, (Descriptors, Algorithm)>,
}

// SAFETY: cuBLASLt's handle and descriptors may be used by any thread on which their context is current. `run` changes a
// descriptor, so this must not be `Sync`.
unsafe impl Send for CublasLt {}

impl CublasLt {
    pub fn new(cuda: &Cuda, stream: &Stream, streams: usize) -> Result<Self, Error> {
        lockstep_nvidia::load(Library::CublasLt)?;
        let workspaces =
            (0..streams).map(|_| Memory::new(stream.context(), WORKSPACE_BYTES)).collect::<Result<_, _>>()?;
        let percentage = std::env::var("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE");
        let has_thread_limit = percentage.is_ok_and(|text| text.trim().parse() != Ok(100.0));
        let mut handle = null_mut();
        call!(cublasLtCreate(&mut handle))?;
        Ok(Self {
            handle,
            workspaces,
            tf32: cuda.tf32,
            capability: cuda.capability,
            has_thread_limit,
            chosen: HashMap::new(),
        })
    }

    /// Takes the algorithm at `index` for `problem`, one of whose biases lies at `bias`. Not within a capture.
    pub fn choose(&mut self, problem: Problem, bias: u64, index: usize) -> Result<Algorithm, Error> {
        let descriptors = Descriptors::new(problem.shape, bias, self.tf32)?;
        let algorithm = self.algorithm(&problem, &descriptors, index)?;
        self.chosen.insert(problem, (descriptors, algorithm));
        Ok(algorithm)
    }

    pub fn forget(&mut self, problem: &Problem) {
        self.chosen.remove(problem);
    }

    pub fn chosen(&self, problem: &Problem) -> Option<Algorithm> {
        self.chosen.get(problem).map(|&(_, algorithm)| algorithm)
    }

    /// An algorithm must have been chosen. Matmuls that agree in `is_beside` share a workspace, and so need one stream.
    pub fn run(
        &self,
        problem: &Problem,
        a_b_c_d: [u64; 4],
        bias: u64,
        stream: &Stream,
        is_beside: bool,
    ) -> Result<(), Error> {
        let (descriptors, algorithm) = &self.chosen[problem];
        if bias != 0 {
            descriptors.set(Description::CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias)?;
        }
        let [a, b, c, d] = a_b_c_d.map(pointer);
        let [a_layout, b_layout, d_layout] = descriptors.layouts;
        let is_integer = problem.shape.operands == DType::I8;
        let scalar = |is_one: bool| if is_integer { u32::from(is_one) } else { f32::from(is_one).to_bits() };
        let alpha = scalar(true);
        let beta = scalar(problem.has_addend);
        call!(cublasLtMatmul(
            self.handle,
            descriptors.description,
            (&raw const alpha).cast(),
            a,
            a_layout,
            b,
            b_layout,
            (&raw const beta).cast(),
            c,
            d_layout,
            d,
            d_layout,
            &algorithm.raw,
            pointer(self.workspaces[usize::from(is_beside)].address()),
            WORKSPACE_BYTES,
            stream.raw().cast()
        ))
    }

    /// Candidates are taken in the library's own order. Timing them would give other bits from run to run.
    fn algorithm(&self, problem: &Problem, descriptors: &Descriptors, index: usize) -> Result<Algorithm, Error> {
        use sys::cublasLtReductionScheme_t::{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, CUBLASLT_REDUCTION_SCHEME_NONE};
        let mut sound: Vec<Algorithm> = Vec::new();
        // By default partial sums may be added in the 16-bit result, or in place in any order.
        for reduction in [CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, CUBLASLT_REDUCTION_SCHEME_NONE] {
            let mut preference = null_mut();
            call!(cublasLtMatmulPreferenceCreate(&mut preference))?;
            let candidates = self.candidates(problem, descriptors, preference, reduction as u32);
            call!(cublasLtMatmulPreferenceDestroy(preference))?;
            for raw in candidates? {
                let algorithm = Algorithm::read(raw, sound.len())?;
                let is_repeated = sound.iter().any(|earlier| earlier.raw.data == raw.data);
                if is_repeated || self.is_known_to_fail(algorithm, problem.shape) {
                    continue;
                }
                if algorithm.index == index {
                    return Ok(algorithm);
                }
                sound.push(algorithm);
            }
        }
        let message = "it offers no algorithm".into();
        Err(Error::Cuda { call: "cublasLtMatmulAlgoGetHeuristic", message, out_of_memory: false })
    }

    /// The faulty algorithm can be wrong when its split of the depth is uneven (CUDA's release notes, from cuBLAS
    /// 12.6.3). What it loses is the last, partial K block (pull request 2767 of facebookexperimental/triton). It is
    /// also reported to be wrong under a limit of MPS.
    fn is_known_to_fail(&self, algorithm: Algorithm, shape: MatmulShape) -> bool {
        let k_block = if shape.operands == DType::I8 { 128 } else { 64 };
        let is_uneven = algorithm.splits > 1 && !shape.depth.is_multiple_of(algorithm.splits as usize);
        let loses_terms = is_uneven && !shape.depth.is_multiple_of(k_block);
        self.capability >= Cuda::HOPPER && algorithm.id == FAULTY_ALGORITHM && (loses_terms || self.has_thread_limit)
    }

    fn candidates(
        &self,
        problem: &Problem,
        descriptors: &Descriptors,
        preference: sys::cublasLtMatmulPreference_t,
        reduction: u32,
    ) -> Result<Vec<sys::cublasLtMatmulAlgo_t>, Error> {
        let prefer = |name, value: &[u8]| {
            call!(cublasLtMatmulPreferenceSetAttribute(preference, name, value.as_ptr().cast(), value.len()))
        };
        prefer(Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &(WORKSPACE_BYTES as u64).to_ne_bytes())?;
        prefer(Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &reduction.to_ne_bytes())?;
        let names = [
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
        ];
        names.into_iter().zip(problem.alignments).try_for_each(|(name, bytes)| prefer(name, &bytes.to_ne_bytes()))?;

        // SAFETY: zeros are an empty result, whose state is success.
        let mut results: [sys::cublasLtMatmulHeuristicResult_t; 32] = unsafe { std::mem::zeroed() };
        let [a, b, d] = descriptors.layouts;
        let mut found = 0;
        let description = descriptors.description;
        let capacity = results.len() as i32;
        call!(cublasLtMatmulAlgoGetHeuristic(
            self.handle,
            description,
            a,
            b,
            d,
            d,
            preference,
            capacity,
            results.as_mut_ptr(),
            &mut found
        ))?;
        let usable = results[..found as usize]
            .iter()
            .filter(|result| result.state == sys::cublasStatus_t::CUBLAS_STATUS_SUCCESS);
        Ok(usable.map(|result| result.algo).collect())
    }
}

impl Algorithm {
    fn read(raw: sys::cublasLtMatmulAlgo_t, index: usize) -> Result<Self, Error> {
        let setting = |setting| {
            let mut value = 0i32;
            let mut written = 0;
            call!(cublasLtMatmulAlgoConfigGetAttribute(&raw, setting, (&raw mut value).cast(), 4, &mut written))?;
            Ok::<_, Error>(value)
        };
        Ok(Self {
            raw,
            index,
            id: setting(Setting::CUBLASLT_ALGO_CONFIG_ID)?,
            tile: setting(Setting::CUBLASLT_ALGO_CONFIG_TILE_ID)?,
            splits: setting(Setting::CUBLASLT_ALGO_CONFIG_SPLITK_NUM)?,
        })
    }
}

impl Descriptors {
    fn new(shape: MatmulShape, bias: u64, tf32: bool) -> Result<Self, Error> {
        use sys::cublasComputeType_t::{CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_32F_FAST_TF32, CUBLAS_COMPUTE_32I};
        use sys::cublasLtEpilogue_t as Epilogue;
        let MatmulShape { form, rows, columns, depth, operands, result, relu, batch } = shape;
        let mut descriptors = Self { description: null_mut(), layouts: [null_mut(); 3] };

        let (compute, scalars) = match operands {
            DType::I8 => (CUBLAS_COMPUTE_32I, result),
            DType::F32 if tf32 => (CUBLAS_COMPUTE_32F_FAST_TF32, DType::F32),
            _ => (CUBLAS_COMPUTE_32F, DType::F32),
        };
        call!(cublasLtMatmulDescCreate(&mut descriptors.description, compute, data_type(scalars)))?;
        // A layout describes the matrix as stored: its contiguous dimension first.
        let ((a_op, a), (b_op, b)) = match form {
            Form::Forward => ((TRANSPOSED, [depth, columns]), (AS_STORED, [depth, rows])),
            Form::Backward => ((AS_STORED, [columns, depth]), (AS_STORED, [depth, rows])),
            Form::WeightGradient => ((AS_STORED, [columns, depth]), (TRANSPOSED, [rows, depth])),
        };
        for (layout, ([inner, outer], dtype)) in
            descriptors.layouts.iter_mut().zip([(a, operands), (b, operands), ([columns, rows], result)])
        {
            call!(cublasLtMatrixLayoutCreate(layout, data_type(dtype), inner as u64, outer as u64, inner as i64))?;
            if batch > 1 {
                let set = |name, value: &[u8]| {
                    call!(cublasLtMatrixLayoutSetAttribute(*layout, name, value.as_ptr().cast(), value.len()))
                };
                set(Layout::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &(batch as i32).to_ne_bytes())?;
                set(Layout::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &((inner * outer) as i64).to_ne_bytes())?;
            }
        }
        let epilogue = match (relu, bias != 0) {
            (false, false) => Epilogue::CUBLASLT_EPILOGUE_DEFAULT,
            (false, true) => Epilogue::CUBLASLT_EPILOGUE_BIAS,
            (true, false) => Epilogue::CUBLASLT_EPILOGUE_RELU,
            (true, true) => Epilogue::CUBLASLT_EPILOGUE_RELU_BIAS,
        };
        descriptors.set(Description::CUBLASLT_MATMUL_DESC_TRANSA, a_op)?;
        descriptors.set(Description::CUBLASLT_MATMUL_DESC_TRANSB, b_op)?;
        descriptors.set(Description::CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue as u32)?;
        // The heuristic reads the bias's alignment from the pointer.
        descriptors.set(Description::CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias)?;
        Ok(descriptors)
    }

    fn set<T: Copy>(&self, name: Description, value: T) -> Result<(), Error> {
        call!(cublasLtMatmulDescSetAttribute(self.description, name, (&raw const value).cast(), size_of::<T>()))
    }
}

impl Drop for Descriptors {
    fn drop(&mut self) {
        for layout in self.layouts.into_iter().filter(|layout| !layout.is_null()) {
            drop(call!(cublasLtMatrixLayoutDestroy(layout)));
        }
        if !self.description.is_null() {
            drop(call!(cublasLtMatmulDescDestroy(self.description)));
        }
    }
}

impl Drop for CublasLt {
    fn drop(&mut self) {
        drop(call!(cublasLtDestroy(self.handle)));
    }
}

fn pointer(address: u64) -> *mut c_void {
    std::ptr::without_provenance_mut(address as usize)
}

fn data_type(dtype: DType) -> sys::cudaDataType {
    match dtype {
        DType::F32 => sys::cudaDataType::CUDA_R_32F,
        DType::F16 => sys::cudaDataType::CUDA_R_16F,
        DType::BF16 => sys::cudaDataType::CUDA_R_16BF,
        DType::I8 => sys::cudaDataType::CUDA_R_8I,
        DType::U32 => sys::cudaDataType::CUDA_R_32I,
    }
}
