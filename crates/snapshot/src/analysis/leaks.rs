//! Finds the lines whose live bytes grow step after step.
//!
//! A trace does not say where its steps are. So the stretch in which a line allocates is cut into equal
//! parts, and the line leaks if the least that it holds rises from each part to the next. A healthy line
//! falls back in every step.

use std::cmp::Reverse;

use vramscope_report::{Bytes, Site};

use super::{
    lifetimes::{Lifetimes, NEVER},
    purposes::{Activity, Stacks},
};
use crate::model::{Action, DeviceRecord, Event};

const PARTS: usize = 4;
/// The calls that it takes to show a loop.
const FEWEST_CALLS: u32 = 4;

#[derive(Clone)]
struct Course {
    /// The first and the last event in which the line allocates.
    span: Option<(usize, usize)>,
    caller: u32,
    /// Bytes and blocks.
    live: [u64; 2],
    /// The least of each, and the largest single block, in each part.
    floors: [[u64; 2]; PARTS],
    largest: [u64; PARTS],
    part: usize,
    /// The bytes just after its last allocation.
    held: u64,
}

impl Course {
    const NEW: Self = Self {
        span: None,
        caller: 0,
        live: [0; 2],
        floors: [[u64::MAX; 2]; PARTS],
        largest: [0; PARTS],
        part: 0,
        held: 0,
    };

    fn note(&mut self, index: usize, event: &Event) {
        let Some((first, last)) = self.span.filter(|(_, last)| index <= *last) else { return };
        let part = (index - first) * PARTS / (last - first + 1);
        while self.part < part {
            self.part += 1;
            self.floors[self.part] = self.live;
        }
        if event.action == Action::Allocate {
            self.live = [self.live[0] + event.size, self.live[1] + 1];
            (self.largest[part], self.held) = (self.largest[part].max(event.size), self.live[0]);
        } else {
            self.live = [self.live[0].saturating_sub(event.size), self.live[1].saturating_sub(1)];
        }
        self.floors[part] = [0, 1].map(|each| self.floors[part][each].min(self.live[each]));
    }

    fn floor_rises(&self, measure: usize) -> bool {
        self.part == PARTS - 1 && self.floors.windows(2).all(|pair| pair[0][measure] < pair[1][measure])
    }

    fn blocks_grow(&self) -> bool {
        self.largest[0] < self.largest[PARTS - 1]
    }
}

pub fn find(record: &DeviceRecord, lifetimes: &Lifetimes, stacks: &Stacks) -> Vec<Site> {
    // Loading a model, making the optimizer's state and caching keys all grow by design.
    let suspect = |event: &Event| {
        let summary = stacks.get(event.stack);
        let by_design =
            matches!(summary.activity, Activity::Loading | Activity::Stepping | Activity::Caching);
        summary.site.zip(summary.caller).filter(|_| !by_design)
    };
    let mut courses = vec![Course::NEW; stacks.lines.len()];
    // A forward pass grows layer by layer too. What tells a loop from that is that the call begins again: for
    // each caller, this is the stack of its first allocation, and how often that came.
    let mut calls = vec![(0, 0); stacks.lines.len()];
    for (index, event) in
        record.events.iter().enumerate().filter(|(_, event)| event.action == Action::Allocate)
    {
        let Some((site, caller)) = suspect(event) else { continue };
        let (course, (opening, count)) = (&mut courses[site as usize], &mut calls[caller as usize]);
        (course.span, course.caller) = (Some((course.span.map_or(index, |(first, _)| first), index)), caller);
        if *count == 0 || *opening == event.stack {
            (*opening, *count) = (event.stack, *count + 1);
        }
    }
    for (index, event) in record.events.iter().enumerate() {
        let allocation = match (event.action, lifetimes.partners[index]) {
            (Action::Allocate, _) => event,
            (Action::Free, start) if start != NEVER => &record.events[start as usize],
            _ => continue,
        };
        if let Some((site, _)) = suspect(allocation) {
            courses[site as usize].note(index, event);
        }
    }

    let is_looping = |course: &&Course| {
        let is_lasting = course.span.is_some_and(|(first, last)| (last - first) * 4 >= record.events.len());
        is_lasting && calls[course.caller as usize].1 >= FEWEST_CALLS
    };
    // One tensor that is replaced by a larger one is a leak too, unless the inputs themselves are growing.
    let looping = || courses.iter().filter(is_looping);
    let inputs_grow = looping().filter(|course| course.blocks_grow()).count() * 2 > looping().count();
    let leaks = |course: &Course| {
        is_looping(&course) && course.floor_rises(0) && (course.floor_rises(1) || !inputs_grow)
    };
    let mut found: Vec<_> = (courses.iter().zip(&stacks.lines).filter(|(course, _)| leaks(course)))
        .map(|(course, line)| Site::new(line, Bytes(course.held)))
        .collect();
    found.sort_by_key(|site| Reverse(site.bytes));
    found
}
