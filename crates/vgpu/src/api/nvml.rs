//! NVML. It sees every card, whatever `CUDA_VISIBLE_DEVICES` says, and the run's processes on them.

use std::{
    env,
    ffi::{c_char, c_int},
    io::{self, Write},
    process,
};

use nvml_wrapper_sys::bindings::{
    nvmlGpuFabricInfo_v2_t, nvmlGpuFabricInfo_v3_t,
    nvmlGpuP2PCapsIndex_enum_NVML_P2P_CAPS_INDEX_NVLINK as NVML_P2P_CAPS_INDEX_NVLINK,
    nvmlGpuP2PStatus_enum_NVML_P2P_STATUS_NOT_SUPPORTED as NVML_P2P_STATUS_NOT_SUPPORTED,
    nvmlGpuP2PStatus_enum_NVML_P2P_STATUS_OK as NVML_P2P_STATUS_OK, nvmlGpuP2PStatus_t, nvmlMemory_t,
    nvmlMemory_v2_t, nvmlProcessInfo_v1_t, nvmlProcessInfo_v2_t,
    nvmlReturn_enum_NVML_ERROR_DRIVER_NOT_LOADED as NVML_ERROR_DRIVER_NOT_LOADED,
    nvmlReturn_enum_NVML_ERROR_INSUFFICIENT_SIZE as NVML_ERROR_INSUFFICIENT_SIZE,
    nvmlReturn_enum_NVML_ERROR_INVALID_ARGUMENT as NVML_ERROR_INVALID_ARGUMENT,
    nvmlReturn_enum_NVML_ERROR_NOT_FOUND as NVML_ERROR_NOT_FOUND,
    nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED as NVML_ERROR_NOT_SUPPORTED,
    nvmlReturn_enum_NVML_SUCCESS as NVML_SUCCESS, nvmlReturn_t, nvmlUtilization_t,
};
use vramscope_gpus::VirtualGpu;
use vramscope_protocol::variables;

use crate::{
    abi::{Handle, Out, Text, TextOut},
    config,
    error::{Error, Result},
    machine, shared_usage,
};

/// The handle of card 0. Card n has this plus n.
const FIRST_CARD: Handle = 0x200;

/// Linux has no pid this high, so a hidden id is never that of a real process.
const HIDDEN_PID_OFFSET: u32 = 1 << 22;

/// The MIG instance id of a process on a card that has no MIG.
const NO_INSTANCE: u32 = u32::MAX;

const FABRIC_INFO_V2: u32 = struct_version::<nvmlGpuFabricInfo_v2_t>(2);
const FABRIC_INFO_V3: u32 = struct_version::<nvmlGpuFabricInfo_v3_t>(3);

/// `NVML_STRUCT_VERSION`: the size of a struct, with the number of its version in the top byte.
const fn struct_version<T>(number: u32) -> u32 {
    size_of::<T>() as u32 | (number << 24)
}

fn status(result: Result) -> c_int {
    let code = match result {
        Ok(()) => NVML_SUCCESS,
        Err(Error::NoDevice) => NVML_ERROR_DRIVER_NOT_LOADED,
        Err(Error::NotSupported) => NVML_ERROR_NOT_SUPPORTED,
        Err(Error::NotFound) => NVML_ERROR_NOT_FOUND,
        Err(Error::OutOfMemory) => NVML_ERROR_INSUFFICIENT_SIZE,
        Err(_) => NVML_ERROR_INVALID_ARGUMENT,
    };
    code as c_int
}

fn card(handle: Handle) -> Result<u32> {
    let count = config::gpu()?.count;
    (0..count).find(|card| FIRST_CARD + *card as Handle == handle).ok_or(Error::InvalidHandle)
}

fn find(handle: Out<Handle>, wanted: impl Fn(u32) -> bool) -> Result {
    let card = (0..config::gpu()?.count).find(|card| wanted(*card)).ok_or(Error::NotFound)?;
    handle.set(FIRST_CARD + card as Handle)
}

/// What this process holds on a card, its context included.
fn own_total(card: u32) -> Option<u64> {
    let machine = machine::lock_if_started()?;
    Some((machine.memory.used(card)? + machine.memory.context()) as u64)
}

/// That figure, or 0, for the agent. Asking NVML by name could load a real driver.
#[unsafe(no_mangle)]
pub extern "C" fn vramscope_vgpu_process_total(ordinal: c_int) -> u64 {
    config::card(ordinal).ok().and_then(own_total).unwrap_or(0)
}

