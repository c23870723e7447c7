//! NVML. It sees every card, whatever `CUDA_VISIBLE_DEVICES` says, and the run's processes on them.

use std::{
    env,
    ffi::{c_char, c_int},
    process,
};

use vramscope_gpus::VirtualGpu;

use crate::{
    abi::{Handle, Out, Text, TextOut},
    board, config,
    error::{Error, Result},
    machine,
};

const INVALID_ARGUMENT: c_int = 2;
const NOT_SUPPORTED: c_int = 3;
const NOT_FOUND: c_int = 6;
const INSUFFICIENT_SIZE: c_int = 7;
const DRIVER_NOT_LOADED: c_int = 9;

/// While this is set, processes are listed under other ids, as a driver shows them to a container.
const HIDDEN_VARIABLE: &str = "VRAMSCOPE_HIDE_PIDS";

/// The handle of card 0. The others follow.
const FIRST_CARD: Handle = 0x200;

/// `nvmlMemory_v2_t`.
#[repr(C)]
struct MemoryV2 {
    version: u32,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

/// `nvmlProcessInfo_v1_t`. Later versions add two MIG instance ids, which `Ids` stands for.
#[repr(C)]
struct Process<Ids> {
    pid: u32,
    used: u64,
    instances: Ids,
}

fn status(result: Result) -> c_int {
    match result {
        Ok(()) => 0,
        Err(Error::NoDevice) => DRIVER_NOT_LOADED,
        Err(Error::NotSupported) => NOT_SUPPORTED,
        Err(Error::NotFound) => NOT_FOUND,
        Err(Error::OutOfMemory) => INSUFFICIENT_SIZE,
        Err(_) => INVALID_ARGUMENT,
    }
}

fn card(handle: Handle) -> Result<u32> {
    let count = config::gpu()?.count;
    (0..count).find(|card| FIRST_CARD + *card as Handle == handle).ok_or(Error::InvalidHandle)
}

fn find(handle: Out<Handle>, wanted: impl Fn(u32) -> bool) -> Result {
    let card = (0..config::gpu()?.count).find(|card| wanted(*card)).ok_or(Error::NotFound)?;
    handle.set(FIRST_CARD + card as Handle)
}

/// The processes on a card, and what each holds, its context included.
fn holders(handle: Handle) -> Result<Vec<(u32, u64)>> {
    let (card, context) = (card(handle)?, config::gpu()?.card.context());
    let own = machine::peek().and_then(|machine| machine.memory.used(card));
    Ok(own
        .map(|used| (process::id(), used as u64 + context.0))
        .into_iter()
        .chain(board::others(card))
        .collect())
}

/// The total, free and used bytes.
fn memory(handle: Handle) -> Result<[u64; 3]> {
    let (total, used) = (config::gpu()?.capacity.0, holders(handle)?.iter().map(|(_, used)| used).sum());
    Ok([total, total.saturating_sub(used), used])
}

fn processes<Ids: Copy>(
    handle: Handle,
    count: Option<&mut u32>,
    list: Out<Process<Ids>>,
    instances: Ids,
) -> Result {
    let holders = holders(handle)?;
    let room = std::mem::replace(count.ok_or(Error::InvalidValue)?, holders.len() as u32);
    if holders.len() > room as usize {
        return Err(Error::OutOfMemory);
    }
    let offset = if env::var_os(HIDDEN_VARIABLE).is_some() { 1 << 22 } else { 0 };
    let entries = holders.into_iter().map(|(pid, used)| Process { pid: pid + offset, used, instances });
    // SAFETY: the caller's list has `room` entries, and there are no more than that.
    unsafe { list.set_all(entries) }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(code: c_int) -> *const c_char {
    match code {
        0 => c"Success",
        INVALID_ARGUMENT => c"Invalid Argument",
        NOT_SUPPORTED => c"Not Supported",
        NOT_FOUND => c"Not Found",
        INSUFFICIENT_SIZE => c"Insufficient Size",
        DRIVER_NOT_LOADED => c"Driver Not Loaded",
        _ => c"Unknown Error",
    }
    .as_ptr()
}

exports! { status;
    fn nvmlInit | nvmlInit_v2 | nvmlInitWithFlags | nvmlShutdown() {
        config::gpu().map(drop)
    }

    fn nvmlSystemGetCudaDriverVersion | nvmlSystemGetCudaDriverVersion_v2(version: Out<c_int>) {
        version.set(config::DRIVER_VERSION)
    }

    /// The first series of drivers for CUDA 13.2.
    fn nvmlSystemGetDriverVersion(version: TextOut, room: u32) {
        // SAFETY: `room` is the length of this buffer.
        unsafe { version.set("595.0.0", room as usize) }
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

    fn nvmlDeviceGetName(_handle: Handle, name: TextOut, room: u32) {
        // SAFETY: `room` is the length of this buffer.
        unsafe { name.set(config::gpu()?.card.name, room as usize) }
    }

    fn nvmlDeviceGetUUID(handle: Handle, uuid: TextOut, room: u32) {
        // SAFETY: `room` is the length of this buffer.
        unsafe { uuid.set(&VirtualGpu::uuid_text(card(handle)?), room as usize) }
    }

    fn nvmlDeviceGetCudaComputeCapability(_handle: Handle, major: Out<c_int>, minor: Out<c_int>) {
        let capability = config::gpu()?.card.capability;
        major.set(capability.0.into()).and(minor.set(capability.1.into()))
    }

    fn nvmlDeviceGetMemoryInfo(handle: Handle, info: Out<[u64; 3]>) {
        info.set(memory(handle)?)
    }

    fn nvmlDeviceGetMemoryInfo_v2(handle: Handle, info: Option<&mut MemoryV2>) {
        let ([total, free, used], info) = (memory(handle)?, info.ok_or(Error::InvalidValue)?);
        *info = MemoryV2 { version: info.version, total, reserved: 0, free, used };
        Ok(())
    }

    fn nvmlDeviceGetComputeRunningProcesses(handle: Handle, count: Option<&mut u32>, list: Out<Process<()>>) {
        processes(handle, count, list, ())
    }

    fn nvmlDeviceGetComputeRunningProcesses_v2 | nvmlDeviceGetComputeRunningProcesses_v3(
        handle: Handle, count: Option<&mut u32>, list: Out<Process<[u32; 2]>>
    ) {
        processes(handle, count, list, [u32::MAX; 2])
    }

    fn nvmlDeviceGetGraphicsRunningProcesses_v3(_handle: Handle, count: Out<u32>) {
        count.set(0)
    }

    /// The card is always idle.
    fn nvmlDeviceGetUtilizationRates(_handle: Handle, rates: Out<[u32; 2]>) {
        rates.set([0; 2])
    }

    fn nvmlDeviceGetPowerUsage(_handle: Handle, milliwatts: Out<u32>) {
        milliwatts.set(0)
    }

    fn nvmlDeviceGetTemperature | nvmlDeviceGetClockInfo(_handle: Handle, _which: c_int, reading: Out<u32>) {
        reading.set(0)
    }

    /// A card with no NVLink answers the same.
    fn nvmlDeviceGetGpuFabricInfoV | nvmlDeviceGetNvLinkRemoteDeviceType | nvmlDeviceGetNvLinkRemotePciInfo_v2
        | nvmlDeviceGetNvLinkState() {
        Err(Error::NotSupported)
    }

    /// 0 says that the two cards can reach each other.
    fn nvmlDeviceGetP2PStatus(_one: Handle, _other: Handle, _capability: c_int, state: Out<c_int>) {
        state.set(0)
    }
}
