//! The CUDA runtime. The real one cannot run on the virtual driver, because it needs undocumented tables.
//! Only the calls for its version and its error texts still go to the real one.

mod device;
mod graph;
mod launch;
mod memory;
mod pools;
mod sharing;
mod stream;

use std::{cell::Cell, ffi::c_int};

use crate::{
    constants::CUDA_SUCCESS,
    error::{Error, Result},
};

thread_local! {
    static LAST_ERROR: Cell<c_int> = const { Cell::new(CUDA_SUCCESS) };
}

fn status(result: Result) -> c_int {
    result.map_or_else(
        |error| {
            if error != Error::NotReady {
                LAST_ERROR.set(error as c_int);
            }
            error as c_int
        },
        |()| CUDA_SUCCESS,
    )
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetLastError() -> c_int {
    LAST_ERROR.replace(CUDA_SUCCESS)
}

#[unsafe(no_mangle)]
extern "C" fn cudaPeekAtLastError() -> c_int {
    LAST_ERROR.get()
}

no_ops!("cuda" [ProfilerStart ProfilerStop]);

// Graphs that are built by hand, and the variables of a module.
unsupported!(status; "cuda" [
    GraphAddNode GraphConditionalHandleCreate GraphDebugDotPrint GraphNodeGetDependencies
    StreamBeginCaptureToGraph StreamUpdateCaptureDependencies
    GraphRetainUserObject UserObjectCreate UserObjectRelease
    GetSymbolAddress LibraryGetGlobal LibraryGetKernelCount LibraryGetManaged LibraryGetUnifiedFunction
]);
