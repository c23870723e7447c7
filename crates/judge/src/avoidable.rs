//! How much of a peak comes from a fallback or a mistake, and whether that is why memory ran out.

use vramscope_protocol::fact::Fact;
use vramscope_report::{Bytes, Caveat, CaveatKind, Cure, Device, Line, Run};

use crate::words;

/// Less than either of these is not worth a change.
const NOTABLE: Bytes = Bytes::mib(64);
pub const NOTABLE_SHARE: f64 = 0.1;
/// From this share of what the work needs, it is named as a cause of running out.
const CAUSE_SHARE: f64 = 0.25;

/// The caveat for such a fact about a line, unless it holds too little.
pub fn caveat(fact: &Fact, line: &Option<Line>, run: &Run) -> Option<Caveat> {
    let device = run.fullest()?;
    let held = match *fact {
        Fact::GraphUnused => device.at_peak?.activations,
        Fact::MathAttention { scores: Some(scores), .. } => scores,
        Fact::ReferenceKernel { lines, .. } => held_by(device, line.as_ref()?, lines),
        _ => held_by(device, line.as_ref()?, 1),
    };
    let caveat = Caveat::new(CaveatKind::Avoidable, words::avoidable(fact, held));
    let cure = match fact {
        Fact::GraphUnused => Some(Cure::NoGrad),
        Fact::MathAttention { usable, .. } if !usable.is_empty() => Some(Cure::FusedAttention),
        _ => None,
    };
    let is_notable = held >= NOTABLE && held.share_of(device.peak()) >= NOTABLE_SHARE;
    is_notable.then(|| {
        Caveat { held: Some(held), cure, ..caveat }.at(line.clone().filter(|_| *fact != Fact::GraphUnused))
    })
}

fn held_by(device: &Device, first: &Line, lines: u32) -> Bytes {
    let end = Line { line: first.line + lines, ..first.clone() };
    device.detail.innermost.range(first..&end).map(|(_, bytes)| *bytes).sum()
}

/// For a run that ran out of memory, and has taken these caveats from the same work on a card with no limit.
pub fn mark_causes(run: &mut Run) {
    let (Some(need), Some(capacity)) = (run.needed_at_least, run.fullest().and_then(|it| it.capacity)) else {
        return;
    };
    for caveat in &mut run.caveats {
        caveat.decisive |=
            caveat.held.is_some_and(|held| held + capacity >= need || held.share_of(need) >= CAUSE_SHARE);
    }
}
