//! Sends entries to the probe, which writes the record. If no probe is loaded, the entries are dropped.

use std::{
    ffi::{CString, c_char, c_void},
    io::{self, Write},
    mem,
    sync::{LazyLock, Once},
};

use vramscope_protocol::{
    fact::Fact,
    journal::{Entry, FailedAllocation, Failure},
};
use vramscope_record::{CardUsage, Totals};
use vramscope_report::{Bytes, Category};

use crate::{
    clock::Source,
    error::{Error, Result},
    global::Global,
};

/// Declares the probe's functions, each as `None` if no probe is loaded.
macro_rules! imports {
    ($($variable:ident: $kind:ty = $name:literal;)+) => {$(
        static $variable: LazyLock<Option<$kind>> = LazyLock::new(|| {
            // SAFETY: the name is a C string, the probe defines the function with this signature, and null is
            // `None`.
            unsafe { mem::transmute::<*mut c_void, Option<$kind>>(libc::dlsym(libc::RTLD_DEFAULT, $name.as_ptr())) }
        });
    )+};
}

imports! {
    RECORD: extern "C" fn(*const c_char) -> bool = c"vramscope_probe_tell";
    LABEL: extern "C" fn(usize, u16) = c"vramscope_probe_label";
    CARD_USAGE: extern "C" fn(usize, &CardUsage) = c"vramscope_probe_card_usage";
    BLOCK: extern "C" fn(u16, usize, i64, Totals) = c"vramscope_probe_block";
    ENTER_OPERATOR: extern "C" fn() = c"vramscope_probe_enter_operator";
    SOURCE: extern "C" fn(&mut u64, bool) -> u32 = c"vramscope_probe_source";
    PIN: extern "C" fn(i64, bool) = c"vramscope_probe_pin";
}

pub fn record(entry: &Entry) {
    if let (Some(record), Ok(entry)) = (*RECORD, CString::new(entry.to_json())) {
        record(entry.as_ptr());
    }
}

pub fn report(fact: Fact) {
    record(&Entry::Found { fact, line: None, origin: 0 });
}

pub fn out_of_memory(allocation: FailedAllocation) {
    record(&Entry::Oom { allocation, origin: 0, accumulations: Vec::new() });
}

/// Records that the program would fail here on a real card. `follows` says that the cause is the end of
/// another process.
pub fn fail(message: String, follows: bool) {
    let _ = writeln!(io::stderr(), "vramscope: {message}");
    record(&Entry::Failed(Failure { message, follows, origin: Some(0), ..Failure::default() }));
}

/// Whether this is the first time that the process has found it.
fn is_new(fact: &Fact) -> bool {
    static FOUND: Global<Vec<Fact>> = Global::new();
    let Ok(mut found) = FOUND.lock() else { return false };
    let is_new = !found.contains(fact);
    found.extend(is_new.then(|| fact.clone()));
    is_new
}

/// For a fact that is about no line, and that a loop may find very often.
pub fn report_once(fact: Fact) {
    if is_new(&fact) {
        report(fact);
    }
}

/// Records the estimated size of a convolution's workspace, if it is the largest so far.
pub fn convolution_workspace(bytes: Bytes) {
    static LARGEST: Global<Option<Bytes>> = Global::new();
    if let Ok(mut largest) = LARGEST.lock()
        && *largest < Some(bytes)
    {
        *largest = Some(bytes);
        report(Fact::ConvolutionWorkspace { bytes });
    }
}

/// Records that an allocation failed. PyTorch's allocator then frees its cache and tries again.
pub fn allocation_failed() {
    static REPORTED: Once = Once::new();
    REPORTED.call_once(|| record(&Entry::CacheFreed));
}

pub fn card_usage(ordinal: i32, usage: CardUsage) {
    if let Some(report) = *CARD_USAGE {
        report(ordinal as usize, &usage);
    }
}

/// A block of `cudaMallocAsync` has been allocated, or with a negative `size` freed.
pub fn block(ordinal: i32, address: usize, size: i64, totals: Totals) {
    if let Some(report) = *BLOCK {
        report(ordinal as u16, address, size, totals);
    }
}

/// Host memory has been pinned, or with a negative `size` released.
pub fn pinned(size: i64, is_registered: bool) {
    if let Some(pin) = *PIN {
        pin(size, is_registered);
    }
}

/// Where this thread is in Python.
pub fn source(is_of_operator: bool) -> Source {
    let mut place = 0;
    let origin = SOURCE.map_or(0, |source| source(&mut place, is_of_operator));
    Source { origin, place: Some(place).filter(|place| *place != 0), ..Source::default() }
}

pub fn enter_operator() {
    if let Some(enter) = *ENTER_OPERATOR {
        enter();
    }
}

pub fn label_workspace(address: usize) {
    if let Some(label) = *LABEL {
        label(address, Category::Workspaces as u16);
    }
}

/// Fails an unsupported call. The program sees only an error code, so this also prints the function's name.
pub fn unsupported(name: &str) -> Result {
    let fact = Fact::UncoveredCall { function: name.into() };
    if is_new(&fact) {
        let _ =
            writeln!(io::stderr(), "vramscope: The virtual GPU does not cover {name}, so the call failed.");
    }
    report(fact);
    Err(Error::NotSupported)
}
