//! Kernels: registering, describing and launching them.

use std::{cell::Cell, ffi::c_int};

use super::status;
use crate::{
    abi::{Handle, Out, new_handle},
    api::properties,
};

#[repr(C)]
#[derive(Clone, Copy)]
struct Dim3([u32; 3]);

/// The start of `cudaFuncAttributes`, up to its reserved fields.
#[repr(C)]
#[derive(Default)]
struct FunctionAttributes {
    static_memory: [usize; 3],
    threads_per_block: c_int,
    registers: c_int,
    ptx_and_binary_versions: [c_int; 2],
    cache_mode: c_int,
    dynamic_shared_memory: c_int,
    carveout_and_clusters: [c_int; 7],
}

thread_local! {
    /// What stands between `<<<` and `>>>`, on its way to the kernel's stub.
    static PENDING: Cell<(Dim3, Dim3, usize, Handle)> = const { Cell::new((Dim3([1; 3]), Dim3([1; 3]), 0, 0)) };
}

/// The code that nvcc generates keeps this handle, and only ever hands it back.
#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinary() -> Handle {
    new_handle()
}

exports! { status;
    fn __cudaPushCallConfiguration(grid: Dim3, block: Dim3, shared_memory: usize, stream: Handle) {
        PENDING.set((grid, block, shared_memory, stream));
        Ok(())
    }

    fn __cudaPopCallConfiguration(grid: Out<Dim3>, block: Out<Dim3>, memory: Out<usize>, stream: Out<Handle>) {
        let pending = PENDING.get();
        grid.set(pending.0).and(block.set(pending.1)).and(memory.set(pending.2)).and(stream.set(pending.3))
    }

    fn __cudaGetKernel | cudaGetKernel | cudaLibraryGetKernel | cudaLibraryLoadData | cudaLibraryLoadFromFile(
        new: Out<Handle>
    ) {
        new.set(new_handle())
    }

    fn cudaFuncGetAttributes(attributes: Out<FunctionAttributes>) {
        attributes.set(FunctionAttributes {
            threads_per_block: 1024,
            registers: 32,
            ptx_and_binary_versions: [properties::architecture()?; 2],
            dynamic_shared_memory: 48 << 10,
            ..Default::default()
        })
    }

    fn cudaOccupancyMaxActiveBlocksPerMultiprocessor
        | cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags
        | cuOccupancyMaxActiveBlocksPerMultiprocessor(
        blocks: Out<c_int>, _kernel: Handle, threads: c_int, shared_memory: usize
    ) {
        blocks.set(properties::occupancy(threads, shared_memory)?)
    }
}

kernels!("" [__cudaLaunchKernel cudaLaunchKernel cudaLaunchKernelExC cudaLaunchCooperativeKernel]);

nothing_to_do!("__cuda" [
    InitModule RegisterFatBinaryEnd RegisterFunction RegisterManagedVar RegisterVar UnregisterFatBinary
]);
nothing_to_do!("cuda" [FuncSetAttribute FuncSetCacheConfig KernelSetAttributeForDevice LibraryUnload]);