/// The processes on a card, and what each holds.
fn processes_on(handle: Handle) -> Result<Vec<(u32, u64)>> {
    let card = card(handle)?;
    let own = own_total(card).map(|total| (process::id(), total));
    Ok(own.into_iter().chain(shared_usage::others(card)).collect())
}

fn memory(handle: Handle) -> Result<nvmlMemory_t> {
    let total = config::gpu()?.capacity.0;
    let used = processes_on(handle)?.iter().map(|(_, used)| used).sum();
    Ok(nvmlMemory_t { total, free: total.saturating_sub(used), used })
}

/// `count` comes in as the length of `list`, and goes out as the number of processes. `entry` makes one
/// element of the list from a pid and its bytes.
fn list_processes<Entry>(
    handle: Handle,
    count: Option<&mut u32>,
    list: Out<Entry>,
    entry: fn(u32, u64) -> Entry,
) -> Result {
    let processes = processes_on(handle)?;
    let capacity = std::mem::replace(count.ok_or(Error::InvalidValue)?, processes.len() as u32);
    if processes.len() > capacity as usize {
        return Err(Error::OutOfMemory);
    }
    let offset = if env::var_os(variables::HIDE_PIDS).is_some() { HIDDEN_PID_OFFSET } else { 0 };
    // SAFETY: the caller's list has `capacity` entries, and there are no more processes than that.
    unsafe { list.set_all(processes.into_iter().map(|(pid, used)| entry(pid + offset, used))) }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(code: nvmlReturn_t) -> *const c_char {
    match code {
        NVML_SUCCESS => c"Success",
        NVML_ERROR_INVALID_ARGUMENT => c"Invalid Argument",
        NVML_ERROR_NOT_SUPPORTED => c"Not Supported",
        NVML_ERROR_NOT_FOUND => c"Not Found",
        NVML_ERROR_INSUFFICIENT_SIZE => c"Insufficient Size",
        NVML_ERROR_DRIVER_NOT_LOADED => c"Driver Not Loaded",
        _ => c"Unknown Error",
    }
    .as_ptr()
}

exports! { status;
    /// `nvidia-smi` works through this private table. If it gets none, it prints two lines of complaint as its output,
    /// which a script would count as two cards.
    fn nvmlInternalGetExportTable() {
        if env::current_exe().is_ok_and(|program| program.ends_with("nvidia-smi")) {
            // There is nowhere to say that standard error is closed.
            let _ = writeln!(io::stderr(), "nvidia-smi cannot read a virtual GPU. Use `vramscope watch`, or torch.cuda.");
            process::exit(NVML_ERROR_DRIVER_NOT_LOADED as i32);
        }
        Err(Error::NotSupported)
    }

    fn nvmlInit | nvmlInit_v2 | nvmlInitWithFlags | nvmlShutdown() {
        config::gpu().map(drop)
    }

    fn nvmlSystemGetCudaDriverVersion | nvmlSystemGetCudaDriverVersion_v2(version: Out<c_int>) {
        version.set(config::DRIVER_VERSION)
    }

    /// The first series of drivers for CUDA 13.2.
    fn nvmlSystemGetDriverVersion(version: TextOut, capacity: u32) {
        // SAFETY: `capacity` is the length of this buffer.
        unsafe { version.set("595.0.0", capacity as usize) }
    }

    fn nvmlDeviceGetCount | nvmlDeviceGetCount_v2(count: Out<u32>) {
        count.set(config::gpu()?.count)
    }

    fn nvmlDeviceGetHandleByIndex | nvmlDeviceGetHandleByIndex_v2(index: u32, handle: Out<Handle>) {
        find(handle, |card| card == index).map_err(|_| Error::InvalidValue)
    }

    fn nvmlDeviceGetHandleByUUID(uuid: Text, handle: Out<Handle>) {
        let uuid = uuid.get()?;
        find(handle, |card| VirtualGpu::uuid_text(card) == uuid)
    }

    fn nvmlDeviceGetHandleByPciBusId | nvmlDeviceGetHandleByPciBusId_v2(id: Text, handle: Out<Handle>) {
        let bus = id.get()?.rsplit(':').nth(1).and_then(|bus| u32::from_str_radix(bus, 16).ok());
        find(handle, |card| Some(config::pci_bus(card)) == bus)
    }

    fn nvmlDeviceGetIndex | nvmlDeviceGetMinorNumber(handle: Handle, index: Out<u32>) {
        index.set(card(handle)?)
    }

    fn nvmlDeviceGetName(_handle: Handle, name: TextOut, capacity: u32) {
        // SAFETY: `capacity` is the length of this buffer.
        unsafe { name.set(&config::gpu()?.card.name, capacity as usize) }
    }

    fn nvmlDeviceGetUUID(handle: Handle, uuid: TextOut, capacity: u32) {
        // SAFETY: `capacity` is the length of this buffer.
        unsafe { uuid.set(&VirtualGpu::uuid_text(card(handle)?), capacity as usize) }
    }

    fn nvmlDeviceGetCudaComputeCapability(_handle: Handle, major: Out<c_int>, minor: Out<c_int>) {
        let capability = config::gpu()?.card.capability;
        major.set(capability.0.into()).and(minor.set(capability.1.into()))
    }

    fn nvmlDeviceGetMemoryInfo(handle: Handle, info: Out<nvmlMemory_t>) {
        info.set(memory(handle)?)
    }

    fn nvmlDeviceGetMemoryInfo_v2(handle: Handle, info: Option<&mut nvmlMemory_v2_t>) {
        let nvmlMemory_t { total, free, used } = memory(handle)?;
        let info = info.ok_or(Error::InvalidValue)?;
        *info = nvmlMemory_v2_t { version: info.version, total, reserved: 0, free, used };
        Ok(())
    }

    fn nvmlDeviceGetComputeRunningProcesses(
        handle: Handle, count: Option<&mut u32>, list: Out<nvmlProcessInfo_v1_t>
    ) {
        list_processes(handle, count, list, |pid, used| nvmlProcessInfo_v1_t { pid, usedGpuMemory: used })
    }

    fn nvmlDeviceGetComputeRunningProcesses_v2 | nvmlDeviceGetComputeRunningProcesses_v3(
        handle: Handle, count: Option<&mut u32>, list: Out<nvmlProcessInfo_v2_t>
    ) {
        list_processes(handle, count, list, |pid, used| nvmlProcessInfo_v2_t {
            pid, usedGpuMemory: used, gpuInstanceId: NO_INSTANCE, computeInstanceId: NO_INSTANCE
        })
    }

    /// Nothing draws, there is no MPS server, and the card is not split.
    fn nvmlDeviceGetGraphicsRunningProcesses_v3 | nvmlDeviceGetMPSComputeRunningProcesses_v3
        | nvmlDeviceGetMaxMigDeviceCount(_handle: Handle, count: Out<u32>) {
        count.set(0)
    }

    /// The card is always idle.
    fn nvmlDeviceGetUtilizationRates(_handle: Handle, rates: Out<nvmlUtilization_t>) {
        rates.set(nvmlUtilization_t { gpu: 0, memory: 0 })
    }

    fn nvmlDeviceGetPowerUsage(_handle: Handle, milliwatts: Out<u32>) {
        milliwatts.set(0)
    }

    fn nvmlDeviceGetTemperature | nvmlDeviceGetClockInfo(_handle: Handle, _which: c_int, reading: Out<u32>) {
        reading.set(0)
    }

    /// Outside an NVLink fabric this succeeds with every field zero: `NVML_GPU_FABRIC_STATE_NOT_SUPPORTED`.
    /// PyTorch 2.13 asks before it makes an expandable segment, and raises an error if this fails.
    fn nvmlDeviceGetGpuFabricInfoV(handle: Handle, info: *mut u32) {
        card(handle)?;
        // SAFETY: `info` is null or points to a fabric info struct, whose first field is its version.
        let size = match *unsafe { info.as_ref() }.ok_or(Error::InvalidValue)? {
            FABRIC_INFO_V2 => size_of::<nvmlGpuFabricInfo_v2_t>(),
            FABRIC_INFO_V3 => size_of::<nvmlGpuFabricInfo_v3_t>(),
            _ => return Err(Error::NotSupported),
        };
        // SAFETY: the version says that the struct has `size` bytes.
        unsafe { info.add(1).write_bytes(0, size / size_of::<u32>() - 1) };
        Ok(())
    }

    /// A card with no NVLink answers the same.
    fn nvmlDeviceGetNvLinkRemoteDeviceType | nvmlDeviceGetNvLinkRemotePciInfo_v2
        | nvmlDeviceGetNvLinkState() {
        Err(Error::NotSupported)
    }

    fn nvmlDeviceGetP2PStatus(_one: Handle, _other: Handle, kind: u32, state: Out<nvmlGpuP2PStatus_t>) {
        let is_lacking = kind == NVML_P2P_CAPS_INDEX_NVLINK && !config::gpu()?.card.nvlink;
        state.set(if is_lacking { NVML_P2P_STATUS_NOT_SUPPORTED } else { NVML_P2P_STATUS_OK })
    }
}
