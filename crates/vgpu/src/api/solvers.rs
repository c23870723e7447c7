//! cuSOLVER, cuFFT and cuBLAS's factorisations: what `torch.linalg` and `torch.fft` call.
//!
//! Only the real library can compute the size of a workspace, so it is taken as 0.

use std::ffi::c_int;

use crate::{
    abi::{Handle, Out, new_handle, new_library_handle},
    constants::{CUSOLVER_STATUS_NOT_INITIALIZED, CUSOLVER_STATUS_SUCCESS},
    error::Result,
    machine, probe,
};

/// cuBLAS, cuFFT, cuRAND and cuSPARSE have the same number for success, and take any other for a failure.
fn status(result: Result) -> c_int {
    if result.is_ok() { CUSOLVER_STATUS_SUCCESS } else { CUSOLVER_STATUS_NOT_INITIALIZED }
}

fn no_workspace() {
    probe::estimated(
        "The workspaces of cuSOLVER and cuFFT are taken as empty. Each can be as large as its input.",
    );
}

/// Defines functions that evaluate `$action`, and set the outputs after some other arguments to 0.
/// There is a `_` for each of those other arguments.
macro_rules! zeroing {
    ($action:expr; $prefix:literal [$($kind:ident)+] x $names:tt $skipped:tt $outputs:tt) => {
        $(zeroing!(@kind $action; concat!($prefix, stringify!($kind)); $names $skipped $outputs);)+
    };
    (@kind $action:expr; $prefix:expr; [$($name:ident)+] $skipped:tt $outputs:tt) => {
        $(zeroing!(@one $action; concat!($prefix, stringify!($name)); $skipped $outputs);)+
    };
    (@one $action:expr; $name:expr; [$($skipped:tt)*] ($($output:ident: $kind:ty),+)) => {
        const _: () = {
            #[unsafe(export_name = $name)]
            extern "C" fn entry($($skipped: usize,)* $($output: Out<$kind>),+) -> c_int {
                $action;
                $($output.set_optional(0);)+
                status(Ok(()))
            }
        };
    };
}

macro_rules! workspaces {
    ($($kinds:tt x $names:tt $skipped:tt $outputs:tt;)*) => {
        $(zeroing!(no_workspace(); "cusolverDn" $kinds x $names $skipped $outputs);)*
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
zeroing!(machine::launch(""); "cublas" [S D C Z] x [geqrfBatched] [_ _ _ _ _ _] (status: c_int));
zeroing!(machine::launch(""); "cublas" [S D C Z] x [getrsBatched gelsBatched] [_ _ _ _ _ _ _ _ _] (status: c_int));

exports! { status;
    fn cusolverDnCreate(handle: Out<Handle>) {
        handle.set(new_library_handle())
    }

    fn cusolverDnCreateGesvdjInfo | cusolverDnCreateSyevjInfo | cusolverDnCreateParams(new: Out<Handle>) {
        new.set(new_handle())
    }

    fn cufftCreate(plan: Out<c_int>) {
        plan.set(new_handle() as c_int)
    }
}

zeroing!(no_workspace(); "cufft" [Xt] x [MakePlanMany] [_ _ _ _ _ _ _ _ _ _ _ _] (size: usize));

kernels!(""[cufftXtExec]);
kernels!("cublas" [S D C Z] x [getrfBatched]);
kernels!("cusolverDn" [S D C Z] x [
    geqrf gesvd gesvdaStridedBatched gesvdj gesvdjBatched getrf getrs potrf potrfBatched potrs potrsBatched sytrf
]);
kernels!("cusolverDn" [Ssy Dsy Che Zhe] x [evd evj evjBatched]);
kernels!("cusolverDn" [Sor Dor Cun Zun] x [gqr mqr]);
kernels!("cusolverDnX" [geev geqrf potrf potrs syevBatched syevd sytrs]);

stream_setters!(cufftSetStream cusolverDnSetStream);
no_ops!("cufft" [Destroy SetAutoAllocation SetWorkArea]);
no_ops!("cusolverDn" [
    Destroy DestroyGesvdjInfo DestroyParams DestroySyevjInfo
    XgesvdjSetMaxSweeps XgesvdjSetSortEig XgesvdjSetTolerance XsyevjSetSortEig
]);

// Every other function of these libraries needs a handle from one of these.
unsupported!(status; "" [curandCreateGenerator cusparseCreate cusparseLtInit]);
