//! Records the peaks of PyTorch's CUDA allocator from inside a process in which nothing was preloaded.
//!
//! The allocator reports every event to a function that feeds the profiler. Its calls are redirected
//! here, and passed on.

use std::{
    ffi::CStr,
    io, mem,
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use crate::jump_slot::Library;

const FUNCTION: &CStr = c"_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE";

/// The address, the size, the allocated and reserved totals, and a `c10::Device`: its type and its index.
type Listener = extern "C" fn(usize, i64, u64, u64, Device);

#[repr(C)]
#[derive(Clone, Copy)]
struct Device([u8; 2]);

static NEXT: OnceLock<Listener> = OnceLock::new();
/// For each device, the most that was allocated and reserved since the peaks were last taken.
static PEAKS: [[AtomicU64; 2]; 128] = [const { [const { AtomicU64::new(0) }; 2] }; 128];

extern "C" fn on_event(address: usize, size: i64, allocated: u64, reserved: u64, device: Device) {
    if let Some(peaks) = PEAKS.get(usize::from(device.0[1])).filter(|_| size > 0) {
        peaks[0].fetch_max(allocated, Relaxed);
        peaks[1].fetch_max(reserved, Relaxed);
    }
    if let Some(next) = NEXT.get() {
        next(address, size, allocated, reserved, device);
    }
}

/// Hooks the allocator, given the soname of its library, which must be loaded. Calling it again does no harm.
pub fn hook(library: &CStr) -> io::Result<()> {
    let library = Library::find(library)?;
    let next =
        library.resolve(FUNCTION).ok_or(io::Error::other("this torch does not report its allocations"))?;
    // SAFETY: the mangled name fixes the signature of both functions, and Python never unloads an extension.
    unsafe {
        NEXT.get_or_init(|| mem::transmute::<usize, Listener>(next));
        library.redirect(FUNCTION, on_event as Listener as usize)
    }
}

/// The index and the allocated and reserved peaks of each device that has allocated since the last call.
pub fn take_peaks() -> Vec<(usize, u64, u64)> {
    let active =
        PEAKS.iter().enumerate().filter(|(_, peaks)| peaks.iter().any(|peak| peak.load(Relaxed) > 0));
    active
        .map(|(index, [allocated, reserved])| (index, allocated.swap(0, Relaxed), reserved.swap(0, Relaxed)))
        .collect()
}
