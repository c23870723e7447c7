//! The allocations of this process, and how full each card is.

use std::{collections::BTreeMap, ops::Range};

use vramscope_record::CardUsage;
use vramscope_report::Requester;

use super::{
    residency::{Migration, Residency},
    space::{AddressSpace, GRANULARITY},
};
use crate::error::{Error, Result};

/// The driver's alignment for small allocations.
const SMALL_ALIGNMENT: usize = 512;

/// Who holds memory. `None` is PyTorch's allocator.
pub type Holder = Option<Requester>;

/// Bytes of one card that are in use.
#[derive(Clone, Copy)]
struct Charge {
    holder: Holder,
    card: u32,
    size: usize,
}

struct Allocation {
    end: usize,
    /// Reserved addresses and managed memory keep nothing else off the card.
    charge: Charge,
    /// The size that was asked for, if it is managed memory.
    managed: Option<usize>,
}

/// The other processes that use the cards. Every size includes the CUDA context.
pub trait OtherProcesses: Send {
    fn held(&self, card: u32) -> usize;

    /// Publishes this process's new total and returns true, unless that would exceed the card's capacity.
    fn try_publish(&mut self, card: u32, held: usize, capacity: usize) -> bool;

    fn publish(&mut self, card: u32, held: usize);
}

/// No other process.
pub struct NoOtherProcesses;

impl OtherProcesses for NoOtherProcesses {
    fn held(&self, _card: u32) -> usize {
        0
    }

    fn try_publish(&mut self, _card: u32, held: usize, capacity: usize) -> bool {
        held <= capacity
    }

    fn publish(&mut self, _card: u32, _held: usize) {}
}

/// The size of each card.
#[derive(Clone, Copy)]
pub struct CardSize {
    pub capacity: usize,
    /// The size of the CUDA context, which each process has on every card that it uses.
    pub context: usize,
    /// Whether allocations may exceed the capacity, to find out how much the work needs.
    pub unlimited: bool,
}

pub struct Memory {
    space: AddressSpace,
    allocations: BTreeMap<usize, Allocation>,
    /// The memory that has no addresses, by handle: from `cuMemCreate`, or an estimate.
    physical: BTreeMap<usize, Charge>,
    used: BTreeMap<u32, CardUsage>,
    /// By card. Managed memory has the room that nothing else wants.
    resident: BTreeMap<u32, Residency>,
    card_size: CardSize,
    others: Box<dyn OtherProcesses>,
}

impl Memory {
    pub fn new(addresses: Range<usize>, card_size: CardSize, others: Box<dyn OtherProcesses>) -> Self {
        let (allocations, physical, used, resident) = Default::default();
        Self { space: AddressSpace::new(addresses), allocations, physical, used, resident, card_size, others }
    }

    /// Gives the card a context, if it has none.
    pub fn ensure_context(&mut self, card: u32) -> Result {
        if self.used(card).is_none() { self.charge(None, card, 0).map(drop) } else { Ok(()) }
    }

    /// Changes the size of this process's context on each of its cards.
    pub fn resize_context(&mut self, context: usize) {
        self.card_size.context = context;
        for (card, usage) in &self.used {
            self.others.publish(*card, context + usage.total as usize);
        }
    }

    pub fn context(&self) -> usize {
        self.card_size.context
    }

    /// The bytes in use, not counting the context, or `None` if the card has no context.
    pub fn used(&self, card: u32) -> Option<usize> {
        self.used.get(&card).map(|usage| usage.total as usize)
    }

    pub fn usage(&self, card: u32) -> CardUsage {
        let usage = self.used.get(&card).copied().unwrap_or_default();
        CardUsage { with_managed: usage.total + usage.managed, ..usage }
    }

    pub fn available(&self, card: u32) -> usize {
        let taken = self.card_size.context + self.used(card).unwrap_or(0) + self.others.held(card);
        self.card_size.capacity.saturating_sub(taken)
    }

    /// What the driver says is free. An allocation can also have the room that managed memory is in.
    pub fn unoccupied(&self, card: u32) -> usize {
        self.available(card).saturating_sub(self.resident.get(&card).map_or(0, Residency::bytes))
    }

