use std::{ffi::c_int, sync::LazyLock};

use memmap2::MmapOptions;

use super::status;
use crate::{
    abi::{Handle, Out},
    caller, config,
    constants::*,
    error::Error,
    machine::{self, CURRENT, Pinned},
    timing,
    transfer::{self, prefetch},
};

/// The start of `cudaPointerAttributes`. CUDA 13 adds reserved fields after it.
#[repr(C)]
struct PointerAttributes {
    kind: c_int,
    device: c_int,
    device_pointer: usize,
    host_pointer: usize,
}

/// CUDA 13 gave the name `cudaMemPrefetchAsync` to a function with other arguments.
static IS_CUDA_12: LazyLock<bool> = LazyLock::new(|| {
    // SAFETY: the name is a C string, and with `RTLD_NOLOAD` no library's code runs.
    !unsafe { libc::dlopen(c"libcudart.so.12".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.is_null()
});

exports! { status;
    fn cudaMalloc | cuMemAlloc_v2(address: Out<usize>, size: usize) {
        if size == 0 {
            return address.set(0);
        }
        let holder = caller::holder();
        address.set(machine::lock()?.allocate(holder, machine::current_card()?, size)?)
    }

    /// The driver pages managed memory out to the host, so it never keeps an allocation from the card.
    fn cudaMallocManaged(address: Out<usize>, size: usize) {
        address.set(machine::lock()?.allocate_managed(machine::current_card()?, size)?)
    }

    /// The third argument is a device in CUDA 12, which has the stream next. In CUDA 13 it is as below.
    fn cudaMemPrefetchAsync(address: usize, size: usize, place: c_int, old_stream: Handle, stream: Handle) {
        match *IS_CUDA_12 {
            true => prefetch(address, size, place == cudaCpuDeviceId, old_stream),
            false => prefetch(address, size, place != cudaMemLocationTypeDevice, stream),
        }
    }

    /// A `cudaMemLocation` is passed in one register, of which its type is the low half.
    fn cudaMemPrefetchAsync_v2(address: usize, size: usize, place: c_int, _flags: c_int, stream: Handle) {
        prefetch(address, size, place != cudaMemLocationTypeDevice, stream)
    }

    fn cudaFree | cuMemFree_v2(address: usize) {
        let mut machine = machine::lock()?;
        // Freeing null is the customary way to make a context.
        machine.memory.ensure_context(machine::current_card()?)?;
        if address == 0 { Ok(()) } else { machine.free(address).map(|()| timing::wait_for_card()) }
    }

    fn cudaMemGetInfo | cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) {
        let (card, mut machine) = (machine::current_card()?, machine::lock()?);
        machine.memory.ensure_context(card)?;
        free.set_optional(machine.memory.unoccupied(card) as u64);
        total.set_optional(config::gpu()?.capacity.0);
        Ok(())
    }

    fn cudaHostAlloc | cudaMallocHost(address: Out<usize>, size: usize) {
        let map = MmapOptions::new().len(size.max(1)).no_reserve_swap().map_anon();
        let map = map.map_err(|_| Error::OutOfMemory)?;
        let start = map.as_ptr() as usize;
        machine::lock()?.pin(start, Pinned { end: start + map.len(), ordinal: CURRENT.get(), mapping: Some(map) })?;
        address.set(start)
    }

    fn cudaHostRegister(address: usize, size: usize) {
        let end = address.saturating_add(size.max(1));
        machine::lock()?.pin(address, Pinned { end, ordinal: CURRENT.get(), mapping: None })
    }

    fn cudaFreeHost(address: usize) {
        if address == 0 || machine::lock()?.unpin(address, false) { Ok(()) } else { Err(Error::InvalidValue) }
    }

    fn cudaHostUnregister(address: usize) {
        if address == 0 || machine::lock()?.unpin(address, true) { Ok(()) } else { Err(Error::NotRegistered) }
    }

    fn cudaHostGetDevicePointer(device: Out<usize>, host: usize) {
        device.set(host)
    }

    fn cudaPointerGetAttributes(attributes: Out<PointerAttributes>, address: usize) {
        let machine = machine::lock()?;
        let found = (machine.memory.find(address), machine.pinned_at(address));
        let (kind, device, device_pointer, host_pointer) = match found {
            (Some((card, _)), _) => (cudaMemoryTypeDevice, config::ordinal(card), address, 0),
            (None, Some(pinned)) => (cudaMemoryTypeHost, pinned.ordinal, address, address),
            (None, None) => (cudaMemoryTypeUnregistered, cudaInvalidDeviceId, 0, address),
        };
        attributes.set(PointerAttributes { kind, device, device_pointer, host_pointer })
    }

    fn cudaMemcpy(to: usize, from: usize, size: usize) {
        transfer::time_copy(to, from, size, 0)?;
        timing::wait_for_stream(0);
        // SAFETY: CUDA requires `size` bytes of device or host memory at both addresses.
        unsafe { transfer::copy(to, from, size) }
    }

    fn cudaMemcpyAsync(to: usize, from: usize, size: usize, _kind: c_int, stream: Handle) {
        transfer::time_copy(to, from, size, stream)?;
        // SAFETY: as for `cudaMemcpy`.
        unsafe { transfer::copy(to, from, size) }
    }

    fn cudaMemcpy2DAsync(
        to: usize, to_pitch: usize, from: usize, from_pitch: usize, width: usize, rows: usize, _kind: c_int,
        stream: Handle
    ) {
        transfer::time_copy(to, from, width.saturating_mul(rows), stream)?;
        for row in 0..rows {
            // SAFETY: CUDA requires `rows` rows of `width` bytes on both sides.
            unsafe { transfer::copy(to + row * to_pitch, from + row * from_pitch, width) }?;
        }
        Ok(())
    }

    fn cudaMemset | cudaMemsetAsync(to: usize, _value: c_int, size: usize) {
        transfer::fill(to, size)
    }
}

#[unsafe(no_mangle)]
extern "C" fn cudaMemcpyPeerAsync(
    to: usize,
    _: c_int,
    from: usize,
    _: c_int,
    size: usize,
    on: Handle,
) -> c_int {
    cudaMemcpyAsync(to, from, size, 0, on)
}

#[unsafe(no_mangle)]
extern "C" fn cudaMemcpyPeer(to: usize, _: c_int, from: usize, _: c_int, size: usize) -> c_int {
    cudaMemcpyAsync(to, from, size, 0, 0)
}

#[unsafe(no_mangle)]
extern "C" fn cudaMemcpy2D(
    to: usize,
    to_pitch: usize,
    from: usize,
    from_pitch: usize,
    width: usize,
    rows: usize,
) -> c_int {
    cudaMemcpy2DAsync(to, to_pitch, from, from_pitch, width, rows, 0, 0)
}

no_ops!("cudaMem" [cpyToSymbol cpyToSymbolAsync Advise]);
