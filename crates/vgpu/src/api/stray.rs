//! Names a call that has strayed into one of NVIDIA's real libraries.
//!
//! A function that this library does not export goes to the real one. That fails when it first asks
//! the driver for its private tables, and at that moment its name is on the stack.

use std::{
    ffi::{CStr, c_char, c_void},
    mem, ptr,
};

use crate::probe;

/// The libraries that cannot work without the tables.
const NEEDY: [&str; 8] =
    ["libcudart", "libcublas", "libcudnn", "libcufft", "libcurand", "libcusolver", "libcusparse", "libnccl"];

pub fn name_caller() {
    let mut frames = [ptr::null_mut(); 64];
    // SAFETY: the buffer has room for as many frames as are asked for.
    let depth = unsafe { libc::backtrace(frames.as_mut_ptr(), frames.len() as _) };
    let stack = frames.iter().take(depth.max(0) as usize).filter_map(|frame| locate(*frame));
    let mut needy = stack.filter(|(file, _)| NEEDY.iter().any(|library| file.starts_with(library)));
    // The runtime's names for errors work without the tables, though it asks for them.
    let has_failed =
        |function: &Option<String>| !function.as_ref().is_some_and(|name| name.starts_with("cudaGetError"));
    if let Some((file, function)) = needy.next_back().filter(|(_, function)| has_failed(function)) {
        let _ = probe::uncovered(&function.unwrap_or_else(|| format!("a function of {file}")));
    }
}

/// The file name of the library that holds an address, and the function if it is exported.
fn locate(address: *mut c_void) -> Option<(String, Option<String>)> {
    // SAFETY: zeros are a valid `Dl_info`, and `dladdr` leaves its names null or C strings.
    unsafe {
        let mut found: libc::Dl_info = mem::zeroed();
        libc::dladdr(address, &mut found);
        let text = |name: *const c_char| (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy());
        let file = text(found.dli_fname)?.rsplit('/').next()?.to_owned();
        Some((file, text(found.dli_sname).map(Into::into)))
    }
}
