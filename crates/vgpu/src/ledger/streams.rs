//! Streams, events and graphs. The clock knows when their work is done, so only capture has state here.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use crate::{
    clock::Tally,
    constants::*,
    error::{Error, Result},
};

type Handle = usize;

const DEFAULT_STREAM: Handle = 0;

/// What a graph does.
#[derive(Clone, Default)]
pub struct Graph {
    pub kernels: u64,
    pub time: Tally,
    /// The device memory that it may write.
    writes: BTreeSet<(usize, usize)>,
    /// Whether it has an unhooked kernel, whose writes are not known.
    pub writes_anywhere: bool,
}

impl Graph {
    pub fn writes(&self) -> impl Iterator<Item = Range<usize>> {
        self.writes.iter().map(|&(start, end)| start..end)
    }
}

/// `cudaStreamCaptureStatus`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(i32)]
pub enum CaptureStatus {
    None = cudaStreamCaptureStatusNone,
    Active = cudaStreamCaptureStatusActive,
    Invalidated = cudaStreamCaptureStatusInvalidated,
}

struct Capture {
    /// The stream that began it, and then those that waited on its events.
    streams: Vec<Handle>,
    events: BTreeSet<Handle>,
    graph: Graph,
    invalidated: bool,
}

#[derive(Default)]
pub struct Streams {
    pub priorities: BTreeMap<Handle, i32>,
    /// The captures in progress, by the handle of the graph that each will become.
    captures: BTreeMap<Handle, Capture>,
    graphs: BTreeMap<Handle, Graph>,
}

impl Streams {
    pub fn capturing(&self) -> bool {
        !self.captures.is_empty()
    }

    /// A stream's status, and the graph that it is capturing or 0.
    pub fn status(&self, stream: Handle) -> (CaptureStatus, Handle) {
        match self.captures.iter().find(|(_, capture)| capture.streams.contains(&stream)) {
            Some((&graph, capture)) if capture.invalidated => (CaptureStatus::Invalidated, graph),
            Some((&graph, _)) => (CaptureStatus::Active, graph),
            None => (CaptureStatus::None, 0),
        }
    }

    pub fn graph_in_capture(&mut self, stream: Handle) -> Option<&mut Graph> {
        self.captures.get_mut(&self.status(stream).1).map(|capture| &mut capture.graph)
    }

    pub fn begin_capture(&mut self, stream: Handle, handle: Handle) -> Result {
        if stream == DEFAULT_STREAM {
            return Err(Error::CaptureUnsupported);
        }
        if self.status(stream).0 != CaptureStatus::None {
            return Err(Error::IllegalState);
        }
        let (events, graph) = Default::default();
        self.captures.insert(handle, Capture { streams: vec![stream], events, graph, invalidated: false });
        Ok(())
    }

    pub fn end_capture(&mut self, stream: Handle) -> Result<Handle> {
        let graph = self.status(stream).1;
        let capture = self.captures.remove(&graph).ok_or(Error::IllegalState)?;
        if capture.invalidated {
            return Err(Error::CaptureInvalidated);
        }
        self.graphs.insert(graph, capture.graph);
        Ok(graph)
    }

    pub fn record(&mut self, event: Handle, stream: Handle) {
        for capture in self.captures.values_mut() {
            if capture.streams.contains(&stream) {
                capture.events.insert(event);
            } else {
                capture.events.remove(&event);
            }
        }
    }

    /// A stream that waits for a captured event joins the capture.
    pub fn wait(&mut self, stream: Handle, event: Handle) {
        for capture in self.captures.values_mut() {
            if capture.events.contains(&event) && !capture.streams.contains(&stream) {
                capture.streams.push(stream);
            }
        }
    }

    /// The host waits for a stream or an event, or with `None` for everything. Captured work never
    /// finishes, so waiting for it fails and invalidates the capture.
    pub fn synchronize(&mut self, on: Option<Handle>) -> Result {
        let mut result = Ok(());
        for capture in self.captures.values_mut() {
            if on.is_none_or(|handle| capture.streams.contains(&handle) || capture.events.contains(&handle)) {
                capture.invalidated = true;
                result = Err(Error::CaptureUnsupported);
            }
        }
        result
    }

    pub fn note_write(&mut self, range: &Range<usize>) {
        for capture in self.captures.values_mut() {
            capture.graph.writes.insert((range.start, range.end));
        }
    }

    pub fn note_unhooked_kernel(&mut self) {
        self.captures.values_mut().for_each(|capture| capture.graph.writes_anywhere = true);
    }

    pub fn note_kernel(&mut self) {
        self.captures.values_mut().for_each(|capture| capture.graph.kernels += 1);
    }

    pub fn instantiate(&mut self, graph: Handle, executable: Handle) -> Result {
        self.graphs.insert(executable, self.graph(graph)?.clone());
        Ok(())
    }

    pub fn graph(&self, handle: Handle) -> Result<&Graph> {
        self.graphs.get(&handle).ok_or(Error::InvalidHandle)
    }

    pub fn destroy(&mut self, graph: Handle) {
        self.graphs.remove(&graph);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STREAM: Handle = 10;
    const OTHER: Handle = 11;
    const EVENT: Handle = 20;
    const GRAPH: Handle = 30;

    #[test]
    fn only_waiting_for_captured_work_invalidates_a_capture() {
        let mut streams = Streams::default();
        streams.begin_capture(STREAM, GRAPH).unwrap();
        assert_eq!(streams.synchronize(Some(OTHER)), Ok(()));

        streams.record(EVENT, STREAM);
        streams.wait(OTHER, EVENT);
        assert_eq!(streams.status(OTHER), (CaptureStatus::Active, GRAPH));
        assert_eq!(streams.synchronize(Some(OTHER)), Err(Error::CaptureUnsupported));
        assert_eq!(streams.end_capture(STREAM), Err(Error::CaptureInvalidated));
        assert_eq!(streams.synchronize(None), Ok(()));
    }

    #[test]
    fn an_executable_graph_outlives_its_graph_and_knows_what_it_writes() {
        let mut streams = Streams::default();
        streams.note_write(&(0..8));
        streams.begin_capture(STREAM, GRAPH).unwrap();
        streams.note_write(&(8..16));
        streams.note_write(&(32..48));
        streams.note_kernel();
        assert_eq!(streams.end_capture(STREAM), Ok(GRAPH));
        streams.instantiate(GRAPH, 31).unwrap();
        streams.destroy(GRAPH);
        let graph = streams.graph(31).unwrap();
        assert_eq!(graph.writes().collect::<Vec<_>>(), [8..16, 32..48]);
        assert_eq!((graph.kernels, graph.writes_anywhere), (1, false));
    }
}
