//! What the probe and the agent's values layer call.

use std::slice;

use crate::{
    abi::Out,
    config,
    ledger::{Level, Strided},
    machine,
    transfer::{self, ANSWER},
};

/// The handshake: true if this library knows which cards to be.
#[unsafe(no_mangle)]
extern "C" fn vramscope_vgpu_ready() -> bool {
    config::gpu().is_ok()
}

/// Gives the start and the end of the device addresses.
#[unsafe(no_mangle)]
extern "C" fn vramscope_vgpu_addresses(bounds: Out<[usize; 2]>) {
    let range = machine::lock().map(|machine| machine.arena.range()).unwrap_or_default();
    bounds.offer([range.start, range.end]);
}

/// PyTorch's allocator has given a block to a new owner.
#[unsafe(no_mangle)]
extern "C" fn vramscope_vgpu_forget(address: usize, size: usize) {
    if let Some(mut machine) = machine::peek() {
        machine.forget(address..address + size);
    }
}

/// # Safety
/// `dimensions` must point to `rank` pairs of a count and a stride in bytes, unless `rank` is 0.
unsafe fn strided(address: usize, run: usize, dimensions: *const [usize; 2], rank: usize) -> Strided {
    // SAFETY: the caller's promise.
    let dimensions = if rank == 0 { &[] } else { unsafe { slice::from_raw_parts(dimensions, rank) } };
    Strided::new(address, run, dimensions)
}

/// The level of a tensor's least trusted byte.
///
/// # Safety
/// As for [`strided`].
#[unsafe(no_mangle)]
unsafe extern "C" fn vramscope_vgpu_level(
    address: usize,
    run: usize,
    dimensions: *const [usize; 2],
    rank: usize,
) -> u8 {
    // SAFETY: the caller's promise.
    let tensor = unsafe { strided(address, run, dimensions, rank) };
    let Some(machine) = machine::peek() else { return Level::Unknown as u8 };
    // A CUDA tensor can lie over pinned memory, which the host fills.
    if machine.is_pinned(address) {
        return Level::Known as u8;
    }
    let level = match (machine.level(tensor.span()), tensor.runs()) {
        (Level::Known, _) => Level::Known,
        (level, None) => level,
        (_, Some(mut runs)) => runs
            .try_fold(Level::Known, |lowest, run| {
                Some(lowest.min(machine.level(run))).filter(|l| *l > Level::Unknown)
            })
            .unwrap_or(Level::Unknown),
    };
    level as u8
}

/// Sets the level of a tensor's bytes. Above 0, the agent has just written them.
///
/// # Safety
/// As for [`strided`].
#[unsafe(no_mangle)]
unsafe extern "C" fn vramscope_vgpu_mark(
    address: usize,
    run: usize,
    dimensions: *const [usize; 2],
    rank: usize,
    level: u8,
) {
    // SAFETY: the caller's promise.
    let tensor = unsafe { strided(address, run, dimensions, rank) };
    let Some(mut machine) = machine::peek() else { return };
    let level = Level::from_number(level);
    if machine.is_pinned(address) {
        drop(machine);
        return transfer::wrote_to_host(level);
    }
    match tensor.runs() {
        _ if level == Level::Unknown && !machine.knows_any(tensor.span()) => machine.forget(tensor.span()),
        Some(runs) if level == Level::Unknown => runs.for_each(|run| machine.forget(run)),
        Some(runs) => runs.for_each(|run| machine.learn(run, level)),
        None => {
            // The bytes in the gaps are trusted no more than they were.
            let lowest = level.min(machine.level(tensor.span()));
            machine.learn(tensor.span(), lowest);
        }
    }
}

/// While `answering`, the agent flags this thread's reads itself, and a read of a count gets `answer`.
#[unsafe(no_mangle)]
extern "C" fn vramscope_vgpu_answer_reads(answering: bool, answer: i64) {
    ANSWER.set(answering.then_some(answer));
}
