//! `memcpy` and `memset`. A small copy moves its bytes along with their [`Level`].

use std::{cell::Cell, ops::Range, ptr};

use vramscope_cost::Route;
use vramscope_report::CaveatKind;

use crate::{
    abi::Handle,
    arena,
    clock::Engine,
    error::{Error, Result},
    ledger::Level,
    machine, probe, timing,
};

/// A larger transfer to the device leaves its bytes unknown, or loading a model would fill the RAM.
const MAX_COPIED_BYTES: usize = 1 << 20;

thread_local! {
    /// Set while the agent adds the caveats for this thread's reads from the device. A read of a single
    /// integer, such as the count inside `nonzero`, then gets this value.
    pub static AGENT_ANSWER: Cell<Option<i64>> = const { Cell::new(None) };
}

fn range(start: usize, size: usize) -> Result<Range<usize>> {
    start.checked_add(size).filter(|_| start != 0).map(|end| start..end).ok_or(Error::InvalidValue)
}

/// # Safety
/// Each address must be a device address, or the start of `size` bytes of host memory, writable for `to`.
pub unsafe fn copy(to: usize, from: usize, size: usize) -> Result {
    if size == 0 {
        return Ok(());
    }
    let (target, source) = (range(to, size)?, range(from, size)?);
    // SAFETY: each range is in the arena, or is host memory that the caller guarantees.
    let copy_bytes = || unsafe { ptr::copy(from as *const u8, to as *mut u8, size) };
    let mut machine = machine::lock()?;
    let level = if machine.arena.contains(&source) { machine.level(source) } else { Level::Known };

    if machine.arena.contains(&target) {
        if level == Level::Unknown || size > MAX_COPIED_BYTES {
            machine.invalidate(target);
        } else {
            copy_bytes();
            machine.mark(target, level);
        }
        return Ok(());
    }

    drop(machine);
    match AGENT_ANSWER.get() {
        // SAFETY: the caller guarantees `size` writable bytes, and the answer has at least as many.
        Some(answer) if size <= size_of::<i64>() => unsafe {
            ptr::copy_nonoverlapping(answer.to_le_bytes().as_ptr(), to as *mut u8, size);
        },
        // SAFETY: the target is not in the arena, so the caller guarantees that it is writable.
        _ if level == Level::Unknown && size > MAX_COPIED_BYTES => unsafe { arena::zero(target) },
        _ => copy_bytes(),
    }
    if level != Level::Known && AGENT_ANSWER.get().is_none() {
        probe::caveat(CaveatKind::UnknownValue, "Native code read device memory that no kernel computed.");
    }
    Ok(())
}

/// Gives a copy its time on the clock. Its addresses say which way it goes.
pub fn time_copy(to: usize, from: usize, size: usize, stream: Handle) -> Result {
    let machine = machine::lock()?;
    let [to_card, from_card] = [to, from].map(|address| machine.memory.find(address).map(|(card, _)| card));
    let from_host =
        if machine.is_pinned(to) || machine.is_pinned(from) { Route::Pinned } else { Route::Pageable };
    drop(machine);
    match (to_card, from_card) {
        (None, None) => {}
        (Some(_), None) => timing::copy(from_host, Engine::ToCard, size, stream),
        (None, Some(_)) => timing::copy(from_host, Engine::FromCard, size, stream),
        _ if to_card == from_card => timing::copy_within_card(size, stream),
        _ => timing::copy(Route::BetweenCards, Engine::Links, size, stream),
    }
    Ok(())
}

/// A kernel has written to pinned memory. The host can read that with no CUDA call, so the caveat is added
/// now.
pub fn wrote_to_host(level: Level) {
    if level != Level::Known {
        let message = "A kernel would have written to pinned host memory. Those values were not computed.";
        probe::caveat(CaveatKind::UnknownValue, message);
    }
}

/// Handles a `memset` on the device. The bytes become unknown, because native code clears a buffer so that
/// a kernel can accumulate into it.
pub fn fill(to: usize, size: usize) -> Result {
    if size > 0 {
        machine::lock()?.invalidate(range(to, size)?);
    }
    Ok(())
}
