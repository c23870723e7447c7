//! Wrappers for C pointer arguments, and macros that define entry points.

use std::{
    ffi::{CStr, c_char},
    ptr,
    sync::atomic::{AtomicUsize, Ordering},
};

use crate::error::{Error, Result};

/// An output argument. Only a C caller can make one, and the contract of every CUDA function is that
/// it is null or points to a `T` that may be written.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    pub fn set(self, value: T) -> Result {
        if self.0.is_null() {
            return Err(Error::InvalidValue);
        }
        // SAFETY: it is not null, so by the type's contract it may be written.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }

    /// # Safety
    /// The argument must be an array with room for all of `values`.
    pub unsafe fn set_all(self, values: impl Iterator<Item = T>) -> Result {
        values.enumerate().try_for_each(|(index, value)| match self.0.is_null() {
            true => Err(Error::InvalidValue),
            false => Self(self.0.wrapping_add(index)).set(value),
        })
    }

    /// For an array that the caller has filled in.
    ///
    /// # Safety
    /// The argument must be an array of at least `count` values of the type `U`.
    pub unsafe fn read_all<U>(&self, count: i64) -> Vec<U> {
        let count = if self.0.is_null() { 0 } else { count.max(0) as usize };
        // SAFETY: the caller says that there are this many.
        (0..count).map(|index| unsafe { self.0.cast::<U>().add(index).read_unaligned() }).collect()
    }

    /// For an output that the caller may decline by passing null.
    pub fn set_optional(self, value: T) {
        let _ = self.set(value);
    }
}

impl Out<i64> {
    /// For an output whose width depends on another argument.
    pub fn narrow(self) -> Out<i32> {
        Out(self.0.cast())
    }
}

/// An output buffer for text. Its length comes in a separate argument.
#[repr(transparent)]
pub struct TextOut(*mut c_char);

impl TextOut {
    /// # Safety
    /// `capacity` must be the length that the caller gave for this buffer.
    pub unsafe fn set(self, text: &str, capacity: usize) -> Result {
        if self.0.is_null() || capacity == 0 {
            return Err(Error::InvalidValue);
        }
        let length = text.len().min(capacity - 1);
        // SAFETY: `length + 1` bytes fit in the buffer.
        unsafe {
            ptr::copy_nonoverlapping(text.as_ptr().cast(), self.0, length);
            self.0.add(length).write(0);
        }
        Ok(())
    }
}

/// A string argument: null, or a C string that outlives the call.
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    pub fn get(&self) -> Result<&str> {
        if self.0.is_null() {
            return Err(Error::InvalidValue);
        }
        // SAFETY: it is not null, so by the type's contract it is a C string.
        unsafe { CStr::from_ptr(self.0) }.to_str().map_err(|_| Error::InvalidValue)
    }
}

/// An opaque pointer: a stream, an event, a descriptor.
pub type Handle = usize;

/// A unique handle. It is never a low number, since CUDA uses those for the default streams.
pub fn new_handle() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(16, Ordering::Relaxed)
}

/// A handle such as `cublasHandle_t`. It points to zeroed memory: if it reaches a function of the real
/// library, that function fails with "not initialised", where a made-up pointer would crash it.
pub fn new_library_handle() -> Handle {
    const BYTES: usize = 64 << 10;
    vec![0u64; BYTES / size_of::<u64>()].leak().as_ptr() as Handle
}

/// Defines entry points whose bodies give a `Result`, which `$status` turns into the library's code.
/// `fn a | b (...)` gives one body two names.
macro_rules! exports {
    ($status:path; $($(#[doc = $doc:literal])* fn $($name:ident)|+ ($($parameters:tt)*) $body:block)*) => {
        $(exports!(@each $status; [$($name)+] ($($parameters)*) $body);)*
    };
    (@each $status:path; [$($name:ident)+] $parameters:tt $body:block) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name $parameters -> std::ffi::c_int {
            let body = || -> $crate::error::Result { $body };
            $status(body())
        }
    )+};
}

/// Defines entry points that share their parameters and their body, in which `NAME` is their own name.
/// `"cublas" [S D] x [dot]` stands for every pair: `cublasSdot` and `cublasDdot`.
macro_rules! family {
    ($parameters:tt $body:block $prefix:literal [$($kind:ident)+] x $names:tt) => {
        $(family!(@each $parameters $body concat!($prefix, stringify!($kind)); $names);)+
    };
    ($parameters:tt $body:block $prefix:literal $names:tt) => {
        family!(@each $parameters $body $prefix; $names);
    };
    (@each $parameters:tt $body:block $prefix:expr; [$($name:ident)+]) => {$(
        const _: () = {
            #[allow(dead_code)]
            const NAME: &str = concat!($prefix, stringify!($name));
            #[unsafe(export_name = concat!($prefix, stringify!($name)))]
            extern "C" fn entry $parameters -> std::ffi::c_int $body
        };
    )+};
}

/// Functions that have no outputs and nothing to do. Every library has the same number for success.
macro_rules! no_ops {
    ($($names:tt)+) => { family!(() { $crate::constants::CUDA_SUCCESS } $($names)+); };
}

/// Functions that would run a kernel, and have no outputs on the host.
macro_rules! kernels {
    ($($names:tt)+) => { family!(() { $crate::machine::launch() } $($names)+); };
}

/// Functions that set the stream of a library's handle.
macro_rules! stream_setters {
    ($($names:tt)+) => {
        family!((_handle: usize, stream: usize) {
            $crate::timing::LIBRARY_STREAM.set(stream);
            $crate::constants::CUDA_SUCCESS
        } $($names)+);
    };
}

/// Functions whose first argument is an output for a new handle, which `$new` makes.
macro_rules! constructors {
    ($status:path, $new:ident; $($names:tt)+) => {
        family!((handle: $crate::abi::Out<usize>) { $status(handle.set($crate::abi::$new())) } $($names)+);
    };
}

/// Functions that evaluate `$action` and set some outputs to 0. There is a `_` for each argument before those.
macro_rules! zeroing {
    ($action:expr; [$($skipped:tt)*] ($($output:ident: $kind:ty),+) $($names:tt)+) => {
        family!(($($skipped: usize,)* $($output: $crate::abi::Out<$kind>),+) {
            $action;
            $($output.set_optional(0);)+
            $crate::constants::CUDA_SUCCESS
        } $($names)+);
    };
}

/// Functions that print their name and fail. `$status` gives the library's error code.
macro_rules! unsupported {
    ($status:path; $($names:tt)+) => { family!(() { $status($crate::probe::unsupported(NAME)) } $($names)+); };
}
