//! Which device bytes hold what a real card would hold.

use std::{collections::BTreeMap, ops::Range};

/// How far some bytes can be trusted. The agent's `memory` module has the same numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// A kernel would have written them. They read as zeros.
    Unknown,
    /// Computed from a comparison of unknown floats.
    Guessed,
    /// Computed from another placeholder.
    Assumed,
    /// What a real card could hold: random draws, and bytes that an unhooked kernel may have left alone.
    Plausible,
    Known,
}

impl Level {
    pub fn from_number(number: u8) -> Self {
        match number {
            0 => Self::Unknown,
            1 => Self::Guessed,
            2 => Self::Assumed,
            3 => Self::Plausible,
            _ => Self::Known,
        }
    }
}

/// Maps the start of each range that is not unknown to its end and its level.
#[derive(Default)]
pub struct LevelMap(BTreeMap<usize, (usize, Level)>);

impl LevelMap {
    /// The level of the least trusted byte.
    pub fn level(&self, range: Range<usize>) -> Level {
        let (mut lowest, mut left) = (Level::Known, range);
        while !left.is_empty() {
            match self.0.range(..left.end).next_back() {
                Some((&start, &(end, level))) if end >= left.end => {
                    (lowest, left.end) = (lowest.min(level), start);
                }
                _ => return Level::Unknown,
            }
        }
        lowest
    }

    /// Whether any byte is better than unknown.
    pub fn any(&self, range: Range<usize>) -> bool {
        self.0.range(..range.end).next_back().is_some_and(|(_, (end, _))| *end > range.start)
    }

    pub fn mark(&mut self, range: Range<usize>, level: Level) {
        self.invalidate(range.clone(), |_| ());
        if range.is_empty() || level == Level::Unknown {
            return;
        }
        let (mut start, mut end) = (range.start, range.end);
        if let Some(&(above, _)) = self.0.get(&end).filter(|above| above.1 == level) {
            self.0.remove(&end);
            end = above;
        }
        if let Some((&below, _)) =
            self.0.range(..start).next_back().filter(|below| *below.1 == (start, level))
        {
            start = below;
        }
        self.0.insert(start, (end, level));
    }

    /// Makes a range unknown, and calls `on_change` with each part that was not.
    pub fn invalidate(&mut self, range: Range<usize>, mut on_change: impl FnMut(Range<usize>)) {
        while let Some((&start, &(end, level))) = self.0.range(..range.end).next_back() {
            if end <= range.start || range.is_empty() {
                break;
            }
            if start < range.start {
                self.0.insert(start, (range.start, level));
            } else {
                self.0.remove(&start);
            }
            if end > range.end {
                self.0.insert(range.end, (end, level));
            }
            on_change(start.max(range.start)..end.min(range.end));
        }
    }

    /// Makes every known byte plausible. This is for a kernel that may have overwritten any of them.
    pub fn downgrade_known(&mut self) {
        self.0.values_mut().for_each(|(_, level)| *level = Level::Plausible.min(*level));
    }
}

/// One dimension of a tensor. The agent passes arrays of these.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Dimension {
    pub count: usize,
    /// In bytes.
    pub stride: usize,
}

/// The bytes of a tensor: a contiguous run of bytes, repeated along each dimension.
pub struct Strided {
    start: usize,
    run: usize,
    /// Only the dimensions that leave gaps. The others are merged into the run.
    dimensions: Vec<Dimension>,
}

impl Strided {
    /// A tensor with more runs than this is treated as its whole span, which can only lower a level.
    const MAX_RUNS: usize = 1 << 14;

    pub fn new(start: usize, mut run: usize, dimensions: &[Dimension]) -> Self {
        if dimensions.iter().any(|dimension| dimension.count == 0) {
            return Self { start, run: 0, dimensions: Vec::new() };
        }
        let mut dimensions = dimensions.to_vec();
        dimensions.sort_unstable_by_key(|dimension| dimension.stride);
        dimensions.retain(|&Dimension { count, stride }| {
            let leaves_gaps = count > 1 && stride > run;
            if !leaves_gaps {
                run += (count - 1) * stride;
            }
            leaves_gaps
        });
        Self { start, run, dimensions }
    }

    pub fn span(&self) -> Range<usize> {
        let last: usize =
            self.dimensions.iter().map(|Dimension { count, stride }| (count - 1) * stride).sum();
        self.start..self.start + last + self.run
    }

    /// The range of each run, or `None` if there are too many.
    pub fn runs(&self) -> Option<impl Iterator<Item = Range<usize>>> {
        let total =
            self.dimensions.iter().try_fold(1usize, |total, dimension| total.checked_mul(dimension.count))?;
        let run = |mut index: usize| {
            let mut start = self.start;
            for Dimension { count, stride } in &self.dimensions {
                (start, index) = (start + index % count * stride, index / count);
            }
            start..start + self.run
        };
        (total <= Self::MAX_RUNS).then(|| (0..total).map(run))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    const LEVELS: [Level; 3] = [Level::Unknown, Level::Assumed, Level::Known];

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn it_agrees_with_a_level_for_every_byte(
            steps in prop::collection::vec((0..40usize, 0..24usize, 0..3usize), 1..40),
        ) {
            let (mut levels, mut bytes) = (LevelMap::default(), [Level::Unknown; 64]);
            for (start, length, level) in steps {
                let range = start..start + length;
                let lowest = bytes[range.clone()].iter().copied().min().unwrap_or(Level::Known);
                prop_assert_eq!(levels.level(range.clone()), lowest);
                if level == 0 {
                    let mut changed = 0;
                    levels.invalidate(range.clone(), |part| changed += part.len());
                    let had_values = bytes[range.clone()].iter().filter(|level| **level != Level::Unknown);
                    prop_assert_eq!(changed, had_values.count());
                } else {
                    levels.mark(range.clone(), LEVELS[level]);
                }
                bytes[range].fill(LEVELS[level]);
            }
        }

        #[test]
        fn runs_cover_exactly_the_elements(shape in prop::collection::vec((0..4usize, 0..9usize), 0..4)) {
            let dimensions: Vec<_> =
                shape.iter().map(|&(count, stride)| Dimension { count, stride: stride * 2 }).collect();
            let elements = dimensions.iter().fold(vec![100], |starts, &Dimension { count, stride }| {
                starts.iter().flat_map(|start| (0..count).map(move |index| start + index * stride)).collect()
            });
            let expected: BTreeSet<_> = elements.iter().flat_map(|&start| start..start + 2).collect();
            let covered: BTreeSet<_> = Strided::new(100, 2, &dimensions).runs().unwrap().flatten().collect();
            prop_assert_eq!(covered, expected);
        }
    }
}
