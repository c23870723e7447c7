//! Who has which addresses, and how full each card is.

use std::{collections::BTreeMap, ops::Range};

use super::space::{GRANULE, Space};
use crate::error::{Error, Result};

/// Bytes of one card that are in use.
#[derive(Clone, Copy)]
struct Charge {
    card: u32,
    size: usize,
}

struct Allocation {
    end: usize,
    /// Reserved addresses and managed memory take nothing from the card.
    charge: Charge,
}

/// The other processes that use the cards. All sizes have the contexts in them.
pub trait Neighbours: Send {
    fn held(&self, card: u32) -> usize;

    /// Posts this process's new total, if that leaves the card within its capacity.
    fn claim(&mut self, card: u32, held: usize, capacity: usize) -> bool;

    fn post(&mut self, card: u32, held: usize);
}

/// No other process.
pub struct Alone;

impl Neighbours for Alone {
    fn held(&self, _card: u32) -> usize {
        0
    }

    fn claim(&mut self, _card: u32, held: usize, capacity: usize) -> bool {
        held <= capacity
    }

    fn post(&mut self, _card: u32, _held: usize) {}
}

/// The size of each card.
#[derive(Clone, Copy)]
pub struct Room {
    pub capacity: usize,
    /// What each process takes of a card by using it at all.
    pub context: usize,
    /// Whether a card grants more than it has, to learn how much the work needs.
    pub boundless: bool,
}

pub struct Memory {
    space: Space,
    allocations: BTreeMap<usize, Allocation>,
    /// The memory made by `cuMemCreate`, by handle.
    physical: BTreeMap<usize, Charge>,
    used: BTreeMap<u32, usize>,
    room: Room,
    neighbours: Box<dyn Neighbours>,
}

impl Memory {
    pub fn new(addresses: Range<usize>, room: Room, neighbours: Box<dyn Neighbours>) -> Self {
        let (allocations, physical, used) = Default::default();
        Self { space: Space::new(addresses), allocations, physical, used, room, neighbours }
    }

    /// Gives the card a context, if it has none.
    pub fn wake(&mut self, card: u32) -> Result {
        if self.used(card).is_none() { self.charge(card, 0).map(drop) } else { Ok(()) }
    }

    /// What is in use beside the context, or `None` if the card has no context.
    pub fn used(&self, card: u32) -> Option<usize> {
        self.used.get(&card).copied()
    }

    pub fn available(&self, card: u32) -> usize {
        let taken = self.room.context + self.used(card).unwrap_or(0) + self.neighbours.held(card);
        self.room.capacity.saturating_sub(taken)
    }

    pub fn allocate(&mut self, card: u32, size: usize) -> Result<usize> {
        // The driver packs small allocations together, and gives the others whole granules.
        let size = size.checked_next_multiple_of(if size < GRANULE / 2 { 512 } else { GRANULE });
        let charge = self.charge(card, size.ok_or(Error::OutOfMemory)?)?;
        self.place(charge.size, charge).inspect_err(|_| self.refund(charge))
    }

    /// Takes addresses that no memory of the card backs.
    pub fn reserve(&mut self, card: u32, size: usize) -> Result<usize> {
        self.place(size, Charge { card, size: 0 })
    }

    pub fn free(&mut self, address: usize) -> Result<Range<usize>> {
        let Allocation { end, charge } = self.allocations.remove(&address).ok_or(Error::InvalidValue)?;
        self.refund(charge);
        self.space.give_back(address..end);
        Ok(address..end)
    }

    /// Takes memory of the card that has no addresses yet.
    pub fn create(&mut self, handle: usize, card: u32, size: usize) -> Result {
        let charge = self.charge(card, size)?;
        self.physical.insert(handle, charge);
        Ok(())
    }

    pub fn release(&mut self, handle: usize) -> Result {
        let charge = self.physical.remove(&handle).ok_or(Error::InvalidValue)?;
        self.refund(charge);
        Ok(())
    }

    /// The card and the allocation that an address belongs to.
    pub fn find(&self, address: usize) -> Option<(u32, Range<usize>)> {
        let (&start, allocation) = self.allocations.range(..=address).next_back()?;
        (address < allocation.end).then_some((allocation.charge.card, start..allocation.end))
    }

    fn place(&mut self, size: usize, charge: Charge) -> Result<usize> {
        let range = self.space.take(size.max(1)).ok_or(Error::OutOfMemory)?;
        self.allocations.insert(range.start, Allocation { end: range.end, charge });
        Ok(range.start)
    }

    fn charge(&mut self, card: u32, size: usize) -> Result<Charge> {
        let Room { capacity, context, boundless } = self.room;
        let held = size.checked_add(context + self.used(card).unwrap_or(0)).ok_or(Error::OutOfMemory)?;
        if !self.neighbours.claim(card, held, if boundless { usize::MAX } else { capacity }) {
            return Err(Error::OutOfMemory);
        }
        self.used.insert(card, held - context);
        Ok(Charge { card, size })
    }

    fn refund(&mut self, Charge { card, size }: Charge) {
        if let Some(used) = self.used.get_mut(&card) {
            *used -= size;
            self.neighbours.post(card, self.room.context + *used);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cards_of_four_granules(boundless: bool) -> Memory {
        let room = Room { capacity: 5 * GRANULE, context: GRANULE, boundless };
        Memory::new(GRANULE..101 * GRANULE, room, Box::new(Alone))
    }

    #[test]
    fn each_card_fills_on_its_own() {
        let mut memory = cards_of_four_granules(false);
        let first = memory.allocate(0, 3 * GRANULE).unwrap();
        assert_eq!(memory.allocate(0, GRANULE + 1), Err(Error::OutOfMemory));
        assert!(memory.allocate(1, 4 * GRANULE).is_ok());

        assert_eq!(memory.find(first + 5), Some((0, first..first + 3 * GRANULE)));
        memory.free(first).unwrap();
        assert_eq!((memory.available(0), memory.find(first)), (4 * GRANULE, None));
        assert_eq!(memory.free(first), Err(Error::InvalidValue));
    }

    #[test]
    fn reserved_addresses_are_free_and_physical_memory_is_not() {
        let mut memory = cards_of_four_granules(false);
        memory.reserve(0, 50 * GRANULE).unwrap();
        memory.create(7, 0, 4 * GRANULE).unwrap();
        assert_eq!(memory.create(8, 0, GRANULE), Err(Error::OutOfMemory));
        memory.release(7).unwrap();
        assert_eq!(memory.used(0), Some(0));
    }

    #[test]
    fn a_boundless_card_ends_with_the_addresses() {
        let mut memory = cards_of_four_granules(true);
        memory.allocate(0, 90 * GRANULE).unwrap();
        assert_eq!(memory.allocate(0, 20 * GRANULE), Err(Error::OutOfMemory));
        assert_eq!(memory.used(0), Some(90 * GRANULE));
    }
}
