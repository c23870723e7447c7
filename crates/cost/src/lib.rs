//! All that turns work into time: pure functions, over constants that `scripts/fit-costs` fits to published
//! tables. `docs/time.md` says where each constant comes from.

#![forbid(unsafe_code)]

mod attention;
mod constants;
mod convolution;
mod host;
mod kernel;
mod links;
mod matmul;
mod rates;
pub mod serving;
mod times;
mod traffic;

use vramscope_gpus::{Card, Cluster};
use vramscope_protocol::work::{Precision, Work};

pub use constants::Constants;
pub use kernel::{Engine, Kernel};
pub use links::{Collective, Group, Route};
use rates::Rates;
pub use times::{Caller, Times};

/// The factors that give a time's range.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spread {
    pub low: f64,
    pub high: f64,
}

impl Spread {
    const fn both_ways(factor: f64) -> Self {
        Self { low: 1.0 / factor, high: factor }
    }

    /// On a card with a table. It is as narrow as holds four in five of the published steps.
    const FITTED: Self = Self::both_ways(1.1);
    const SCALED: Self = Self::both_ways(1.3);
    /// For work that is timed by its bytes, though it may compute a great deal.
    const AT_LEAST: Self = Self { low: 1.0, high: 3.0 };
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KernelTime {
    pub seconds: f64,
    pub spread: Spread,
    /// The time of its arithmetic at the datasheet's rate.
    pub peak_compute: f64,
    /// The time of its bytes at the datasheet's bandwidth.
    pub peak_memory: f64,
}

impl KernelTime {
    fn repeated(self, times: f64) -> Self {
        let (peak_compute, peak_memory) = (self.peak_compute * times, self.peak_memory * times);
        Self { seconds: self.seconds * times, peak_compute, peak_memory, ..self }
    }

    fn roofline(&self) -> f64 {
        self.peak_compute.max(self.peak_memory)
    }

    pub fn is_compute_bound(&self) -> bool {
        self.peak_compute > self.peak_memory
    }
}

/// Gives the time of work on one card.
#[derive(Clone)]
pub struct Model<'a> {
    constants: &'a Constants,
    rates: Rates,
    /// Whether the user has said what joins the machines.
    has_network: bool,
}

impl Model<'static> {
    pub fn of(card: &Card) -> Self {
        Self::in_cluster(card, Cluster::default())
    }

    pub fn in_cluster(card: &Card, cluster: Cluster) -> Self {
        let constants = Constants::fitted();
        Self {
            constants,
            rates: Rates::of(card, constants, cluster, true),
            has_network: cluster.network_gbits.is_some(),
        }
    }
}

impl<'a> Model<'a> {
    /// For single kernels, as the tables time them.
    pub fn with(constants: &'a Constants, card: &Card) -> Self {
        Self { constants, rates: Rates::of(card, constants, Cluster::default(), false), has_network: false }
    }

    /// For a steady load, as every estimate has it.
    pub fn under_load(constants: &'a Constants, card: &Card) -> Self {
        Self { constants, rates: Rates::of(card, constants, Cluster::default(), true), has_network: false }
    }

    /// Whether the card has no table and no measured rates, so that a similar card's are scaled.
    pub fn is_scaled(&self) -> bool {
        self.rates.is_scaled
    }

    pub fn time(&self, work: &Work) -> KernelTime {
        match work {
            Work::Matmul(matmul) => self.matmul(matmul),
            Work::Attention(attention) => self.attention(attention),
            Work::Convolution(convolution) => self.convolution(convolution),
            Work::Traffic(traffic) => self.traffic(traffic),
            Work::AllReduce { ranks, bytes } => {
                self.collective(Collective::AllReduce, self.consecutive(*ranks), *bytes)
            }
            Work::HostOptimizer { parameters, is_fused } => host::optimizer(*parameters, *is_fused),
            Work::Spin { cycles } => self.on_card(*cycles as f64 / self.rates.clock, 0.0, 0.0),
        }
    }

    fn on_card(&self, seconds: f64, peak_compute: f64, bytes: f64) -> KernelTime {
        let spread = if self.is_scaled() { Spread::SCALED } else { Spread::FITTED };
        KernelTime { seconds, spread, peak_compute, peak_memory: bytes / self.rates.peak_bandwidth }
    }
}

/// The time of arithmetic and of memory traffic together. With an `overlap` of 1 they add up, and the higher it
/// is, the more the shorter hides behind the longer.
fn overlapped(compute: f64, memory: f64, overlap: f64) -> f64 {
    let (shorter, longer) = (compute.min(memory), compute.max(memory));
    if shorter > 0.0 {
        longer * (1.0 + (shorter / longer).powf(overlap)).powf(overlap.recip())
    } else {
        longer
    }
}

fn width(precision: Precision) -> f64 {
    match precision {
        Precision::Float64 => 8.0,
        Precision::Float32 | Precision::Tf32 => 4.0,
        Precision::Half | Precision::Bfloat16 => 2.0,
        Precision::Byte | Precision::Int8 => 1.0,
        Precision::Fp4 => 0.5,
    }
}

fn round_up(size: f64, tile: f64) -> f64 {
    (size / tile).ceil() * tile
}