    pub fn allocate(&mut self, holder: Holder, card: u32, size: usize) -> Result<usize> {
        // The driver packs small allocations together, and rounds the others up to its granularity.
        let size =
            size.checked_next_multiple_of(if size < GRANULARITY / 2 { SMALL_ALIGNMENT } else { GRANULARITY });
        let charge = self.charge(holder, card, size.ok_or(Error::OutOfMemory)?)?;
        self.place(charge.size, charge, None).inspect_err(|_| self.refund(charge))
    }

    /// Reserves addresses without using any of the card's memory.
    pub fn reserve(&mut self, card: u32, size: usize) -> Result<usize> {
        self.place(size, Charge { holder: None, card, size: 0 }, None)
    }

    /// It is taken to be first written on the card, which brings nothing from the host.
    pub fn allocate_managed(&mut self, card: u32, size: usize) -> Result<usize> {
        self.ensure_context(card)?;
        let start = self.place(size, Charge { holder: None, card, size: 0 }, Some(size))?;
        self.used.entry(card).or_default().managed += size as u64;
        let room = self.room_for_managed(card);
        self.resident.entry(card).or_default().add(start..start + size, room);
        Ok(start)
    }

    /// Moves managed memory to the card that it was allocated for, or to the host. Other memory stays.
    pub fn prefetch(&mut self, start: usize, size: usize, to_host: bool) -> Migration {
        let Some((first, &Allocation { charge, managed: Some(whole), .. })) =
            self.allocations.range(..=start).next_back()
        else {
            return Migration::default();
        };
        let range = start..start.saturating_add(size).min(first + whole).max(start);
        let room = self.room_for_managed(charge.card);
        let resident = self.resident.entry(charge.card).or_default();
        if to_host { resident.send_to_host(range) } else { resident.fetch(range, room) }
    }

    fn room_for_managed(&self, card: u32) -> usize {
        if self.card_size.unlimited { usize::MAX } else { self.available(card) }
    }

    pub fn free(&mut self, address: usize) -> Result<Range<usize>> {
        let Allocation { end, charge, managed } =
            self.allocations.remove(&address).ok_or(Error::InvalidValue)?;
        if let Some(size) = managed {
            self.used.entry(charge.card).or_default().managed -= size as u64;
            self.resident.entry(charge.card).or_default().remove(&(address..end));
        }
        self.refund(charge);
        self.space.free(address..end);
        Ok(address..end)
    }

    /// Allocates physical memory that has no addresses yet.
    pub fn create(&mut self, handle: usize, holder: Holder, card: u32, size: usize) -> Result {
        let charge = self.charge(holder, card, size)?;
        self.physical.insert(handle, charge);
        Ok(())
    }

    pub fn release(&mut self, handle: usize) -> Result {
        let charge = self.physical.remove(&handle).ok_or(Error::InvalidValue)?;
        self.refund(charge);
        Ok(())
    }

    /// Whether this physical memory is part of an expandable segment.
    pub fn is_allocators(&self, handle: usize) -> bool {
        self.physical.get(&handle).is_some_and(|charge| charge.holder.is_none() && charge.size > 0)
    }

    /// The card and the allocation that an address belongs to.
    pub fn find(&self, address: usize) -> Option<(u32, Range<usize>)> {
        let (&start, allocation) = self.allocations.range(..=address).next_back()?;
        (address < allocation.end).then_some((allocation.charge.card, start..allocation.end))
    }

    fn place(&mut self, size: usize, charge: Charge, managed: Option<usize>) -> Result<usize> {
        let range = self.space.allocate(size.max(1)).ok_or(Error::OutOfMemory)?;
        self.allocations.insert(range.start, Allocation { end: range.end, charge, managed });
        Ok(range.start)
    }

    fn charge(&mut self, holder: Holder, card: u32, size: usize) -> Result<Charge> {
        let CardSize { capacity, context, unlimited } = self.card_size;
        let held = size.checked_add(context + self.used(card).unwrap_or(0)).ok_or(Error::OutOfMemory)?;
        let is_granted = self.others.try_publish(card, held, if unlimited { usize::MAX } else { capacity });
        if is_granted {
            change(self.used.entry(card).or_default(), holder, |bytes| *bytes += size as u64);
        }
        if self.resident.contains_key(&card) {
            // Managed memory gives way, and all of it has before anything is refused.
            let room = if is_granted { self.room_for_managed(card) } else { 0 };
            self.resident.entry(card).or_default().shrink_to(room);
        }
        is_granted.then_some(Charge { holder, card, size }).ok_or(Error::OutOfMemory)
    }

