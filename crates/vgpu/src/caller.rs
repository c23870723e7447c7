//! Who is calling, read from the native stack.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    mem,
    ops::Range,
    ptr, slice,
    sync::OnceLock,
};

use vramscope_report::Requester;

use crate::ledger::Holder;

/// The return addresses of the innermost frames.
pub fn frames<const DEPTH: usize>() -> impl DoubleEndedIterator<Item = *mut c_void> {
    let mut frames = [ptr::null_mut(); DEPTH];
    // SAFETY: the buffer has room for as many frames as are asked for.
    let depth = unsafe { libc::backtrace(frames.as_mut_ptr(), DEPTH as c_int) };
    frames.into_iter().take(depth.max(0) as usize)
}

/// The file name of the library that holds an address, and the function if it is exported.
pub fn locate(address: *mut c_void) -> Option<(String, Option<String>)> {
    // SAFETY: zeros are a valid `Dl_info`, and `dladdr` leaves its names null or C strings.
    unsafe {
        let mut found: libc::Dl_info = mem::zeroed();
        libc::dladdr(address, &mut found);
        let text = |name: *const c_char| (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy());
        let file = text(found.dli_fname)?.rsplit('/').next()?.to_owned();
        Some((file, text(found.dli_sname).map(Into::into)))
    }
}

/// Who is asking for memory. With a `MemPool`, PyTorch's allocator asks through other libraries.
pub fn holder() -> Holder {
    static ALLOCATOR: OnceLock<Range<usize>> = OnceLock::new();
    let code = ALLOCATOR.get().or_else(|| {
        let found = addresses_of_allocator()?;
        Some(ALLOCATOR.get_or_init(|| found))
    });
    let is_allocator = code.is_some_and(|code| frames::<16>().any(|frame| code.contains(&(frame as usize))));
    (!is_allocator).then_some(Requester::OtherCode)
}

/// Where `libc10_cuda` is mapped, if it is. [`locate`] searches a library's symbols, which is too slow here.
fn addresses_of_allocator() -> Option<Range<usize>> {
    unsafe extern "C" fn visit(library: *mut libc::dl_phdr_info, _size: usize, found: *mut c_void) -> c_int {
        // SAFETY: the loader describes a library with a C string and `dlpi_phnum` headers, and `found` is the
        // variable below.
        unsafe {
            let library = &*library;
            if !CStr::from_ptr(library.dlpi_name).to_bytes().ends_with(b"/libc10_cuda.so") {
                return 0;
            }
            let segments = slice::from_raw_parts(library.dlpi_phdr, library.dlpi_phnum.into());
            let length = segments.iter().map(|segment| segment.p_vaddr + segment.p_memsz).max();
            let start = library.dlpi_addr as usize;
            *found.cast() = length.map(|length| start..start + length as usize);
            1
        }
    }
    let mut found: Option<Range<usize>> = None;
    // SAFETY: `visit` writes only a value of this type through the pointer.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut found).cast()) };
    found
}
