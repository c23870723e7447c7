//! `memcpy` and `memset`. A small copy moves its bytes along with their [`Level`].

use std::{cell::Cell, ops::Range, ptr};

use vramscope_cost::{Engine, Route};
use vramscope_protocol::fact::Fact;

use crate::{
    abi::Handle,
    arena,
    error::{Error, Result},
    ledger::{Level, Migration},
    machine, probe, timing,
};

/// A larger transfer to the device leaves its bytes unknown, or loading a model would fill the RAM.
const MAX_COPIED_BYTES: usize = 1 << 20;
/// The host does not wait for a smaller copy from pageable memory: the driver puts it into the command itself.
const MAX_INLINE_BYTES: usize = 64 << 10;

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
    let level = if machine.arena.contains(&source) { machine.levels.level(source) } else { Level::Known };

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
        _ if level == Level::Unknown && size > MAX_COPIED_BYTES => unsafe { arena::zero_on_host(target) },
        _ => copy_bytes(),
    }
    if level != Level::Known && AGENT_ANSWER.get().is_none() {
        probe::report(Fact::NativeRead);
    }
    Ok(())
}

/// Puts a copy of `size` bytes on the clock. Its addresses say which way it goes.
pub fn time_copy(to: usize, from: usize, size: usize, stream: Handle) -> Result {
    let machine = machine::lock()?;
    let [to_card, from_card] = [to, from].map(|address| machine.memory.find(address).map(|(card, _)| card));
    let with_host =
        if machine.is_pinned(to) || machine.is_pinned(from) { Route::Pinned } else { Route::Pageable };
    drop(machine);
    match (to_card, from_card) {
        (None, None) => {}
        (Some(_), None) => queue(with_host, Engine::ToCard, size, stream),
        (None, Some(_)) => queue(with_host, Engine::FromCard, size, stream),
        _ if to_card != from_card => queue(Route::BetweenCards, Engine::Links, size, stream),
        _ => timing::run_with(stream, |model| model.kernel("memcpy", &timing::contiguous(2 * size), 1)),
    }
    Ok(())
}

/// Moves managed memory. The driver has to make room before it can bring anything in.
pub fn prefetch(address: usize, size: usize, to_host: bool, stream: Handle) -> Result {
    let Migration { to_card, from_card } = machine::lock()?.memory.prefetch(address, size, to_host);
    for (engine, bytes) in [(Engine::FromCard, from_card), (Engine::ToCard, to_card)] {
        if bytes > 0 {
            queue(Route::Managed, engine, bytes, stream);
        }
    }
    Ok(())
}

fn queue(route: Route, engine: Engine, bytes: usize, stream: Handle) {
    timing::run_with(stream, |model| model.transfer(route, engine, bytes as u64));
    if route == Route::Pageable && (engine == Engine::FromCard || bytes > MAX_INLINE_BYTES) {
        timing::wait_for_stream(stream);
    }
}

/// A kernel has written to pinned memory. The host can read that with no CUDA call, so the caveat is added
/// now.
pub fn wrote_to_host(level: Level) {
    if level != Level::Known {
        probe::report(Fact::PinnedWrite);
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
