use std::ffi::c_int;

use memmap2::MmapOptions;

use super::status;
use crate::{abi::Out, config, error::Error, machine, probe, transfer};

/// The start of `cudaPointerAttributes`. CUDA 13 adds reserved fields after it.
#[repr(C)]
struct PointerAttributes {
    kind: MemoryKind,
    device: c_int,
    device_pointer: usize,
    host_pointer: usize,
}

#[repr(i32)]
enum MemoryKind {
    Unregistered,
    Host,
    Device,
}

exports! { status;
    fn cudaMalloc(address: Out<usize>, size: usize) {
        if size == 0 {
            return address.set(0);
        }
        let granted = machine::lock()?.memory.allocate(machine::current_card()?, size);
        address.set(granted.inspect_err(|_| probe::refused())?)
    }

    /// The driver pages managed memory out to the host, so it never fills the card.
    fn cudaMallocManaged(address: Out<usize>, size: usize) {
        address.set(machine::lock()?.memory.reserve(machine::current_card()?, size)?)
    }

    fn cudaFree(address: usize) {
        let mut machine = machine::lock()?;
        // Freeing null is the customary way to make a context.
        machine.memory.wake(machine::current_card()?)?;
        if address == 0 { Ok(()) } else { machine.free(address) }
    }

    fn cudaMemGetInfo(free: Out<u64>, total: Out<u64>) {
        let (card, mut machine) = (machine::current_card()?, machine::lock()?);
        machine.memory.wake(card)?;
        free.offer(machine.memory.available(card) as u64);
        total.offer(config::gpu()?.capacity.0);
        Ok(())
    }

    fn cudaHostAlloc | cudaMallocHost(address: Out<usize>, size: usize) {
        let map = MmapOptions::new().len(size.max(1)).no_reserve_swap().map_anon();
        let map = map.map_err(|_| Error::OutOfMemory)?;
        let start = map.as_ptr() as usize;
        machine::lock()?.pinned.insert(start, (start + map.len(), Some(map)));
        address.set(start)
    }

    fn cudaHostRegister(address: usize, size: usize) {
        machine::lock()?.pinned.entry(address).or_insert((address.saturating_add(size), None));
        Ok(())
    }

    fn cudaFreeHost | cudaHostUnregister(address: usize) {
        let removed = machine::lock()?.pinned.remove(&address);
        if removed.is_some() || address == 0 { Ok(()) } else { Err(Error::InvalidValue) }
    }

    fn cudaHostGetDevicePointer(device: Out<usize>, host: usize) {
        device.set(host)
    }

    fn cudaPointerGetAttributes(attributes: Out<PointerAttributes>, address: usize) {
        let machine = machine::lock()?;
        let (kind, device, device_pointer, host_pointer) = match machine.memory.find(address) {
            Some((card, _)) => (MemoryKind::Device, config::ordinal(card), address, 0),
            None if machine.is_pinned(address) => (MemoryKind::Host, 0, address, address),
            None => (MemoryKind::Unregistered, -2, 0, address),
        };
        attributes.set(PointerAttributes { kind, device, device_pointer, host_pointer })
    }

    fn cudaMemcpy | cudaMemcpyAsync(to: usize, from: usize, size: usize) {
        // SAFETY: CUDA asks the same of its caller.
        unsafe { transfer::copy(to, from, size) }
    }

    fn cudaMemcpyPeer | cudaMemcpyPeerAsync(to: usize, _to_device: c_int, from: usize, _device: c_int, size: usize) {
        // SAFETY: CUDA asks the same of its caller.
        unsafe { transfer::copy(to, from, size) }
    }

    fn cudaMemcpy2D | cudaMemcpy2DAsync(
        to: usize, to_pitch: usize, from: usize, from_pitch: usize, width: usize, rows: usize
    ) {
        // SAFETY: CUDA asks its caller for `rows` rows of `width` bytes on both sides.
        (0..rows).try_for_each(|row| unsafe { transfer::copy(to + row * to_pitch, from + row * from_pitch, width) })
    }

    fn cudaMemset | cudaMemsetAsync(to: usize, _value: c_int, size: usize) {
        transfer::fill(to, size)
    }
}

nothing_to_do!("cudaMem" [cpyToSymbol cpyToSymbolAsync Advise PrefetchAsync]);
