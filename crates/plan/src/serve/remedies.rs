//! The changes that may let an engine start. Each is in vLLM's own flags, so it suits a real `vllm serve` too.

use vramscope_gpus::{VirtualGpu, overheads::CARDS_IN_A_MACHINE};
use vramscope_report::{Bytes, Cause, Run, Serving, Verdict};

use super::flags::{LENGTH, PIPELINE_PARALLEL, TENSOR_PARALLEL};
use crate::suggestions::Candidate;

/// About what a rank holds beside its weights and its cache.
const WORKING_ROOM: Bytes = Bytes::gib(2);
/// A share of the card that leaves room for the context, and that engines are commonly given.
const HIGH_UTILIZATION: f64 = 0.95;
/// A shorter length is a multiple of this.
const LENGTH_STEP: u64 = 256;
/// The length and the batch of a server that has next to no room.
const LEAN: [(&str, u64); 3] = [(LENGTH, 4096), ("--max-num-batched-tokens", 1024), ("--max-num-seqs", 16)];

#[derive(Debug, PartialEq)]
pub struct Remedy {
    pub flags: Vec<String>,
    pub trade_off: String,
}

impl Candidate for Remedy {
    const MAX_SUGGESTIONS: usize = usize::MAX;
    const RUNS_AHEAD: bool = false;

    fn flags(&self) -> &[String] {
        &self.flags
    }

    fn includes(&self, _: &Self) -> bool {
        false
    }

    /// The same number of cards is too few in either layout.
    fn would_end_like(&self, milder: &Self, verdict: Verdict) -> bool {
        verdict == Verdict::Oom && self.trade_off == milder.trade_off
    }
}

fn remedy(flags: &str, trade_off: impl Into<String>) -> Remedy {
    Remedy { flags: flags.split(' ').map(Into::into).collect(), trade_off: trade_off.into() }
}

/// For a run that ran out of memory. Each list is tried in order, until one of its remedies works.
pub fn candidates(run: &Run, serving: &Serving, gpu: VirtualGpu) -> Vec<Vec<Remedy>> {
    let (settings, oom) = (&serving.settings, run.ooms.last());
    if oom.is_some_and(|oom| oom.cause == Cause::OtherProcesses) && serving.weights.is_none() {
        return vec![vec![remedy("--gpu-memory-utilization 0.9", "a smaller cache")]];
    }
    let cache = oom.filter(|oom| oom.cause == Cause::KvCache).and_then(|oom| oom.requested.zip(oom.free));
    let shortfall = cache.map(|(needed, left)| needed.saturating_sub(left));
    let mut found = Vec::new();

    if let Some((longest, (_, left))) = serving.longest_length.zip(cache) {
        // It leaves the room that keeps the verdict from being tight, if there is that much.
        let share = (1.0 - 1.1 * gpu.card.margin().share_of(left)).max(0.5);
        let length = (longest as f64 * share) as u64 / LENGTH_STEP * LENGTH_STEP;
        found.extend((length > 0).then(|| remedy(&format!("{LENGTH} {length}"), "shorter requests")));
    }
    if cache.is_some_and(|(needed, left)| needed.0 / 2 < left.0) && !settings.kv_cache_dtype.contains("fp8") {
        found.push(remedy("--kv-cache-dtype fp8", "a little accuracy"));
    }
    let unused = Bytes((gpu.capacity.0 as f64 * (HIGH_UTILIZATION - settings.memory_utilization)) as u64);
    if shortfall.is_some_and(|shortfall| shortfall < unused) {
        found
            .push(remedy(&format!("--gpu-memory-utilization {HIGH_UTILIZATION}"), "less room for surprises"));
    }
    let weights_fit = serving.weights.is_some_and(|weights| weights + gpu.card.context() < gpu.capacity);
    if weights_fit && !settings.eager && shortfall.is_none_or(|shortfall| shortfall < WORKING_ROOM) {
        found.push(remedy("--enforce-eager", "slower decoding"));
    }
    if weights_fit && cache.is_none() {
        let now = [settings.length, settings.max_batched_tokens, settings.max_sequences];
        let lower = LEAN.iter().zip(now).filter(|((_, lean), now)| lean < now);
        let flags: Vec<_> = lower.map(|((flag, lean), _)| format!("{flag} {lean}")).collect();
        let flags = [flags, vec!["--enforce-eager".into()]].concat().join(" ");
        found.push(remedy(&flags, "few and short requests, slower decoding"));
    }

    let mut found: Vec<_> = found.into_iter().map(|remedy| vec![remedy]).collect();
    found.push(more_cards(serving, cache.map(|(needed, _)| needed), gpu));
    found.retain(|list| !list.is_empty());
    found
}

/// The fewest cards that may do, and then twice as many. A model whose heads do not divide can still be a pipeline.
fn more_cards(serving: &Serving, cache: Option<Bytes>, gpu: VirtualGpu) -> Vec<Remedy> {
    let settings = &serving.settings;
    let shared = serving.weights.unwrap_or(gpu.capacity) + cache.unwrap_or_default();
    let budget = gpu.capacity.0 as f64 * settings.memory_utilization;
    let factors = [2, 4, 8].into_iter().filter(|factor| settings.ranks() * factor <= CARDS_IN_A_MACHINE);
    let enough = factors.filter(|factor| ((shared.0 / u64::from(*factor) + WORKING_ROOM.0) as f64) < budget);
    let ways = |factor: u32| {
        let trade_off = format!("{} cards", settings.ranks() * factor);
        [(TENSOR_PARALLEL, settings.tensor_parallel), (PIPELINE_PARALLEL, settings.pipeline_parallel)]
            .map(|(flag, size)| remedy(&format!("{flag} {}", size * factor), &trade_off))
    };
    enough.take(2).flat_map(ways).collect()
}

#[cfg(test)]
mod tests {
    use vramscope_report::{EngineSettings, Oom};

    use super::*;

    fn first_flags(weights_gib: u64, oom: Oom, longest_length: Option<u64>) -> Vec<String> {
        let settings = EngineSettings {
            length: 32_768,
            tensor_parallel: 1,
            pipeline_parallel: 1,
            max_sequences: 256,
            max_batched_tokens: 2048,
            memory_utilization: 0.9,
            ..EngineSettings::default()
        };
        let serving = Serving {
            settings,
            weights: Some(Bytes::gib(weights_gib)),
            longest_length,
            ..Serving::default()
        };
        let gpu = VirtualGpu::new(vramscope_gpus::find("l4").unwrap(), Bytes::gib(22));
        let run = Run { ooms: vec![oom], ..Run::default() };
        candidates(&run, &serving, gpu).iter().map(|list| list[0].flags.join(" ")).collect()
    }

    #[test]
    fn only_changes_that_could_close_the_gap_are_run() {
        let short_by = |needed, left| Oom {
            cause: Cause::KvCache,
            requested: Some(Bytes::mib(needed)),
            free: Some(Bytes::mib(left)),
            ..Oom::default()
        };
        assert_eq!(
            first_flags(15, short_by(4096, 3500), Some(28_000)),
            [
                "--max-model-len 23296",
                "--kv-cache-dtype fp8",
                "--gpu-memory-utilization 0.95",
                "--enforce-eager",
                "--tensor-parallel-size 2"
            ]
        );
        assert_eq!(
            first_flags(15, short_by(16_384, 3500), Some(7000)),
            ["--max-model-len 5632", "--tensor-parallel-size 2"]
        );
        assert_eq!(first_flags(60, Oom::default(), None), ["--tensor-parallel-size 4"]);
        assert_eq!(first_flags(750, Oom::default(), None), [""; 0]);
    }
}
