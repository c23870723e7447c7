//! Copies and fills. Small copies carry their bytes, and how far to trust them.

use std::{cell::Cell, ops::Range, ptr};

use vramscope_report::CaveatKind;

use crate::{
    arena,
    error::{Error, Result},
    ledger::Level,
    machine, probe,
};

/// A larger transfer to the device leaves its bytes unknown, or loading a model would fill the RAM.
const LARGEST_CARRIED: usize = 1 << 20;

thread_local! {
    /// Set while the agent answers for this thread's reads: what to give a read of a count.
    pub static ANSWER: Cell<Option<i64>> = const { Cell::new(None) };
}

fn range(start: usize, size: usize) -> Result<Range<usize>> {
    start.checked_add(size).filter(|_| start != 0).map(|end| start..end).ok_or(Error::InvalidValue)
}

/// # Safety
/// Each address must be the device's, or the start of `size` bytes of host memory, writable for `to`.
pub unsafe fn copy(to: usize, from: usize, size: usize) -> Result {
    if size == 0 {
        return Ok(());
    }
    let (target, source) = (range(to, size)?, range(from, size)?);
    // SAFETY: both ranges are in the arena, or are the caller's promise.
    let carry = || unsafe { ptr::copy(from as *const u8, to as *mut u8, size) };
    let mut machine = machine::lock()?;
    let level = if machine.arena.holds(&source) { machine.level(source) } else { Level::Known };

    if machine.arena.holds(&target) {
        if level == Level::Unknown || size > LARGEST_CARRIED {
            machine.forget(target);
        } else {
            carry();
            machine.learn(target, level);
        }
        return Ok(());
    }

    drop(machine);
    match ANSWER.get() {
        // SAFETY: `size` bytes are the caller's promise, and the answer has at least as many.
        Some(answer) if size <= size_of::<i64>() => unsafe {
            ptr::copy_nonoverlapping(answer.to_le_bytes().as_ptr(), to as *mut u8, size);
        },
        // SAFETY: the caller's promise.
        _ if level == Level::Unknown && size > LARGEST_CARRIED => unsafe { arena::zero(target) },
        _ => carry(),
    }
    if level != Level::Known && ANSWER.get().is_none() {
        probe::caveat(CaveatKind::UnknownValue, "Native code read device memory that no kernel computed.");
    }
    Ok(())
}

/// A kernel has written to pinned memory. The host reads that without a call, so it is flagged now.
pub fn wrote_to_host(level: Level) {
    if level != Level::Known {
        let message = "A kernel would have written to pinned host memory. Those values were not computed.";
        probe::caveat(CaveatKind::UnknownValue, message);
    }
}

/// Stands for filling device memory. Native code does that to accumulate into the bytes with a kernel,
/// so they are unknown.
pub fn fill(to: usize, size: usize) -> Result {
    if size > 0 {
        machine::lock()?.forget(range(to, size)?);
    }
    Ok(())
}
