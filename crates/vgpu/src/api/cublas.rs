//! cuBLAS and cuBLASLt. PyTorch allocates their workspaces itself, so those are counted.

use std::ffi::c_int;

use crate::{
    abi::{Handle, Out},
    constants::*,
    error::{Error, Result},
    machine, probe,
};

/// `cublasLtMatmulHeuristicResult_t`. All zeros is a usable algorithm that needs no workspace.
#[repr(C)]
#[derive(Default)]
struct Heuristic {
    algo: [u64; 8],
    workspace_size: usize,
    state: c_int,
    waves_count: f32,
    reserved: [c_int; 4],
}

fn status(result: Result) -> c_int {
    match result {
        Ok(()) => CUBLAS_STATUS_SUCCESS,
        Err(Error::NotSupported) => CUBLAS_STATUS_NOT_SUPPORTED,
        Err(_) => CUBLAS_STATUS_INVALID_VALUE,
    }
}

exports! { status;
    /// Callers save the mode only to restore it, so returning the default is enough.
    fn cublasGetMathMode(_handle: Handle, mode: Out<c_int>) {
        mode.set(CUBLAS_DEFAULT_MATH)
    }

    fn cublasGetPointerMode_v2(_handle: Handle, mode: Out<c_int>) {
        mode.set(CUBLAS_POINTER_MODE_HOST)
    }

    fn cublasSetWorkspace_v2(_handle: Handle, workspace: usize) {
        probe::label_workspace(workspace);
        Ok(())
    }

    fn cublasLtMatmulAlgoGetHeuristic(
        _handle: Handle, _operation: Handle, _a: Handle, _b: Handle, _c: Handle, _d: Handle,
        _preference: Handle, _wanted: c_int, results: Out<Heuristic>, count: Out<c_int>
    ) {
        results.set(Heuristic::default()).and(count.set(1))
    }

    fn cublasLtMatmul(
        _handle: Handle, _operation: Handle, _alpha: usize, _a: usize, _a_layout: Handle, _b: usize,
        _b_layout: Handle, _beta: usize, _c: usize, _c_layout: Handle, _d: usize, _d_layout: Handle,
        _algorithm: usize, workspace: usize, _workspace_size: usize, stream: Handle
    ) {
        probe::label_workspace(workspace);
        machine::launch_on(stream);
        Ok(())
    }
}

constructors!(status, new_library_handle; "cublas" [Create_v2 LtCreate]);
constructors!(status, new_handle; "cublasLt" [MatmulDesc MatmulPreference MatrixLayout] x [Create]);

// PyTorch has the results of dot products written to the device.
kernels!("cublas" [GemmEx GemmBatchedEx GemmStridedBatchedEx SgemmEx Hgemm DotEx]);
kernels!("cublas" [S D C Z] x [
    dot_v2 dotc_v2 dotu_v2 gemm_v2 gemmBatched gemmStridedBatched gemv_v2 trsm_v2 trsmBatched
]);

no_ops!("cublas" [Destroy_v2 SetMathMode SetPointerMode_v2 SetSmCountTarget]);
stream_setters!("cublas"[SetStream_v2]);
no_ops!("cublasLt" [
    Destroy MatmulDescDestroy MatmulDescSetAttribute MatmulPreferenceDestroy MatmulPreferenceSetAttribute
    MatrixLayoutDestroy MatrixLayoutSetAttribute
]);

// MAGMA builds its factorisations from these.
unsupported!(status; "cublas" [S D C Z] x [
    asum_v2 axpy_v2 copy_v2 ger_v2 gerc_v2 geru_v2 hemm_v2 hemv_v2 her_v2 her2_v2 her2k_v2 herk_v2 nrm2_v2
    rot_v2 rotg_v2 rotm_v2 rotmg_v2 scal_v2 swap_v2 symm_v2 symv_v2 syr_v2 syr2_v2 syr2k_v2 syrk_v2
    trmm_v2 trmv_v2 trsv_v2
]);
unsupported!(status; "cublas" [Is Id Ic Iz] x [amax_v2 amin_v2]);
unsupported!(status; "cublas" [Sc Dz] x [asum_v2 nrm2_v2]);
unsupported!(status; "cublas" [Cs Zd] x [rot_v2 scal_v2]);
unsupported!(status; "cublas" [Get Set] x [MatrixAsync VectorAsync]);
unsupported!(status; "cublasLtMatmulAlgo" [Check ConfigGetAttribute ConfigSetAttribute Init]);
