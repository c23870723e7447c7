//! Closes in on the largest value that fits, by guessing from the peaks seen so far.

use std::collections::BTreeMap;

/// No guess is more than this many times the largest value that has fitted.
const GROWTH: u64 = 16;
/// If the peak has stopped growing by this value, memory sets no limit, and the search ends.
const FLAT_BEYOND: u64 = 1 << 15;

#[derive(Clone, Copy)]
pub enum Outcome {
    Finished {
        peak: u64,
    },
    /// `unusable` is what the allocator held and could not use.
    Failed {
        unusable: u64,
    },
}

pub struct Bracket {
    start: [u64; 2],
    limit: u64,
    /// The bytes that tensors could have with no fragmentation.
    room: u64,
    seen: BTreeMap<u64, Outcome>,
    /// How wide it was before the last guess.
    width_before: u64,
}

impl Bracket {
    pub fn new(start: [u64; 2], limit: u64, room: u64) -> Self {
        Self { start, limit, room, seen: BTreeMap::new(), width_before: u64::MAX }
    }

    pub fn record(&mut self, value: u64, outcome: Outcome) {
        self.seen.insert(value, outcome);
    }

    /// The first failure above all that has fitted, and what was unusable then.
    pub fn failure(&self) -> Option<(u64, u64)> {
        self.seen.range(self.largest()..).find_map(|(&value, outcome)| match outcome {
            Outcome::Failed { unusable } => Some((value, *unusable)),
            Outcome::Finished { .. } => None,
        })
    }

    /// The values that have fitted, and their peaks, from the largest down.
    fn successes(&self) -> impl Iterator<Item = (u64, u64)> {
        self.seen.iter().rev().filter_map(|(&value, outcome)| match outcome {
            Outcome::Finished { peak } => Some((value, *peak)),
            Outcome::Failed { .. } => None,
        })
    }

    /// The largest value that is known to fit, or 0.
    pub fn largest(&self) -> u64 {
        self.successes().next().map_or(0, |(value, _)| value)
    }

    /// How many bytes the peak gains for each unit, just below the largest value. Close neighbours differ mostly by rounding.
    pub fn slope(&self) -> Option<f64> {
        let (high, high_peak) = self.successes().next()?;
        let (low, low_peak) = self.successes().find(|(value, _)| *value < high - high / 32)?;
        Some(high_peak.saturating_sub(low_peak) as f64 / (high - low) as f64)
    }

    /// Where a line of that slope meets `room`.
    fn guess(&self, room: u64) -> Option<u64> {
        let (value, peak) = self.successes().next()?;
        Some(value.saturating_add((room.saturating_sub(peak) as f64 / self.slope()?) as u64))
    }

    /// Whether running this value could still change the answer.
    pub fn is_open(&self, value: u64) -> bool {
        self.largest() < value && value < self.failure().map_or(self.limit + 1, |(failed, _)| failed)
    }

    /// One or two values to run next, in order; none once the largest is known.
    pub fn next(&mut self) -> Vec<u64> {
        let low = self.largest();
        let pair = match self.failure() {
            _ if self.seen.is_empty() => self.start.map(|value| value.min(self.limit)),
            None if low >= FLAT_BEYOND && self.slope() == Some(0.0) => return Vec::new(),
            None => self.reach(low),
            Some((high, unusable)) => self.narrow(low, high, unusable),
        };
        let mut values: Vec<_> = pair.into_iter().filter(|value| self.is_open(*value)).collect();
        values.dedup();
        values
    }

    /// Two larger values, for when nothing has failed yet. Some memory is always lost, so the answer is likely a little under the guess.
    fn reach(&self, low: u64) -> [u64; 2] {
        let far = (low * GROWTH).min(self.limit);
        match self.guess(self.room).filter(|guess| *guess < far) {
            Some(guess) => [(guess - guess / 8).max(low + 1), guess + 1],
            None => [(far / 4).max(low + 1), far],
        }
    }

    fn narrow(&mut self, low: u64, high: u64, unusable: u64) -> [u64; 2] {
        let width = high - low;
        let has_halved = width <= std::mem::replace(&mut self.width_before, width) / 2;
        let guess = self.guess(self.room.saturating_sub(unusable));
        match guess.filter(|guess| has_halved && width > 3 && (low + 1..high).contains(guess)) {
            Some(guess) => {
                [guess.saturating_sub(width / 8).max(low + 1), (guess + 1 + width / 8).min(high - 1)]
            }
            None if low == 0 => [1, high / 4],
            None => [low + width.div_ceil(3), low + 2 * width / 3],
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    /// Gives the answer, and how many rounds it took. A run fails when its peak is above `usable`.
    fn search(start: [u64; 2], room: u64, usable: u64, peak: impl Fn(u64) -> u64) -> (u64, usize) {
        let mut bracket = Bracket::new(start, 1 << 24, room);
        for round in 0.. {
            let values = bracket.next();
            if values.is_empty() {
                return (bracket.largest(), round);
            }
            for value in values {
                let (peak, unusable) = (peak(value), room - usable);
                bracket.record(
                    value,
                    if peak <= usable { Outcome::Finished { peak } } else { Outcome::Failed { unusable } },
                );
            }
        }
        unreachable!()
    }

    #[test]
    fn a_straight_line_takes_few_rounds() {
        assert_eq!(search([1, 8], 80_000, 76_000, |batch| 16_000 + 1000 * batch), (60, 4));
    }

    #[test]
    fn memory_that_never_grows_ends_the_search() {
        assert!(search([1, 8], 100, 100, |_| 5).0 < FLAT_BEYOND * GROWTH);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..ProptestConfig::default() })]

        #[test]
        fn the_answer_fits_and_the_next_does_not(
            start in 1..5000u64, base in 0..1u64 << 31, plateau in 0..1u64 << 30, slope in 1000..1u64 << 26,
            square in 0..100u64, lost in 0..1u64 << 29,
        ) {
            let (room, peak) = (1 << 31, |n: u64| (base + slope * n + square * n * n).max(plateau + n));
            let (largest, rounds) = search([start, start * 8], room, room - lost, peak);
            prop_assert!(largest == 0 || peak(largest) <= room - lost);
            prop_assert!(peak(largest + 1) > room - lost);
            prop_assert!(rounds <= 24, "{rounds} rounds");
        }
    }
}
