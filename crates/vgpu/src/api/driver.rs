//! The CUDA driver, as far as PyTorch, NVRTC's kernels and Triton call it directly.

use std::ffi::{CStr, CString, c_char, c_int};

use vramscope_gpus::VirtualGpu;

use super::{properties, unsupported};
use crate::{
    abi::{Handle, Out, Text, TextOut, new_handle},
    caller, config,
    constants::*,
    error::{Error, Result},
    ledger::GRANULARITY,
    machine::{self, CURRENT},
    probe, transfer,
};

/// The context handle of ordinal 0. Ordinal n has this plus n.
const FIRST_CONTEXT: Handle = 0x100;

/// The value of every `CUlimit`. Triton reads the one for the size of the `printf` buffer.
const CONTEXT_LIMIT: usize = 1 << 20;

/// The start of `CUmemAllocationProp`.
#[repr(C)]
struct AllocationProperties {
    allocation_type: c_int,
    requested_handle_types: c_int,
    location_type: c_int,
    /// The ordinal of the device.
    location_id: c_int,
}

/// The start of `CUlaunchConfig`.
#[repr(C)]
struct LaunchConfiguration {
    grid: [u32; 3],
    block: [u32; 3],
    shared_memory: u32,
    stream: Handle,
}

pub fn status(result: Result) -> c_int {
    result.map_or_else(|error| error as c_int, |()| CUDA_SUCCESS)
}

/// Looks up a function of this library by its name without a version.
pub fn entry_point(name: &Text, function: Out<usize>, query_result: Out<c_int>) -> Result {
    let name = name.get()?;
    let look_up = |name: String| {
        let name = CString::new(name).ok()?;
        // SAFETY: both names are C strings, and the library that has this soname is already loaded.
        let address = unsafe {
            libc::dlsym(
                libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD),
                name.as_ptr(),
            )
        };
        Some(address as usize).filter(|address| *address != 0)
    };
    let address = [format!("{name}_v2"), name.to_owned()].into_iter().find_map(look_up);
    query_result.set_optional(match address {
        Some(_) => CU_GET_PROC_ADDRESS_SUCCESS,
        None => CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND,
    });
    function.set(address.unwrap_or(0))
}

fn describe(code: c_int) -> &'static CStr {
    match code {
        CUDA_SUCCESS => c"no error",
        CUDA_ERROR_INVALID_VALUE => c"invalid argument",
        CUDA_ERROR_OUT_OF_MEMORY => c"out of memory",
        CUDA_ERROR_NOT_INITIALIZED => c"initialization error",
        CUDA_ERROR_NO_DEVICE => c"no CUDA-capable device is detected",
        CUDA_ERROR_INVALID_DEVICE => c"invalid device ordinal",
        CUDA_ERROR_NOT_SUPPORTED => c"operation not supported by vramscope's virtual GPU",
        CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED => c"operation not permitted when stream is capturing",
        _ => c"unknown error",
    }
}

