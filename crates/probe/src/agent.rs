//! The functions that the Python agent and the virtual GPU call. Those that are `pub` get bindings in Python.

use std::{
    ffi::{CStr, c_char},
    slice,
};

use vramscope_diagnose::Owner;
use vramscope_record::CardUsage;
use vramscope_report::Category;

use crate::{
    files::{self, Files},
    frames::{Build, Interpreter},
    origins::Origins,
    probe,
    tape::Change,
};

/// Turns on source lines. `internal_folders` is a JSON list of the folders whose files are never shown.
/// Returns false if this version of Python is not known.
///
/// # Safety
/// As for [`Interpreter::attach`]; and `internal_folders` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramscope_probe_attach(build: &Build, internal_folders: *const c_char) -> bool {
    // SAFETY: the caller's promise.
    let (interpreter, internal_folders) =
        unsafe { (Interpreter::attach(*build), CStr::from_ptr(internal_folders)) };
    let (Some(interpreter), Ok(internal_folders)) =
        (interpreter, serde_json::from_slice(internal_folders.to_bytes()))
    else {
        return false;
    };
    probe::with(|probe| probe.origins = Some(Origins::new(interpreter, Files::new(internal_folders))));
    true
}

/// Says that a file that `torch.compile` wrote, from `first_line` on, was compiled from the code in `traceback`.
///
/// # Safety
/// `file` and `traceback` must be C strings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramscope_probe_add_source(
    file: *const c_char,
    first_line: u32,
    traceback: *const c_char,
) {
    // SAFETY: the caller's promise.
    let (file, traceback) = unsafe { (CStr::from_ptr(file), CStr::from_ptr(traceback)) };
    probe::with(|probe| {
        if let Some(origins) = &mut probe.origins {
            origins.files.add_source(file.to_string_lossy().into(), first_line, &traceback.to_string_lossy());
        }
    });
}

/// Whether a file holds the user's own code. It does not start the probe.
///
/// # Safety
/// `file` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramscope_probe_is_users(file: *const c_char) -> bool {
    // SAFETY: the caller's promise.
    files::owner_of(&unsafe { CStr::from_ptr(file) }.to_string_lossy()) == Owner::User
}

/// Adds an entry, given as JSON, to the journal. Returns false if it is not one.
///
/// # Safety
/// `entry` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramscope_probe_tell(entry: *const c_char) -> bool {
    // SAFETY: the caller's promise.
    let entry = serde_json::from_slice(unsafe { CStr::from_ptr(entry) }.to_bytes());
    entry.map(|entry| probe::with(|probe| probe.record(entry))).is_ok()
}

/// Says what the live block at an address is for.
#[unsafe(no_mangle)]
pub extern "C" fn vramscope_probe_label(address: usize, category: u16) {
    probe::with(|probe| probe.note(Change::Label { address, category: Category::from_code(category) }));
}

/// Says what the process now holds on a virtual card.
#[unsafe(no_mangle)]
extern "C" fn vramscope_probe_card_usage(device: usize, usage: &CardUsage) {
    probe::with(|probe| probe.note_card(device, *usage));
}

/// Sets the category of new blocks from here on.
#[unsafe(no_mangle)]
pub extern "C" fn vramscope_probe_enter(phase: u16) {
    probe::with(|probe| probe.enter(Category::from_code(phase)));
}

/// Takes the parameters and buffers that are live now as the loaded model.
#[unsafe(no_mangle)]
pub extern "C" fn vramscope_probe_mark_loaded() {
    probe::with(probe::Probe::mark_loaded);
}

/// Says that an optimizer has stepped.
#[unsafe(no_mangle)]
pub extern "C" fn vramscope_probe_count_step(is_new: bool) {
    probe::with(|probe| probe.count_step(is_new));
}

/// Records what grew over the run. The program is at its end.
#[unsafe(no_mangle)]
pub extern "C" fn vramscope_probe_sum_up() {
    probe::with(probe::Probe::record_growth);
}

/// An operator begins on this thread.
#[unsafe(no_mangle)]
extern "C" fn vramscope_probe_enter_operator() {
    probe::LAST_ALLOCATED_AT.set(None);
}

/// Returns this thread's origin, and writes its place in a model if it is in one.
#[unsafe(no_mangle)]
extern "C" fn vramscope_probe_source(place: &mut u64, is_of_operator: bool) -> u32 {
    let known = probe::LAST_ALLOCATED_AT.get().filter(|_| is_of_operator);
    let (origin, found) = probe::with(|probe| probe.source(known)).unwrap_or_default();
    *place = found.unwrap_or(0);
    origin
}

/// The number of allocations so far, on all devices.
#[unsafe(no_mangle)]
pub extern "C" fn vramscope_probe_allocations() -> u64 {
    probe::with(probe::Probe::allocations).unwrap_or(0)
}

/// Ends the step of a generation that is being recorded, and begins another in `slot` unless that is negative.
#[unsafe(no_mangle)]
pub extern "C" fn vramscope_probe_cut_tape(slot: i32) {
    probe::with(|probe| probe.tape.cut(slot.try_into().ok()));
}

/// Says that the step in `slot` is about to be replayed on a device, but for the blocks that are left out.
/// Returns false if the step did not have that many blocks.
///
/// # Safety
/// `is_left_out` must point to `blocks` bytes, each 0 or 1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramscope_probe_play_tape(
    slot: u32,
    device: u16,
    is_left_out: *const bool,
    blocks: usize,
) -> bool {
    // SAFETY: the caller's promise.
    let is_left_out = unsafe { slice::from_raw_parts(is_left_out, blocks) };
    probe::with(|probe| probe.play(slot, device, is_left_out)).unwrap_or(false)
}
