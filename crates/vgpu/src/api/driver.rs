//! The CUDA driver, as far as PyTorch, NVRTC's kernels and Triton call it directly.

use std::ffi::{CStr, CString, c_char, c_int};

use vramscope_gpus::VirtualGpu;

use super::{properties, stray};
use crate::{
    abi::{Handle, Out, Text, TextOut, new_handle},
    config,
    error::{Error, Result},
    ledger::GRANULE,
    machine::{self, CURRENT},
    probe, transfer,
};

/// The context of ordinal 0. The others follow.
const FIRST_CONTEXT: Handle = 0x100;

/// The start of `CUmemAllocationProp`.
#[repr(C)]
struct AllocationProperties {
    kinds: [c_int; 3],
    ordinal: c_int,
}

fn status(result: Result) -> c_int {
    result.map_or_else(|error| error as c_int, |()| 0)
}

/// Looks up a function of this library by its name without a version.
pub fn entry_point(name: &Text, function: Out<usize>, missing: Out<c_int>) -> Result {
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
    missing.offer(address.is_none().into());
    function.set(address.unwrap_or(0))
}

fn describe(code: c_int) -> &'static CStr {
    match code {
        0 => c"no error",
        1 => c"invalid argument",
        2 => c"out of memory",
        100 => c"no CUDA-capable device is detected",
        101 => c"invalid device ordinal",
        801 => c"operation not supported by vramscope's virtual GPU",
        900 => c"operation not permitted when stream is capturing",
        _ => c"unknown error",
    }
}

exports! { status;
    fn cuInit() {
        config::card(0).map(drop)
    }

    fn cuDriverGetVersion(version: Out<c_int>) {
        version.set(config::DRIVER_VERSION)
    }

    fn cuGetProcAddress_v2(name: Text, function: Out<usize>, _version: c_int, _flags: u64, missing: Out<c_int>) {
        entry_point(&name, function, missing)
    }

    /// NVIDIA's own libraries ask for undocumented tables here. NVRTC goes on without them.
    fn cuGetExportTable(table: Out<usize>) {
        table.set(0)?;
        stray::name_caller();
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

    fn cuDeviceGetAttribute(value: Out<c_int>, attribute: c_int, ordinal: c_int) {
        value.set(properties::attribute(attribute, ordinal)?)
    }

    fn cuDeviceGetName(name: TextOut, room: c_int) {
        // SAFETY: `room` is the length of this buffer.
        unsafe { name.set(config::gpu()?.card.name, room.max(0) as usize) }
    }

    fn cuDeviceGetUuid | cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, ordinal: c_int) {
        uuid.set(VirtualGpu::uuid(config::card(ordinal)?))
    }

    fn cuDeviceTotalMem_v2(total: Out<u64>) {
        total.set(config::gpu()?.capacity.0)
    }

    fn cuDevicePrimaryCtxRetain(context: Out<Handle>, ordinal: c_int) {
        machine::lock()?.memory.wake(config::card(ordinal)?)?;
        context.set(FIRST_CONTEXT + ordinal as Handle)
    }

    fn cuDevicePrimaryCtxGetState(ordinal: c_int, flags: Out<u32>, active: Out<c_int>) {
        let card = config::card(ordinal)?;
        flags.offer(0);
        active.set(machine::peek().is_some_and(|machine| machine.memory.used(card).is_some()).into())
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
        value.set(1 << 20)
    }

    fn cuCtxSynchronize() {
        machine::lock()?.streams.synchronize(None)
    }

    fn cuStreamSynchronize(stream: Handle) {
        machine::lock()?.streams.synchronize(Some(stream))
    }

    fn cuModuleLoad | cuModuleLoadData | cuModuleLoadDataEx | cuModuleGetFunction(new: Out<Handle>) {
        new.set(new_handle())
    }

    /// Attribute 0 is the most threads in a block, and 4 the registers. The others are sizes of memory.
    fn cuFuncGetAttribute | cuKernelGetAttribute(value: Out<c_int>, attribute: c_int) {
        value.set(match attribute {
            0 => 1024,
            4 => 32,
            5 | 6 => properties::architecture()?,
            _ => 0,
        })
    }

    fn cuOccupancyMaxActiveClusters(clusters: Out<c_int>) {
        clusters.set(config::gpu()?.card.multiprocessors.into())
    }

    fn cuTensorMapEncodeTiled | cuTensorMapEncodeIm2col(map: Out<[u64; 16]>) {
        map.set([0; 16])
    }

    /// Attribute 3 is the address as the device sees it.
    fn cuPointerGetAttribute(value: Out<usize>, attribute: c_int, address: usize) {
        let machine = machine::lock()?;
        match attribute {
            3 if machine.memory.find(address).is_some() || machine.is_pinned(address) => value.set(address),
            3 => Err(Error::InvalidValue),
            _ => probe::uncovered(&format!("cuPointerGetAttribute for the attribute {attribute}")),
        }
    }

    fn cuMemGetAddressRange_v2(start: Out<usize>, size: Out<usize>, address: usize) {
        let (_, range) = machine::lock()?.memory.find(address).ok_or(Error::NotFound)?;
        start.offer(range.start);
        size.offer(range.len());
        Ok(())
    }

    fn cuMemsetD32Async(to: usize, _value: u32, count: usize) {
        transfer::fill(to, count.saturating_mul(4))
    }

    fn cuMemGetAllocationGranularity(granularity: Out<usize>) {
        granularity.set(GRANULE)
    }

    fn cuMemAddressReserve(address: Out<usize>, size: usize) {
        address.set(machine::lock()?.memory.reserve(machine::current_card()?, size)?)
    }

    fn cuMemAddressFree(address: usize) {
        machine::lock()?.free(address)
    }

    fn cuMemCreate(memory: Out<Handle>, size: usize, properties: Option<&AllocationProperties>) {
        let (handle, card) = (new_handle(), config::card(properties.ok_or(Error::InvalidValue)?.ordinal)?);
        let granted = machine::lock()?.memory.create(handle, card, size);
        granted.inspect_err(|_| probe::refused())?;
        memory.set(handle)
    }

    fn cuMemRelease(memory: Handle) {
        machine::lock()?.memory.release(memory)
    }

    fn cuMemUnmap(address: usize, size: usize) {
        transfer::fill(address, size)
    }

    fn cuLogsRegisterCallback(_callback: usize, _data: usize, registration: Out<Handle>) {
        registration.offer(new_handle());
        Ok(())
    }
}

kernels!("cuLaunch" [Kernel KernelEx CooperativeKernel]);

nothing_to_do!("cu" [
    CtxSetLimit DevicePrimaryCtxRelease_v2 FuncSetAttribute FuncSetCacheConfig LogsUnregisterCallback
    MemMap MemSetAccess ModuleUnload
]);

// PyTorch looks all of these up at the start, and calls them only for what their names say.
uncovered!(status; "cu" [
    CtxFromGreenCtx CtxPopCurrent CtxPushCurrent DevResourceGenerateDesc DevSmResourceSplitByCount
    DeviceGetDevResource GreenCtxCreate GreenCtxDestroy GreenCtxStreamCreate
    LinkAddData_v2 LinkComplete LinkCreate_v2
    MemExportToShareableHandle MemGetAllocationPropertiesFromHandle MemImportFromShareableHandle
    MemRetainAllocationHandle MulticastAddDevice MulticastBindMem MulticastCreate MulticastUnbind
    PointerGetAttributes StreamGetCtx StreamWriteValue32
]);
