//! Kernels: registering, describing and launching them.

use std::{cell::Cell, ffi::c_int};

use super::status;
use crate::{
    abi::{Handle, Out, new_handle},
    api::properties,
    error::Error,
    machine,
};

#[repr(C)]
#[derive(Clone, Copy)]
struct Dim3([u32; 3]);

/// The start of `cudaFuncAttributes`, up to its reserved fields.
#[repr(C)]
#[derive(Default)]
struct FunctionAttributes {
    shared_size_bytes: usize,
    const_size_bytes: usize,
    local_size_bytes: usize,
    max_threads_per_block: c_int,
    num_regs: c_int,
    ptx_version: c_int,
    binary_version: c_int,
    cache_mode_ca: c_int,
    max_dynamic_shared_size_bytes: c_int,
    preferred_shmem_carveout: c_int,
    /// From `clusterDimMustBeSet` to `nonPortableClusterSizeAllowed`.
    cluster_settings: [c_int; 6],
}

/// The arguments between `<<<` and `>>>`. The caller pushes them, and the kernel's host stub pops them.
/// They are also the start of `cudaLaunchConfig_t`.
#[repr(C)]
#[derive(Clone, Copy)]
struct CallConfiguration {
    grid: Dim3,
    block: Dim3,
    shared_memory: usize,
    stream: Handle,
}

thread_local! {
    static PENDING: Cell<CallConfiguration> = const {
        Cell::new(CallConfiguration { grid: Dim3([1; 3]), block: Dim3([1; 3]), shared_memory: 0, stream: 0 })
    };
}

/// The code that nvcc generates keeps this handle, and only ever hands it back.
#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinary() -> Handle {
    new_handle()
}

exports! { status;
    fn __cudaPushCallConfiguration(grid: Dim3, block: Dim3, shared_memory: usize, stream: Handle) {
        PENDING.set(CallConfiguration { grid, block, shared_memory, stream });
        Ok(())
    }

    fn __cudaPopCallConfiguration(
        grid: Out<Dim3>, block: Out<Dim3>, memory: Out<usize>, stream: Out<Handle>
    ) {
        let pending = PENDING.get();
        grid.set(pending.grid)
            .and(block.set(pending.block))
            .and(memory.set(pending.shared_memory))
            .and(stream.set(pending.stream))
    }

    fn cudaFuncGetAttributes(attributes: Out<FunctionAttributes>) {
        attributes.set(FunctionAttributes {
            max_threads_per_block: properties::MAX_THREADS_PER_BLOCK,
            num_regs: properties::REGISTERS_PER_THREAD,
            ptx_version: properties::architecture()?,
            binary_version: properties::architecture()?,
            max_dynamic_shared_size_bytes: properties::SHARED_MEMORY_PER_BLOCK as c_int,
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

    fn __cudaLaunchKernel | cudaLaunchKernel | cudaLaunchCooperativeKernel(
        _kernel: Handle, _grid: Dim3, _block: Dim3, _arguments: usize, _shared_memory: usize, stream: Handle
    ) {
        machine::launch_on(stream);
        Ok(())
    }

    fn cudaLaunchKernelExC(configuration: Option<&CallConfiguration>) {
        configuration.map(|given| machine::launch_on(given.stream)).ok_or(Error::InvalidValue)
    }
}

constructors!(status, new_handle; "" [__cuda cuda] x [GetKernel]);
constructors!(status, new_handle; "cudaLibrary" [GetKernel LoadData LoadFromFile]);

no_ops!("__cuda" [
    InitModule RegisterFatBinaryEnd RegisterFunction RegisterManagedVar RegisterVar UnregisterFatBinary
]);
no_ops!("cuda" [FuncSetAttribute FuncSetCacheConfig KernelSetAttributeForDevice LibraryUnload]);
