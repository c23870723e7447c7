//! Sums up times, and decides when there are enough of them.

use vramscope_protocol::worker::Sample;
use vramscope_report::{Latency, Method};

/// The fewest calls that are timed, whatever the budget.
const FEWEST: usize = 3;
/// The fewest calls from which the noise can be judged.
const ENOUGH: usize = 10;
const MOST: usize = 10_000;
/// A median is stable when its 95% confidence interval is within this share of it.
const STABLE: f64 = 0.01;
/// Times are noisy when their interquartile range is above this share of the median.
const NOISY: f64 = 0.1;

/// The work of one call.
#[derive(Clone, Copy)]
pub struct Work {
    pub batch: u64,
    /// The tokens really fed, for each sequence.
    pub length: Option<u64>,
    pub new_tokens: Option<u64>,
}

struct Sorted(Vec<f64>);

impl Sorted {
    /// `None` if there are no values.
    fn new(values: impl Iterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<_> = values.collect();
        values.sort_by(f64::total_cmp);
        (!values.is_empty()).then_some(Self(values))
    }

    /// Interpolates between neighbours, as NumPy does by default.
    fn quantile(&self, share: f64) -> f64 {
        let place = share * (self.0.len() - 1) as f64;
        let (below, above) = (self.0[place.floor() as usize], self.0[place.ceil() as usize]);
        below + (above - below) * place.fract()
    }

    fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    fn interquartile_range(&self) -> f64 {
        self.quantile(0.75) - self.quantile(0.25)
    }
}

pub fn summarize(samples: &[Sample], work: Work) -> Option<Latency> {
    let times = Sorted::new(samples.iter().map(|sample| sample.seconds))?;
    let first_tokens = Sorted::new(samples.iter().filter_map(|sample| sample.first_token));
    let decoding =
        Sorted::new(samples.iter().filter_map(|sample| Some(sample.seconds - sample.first_token?)));
    let decoded =
        work.new_tokens.filter(|tokens| *tokens > 1).map(|tokens| (work.batch * (tokens - 1)) as f64);
    Some(Latency {
        iterations: samples.len() as u32,
        median: times.median(),
        mean: times.0.iter().sum::<f64>() / samples.len() as f64,
        p95: times.quantile(0.95),
        spread: (samples.len() > 1).then(|| times.interquartile_range()),
        sequences_per_s: work.batch as f64 / times.median(),
        tokens_per_s: work
            .new_tokens
            .or(work.length)
            .map(|tokens| (work.batch * tokens) as f64 / times.median()),
        time_to_first_token: first_tokens.map(|times| times.median()),
        decode_tokens_per_s: decoded.zip(decoding).map(|(tokens, times)| tokens / times.median()),
    })
}

/// Why these times should not be relied on.
pub fn noise(latency: &Latency) -> Option<&'static str> {
    if latency.spread.is_some_and(|spread| spread > NOISY * latency.median) {
        Some("The times are noisy: their spread is over 10% of the median. Something else may be running.")
    } else if latency.iterations < 5 {
        Some(
            "There were fewer than five timed calls. Raise --time-budget or --iterations for a surer median.",
        )
    } else {
        None
    }
}

fn spent(samples: &[Sample]) -> f64 {
    samples.iter().map(|sample| sample.seconds).sum()
}

/// How many more calls to warm up with. By default three, or as many as begin in a tenth of the budget.
pub fn more_warmup(method: &Method, samples: &[Sample]) -> usize {
    match method.warmup {
        Some(wanted) => wanted as usize - samples.len(),
        None => usize::from(samples.len() < 3 && spent(samples) < method.time_budget / 10.0),
    }
}

/// How many more calls to time before looking again.
pub fn more_iterations(method: &Method, samples: &[Sample]) -> usize {
    if let Some(wanted) = method.iterations {
        return wanted as usize - samples.len();
    }
    let Some(times) = Sorted::new(samples.iter().map(|sample| sample.seconds)) else { return FEWEST };
    // The notch of a box plot (McGill, Tukey and Larsen, 1978).
    let uncertainty = 1.57 * times.interquartile_range() / (samples.len() as f64).sqrt();
    // A burst of fast calls can look stable before the clocks have settled.
    let is_long_enough = samples.len() >= ENOUGH && spent(samples) >= method.time_budget / 5.0;
    if is_long_enough && uncertainty <= STABLE * times.median() {
        return 0;
    }
    let affordable = ((method.time_budget - spent(samples)) / times.median()).max(0.0) as usize;
    affordable.min(samples.len()).min(MOST.saturating_sub(samples.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const WORK: Work = Work { batch: 8, length: Some(50), new_tokens: None };

    fn samples(times: &[f64]) -> Vec<Sample> {
        times.iter().map(|&seconds| Sample { seconds, first_token: None }).collect()
    }

    /// The calls that are timed within a budget of five seconds, if each takes what `time` says.
    fn taken(time: impl Fn(usize) -> f64) -> Vec<Sample> {
        let (method, mut all) = (Method { time_budget: 5.0, ..Method::default() }, Vec::new());
        while let more @ 1.. = more_iterations(&method, &all) {
            all.extend(samples(&(all.len()..all.len() + more).map(&time).collect::<Vec<_>>()));
        }
        all
    }

    #[test]
    fn throughput_counts_the_batch_and_comes_from_the_median() {
        let latency = summarize(&samples(&[4.0, 1.0, 2.0, 3.0, 40.0]), WORK).unwrap();
        assert_eq!((latency.median, latency.mean, latency.spread), (3.0, 10.0, Some(2.0)));
        assert!((latency.p95 - 32.8).abs() < 1e-9);
        assert_eq!((latency.sequences_per_s, latency.tokens_per_s), (8.0 / 3.0, Some(400.0 / 3.0)));
    }

    #[test]
    fn decoding_leaves_out_the_first_token_and_its_time() {
        let sample = Sample { seconds: 3.0, first_token: Some(1.0) };
        let latency = summarize(&[sample], Work { new_tokens: Some(11), ..WORK }).unwrap();
        assert_eq!((latency.time_to_first_token, latency.decode_tokens_per_s), (Some(1.0), Some(40.0)));
        assert_eq!((latency.tokens_per_s, latency.spread), (Some(88.0 / 3.0), None));
    }

    #[test]
    fn steady_times_stop_early_and_noisy_ones_use_the_budget_and_are_flagged() {
        let steady = taken(|_| 0.01);
        assert!((1.0..2.1).contains(&spent(&steady)));
        assert_eq!(noise(&summarize(&steady, WORK).unwrap()), None);

        let noisy = taken(|call| 0.01 * (1 + call % 3) as f64);
        assert!((4.9..5.1).contains(&spent(&noisy)));
        assert!(noise(&summarize(&noisy, WORK).unwrap()).unwrap().contains("noisy"));
    }

    #[test]
    fn slow_calls_are_timed_three_times_and_flagged() {
        let slow = taken(|_| 60.0);
        assert_eq!(slow.len(), 3);
        assert!(noise(&summarize(&slow, WORK).unwrap()).is_some());
    }
}
