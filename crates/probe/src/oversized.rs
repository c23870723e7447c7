//! CPU tensors that are too large for this machine, and that the agent will see are never touched.
//!
//! Linux refuses a `malloc` of more than its RAM, but grants a mapping for which nothing is reserved. There
//! is no lock here, since a forked child frees its parent's tensors.

use std::{
    ptr,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

/// Each mapping begins with its own length, and the tensor comes this far after.
const HEADER: usize = 4096;

static LEAST_SIZE: AtomicUsize = AtomicUsize::new(usize::MAX);
/// The tensors' addresses. A free slot has 0.
static SLOTS: [AtomicUsize; 256] = [const { AtomicUsize::new(0) }; 256];

/// From now on, nothing is reserved for a CPU tensor of `least_size` or more.
#[unsafe(no_mangle)]
pub extern "C" fn vramscope_probe_overcommit(least_size: usize) {
    LEAST_SIZE.store(least_size, SeqCst);
}

/// Gives `None` if the tensor is left to PyTorch.
pub fn allocate(size: usize) -> Option<usize> {
    if size < LEAST_SIZE.load(SeqCst) {
        return None;
    }
    let length = size.checked_add(HEADER)?;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: a new mapping, at an address of the kernel's choice, disturbs nothing.
    let start =
        unsafe { libc::mmap(ptr::null_mut(), length, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) };
    if start == libc::MAP_FAILED {
        return None;
    }
    // SAFETY: the mapping is writable, aligned to a page, and longer than the header.
    unsafe { start.cast::<usize>().write(length) };
    let address = start as usize + HEADER;
    if replace(0, address) {
        return Some(address);
    }
    // SAFETY: it is the whole of the mapping above, which nobody else has seen.
    unsafe { libc::munmap(start, length) };
    None
}

/// Says whether the tensor was one of these.
pub fn free(address: usize) -> bool {
    if address == 0 || !address.is_multiple_of(HEADER) || !replace(address, 0) {
        return false;
    }
    let start = (address - HEADER) as *mut usize;
    // SAFETY: the address was in a slot, so `allocate` made this mapping, and its tensor is gone.
    unsafe { libc::munmap(start.cast(), start.read()) };
    true
}

fn replace(old: usize, new: usize) -> bool {
    SLOTS
        .iter()
        .any(|slot| slot.load(SeqCst) == old && slot.compare_exchange(old, new, SeqCst, SeqCst).is_ok())
}
