//! The CUDA runtime. The real one cannot sit on our driver, because it needs undocumented tables.
//! It still answers for its version and its error texts.

mod device;
mod graph;
mod launch;
mod memory;
mod stream;

use std::{cell::Cell, ffi::c_int};

use crate::error::Result;

thread_local! {
    static LAST_ERROR: Cell<c_int> = const { Cell::new(0) };
}

fn status(result: Result) -> c_int {
    result.map_or_else(
        |error| {
            LAST_ERROR.set(error as c_int);
            error as c_int
        },
        |()| 0,
    )
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetLastError() -> c_int {
    LAST_ERROR.take()
}

#[unsafe(no_mangle)]
extern "C" fn cudaPeekAtLastError() -> c_int {
    LAST_ERROR.get()
}

nothing_to_do!("cuda" [ProfilerStart ProfilerStop]);

// Memory that is shared between processes, the `cudaMallocAsync` backend, and graphs built by hand.
uncovered!(status; "cuda" [
    IpcCloseMemHandle IpcGetEventHandle IpcGetMemHandle IpcOpenEventHandle IpcOpenMemHandle
    MallocAsync FreeAsync DeviceGetDefaultMemPool DeviceGetGraphMemAttribute DeviceSetGraphMemAttribute
    MemPoolGetAttribute MemPoolSetAccess MemPoolSetAttribute MemPoolTrimTo
    GraphAddNode GraphConditionalHandleCreate GraphDebugDotPrint GraphNodeGetDependencies
    StreamBeginCaptureToGraph StreamUpdateCaptureDependencies
    GraphRetainUserObject UserObjectCreate UserObjectRelease
    GetSymbolAddress LibraryGetGlobal LibraryGetKernelCount LibraryGetManaged LibraryGetUnifiedFunction
]);