    fn refund(&mut self, Charge { holder, card, size }: Charge) {
        if let Some(usage) = self.used.get_mut(&card) {
            change(usage, holder, |bytes| *bytes -= size as u64);
            self.others.publish(card, self.card_size.context + usage.total as usize);
        }
    }
}

/// Changes the total, and the holder's part of it.
fn change(usage: &mut CardUsage, holder: Holder, change: impl Fn(&mut u64)) {
    change(&mut usage.total);
    match holder {
        Some(Requester::Nccl) => change(&mut usage.nccl),
        Some(Requester::CudaGraphs) => change(&mut usage.cuda_graphs),
        Some(Requester::OtherCode) => change(&mut usage.other_code),
        None => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cards_with_four_pages_free(unlimited: bool) -> Memory {
        let card_size = CardSize { capacity: 5 * GRANULARITY, context: GRANULARITY, unlimited };
        Memory::new(GRANULARITY..101 * GRANULARITY, card_size, Box::new(NoOtherProcesses))
    }

    #[test]
    fn each_card_fills_on_its_own() {
        let mut memory = cards_with_four_pages_free(false);
        let first = memory.allocate(None, 0, 3 * GRANULARITY).unwrap();
        assert_eq!(memory.allocate(None, 0, GRANULARITY + 1), Err(Error::OutOfMemory));
        assert!(memory.allocate(None, 1, 4 * GRANULARITY).is_ok());

        assert_eq!(memory.find(first + 5), Some((0, first..first + 3 * GRANULARITY)));
        memory.free(first).unwrap();
        assert_eq!((memory.available(0), memory.find(first)), (4 * GRANULARITY, None));
        assert_eq!(memory.free(first), Err(Error::InvalidValue));
    }

    #[test]
    fn every_holder_fills_the_same_card_and_is_counted_apart() {
        let mut memory = cards_with_four_pages_free(false);
        memory.allocate(None, 0, GRANULARITY).unwrap();
        let direct = memory.allocate(Some(Requester::OtherCode), 0, GRANULARITY).unwrap();
        memory.create(7, Some(Requester::Nccl), 0, 2 * GRANULARITY).unwrap();
        assert_eq!(memory.create(8, Some(Requester::CudaGraphs), 0, 1), Err(Error::OutOfMemory));

        memory.free(direct).unwrap();
        let page = GRANULARITY as u64;
        let CardUsage { total, nccl, other_code, .. } = memory.usage(0);
        assert_eq!([total, nccl, other_code], [3 * page, 2 * page, 0]);
    }

    #[test]
    fn managed_memory_gives_way_to_an_allocation_and_has_to_come_back() {
        let mut memory = cards_with_four_pages_free(false);
        let managed = memory.allocate_managed(0, 3 * GRANULARITY).unwrap();
        assert_eq!(memory.unoccupied(0), GRANULARITY);
        let all = memory.allocate(None, 0, 4 * GRANULARITY).unwrap();
        assert_eq!(memory.usage(0).with_managed, 7 * GRANULARITY as u64);

        memory.free(all).unwrap();
        let both_ways = Migration { to_card: 3 * GRANULARITY, from_card: 3 * GRANULARITY };
        assert_eq!(memory.prefetch(managed, usize::MAX, false), both_ways);
        memory.free(managed).unwrap();
        assert_eq!((memory.unoccupied(0), memory.usage(0).managed), (4 * GRANULARITY, 0));
    }

    #[test]
    fn reserved_addresses_are_free_and_physical_memory_is_not() {
        let mut memory = cards_with_four_pages_free(false);
        memory.reserve(0, 50 * GRANULARITY).unwrap();
        memory.create(7, None, 0, 4 * GRANULARITY).unwrap();
        assert_eq!(memory.create(8, None, 0, GRANULARITY), Err(Error::OutOfMemory));
        memory.release(7).unwrap();
        assert_eq!(memory.used(0), Some(0));
    }

    #[test]
    fn an_unlimited_card_fills_only_when_the_addresses_run_out() {
        let mut memory = cards_with_four_pages_free(true);
        memory.allocate(None, 0, 90 * GRANULARITY).unwrap();
        assert_eq!(memory.allocate(None, 0, 20 * GRANULARITY), Err(Error::OutOfMemory));
        assert_eq!(memory.used(0), Some(90 * GRANULARITY));
    }
}
