//! Turns the estimated time of a cell into rates, which need to know how much work it does.

use vramscope_protocol::job::Resolved;
use vramscope_report::{Estimate, Run};

use super::pool::Cell;

/// In one step, on all ranks together.
fn sequences(cell: &Cell) -> f64 {
    cell.shape.batch as f64 * cell.job.accumulate.unwrap_or(1) as f64 * f64::from(cell.job.batches_at_once())
}

pub fn add_rates(cell: &Cell, run: &mut Run, resolved: &Resolved) {
    let Some(timing) = &mut run.estimated_timing else { return };
    let per_second = sequences(cell) / timing.time.seconds;
    let tokens = resolved.new_tokens.or(cell.shape.length.map(|length| length + resolved.added_tokens));
    (timing.sequences_per_s, timing.tokens_per_s) = (Some(per_second), tokens.map(|n| n as f64 * per_second));
    if let (Some(first), Some(count @ 2..)) = (timing.first_token, resolved.new_tokens) {
        let each = |all: f64, first: f64| (all - first) / (count - 1) as f64;
        let Estimate { seconds, low, high } = timing.time;
        let (seconds, low, high) =
            (each(seconds, first.seconds), each(low, first.low), each(high, first.high));
        timing.per_token = Some(Estimate { seconds, low, high });
    }
    // Under `fit` the only timers are DDP's, for its log.
    timing.timers.clear();
}

/// The time that `changed` takes for the same data, over the time of the work that ran out of memory.
pub fn slowdown((base, ran_out): (&Cell, &Run), (changed, run): (&Cell, &Run)) -> Option<f64> {
    let before = ran_out.seconds_with_no_limit? / sequences(base);
    Some(run.estimated_timing.as_ref().filter(|it| !it.at_least)?.time.seconds / sequences(changed) / before)
}
