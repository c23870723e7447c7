//! Hands out device addresses.

use std::{collections::BTreeMap, ops::Range};

/// The driver maps device memory in pieces of this size.
pub const GRANULE: usize = 2 << 20;

/// The free addresses, as the end of each gap by its start.
pub struct Space(BTreeMap<usize, usize>);

impl Space {
    pub fn new(range: Range<usize>) -> Self {
        Self(BTreeMap::from([(range.start, range.end)]))
    }

    /// Takes the highest addresses that fit. The driver goes downwards too, and the direction matters:
    /// PyTorch's allocator breaks ties between blocks by address.
    pub fn take(&mut self, size: usize) -> Option<Range<usize>> {
        let size = size.checked_next_multiple_of(GRANULE)?;
        let (&start, &end) = self.0.iter().rev().find(|(start, end)| *end - *start >= size)?;
        if end - size == start {
            self.0.remove(&start);
        } else {
            self.0.insert(start, end - size);
        }
        Some(end - size..end)
    }

    pub fn give_back(&mut self, range: Range<usize>) {
        let end = self.0.remove(&range.end).unwrap_or(range.end);
        let below = self.0.range(..range.start).next_back().filter(|(_, end)| **end == range.start);
        self.0.insert(below.map_or(range.start, |(start, _)| *start), end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_go_downwards_and_freed_neighbours_join() {
        let mut space = Space::new(0..4 * GRANULE);
        let [high, middle, low] = [1, GRANULE + 1, GRANULE].map(|size| space.take(size).unwrap());
        assert_eq!([high.start, middle.start, low.start], [3 * GRANULE, GRANULE, 0]);
        assert_eq!(space.take(1), None);

        for range in [high, low, middle] {
            space.give_back(range);
        }
        assert_eq!(space.take(4 * GRANULE), Some(0..4 * GRANULE));
    }

    #[test]
    fn an_absurd_size_is_refused() {
        assert_eq!(Space::new(0..GRANULE).take(usize::MAX), None);
    }
}
