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

pub struct Memory {
    space: Space,
    allocations: BTreeMap<usize, Allocation>,
    /// The memory made by `cuMemCreate`, by handle.
    physical: BTreeMap<usize, Charge>,
    used: BTreeMap<u32, usize>,
    /// What a card has left once it holds a context.
    room: usize,
    /// Whether a card grants more than it has, to learn how much the work needs.
    boundless: bool,
    /// Hears a card's new total whenever it changes.
    listener: Box<dyn Fn(u32, usize) + Send>,
}

impl Memory {
    pub fn new(addresses: Range<usize>, room: usize, boundless: bool) -> Self {
        let (allocations, physical, used) = Default::default();
        Self {
            space: Space::new(addresses),
            allocations,
            physical,
            used,
            room,
            boundless,
            listener: Box::new(|_, _| ()),
        }
    }

    pub fn with_listener(self, listener: impl Fn(u32, usize) + Send + 'static) -> Self {
        Self { listener: Box::new(listener), ..self }
    }

    /// Gives the card a context, if it has none.
    pub fn wake(&mut self, card: u32) {
        if self.used(card).is_none() {
            self.set_used(card, 0);
        }
    }

    /// What is in use beside the context, or `None` if the card has no context.
    pub fn used(&self, card: u32) -> Option<usize> {
        self.used.get(&card).copied()
    }

    pub fn available(&self, card: u32) -> usize {
        self.room.saturating_sub(self.used(card).unwrap_or(0))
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
        if size > self.available(card) && !self.boundless {
            return Err(Error::OutOfMemory);
        }
        self.set_used(card, self.used(card).unwrap_or(0).checked_add(size).ok_or(Error::OutOfMemory)?);
        Ok(Charge { card, size })
    }

    fn refund(&mut self, charge: Charge) {
        self.set_used(charge.card, self.used(charge.card).unwrap_or(0) - charge.size);
    }

    fn set_used(&mut self, card: u32, used: usize) {
        self.used.insert(card, used);
        (self.listener)(card, used);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cards_of_four_granules(boundless: bool) -> Memory {
        Memory::new(GRANULE..101 * GRANULE, 4 * GRANULE, boundless)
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
