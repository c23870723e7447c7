//! When the host, each stream and each event get to where they are.

use std::collections::{BTreeMap, VecDeque};

use vramscope_cost::{Engine, Times};

/// The host waits when so many launches are pending on a stream. Without that it would run any number of steps
/// ahead, and hold the blocks of them all.
const QUEUE_DEPTH: usize = 1024;
/// A program that asks this often about the same work, and does nothing else, is waiting for it.
const POLLS_TO_WAIT: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stream {
    pub card: u32,
    pub handle: usize,
}

#[derive(Default)]
struct Queue {
    /// In the order of first use.
    number: u32,
    free_at: Times,
    /// The ends of its latest launches.
    pending: VecDeque<Times>,
}

pub struct Slot {
    pub stream_number: u32,
    pub launched: f64,
    pub start: Times,
    pub end: f64,
}

#[derive(Default)]
pub struct Queues {
    host: Times,
    /// When all that has been launched will be done.
    horizon: Times,
    streams: BTreeMap<Stream, Queue>,
    /// When each would be done if it never waited for anything but the host.
    engines: BTreeMap<(u32, Engine), Times>,
    events: BTreeMap<usize, Times>,
    /// How often each stream or event has been found busy since the program last did anything.
    polls: BTreeMap<usize, u32>,
}

impl Queues {
    pub fn horizon(&self) -> Times {
        self.horizon.max(self.host)
    }

    pub fn spend_on_host(&mut self, time: Times) {
        self.host += time;
        self.note_progress();
    }

    /// Moves on by the time of work that was not run, so that the program's own timers count it.
    pub fn skip(&mut self, time: Times) {
        let queues = self.streams.values_mut().flat_map(|it| it.pending.iter_mut().chain([&mut it.free_at]));
        for moment in queues.chain(self.engines.values_mut()).chain([&mut self.host, &mut self.horizon]) {
            *moment += time;
        }
    }

    pub fn note_progress(&mut self) {
        self.polls.clear();
    }

    /// Streams overlap, but get no more out of an engine than one alone would.
    pub fn launch(&mut self, stream: Stream, engine: Option<Engine>, duration: Times) -> Slot {
        let queue = queue(&mut self.streams, stream);
        if queue.pending.len() == QUEUE_DEPTH {
            self.host = self.host.max(queue.pending.pop_front().unwrap_or_default());
        }
        let start = queue.free_at.max(self.host);
        let mut end = start + duration;
        if let Some(engine) = engine {
            let done_at = self.engines.entry((stream.card, engine)).or_default();
            *done_at = done_at.max(self.host) + duration;
            end = end.max(*done_at);
        }
        queue.free_at = end;
        queue.pending.push_back(end);
        self.horizon = self.horizon.max(end);
        Slot { stream_number: queue.number, launched: self.host.likely, start, end: end.likely }
    }

    /// Keeps a card's multiprocessors busy for so long, as a collective does part of them.
    pub fn occupy(&mut self, card: u32, time: Times) {
        let done_at = self.engines.entry((card, Engine::Multiprocessors)).or_default();
        *done_at = done_at.max(self.host) + time;
    }

    /// When the next kernel on a stream could start.
    pub fn next_on(&self, stream: Stream) -> Times {
        self.end_of_stream(stream).max(self.host)
    }

    pub fn record(&mut self, event: usize, stream: Stream) {
        self.events.insert(event, self.next_on(stream));
    }

    pub fn destroy(&mut self, event: usize) {
        self.events.remove(&event);
    }

    /// An event that was never recorded has passed.
    pub fn time_of(&self, event: usize) -> Times {
        self.events.get(&event).copied().unwrap_or_default()
    }

    pub fn end_of_stream(&self, stream: Stream) -> Times {
        self.streams.get(&stream).map(|queue| queue.free_at).unwrap_or_default()
    }

    pub fn end_of_card(&self, card: u32) -> Times {
        let queues = self.streams.iter().filter(|(stream, _)| stream.card == card);
        queues.fold(Times::default(), |end, (_, queue)| end.max(queue.free_at))
    }

    pub fn hold_stream(&mut self, stream: Stream, until: Times) {
        let queue = queue(&mut self.streams, stream);
        queue.free_at = queue.free_at.max(until);
    }

    pub fn hold_host(&mut self, until: Times) {
        self.host = self.host.max(until);
    }

    /// Whether the work behind `handle`, which ends at `end`, is done.
    pub fn poll(&mut self, handle: usize, end: Times) -> bool {
        if end.likely > self.host.likely {
            let polls = self.polls.entry(handle).or_default();
            *polls += 1;
            if *polls < POLLS_TO_WAIT {
                return false;
            }
            self.hold_host(end);
        }
        true
    }
}

fn queue(streams: &mut BTreeMap<Stream, Queue>, stream: Stream) -> &mut Queue {
    let number = streams.len() as u32;
    streams.entry(stream).or_insert_with(|| Queue { number, ..Queue::default() })
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAIN: Stream = Stream { card: 0, handle: 0 };
    const SIDE: Stream = Stream { card: 0, handle: 16 };
    const EVENT: usize = 32;

    fn seconds(likely: f64) -> Times {
        Times { likely, ..Times::default() }
    }

    fn compute(queues: &mut Queues, stream: Stream, time: f64) -> f64 {
        queues.launch(stream, Some(Engine::Multiprocessors), seconds(time)).end
    }

    #[test]
    fn a_collective_hides_behind_a_kernel_and_two_kernels_do_not() {
        let mut queues = Queues::default();
        compute(&mut queues, MAIN, 3.0);
        assert_eq!(queues.launch(SIDE, Some(Engine::Links), seconds(2.0)).end, 2.0);
        assert_eq!(compute(&mut queues, SIDE, 1.0), 4.0);
        assert_eq!(compute(&mut queues, Stream { card: 1, handle: 0 }, 1.0), 1.0);
    }

    #[test]
    fn a_stream_that_waits_does_not_hold_up_another() {
        let mut queues = Queues::default();
        queues.hold_stream(SIDE, seconds(10.0));
        assert_eq!(compute(&mut queues, SIDE, 1.0), 11.0);
        assert_eq!(compute(&mut queues, MAIN, 1.0), 2.0);
    }

    #[test]
    fn the_host_runs_only_so_far_ahead() {
        let mut queues = Queues::default();
        for _ in 0..QUEUE_DEPTH + 5 {
            compute(&mut queues, MAIN, 1.0);
        }
        assert_eq!(queues.host.likely, 5.0);
    }

    #[test]
    fn polling_ends_in_a_wait_unless_the_program_goes_on() {
        let mut queues = Queues::default();
        compute(&mut queues, MAIN, 1.0);
        queues.record(EVENT, MAIN);
        let end = queues.time_of(EVENT);
        for _ in 0..3 * POLLS_TO_WAIT {
            assert!(!queues.poll(EVENT, end));
            queues.note_progress();
        }
        assert_eq!((1..).find(|_| queues.poll(EVENT, end)), Some(POLLS_TO_WAIT));
        assert_eq!(queues.host.likely, 1.0);
    }
}
