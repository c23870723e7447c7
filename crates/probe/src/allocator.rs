//! The function that PyTorch's allocator calls.

use std::{
    ffi::{CStr, c_void},
    mem,
    sync::LazyLock,
};

use vramscope_record::Totals;
use vramscope_report::Bytes;

use crate::{probe, real_cards, tape::Change};

/// `c10::Device`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Device {
    kind: i8,
    index: i8,
}

const CUDA: i8 = 1;
const NAME: &CStr = c"_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE";

type Report = extern "C" fn(usize, i64, u64, u64, Device);
type Forget = extern "C" fn(usize, usize);

/// PyTorch's own definition of a function that the probe also defines, or null. `RTLD_NEXT` would miss it,
/// because Python loads torch with local scope.
pub fn c10_function(name: &CStr) -> *mut c_void {
    // SAFETY: both names are C strings.
    unsafe {
        let library = libc::dlopen(c"libc10.so".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        libc::dlsym(if library.is_null() { libc::RTLD_NEXT } else { library }, name.as_ptr())
    }
}

static ORIGINAL: LazyLock<Option<Report>> = LazyLock::new(|| {
    // SAFETY: the mangled name fixes the function's signature, and null is `None`.
    unsafe { mem::transmute::<*mut c_void, Option<Report>>(c10_function(NAME)) }
});

/// Tells the virtual GPU, if there is one, that a block has a new owner.
static FORGET: LazyLock<Option<Forget>> = LazyLock::new(|| {
    // SAFETY: the name is a C string, and the virtual GPU defines it with this signature.
    unsafe {
        let function = libc::dlsym(libc::RTLD_DEFAULT, c"vramscope_vgpu_forget".as_ptr());
        mem::transmute::<*mut c_void, Option<Forget>>(function)
    }
});

/// Counts an allocation, or with a negative `size` a free. The virtual GPU calls it for `cudaMallocAsync`, of
/// which PyTorch reports nothing.
#[unsafe(no_mangle)]
extern "C" fn vramscope_probe_block(device: u16, address: usize, size: i64, totals: Totals) {
    probe::with(|probe| {
        if size < 0 {
            probe.note(Change::Free { device, address, totals })
        } else {
            probe.allocate(device, address, size, totals)
        }
    });
}

/// `c10::reportMemoryUsageToProfiler`. `size` is negative for a free.
///
/// This runs under the allocator's lock, so it must never wait for the GIL.
#[unsafe(export_name = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE")]
extern "C" fn report_memory_usage(address: usize, size: i64, allocated: u64, reserved: u64, device: Device) {
    if device.kind == CUDA {
        vramscope_probe_block(device.index as u16, address, size, Totals { allocated, reserved });
        if size > 0 {
            real_cards::on_allocation(device.index as u32, Bytes(reserved));
        }
        if let (Some(forget), Ok(size)) = (*FORGET, usize::try_from(size)) {
            forget(address, size);
        }
    }
    if let Some(original) = *ORIGINAL {
        original(address, size, allocated, reserved, device);
    }
}
