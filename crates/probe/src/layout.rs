//! Byte offsets into CPython's private structures, for a 64-bit release build with the GIL.
//!
//! Each is the `offsetof` of the member that is named beside it. The headers are `cpython/pystate.h`, and for
//! frames `cpython/frameobject.h` (3.10), `internal/pycore_frame.h` (3.11 to 3.13) or
//! `internal/pycore_interpframe_structs.h` (3.14).

/// `PyObject.ob_type`.
pub const OBJECT_TYPE: usize = 8;
/// From 3.14 a frame holds `_PyStackRef`s, which are pointers with a tag in these bits.
pub const TAG_BITS: usize = 0b11;

pub struct Layout {
    /// The pointers to follow from a `PyThreadState` to its innermost frame.
    pub to_frame: &'static [usize],
    /// The frame of the caller.
    pub previous: usize,
    /// The frame's code object.
    pub code: usize,
    /// The instruction that is running.
    pub instruction: Instruction,
    pub first_local: usize,
}

pub enum Instruction {
    /// An `int` that counts two-byte code units.
    Index(usize),
    /// A pointer into the bytecode at the end of the code object.
    Pointer(usize),
}

impl Layout {
    /// The layout of Python 3.`minor`, if it is known.
    pub fn of(minor: u32) -> Option<Self> {
        match minor {
            10 => Some(PYTHON_3_10),
            11 => Some(PYTHON_3_11),
            12 => Some(PYTHON_3_12),
            13 => Some(PYTHON_3_13),
            14 => Some(PYTHON_3_14),
            _ => None,
        }
    }
}

const PYTHON_3_10: Layout = Layout {
    to_frame: &[24],                     // PyThreadState.frame
    previous: 24,                        // PyFrameObject.f_back
    code: 32,                            // PyFrameObject.f_code
    instruction: Instruction::Index(96), // PyFrameObject.f_lasti
    first_local: 352,                    // PyFrameObject.f_localsplus
};

const PYTHON_3_11: Layout = Layout {
    to_frame: &[56, 8],                    // PyThreadState.cframe, then _PyCFrame.current_frame
    previous: 48,                          // _PyInterpreterFrame.previous
    code: 32,                              // _PyInterpreterFrame.f_code
    instruction: Instruction::Pointer(56), // _PyInterpreterFrame.prev_instr
    first_local: 72,                       // _PyInterpreterFrame.localsplus
};

const PYTHON_3_12: Layout = Layout {
    to_frame: &[56, 0],                    // PyThreadState.cframe, then _PyCFrame.current_frame
    previous: 8,                           // _PyInterpreterFrame.previous
    code: 0,                               // _PyInterpreterFrame.f_code
    instruction: Instruction::Pointer(56), // _PyInterpreterFrame.prev_instr
    first_local: 72,                       // _PyInterpreterFrame.localsplus
};

/// `PyThreadState` has `current_frame` itself. `f_code` is now `f_executable`, and `prev_instr` is `instr_ptr`.
const PYTHON_3_13: Layout = Layout { to_frame: &[72], ..PYTHON_3_12 };

const PYTHON_3_14: Layout = Layout { first_local: 80, ..PYTHON_3_13 };