exports! { status;
    fn cuInit() {
        config::card(0).map(drop)
    }

    fn cuGetProcAddress_v2(
        name: Text, function: Out<usize>, _version: c_int, _flags: u64, query_result: Out<c_int>
    ) {
        entry_point(&name, function, query_result)
    }

    /// NVIDIA's own libraries ask for undocumented tables here. NVRTC goes on without them.
    fn cuGetExportTable(table: Out<usize>) {
        table.set(0)?;
        unsupported::report_caller();
        Err(Error::NotSupported)
    }

    fn cuGetErrorString | cuGetErrorName(code: c_int, text: Out<*const c_char>) {
        text.set(describe(code).as_ptr())
    }

    fn cuDeviceGetCount(count: Out<c_int>) {
        count.set(config::visible().len() as c_int)
    }

    fn cuDeviceGet(device: Out<c_int>, ordinal: c_int) {
        config::card(ordinal).and_then(|_| device.set(ordinal))
    }

    fn cuDeviceGetName(name: TextOut, capacity: c_int) {
        // SAFETY: `capacity` is the length of this buffer.
        unsafe { name.set(&config::gpu()?.card.name, capacity.max(0) as usize) }
    }

    fn cuDeviceGetUuid | cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, ordinal: c_int) {
        uuid.set(VirtualGpu::uuid(config::card(ordinal)?))
    }

    fn cuDeviceTotalMem_v2(total: Out<u64>) {
        total.set(config::gpu()?.capacity.0)
    }

    fn cuDevicePrimaryCtxRetain(context: Out<Handle>, ordinal: c_int) {
        machine::lock()?.memory.ensure_context(config::card(ordinal)?)?;
        context.set(FIRST_CONTEXT + ordinal as Handle)
    }

    fn cuDevicePrimaryCtxGetState(ordinal: c_int, flags: Out<u32>, active: Out<c_int>) {
        let card = config::card(ordinal)?;
        flags.set_optional(0);
        let used = machine::lock_if_started().and_then(|machine| machine.memory.used(card));
        active.set(used.is_some().into())
    }

    fn cuCtxGetCurrent(context: Out<Handle>) {
        context.set(FIRST_CONTEXT + CURRENT.get() as Handle)
    }

    fn cuCtxSetCurrent(context: Handle) {
        if let Some(ordinal) = context.checked_sub(FIRST_CONTEXT) {
            config::card(ordinal as c_int).map_err(|_| Error::InvalidHandle)?;
            CURRENT.set(ordinal as c_int);
        }
        Ok(())
    }

    fn cuCtxGetDevice(ordinal: Out<c_int>) {
        ordinal.set(CURRENT.get())
    }

    fn cuCtxGetLimit(value: Out<usize>) {
        value.set(CONTEXT_LIMIT)
    }

    fn cuLibraryGetKernelCount(count: Out<u32>) {
        count.set(1)
    }

    fn cuLibraryEnumerateKernels(kernels: Out<Handle>, room: u32) {
        if room == 0 { Ok(()) } else { kernels.set(new_handle()) }
    }

    /// The attributes that are not listed are mostly sizes of memory, and a kernel here uses none.
    fn cuFuncGetAttribute | cuKernelGetAttribute(value: Out<c_int>, attribute: c_int) {
        value.set(match attribute {
            CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK => properties::MAX_THREADS_PER_BLOCK,
            CU_FUNC_ATTRIBUTE_NUM_REGS => properties::REGISTERS_PER_THREAD,
            CU_FUNC_ATTRIBUTE_PTX_VERSION | CU_FUNC_ATTRIBUTE_BINARY_VERSION => properties::architecture()?,
            _ => 0,
        })
    }

    fn cuOccupancyMaxActiveClusters(clusters: Out<c_int>) {
        clusters.set(config::gpu()?.card.multiprocessors.into())
    }

    fn cuTensorMapEncodeTiled | cuTensorMapEncodeIm2col(map: Out<[u64; CU_TENSOR_MAP_NUM_QWORDS]>) {
        map.set(Default::default())
    }

    fn cuPointerGetAttribute(value: Out<usize>, attribute: c_int, address: usize) {
        let machine = machine::lock()?;
        let range = machine.memory.find(address).map(|(_, range)| range).ok_or(Error::InvalidValue);
        let is_mapped = range.is_ok() || machine.is_pinned(address);
        match attribute {
            CU_POINTER_ATTRIBUTE_DEVICE_POINTER if is_mapped => value.set(address),
            CU_POINTER_ATTRIBUTE_DEVICE_POINTER => Err(Error::InvalidValue),
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR => value.set(range?.start),
            CU_POINTER_ATTRIBUTE_RANGE_SIZE => value.set(range?.len()),
            _ => probe::unsupported(&format!("cuPointerGetAttribute for the attribute {attribute}")),
        }
    }

    fn cuMemGetAddressRange_v2(start: Out<usize>, size: Out<usize>, address: usize) {
        let (_, range) = machine::lock()?.memory.find(address).ok_or(Error::NotFound)?;
        start.set_optional(range.start);
        size.set_optional(range.len());
        Ok(())
    }

    fn cuMemcpyHtoD_v2(to: usize, from: usize, size: usize) {
        // SAFETY: CUDA requires `size` bytes at both addresses.
        unsafe { transfer::copy(to, from, size) }
    }

    fn cuMemsetD8_v2(to: usize, _value: u8, count: usize) {
        transfer::fill(to, count)
    }

    fn cuMemsetD16_v2(to: usize, _value: u16, count: usize) {
        transfer::fill(to, count.saturating_mul(size_of::<u16>()))
    }

    fn cuMemsetD32_v2 | cuMemsetD32Async(to: usize, _value: u32, count: usize) {
        transfer::fill(to, count.saturating_mul(size_of::<u32>()))
    }

    fn cuMemGetAllocationGranularity(granularity: Out<usize>) {
        granularity.set(GRANULARITY)
    }

    fn cuMemAddressReserve(address: Out<usize>, size: usize) {
        address.set(machine::lock()?.memory.reserve(machine::current_card()?, size)?)
    }

    fn cuMemAddressFree(address: usize) {
        machine::lock()?.free(address)
    }

    fn cuMemCreate(memory: Out<Handle>, size: usize, properties: Option<&AllocationProperties>) {
        let (handle, holder) = (new_handle(), caller::holder());
        let card = config::card(properties.ok_or(Error::InvalidValue)?.location_id)?;
        machine::lock()?.create(handle, holder, card, size)?;
        memory.set(handle)
    }

    fn cuMemRelease(memory: Handle) {
        machine::lock()?.memory.release(memory)
    }

    fn cuMemUnmap(address: usize, size: usize) {
        transfer::fill(address, size)
    }

    fn cuLogsRegisterCallback(_callback: usize, _data: usize, registration: Out<Handle>) {
        registration.set_optional(new_handle());
        Ok(())
    }

    fn cuLaunchKernel | cuLaunchCooperativeKernel(
        _kernel: Handle, _grid_x: u32, _grid_y: u32, _grid_z: u32, _block_x: u32, _block_y: u32, _block_z: u32,
        _shared_memory: u32, stream: Handle
    ) {
        machine::launch_on(stream);
        Ok(())
    }

    fn cuLaunchKernelEx(configuration: Option<&LaunchConfiguration>) {
        configuration.map(|given| machine::launch_on(given.stream)).ok_or(Error::InvalidValue)
    }
}

constructors!(status, new_handle; "cuModule" [Load LoadData LoadDataEx GetFunction]);
constructors!(status, new_handle; "cu" [LibraryLoadData LibraryLoadFromFile LibraryGetKernel KernelGetFunction]);

no_ops!("cu" [
    CtxSetLimit DevicePrimaryCtxRelease_v2 FuncSetAttribute FuncSetCacheConfig LibraryUnload
    LogsUnregisterCallback MemMap MemSetAccess ModuleUnload
]);

// PyTorch looks all of these up at the start, but calls them only if the program uses that feature.
unsupported!(status; "cu" [
    CtxFromGreenCtx CtxPopCurrent CtxPushCurrent DevResourceGenerateDesc DevSmResourceSplitByCount
    DeviceGetDevResource GreenCtxCreate GreenCtxDestroy GreenCtxStreamCreate
    LinkAddData_v2 LinkComplete LinkCreate_v2
    MemGetAllocationPropertiesFromHandle MemRetainAllocationHandle
    PointerGetAttributes StreamGetCtx StreamWriteValue32
]);
