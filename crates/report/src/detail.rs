//! What a page draws and a comparison needs, and is too bulky for the JSON form.

use std::collections::BTreeMap;

use crate::{Bytes, Line, Site};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Detail {
    pub timeline: Timeline,
    pub flame: Flame,
    pub segments: Vec<SegmentMap>,
    /// Every line, at the peak and at the end.
    pub sites: Vec<Site>,
    pub end_sites: Vec<Site>,
    /// What each line holds of the peak by its own allocations, whoever called it.
    pub innermost: BTreeMap<Line, Bytes>,
    /// The lines whose memory piled up at some time.
    pub accumulated: Vec<Site>,
}

/// Memory against the number of events. Each point has the highest totals of the events that it covers,
/// so that thinning loses no peak.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Timeline {
    pub events_per_point: u64,
    pub points: Vec<Point>,
    /// How many more events the last point takes.
    room: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Point {
    pub allocated: u64,
    pub reserved: u64,
}

impl Timeline {
    pub fn new(events_per_point: u64) -> Self {
        Self::from_points(events_per_point, Vec::new())
    }

    pub fn from_points(events_per_point: u64, points: Vec<Point>) -> Self {
        Self { events_per_point: events_per_point.max(1), points, room: 0 }
    }

    #[inline]
    pub fn add(&mut self, allocated: u64, reserved: u64) {
        match self.points.last_mut() {
            Some(last) if self.room > 0 => {
                last.allocated = last.allocated.max(allocated);
                last.reserved = last.reserved.max(reserved);
            }
            _ => {
                self.points.push(Point { allocated, reserved });
                self.room = self.events_per_point;
            }
        }
        self.room -= 1;
    }
}

/// Bytes by their path of calls.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Flame {
    pub bytes: Bytes,
    pub children: BTreeMap<String, Flame>,
}

impl Flame {
    /// Deeper calls count towards the last that is kept.
    const MAX_DEPTH: usize = 40;

    pub fn add(&mut self, path: impl IntoIterator<Item = String>, bytes: Bytes) {
        self.bytes += bytes;
        let mut node = self;
        for name in path.into_iter().take(Self::MAX_DEPTH) {
            node = node.children.entry(name).or_default();
            node.bytes += bytes;
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct SegmentMap {
    pub size: Bytes,
    pub spans: Vec<Span>,
}

/// A block, or several small ones.
#[derive(Clone, Debug, PartialEq)]
pub struct Span {
    pub bytes: Bytes,
    pub is_free: bool,
    pub holder: Option<String>,
}
