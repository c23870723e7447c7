//! Reads the calling thread's Python stack without the GIL.
//!
//! That is sound because the thread is inside a call from Python: its frames cannot change or go
//! away until the call returns, and they keep their code objects and file names alive.

use std::{
    ffi::{CStr, c_int, c_void},
    iter, mem,
};

use crate::layout::{Instruction, Layout, OBJECT_TYPE, TAG_BITS};

/// What the agent measures in its interpreter. Its `_Build` has the same fields.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Build {
    minor: u32,
    /// The offset of `PyCodeObject.co_filename`.
    file_name: usize,
    /// The offset of `PyCodeObject.co_code_adaptive`.
    bytecode: usize,
}

pub struct Interpreter {
    layout: Layout,
    build: Build,
    code_type: usize,
    // None of these four takes the GIL or touches a reference count.
    thread_state: extern "C" fn() -> usize,
    line_of: extern "C" fn(usize, c_int) -> c_int,
    text_length: extern "C" fn(usize) -> isize,
    character: extern "C" fn(usize, isize) -> u32,
}

impl Interpreter {
    /// Returns `None` for a version whose layout is not known.
    ///
    /// # Safety
    /// `build` must describe the CPython of this process, a 64-bit release build with the GIL.
    pub unsafe fn attach(build: Build) -> Option<Self> {
        // SAFETY: each type is that of the function, as CPython documents it, with pointers as `usize`.
        unsafe {
            Some(Self {
                layout: Layout::of(build.minor)?,
                build,
                code_type: symbol(c"PyCode_Type")?,
                thread_state: symbol(c"PyGILState_GetThisThreadState")?,
                line_of: symbol(c"PyCode_Addr2Line")?,
                text_length: symbol(c"PyUnicode_GetLength")?,
                character: symbol(c"PyUnicode_ReadChar")?,
            })
        }
    }

    /// This thread's frames, innermost first.
    pub fn frames(&self) -> impl Iterator<Item = Frame<'_>> {
        let follow = |base: usize, offset: usize| {
            // SAFETY: `base` is this thread's state or one of its frames, and the layout has a pointer there.
            Some(unsafe { field::<usize>(base, offset) }).filter(|pointer| *pointer != 0)
        };
        let state = Some((self.thread_state)()).filter(|state| *state != 0);
        let innermost = state.and_then(|state| self.layout.to_frame.iter().copied().try_fold(state, follow));
        iter::successors(innermost, move |frame| follow(*frame, self.layout.previous)).filter_map(
            move |frame| {
                // The frames that mark a call from C hold no code object.
                let code =
                    follow(frame, self.layout.code).map(|code| code & !TAG_BITS).filter(|code| *code != 0)?;
                (follow(code, OBJECT_TYPE) == Some(self.code_type)).then_some(Frame {
                    interpreter: self,
                    frame,
                    code,
                })
            },
        )
    }
}

pub struct Frame<'a> {
    interpreter: &'a Interpreter,
    frame: usize,
    code: usize,
}

/// Identifies a file name without reading it. Its address alone could be used again by another string.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct FileKey {
    code: usize,
    name: usize,
    length: isize,
}

impl Frame<'_> {
    pub fn file_key(&self) -> FileKey {
        // SAFETY: the frame keeps its code object alive, and the agent measured the offset.
        let name = unsafe { field(self.code, self.interpreter.build.file_name) };
        FileKey { code: self.code, name, length: (self.interpreter.text_length)(name) }
    }

    pub fn file(&self) -> String {
        self.text(self.file_key().name)
    }

    pub fn function(&self) -> String {
        // SAFETY: as for `co_filename`, which `co_name` follows in every version that has a layout.
        self.text(unsafe { field(self.code, self.interpreter.build.file_name + size_of::<usize>()) })
    }

    fn text(&self, string: usize) -> String {
        let character = |index| char::from_u32((self.interpreter.character)(string, index));
        let length = (self.interpreter.text_length)(string);
        (0..length).map(|index| character(index).unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
    }

    /// The address of the first local variable's value: in a method, `self`.
    /// It only tells objects apart, and is never followed.
    pub fn first_local(&self) -> usize {
        // SAFETY: the frame is live, and has room for at least one value after its header.
        unsafe { field::<usize>(self.frame, self.interpreter.layout.first_local) & !TAG_BITS }
    }

    /// The offset of the running instruction in its function.
    pub fn instruction(&self) -> c_int {
        let bytecode = self.code + self.interpreter.build.bytecode;
        // SAFETY: the frame is live, and the layout has a field of this type at this offset.
        unsafe {
            match self.interpreter.layout.instruction {
                Instruction::Index(at) => field::<c_int>(self.frame, at) * 2,
                Instruction::Pointer(at) => field::<usize>(self.frame, at).wrapping_sub(bytecode) as c_int,
            }
        }
    }

    /// It is slow, since Python reads the function's table of lines from its start.
    pub fn line(&self) -> u32 {
        (self.interpreter.line_of)(self.code, self.instruction()).max(0) as u32
    }
}

/// # Safety
/// A live, aligned `T` must lie `offset` bytes after `base`.
unsafe fn field<T: Copy>(base: usize, offset: usize) -> T {
    // SAFETY: the caller's promise.
    unsafe { *((base + offset) as *const T) }
}

/// # Safety
/// `T` must be the size of a pointer, and the symbol's address must be a valid `T`.
unsafe fn symbol<T>(name: &CStr) -> Option<T> {
    // SAFETY: `name` is a C string, and the rest is the caller's promise.
    unsafe {
        let address: *mut c_void = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        (!address.is_null()).then(|| mem::transmute_copy(&address))
    }
}
