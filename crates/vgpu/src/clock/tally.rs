//! Where the time of some stretch of a program went.

use std::collections::BTreeMap;

use vramscope_cost::{Kernel, Times};
use vramscope_report::{Bottleneck, Doubt, EstimatedTiming, KernelKind, KindTime, Unpriced};

const MAX_UNPRICED: usize = 8;
/// If lower bounds are this share of a time, what they stand for may be most of it.
const OPEN_ENDED: f64 = 0.05;
/// From this share of a time, a host that is twice as slow takes it out of its range.
const DOUBTFUL_HOST: f64 = 0.55;
/// The same for irregular kernels that are twice as slow.
const DOUBTFUL_KERNELS: f64 = 0.2;
/// A shorter wait for data is noise.
const LEAST_DATA_WAIT: f64 = 0.01;

/// Counts are floats, because a piece of work can stand for a fraction of others.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    pub elapsed: Times,
    /// The host's own time, without its waits.
    pub host: Times,
    pub launches: f64,
    /// Of the kernels that run on the multiprocessors.
    compute_bound: f64,
    memory_bound: f64,
    peak_compute: f64,
    kinds: BTreeMap<KernelKind, f64>,
    pub origins: BTreeMap<u32, f64>,
    /// By name: launches and seconds.
    unpriced: BTreeMap<&'static str, (f64, f64)>,
    is_emulated: bool,
    irregular: f64,
    /// By the real clock.
    pub data_wait: f64,
}

impl Tally {
    pub fn count(&mut self, kernel: &Kernel, launches: u32, origin: u32) {
        let (seconds, launches) = (kernel.time.seconds, f64::from(launches));
        self.launches += launches;
        match kernel.time.is_compute_bound() {
            _ if kernel.kind.is_communication() => {}
            true => self.compute_bound += seconds,
            false => self.memory_bound += seconds,
        }
        self.peak_compute += kernel.time.peak_compute;
        *self.kinds.entry(kernel.kind).or_default() += seconds;
        *self.origins.entry(origin).or_default() += seconds;
        if kernel.is_lower_bound {
            self.add_unpriced(kernel.name, launches, seconds);
        }
        self.is_emulated |= kernel.is_emulated;
        if kernel.is_irregular {
            self.irregular += seconds;
        }
    }

    /// Counts a kernel of a CUDA graph. They are taken to run one after another.
    pub fn capture(&mut self, kernel: &Kernel, launches: u32, origin: u32) {
        self.elapsed += Times::on_card(&kernel.time);
        self.count(kernel, launches, origin);
    }

    pub fn add(&mut self, other: &Self, times: f64) {
        self.elapsed += other.elapsed * times;
        self.host += other.host * times;
        self.launches += other.launches * times;
        self.compute_bound += other.compute_bound * times;
        self.memory_bound += other.memory_bound * times;
        self.peak_compute += other.peak_compute * times;
        for (kind, seconds) in &other.kinds {
            *self.kinds.entry(*kind).or_default() += seconds * times;
        }
        for (origin, seconds) in &other.origins {
            *self.origins.entry(*origin).or_default() += seconds * times;
        }
        for (name, (launches, seconds)) in &other.unpriced {
            self.add_unpriced(name, launches * times, seconds * times);
        }
        self.is_emulated |= other.is_emulated;
        self.irregular += other.irregular * times;
        self.data_wait += other.data_wait * times;
    }

    fn add_unpriced(&mut self, name: &'static str, launches: f64, seconds: f64) {
        let total = self.unpriced.entry(name).or_default();
        *total = (total.0 + launches, total.1 + seconds);
    }

    /// Its time if it were repeated. Work that was queued before it can hide the host's time, but only once.
    pub fn steady(&self) -> Times {
        self.elapsed.max(self.host)
    }

    pub fn describe(&self) -> EstimatedTiming {
        let time = self.steady();
        let mut kinds: Vec<_> =
            self.kinds.iter().map(|(&kind, &seconds)| KindTime { kind, seconds }).collect();
        kinds.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        let name = |(name, &(launches, seconds)): (&&str, &(f64, f64))| Unpriced {
            name: name.to_string(),
            launches: launches.round() as u64,
            seconds,
        };
        let mut unpriced: Vec<_> = self.unpriced.iter().map(name).collect();
        unpriced.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        if unpriced.len() > MAX_UNPRICED {
            let rest = unpriced.split_off(MAX_UNPRICED - 1);
            unpriced.push(Unpriced {
                name: format!("{} others", rest.len()),
                launches: rest.iter().map(|each| each.launches).sum(),
                seconds: rest.iter().map(|each| each.seconds).sum(),
            });
        }
        EstimatedTiming {
            time: time.estimate(),
            bound: self.bottleneck(),
            cuda_graph_seconds: time.graph.min(time.likely),
            roofline_seconds: time.roofline,
            peak_flops_share: self.peak_compute / time.likely,
            launches: self.launches.round() as u64,
            kinds,
            at_least: unpriced.iter().map(|it| it.seconds).sum::<f64>() >= OPEN_ENDED * time.likely,
            unpriced,
            doubts: self.doubts(),
            emulated_bfloat16: self.is_emulated,
            exposed_communication_seconds: self.exposed(),
            data_seconds: Some(self.data_wait).filter(|seconds| *seconds >= LEAST_DATA_WAIT),
            ..EstimatedTiming::default()
        }
    }

    fn doubts(&self) -> Vec<Doubt> {
        let all = [
            (Doubt::Host, self.host.likely / DOUBTFUL_HOST),
            (Doubt::Convolutions, self.irregular / DOUBTFUL_KERNELS),
        ];
        all.into_iter()
            .filter(|(_, seconds)| *seconds > self.steady().likely)
            .map(|(doubt, _)| doubt)
            .collect()
    }

    fn on_links(&self) -> f64 {
        self.kinds.iter().filter(|(kind, _)| kind.is_communication()).map(|it| it.1).sum()
    }

    /// The time on the links that no kernel hid.
    fn exposed(&self) -> f64 {
        (self.elapsed.graph - self.compute_bound - self.memory_bound).min(self.on_links()).max(0.0)
    }

    fn bottleneck(&self) -> Bottleneck {
        let (kernels, links, exposed) =
            (self.compute_bound + self.memory_bound, self.on_links(), self.exposed());
        let offloaded = self.kinds.get(&KernelKind::HostOptimizer).copied().unwrap_or(0.0);
        if self.host.likely > self.elapsed.graph {
            Bottleneck::Host
        } else if 2.0 * offloaded > self.elapsed.graph {
            Bottleneck::HostOptimizer
        } else if links > kernels || exposed > self.compute_bound.max(self.memory_bound) {
            Bottleneck::Communication
        } else if self.compute_bound > self.memory_bound {
            Bottleneck::Compute
        } else {
            Bottleneck::Memory
        }
    }
}
