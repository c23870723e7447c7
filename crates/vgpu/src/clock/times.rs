//! One moment or duration, under each of the assumptions that the clock runs side by side.

use std::ops::{Add, AddAssign, Mul, Sub};

use vramscope_cost::{HOST_SPREAD, Price};
use vramscope_report::Estimate;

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
    pub fn on_host(seconds: f64) -> Self {
        let (low, high) = (seconds * HOST_SPREAD.low, seconds * HOST_SPREAD.high);
        Self { likely: seconds, low, high, graph: 0.0, roofline: 0.0 }
    }

    pub fn on_card(price: &Price) -> Self {
        let (low, high) = (price.seconds * price.spread.low, price.seconds * price.spread.high);
        Self { likely: price.seconds, low, high, graph: price.seconds, roofline: price.roofline() }
    }

    pub fn max(self, other: Self) -> Self {
        self.zip(other, f64::max)
    }

    /// Slower kernels can hide more of the host's time, so an interval's ends need not be in order.
    pub fn estimate(self) -> Estimate {
        Estimate { seconds: self.likely, low: self.low.min(self.likely), high: self.high.max(self.likely) }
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
