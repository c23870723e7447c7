//! cuSOLVER, cuFFT and cuBLAS's factorisations: what `torch.linalg` and `torch.fft` call.
//!
//! Only the real library can compute the size of a workspace, so it is taken as 0.

use std::ffi::c_int;

use vramscope_protocol::fact::Fact;

use crate::{
    abi::{Out, new_handle},
    constants::{CUSOLVER_STATUS_NOT_INITIALIZED, CUSOLVER_STATUS_SUCCESS},
    error::Result,
    machine, probe,
};

/// cuBLAS, cuFFT, cuRAND and cuSPARSE have the same number for success, and take any other for a failure.
pub(super) fn status(result: Result) -> c_int {
    if result.is_ok() { CUSOLVER_STATUS_SUCCESS } else { CUSOLVER_STATUS_NOT_INITIALIZED }
}

fn no_workspace() {
    probe::report_once(Fact::EmptySolverWorkspaces);
}

macro_rules! workspaces {
    ($($kinds:tt x $names:tt $skipped:tt $outputs:tt;)*) => {
        $(zeroing!(no_workspace(); $skipped $outputs "cusolverDn" $kinds x $names);)*
    };
}

workspaces! {
    [S D C Z] x [gesvd_bufferSize] [_ _ _] (size: c_int);
    [S D C Z] x [sytrf_bufferSize] [_ _ _ _] (size: c_int);
    [S D C Z] x [geqrf_bufferSize getrf_bufferSize potrf_bufferSize] [_ _ _ _ _] (size: c_int);
    [Ssy Dsy Che Zhe] x [evd_bufferSize evj_bufferSize evjBatched_bufferSize] [_ _ _ _ _ _ _] (size: c_int);
    [Sor Dor Cun Zun] x [gqr_bufferSize] [_ _ _ _ _ _ _] (size: c_int);
    [Sor Dor Cun Zun] x [mqr_bufferSize] [_ _ _ _ _ _ _ _ _ _ _] (size: c_int);
    [S D C Z] x [gesvdjBatched_bufferSize] [_ _ _ _ _ _ _ _ _ _ _] (size: c_int);
    [S D C Z] x [gesvdj_bufferSize] [_ _ _ _ _ _ _ _ _ _ _ _] (size: c_int);
    [S D C Z] x [gesvdaStridedBatched_bufferSize] [_ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _] (size: c_int);
    [X] x [potrf_bufferSize] [_ _ _ _ _ _ _ _] (device: usize, host: usize);
    [X] x [geqrf_bufferSize] [_ _ _ _ _ _ _ _ _ _] (device: usize, host: usize);
    [X] x [syevBatched_bufferSize syevd_bufferSize sytrs_bufferSize] [_ _ _ _ _ _ _ _ _ _ _] (device: usize, host: usize);
    [X] x [geev_bufferSize] [_ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _] (device: usize, host: usize);
}

// These also write a status to host memory.
zeroing!(machine::launch(); [_ _ _ _ _ _] (status: c_int) "cublas" [S D C Z] x [geqrfBatched]);
zeroing!(machine::launch(); [_ _ _ _ _ _ _ _ _] (status: c_int) "cublas" [S D C Z] x [getrsBatched gelsBatched]);

zeroing!(no_workspace(); [_ _ _ _ _ _ _ _ _ _ _ _] (size: usize) "cufft" [XtMakePlanMany]);

constructors!(status, new_library_handle; "cusolverDn" [Create]);
constructors!(status, new_handle; "cusolverDnCreate" [GesvdjInfo SyevjInfo Params]);

exports! { status;
    fn cufftCreate(plan: Out<c_int>) {
        plan.set(new_handle() as c_int)
    }
}

kernels!(""[cufftXtExec]);
kernels!("cublas" [S D C Z] x [getrfBatched]);
kernels!("cusolverDn" [S D C Z] x [
    geqrf gesvd gesvdaStridedBatched gesvdj gesvdjBatched getrf getrs potrf potrfBatched potrs potrsBatched sytrf
]);
kernels!("cusolverDn" [Ssy Dsy Che Zhe] x [evd evj evjBatched]);
kernels!("cusolverDn" [Sor Dor Cun Zun] x [gqr mqr]);
kernels!("cusolverDnX" [geev geqrf potrf potrs syevBatched syevd sytrs]);

stream_setters!("" [cufft cusolverDn] x [SetStream]);
no_ops!("cufft" [Destroy SetAutoAllocation SetWorkArea]);
no_ops!("cusolverDn" [
    Destroy DestroyGesvdjInfo DestroyParams DestroySyevjInfo
    XgesvdjSetMaxSweeps XgesvdjSetSortEig XgesvdjSetTolerance XsyevjSetSortEig
]);

// Every other function of these libraries needs a handle from one of these.
unsupported!(status; "" [curandCreateGenerator cusparseLtInit]);
