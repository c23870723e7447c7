//! Counts the host's memory: PyTorch's CPU tensors, and what the virtual GPU says is pinned.
//!
//! A model is often built before CUDA is first used, and a process that has not used CUDA may still fork its
//! ranks. So these counts stand apart from the probe, and never start it.

use std::{
    ffi::CStr,
    mem, ptr,
    sync::{
        LazyLock, Mutex, MutexGuard, Once, PoisonError,
        atomic::{AtomicPtr, Ordering},
    },
};

use rustc_hash::FxHashMap;
use vramscope_record::HostUsage;

use crate::{allocator::c10_function, oversized, probe};

#[derive(Default)]
struct Host {
    /// The size of each live CPU tensor, by its address.
    tensors: FxHashMap<usize, u64>,
    now: HostUsage,
    peaks: HostUsage,
}

impl Host {
    fn add_tensors(&mut self, size: u64) {
        self.now.tensors += size;
        self.now.total += size;
    }
}

/// A forked child starts with a new one, since another thread may have held the lock of its parent's.
static HOST: AtomicPtr<Mutex<Host>> = AtomicPtr::new(ptr::null_mut());

fn lock() -> MutexGuard<'static, Host> {
    extern "C" fn renew() {
        HOST.store(Box::into_raw(Box::default()), Ordering::Release);
    }
    static FIRST: Once = Once::new();
    FIRST.call_once(|| {
        renew();
        // SAFETY: the handler only calls `malloc`, which glibc makes usable again before it runs handlers.
        unsafe { libc::pthread_atfork(None, None, Some(renew)) };
    });
    // SAFETY: the pointer has been set, to a box that is never freed.
    unsafe { &*HOST.load(Ordering::Acquire) }.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The peaks so far.
pub fn peaks() -> HostUsage {
    lock().peaks
}

fn change(change: impl FnOnce(&mut Host)) {
    let mut host = lock();
    change(&mut host);
    let peaks = host.peaks.max(host.now);
    let has_risen = mem::replace(&mut host.peaks, peaks) != peaks;
    drop(host);
    if has_risen {
        probe::with_if_started(|probe| probe.note_host(peaks));
    }
}

/// Says that memory has been pinned, or with a negative `size` released. The program had it already if it
/// `is_registered`.
#[unsafe(no_mangle)]
extern "C" fn vramscope_probe_pin(size: i64, is_registered: bool) {
    change(|Host { now, .. }| {
        now.pinned = now.pinned.saturating_add_signed(size);
        if !is_registered {
            now.total = now.total.saturating_add_signed(size);
        }
    });
}

/// Adds tensors that are views of a mapped file. They count until the process ends.
#[unsafe(no_mangle)]
pub extern "C" fn vramscope_probe_add_mapped(size: u64) {
    change(|host| host.add_tensors(size));
}

/// It throws if there is no memory.
type Allocate = extern "C-unwind" fn(usize) -> usize;
type Free = extern "C" fn(usize);

fn original(name: &CStr) -> *mut libc::c_void {
    let function = c10_function(name);
    assert!(!function.is_null(), "libc10 calls {name:?}, and so has it");
    function
}

/// `c10::alloc_cpu`.
#[unsafe(export_name = "_ZN3c109alloc_cpuEm")]
extern "C-unwind" fn allocate(size: usize) -> usize {
    // SAFETY: the pointer is not null, and the mangled name fixes the function's parameters.
    static ORIGINAL: LazyLock<Allocate> =
        LazyLock::new(|| unsafe { mem::transmute(original(c"_ZN3c109alloc_cpuEm")) });
    let (address, size) = (oversized::allocate(size).unwrap_or_else(|| ORIGINAL(size)), size as u64);
    change(|host| {
        host.tensors.insert(address, size);
        host.add_tensors(size);
    });
    address
}

/// `c10::free_cpu`.
#[unsafe(export_name = "_ZN3c108free_cpuEPv")]
extern "C" fn free(address: usize) {
    // SAFETY: the pointer is not null, and the mangled name fixes the function's parameters.
    static ORIGINAL: LazyLock<Free> =
        LazyLock::new(|| unsafe { mem::transmute(original(c"_ZN3c108free_cpuEPv")) });
    change(|host| {
        let size = host.tensors.remove(&address).unwrap_or(0);
        host.now.tensors -= size;
        host.now.total = host.now.total.saturating_sub(size);
    });
    if !oversized::free(address) {
        ORIGINAL(address);
    }
}
