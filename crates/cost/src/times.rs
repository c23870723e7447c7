//! One moment or duration, under each of the assumptions that the clock runs side by side.

use std::ops::{Add, AddAssign, Mul, Sub};

use vramscope_protocol::clock::Moment;
use vramscope_report::Estimate;

use crate::{KernelTime, Spread};

/// The host's time for an operator of a model, with its share of the modules' Python. It is fitted to whole
/// steps of eager decoding, on an EPYC 7742 and on a Xeon of the fourth generation.
const FORWARD_SECONDS: f64 = 14e-6;
/// The same in a backward pass, with its share of making and running autograd's nodes. It is fitted on that Xeon.
const BACKWARD_SECONDS: f64 = 30e-6;
/// The host's time for any other call that queues work: an operator in a plain loop, its further kernels, or an
/// event.
const CALL_SECONDS: f64 = 4e-6;
/// A new desktop is that much faster at Python, and an old or shared server that much slower.
const HOST_SPREAD: Spread = Spread { low: 0.6, high: 1.4 };

/// What an operator is called from.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Caller {
    /// Plain code, outside any model and any backward pass.
    Loop,
    #[default]
    Forward,
    Backward,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Times {
    /// The program sees this one, and it decides when events complete.
    pub likely: f64,
    /// With all work at one end of its range.
    pub low: f64,
    pub high: f64,
    /// With a host that takes no time, as in a CUDA graph.
    pub graph: f64,
    /// The same, with the datasheet's rates.
    pub roofline: f64,
}

impl Times {
    /// The host's time for an operator that launches so many kernels or graphs, after its `preparation`.
    pub fn of_operator(caller: Caller, launches: u32, preparation: f64) -> Self {
        let first = match caller {
            Caller::Loop => CALL_SECONDS,
            Caller::Forward => FORWARD_SECONDS,
            Caller::Backward => BACKWARD_SECONDS,
        };
        Self::on_host(preparation + first + f64::from(launches.saturating_sub(1)) * CALL_SECONDS)
    }

    /// The host's time to record an event.
    pub fn of_event() -> Self {
        Self::on_host(CALL_SECONDS)
    }

    fn on_host(seconds: f64) -> Self {
        let (low, high) = (seconds * HOST_SPREAD.low, seconds * HOST_SPREAD.high);
        Self { likely: seconds, low, high, graph: 0.0, roofline: 0.0 }
    }

    pub fn on_card(time: &KernelTime) -> Self {
        let (low, high) = (time.seconds * time.spread.low, time.seconds * time.spread.high);
        Self { likely: time.seconds, low, high, graph: time.seconds, roofline: time.roofline() }
    }

    pub fn max(self, other: Self) -> Self {
        self.zip(other, f64::max)
    }

    /// Slower kernels can hide more of the host's time, so an interval's ends need not be in order.
    pub fn estimate(self) -> Estimate {
        Estimate { seconds: self.likely, low: self.low.min(self.likely), high: self.high.max(self.likely) }
    }

    pub fn moment(self) -> Moment {
        [self.likely, self.low, self.high, self.graph]
    }

    fn zip(self, other: Self, join: impl Fn(f64, f64) -> f64) -> Self {
        Self {
            likely: join(self.likely, other.likely),
            low: join(self.low, other.low),
            high: join(self.high, other.high),
            graph: join(self.graph, other.graph),
            roofline: join(self.roofline, other.roofline),
        }
    }
}

impl Add for Times {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        self.zip(other, f64::add)
    }
}

impl AddAssign for Times {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Sub for Times {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        self.zip(other, f64::sub)
    }
}

impl Mul<f64> for Times {
    type Output = Self;
    fn mul(self, factor: f64) -> Self {
        self.zip(self, |time, _| time * factor)
    }
}
