//! What the probe and the agent's values layer call.

use std::slice;

use crate::{
    abi::Out,
    config,
    ledger::{Dimension, Level, Strided},
    machine,
    members::{self, Members},
    timing,
    transfer::AGENT_ANSWER,
};

/// The handshake: true if the environment names the cards to simulate.
#[unsafe(no_mangle)]
extern "C" fn vramscope_vgpu_ready() -> bool {
    config::gpu().is_ok()
}

/// Writes the start and the end of the device addresses.
#[unsafe(no_mangle)]
pub extern "C" fn vramscope_vgpu_addresses(bounds: Out<[usize; 2]>) {
    let range = machine::lock().map(|machine| machine.arena.range()).unwrap_or_default();
    bounds.set_optional([range.start, range.end]);
}

/// Makes a block unknown. The probe calls this each time that PyTorch's allocator hands one out.
#[unsafe(no_mangle)]
extern "C" fn vramscope_vgpu_forget(address: usize, size: usize) {
    if let Some(mut machine) = machine::lock_if_started() {
        machine.invalidate(address..address + size);
        timing::with_clock(|clock| clock.queues.note_progress());
    }
}

/// Under `--world-size`: the ranks of the group that is about to be made, and this one's place among them.
/// Returns the group's number.
///
/// # Safety
/// `ranks` must point to `size` elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramscope_vgpu_expect_group(ranks: *const u32, size: usize, own: usize) -> usize {
    // SAFETY: the caller's promise.
    members::add(Members { ranks: unsafe { slice::from_raw_parts(ranks, size) }.into(), own })
}

/// Under `--world-size`: the rank in the job that this thread is about to send to or receive from.
#[unsafe(no_mangle)]
pub extern "C" fn vramscope_vgpu_expect_peer(rank: u32) {
    members::NEXT_PEER.set(Some(rank));
}

/// Gives this process the context of one of a server's `ranks`, as it is before or after its model `has_run`.
#[unsafe(no_mangle)]
pub extern "C" fn vramscope_vgpu_server_context(ranks: u32, has_run: bool) {
    if let (Ok(mut machine), Ok(gpu)) = (machine::lock(), config::gpu()) {
        let context = gpu.card.server_context(ranks);
        machine.memory.resize_context(if has_run { context.grown } else { context.bare }.0 as usize);
    }
}

/// # Safety
/// `dimensions` must point to `rank` elements, unless `rank` is 0.
unsafe fn strided(address: usize, run: usize, dimensions: *const Dimension, rank: usize) -> Strided {
    // SAFETY: the caller guarantees that `dimensions` has `rank` elements.
    let dimensions = if rank == 0 { &[] } else { unsafe { slice::from_raw_parts(dimensions, rank) } };
    Strided::new(address, run, dimensions)
}

/// The level of a tensor's least trusted byte.
///
/// # Safety
/// As for [`strided`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramscope_vgpu_level(
    address: usize,
    run: usize,
    dimensions: *const Dimension,
    rank: usize,
) -> u8 {
    // SAFETY: the caller guarantees that `dimensions` has `rank` elements.
    let tensor = unsafe { strided(address, run, dimensions, rank) };
    let Some(machine) = machine::lock_if_started() else { return Level::Unknown as u8 };
    // A CUDA tensor can be a view of pinned memory, which the host fills.
    if machine.is_pinned(address) {
        return Level::Known as u8;
    }
    let level = match (machine.levels.level(tensor.span()), tensor.runs()) {
        (Level::Known, _) => Level::Known,
        (level, None) => level,
        (_, Some(mut runs)) => runs
            .try_fold(Level::Known, |lowest, run| {
                Some(lowest.min(machine.levels.level(run))).filter(|l| *l > Level::Unknown)
            })
            .unwrap_or(Level::Unknown),
    };
    level as u8
}

/// An operator begins or ends whose outputs the agent will mark. Returns how many such are running.
#[unsafe(no_mangle)]
pub extern "C" fn vramscope_vgpu_watch(change: i32) -> i32 {
    machine::watch(change)
}

/// Sets the level of a tensor's bytes. Unless that is unknown, the agent has just written them.
///
/// # Safety
/// As for [`strided`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramscope_vgpu_mark(
    address: usize,
    run: usize,
    dimensions: *const Dimension,
    rank: usize,
    level: u8,
) {
    // SAFETY: the caller guarantees that `dimensions` has `rank` elements.
    machine::mark_tensor(&unsafe { strided(address, run, dimensions, rank) }, Level::from_number(level));
}

/// While `answering`, the agent adds the caveats for this thread's reads, and a read of one integer gets
/// `answer`.
#[unsafe(no_mangle)]
pub extern "C" fn vramscope_vgpu_answer_reads(answering: bool, answer: i64) {
    AGENT_ANSWER.set(answering.then_some(answer));
}
