//! `cudaMallocAsync`, with each card's default pool. It stands in for PyTorch's allocator if that backend is chosen.
//!
//! The driver's pool moves pages between its blocks, so it is taken to lose nothing to fragmentation.

#![allow(non_upper_case_globals)]

use std::{collections::BTreeMap, ffi::c_int};

use vramscope_protocol::fact::Fact;
use vramscope_protocol::journal::FailedAllocation;
use vramscope_record::Totals;
use vramscope_report::Bytes;

use super::status;
use crate::{
    abi::{Handle, Out, new_handle},
    caller, config,
    constants::*,
    error::{Error, Result},
    global::Global,
    machine, probe,
};

/// A pool grows in steps of this size.
const STEP: u64 = 32 << 20;
/// The handle of card 0's pool. Card n has this plus n.
const FIRST_POOL: Handle = 0x200;

#[derive(Default)]
struct Pool {
    now: Totals,
    peaks: Totals,
    /// The size of each live block, by its address.
    blocks: BTreeMap<usize, u64>,
    /// The handle in the ledger and the size of each step by which it grew.
    growth: Vec<(Handle, u64)>,
}

/// By card.
static POOLS: Global<BTreeMap<u32, Pool>> = Global::new();

impl Pool {
    fn make_room(&mut self, card: u32, size: u64) -> Result {
        let needed = self.now.allocated.checked_add(size).and_then(|sum| sum.checked_next_multiple_of(STEP));
        let more = needed.ok_or(Error::OutOfMemory)?.saturating_sub(self.now.reserved);
        if more > 0 {
            let handle = new_handle();
            machine::lock()?.create(handle, None, card, more as usize)?;
            self.growth.push((handle, more));
            self.now.reserved += more;
        }
        Ok(())
    }

    fn trim(&mut self, card: u32) -> Result {
        while self.now.reserved >= self.now.allocated + STEP
            && let Some((handle, size)) = self.growth.pop()
        {
            machine::lock()?.memory.release(handle)?;
            self.now.reserved -= size;
        }
        self.make_room(card, 0)
    }

    fn report_failure(&self, card: u32, size: u64) -> Result {
        let (free, capacity) = (machine::lock()?.memory.available(card) as u64, config::gpu()?.capacity);
        probe::out_of_memory(FailedAllocation {
            device: config::ordinal(card) as u32,
            requested: Bytes(size),
            capacity,
            allocated: Bytes(self.now.allocated),
            reserved: Bytes(self.now.reserved),
            free: Bytes(free),
            ..FailedAllocation::default()
        });
        Ok(())
    }
}

fn with_pool<T>(handle: Handle, action: impl FnOnce(&mut Pool, u32) -> Result<T>) -> Result<T> {
    let card = handle.checked_sub(FIRST_POOL).ok_or(Error::InvalidHandle)? as u32;
    action(POOLS.lock()?.entry(card).or_default(), card)
}

exports! { status;
    fn cudaMallocAsync(address: Out<usize>, size: u64) {
        let (card, holder) = (machine::current_card()?, caller::holder());
        if holder.is_some() {
            return address.set(machine::lock()?.allocate(holder, card, size as usize)?);
        }
        probe::report_once(Fact::AsyncPool);
        let mut pools = POOLS.lock()?;
        let pool = pools.entry(card).or_default();
        if let Err(error) = pool.make_room(card, size) {
            pool.report_failure(card, size)?;
            return Err(error);
        }
        let start = machine::lock()?.memory.reserve(card, size as usize)?;
        pool.blocks.insert(start, size);
        pool.now.allocated += size;
        pool.peaks = pool.peaks.max(pool.now);
        probe::block(config::ordinal(card), start, size as i64, pool.now);
        address.set(start)
    }

    fn cudaFreeAsync(address: usize) {
        for (&card, pool) in POOLS.lock()?.iter_mut() {
            if let Some(size) = pool.blocks.remove(&address) {
                pool.now.allocated -= size;
                probe::block(config::ordinal(card), address, -(size as i64), pool.now);
            }
        }
        if address == 0 { Ok(()) } else { machine::lock()?.free(address) }
    }

    fn cudaDeviceGetDefaultMemPool | cudaDeviceGetMemPool(pool: Out<Handle>, ordinal: c_int) {
        pool.set(FIRST_POOL + config::card(ordinal)? as Handle)
    }

    fn cudaMemPoolTrimTo(pool: Handle) {
        with_pool(pool, Pool::trim)
    }

    fn cudaMemPoolGetAttribute(pool: Handle, attribute: c_int, value: Out<u64>) {
        with_pool(pool, |Pool { now, peaks, .. }, _| match attribute {
            cudaMemPoolAttrReservedMemCurrent => value.set(now.reserved),
            cudaMemPoolAttrReservedMemHigh => value.set(peaks.reserved),
            cudaMemPoolAttrUsedMemCurrent => value.set(now.allocated),
            cudaMemPoolAttrUsedMemHigh => value.set(peaks.allocated),
            _ => probe::unsupported(&format!("cudaMemPoolGetAttribute for the attribute {attribute}")),
        })
    }

    /// Setting a peak resets it. The other attributes are about when memory is reused.
    fn cudaMemPoolSetAttribute(pool: Handle, attribute: c_int) {
        with_pool(pool, |Pool { now, peaks, .. }, _| {
            match attribute {
                cudaMemPoolAttrReservedMemHigh => peaks.reserved = now.reserved,
                cudaMemPoolAttrUsedMemHigh => peaks.allocated = now.allocated,
                _ => {}
            }
            Ok(())
        })
    }

    /// What is allocated during a capture is counted in the pool.
    fn cudaDeviceGetGraphMemAttribute(_ordinal: c_int, _attribute: c_int, value: Out<u64>) {
        value.set(0)
    }
}

no_ops!("cuda" [MemPoolSetAccess DeviceSetGraphMemAttribute DeviceGraphMemTrim]);
