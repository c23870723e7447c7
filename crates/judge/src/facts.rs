//! Decides which of the facts that a run reported could change its verdict.

use vramscope_protocol::fact::{Fact, OnMiss, Placeholder, Use};
use vramscope_report::{Bytes, Caveat, CaveatKind, Device, Guess, Line, Run};

use crate::{avoidable, words};

/// transformers' FP8 kernels may keep a copy of one layer's input, which seldom comes to this.
const FP8_SCRATCH: Bytes = Bytes::mib(256);

/// How a real run may differ from the dry one.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Stake {
    /// In no way that turns the verdict.
    Nothing,
    /// By any amount.
    Anything,
    /// It may need less, which matters only if memory ran out.
    Less,
    /// It needs up to this much that was not counted. That is added to the margin.
    Uncounted(Bytes),
    /// It needs this much more if it has other packages than were assumed.
    WithOtherPackages(Bytes),
    /// By what runs with other placeholders can show.
    Guessed(Guess),
    /// It needs less with a change, by what a fallback or a mistake holds.
    Avoidable,
}

fn stake(fact: &Fact) -> (CaveatKind, Stake) {
    use {CaveatKind::*, Fact::*, Stake::*};
    let share = |bytes: Bytes, cards: u32| Bytes(bytes.0 / u64::from(cards.max(1)));
    match *fact {
        HookMissing { on_miss: OnMiss::Label | OnMiss::Speed, .. } => (Unmeasured, Nothing),
        HookMissing { .. } | NoKernelsForCard { .. } | RanOutOnEarlyBatch { .. } => (Environment, Anything),
        UntestedVersion { .. } | ServerLacks { .. } => (Environment, Nothing),
        KeptOffline { .. } | HubCallSkipped { .. } | HubRequestStopped { .. } => (Environment, Nothing),
        WeightsNotSpared { .. } => (Environment, Nothing),
        WentWithoutFlash { .. } | HubLayersNotFetched { .. } => (Environment, Less),

        NoSourceLines { .. } | AllocatorNotHooked { .. } | DriverHidesProcess => (Unmeasured, Nothing),
        NeighboursUnread { .. } => (OtherProcesses, Anything),
        Fact::UncoveredCall { .. } => (CaveatKind::UncoveredCall, Nothing),
        TimerRead => (VirtualTime, Nothing),
        Mispredicted | RanOutInReplay => (Estimated, Anything),

        CudnnWorkspaces | EmptySolverWorkspaces | RecurrentScratch | AsyncPool => (Estimated, Nothing),
        ConvolutionWorkspace { .. } | EmptySparseWorkspaces => (Estimated, Nothing),
        BlocksHeldForStreams | CpuAdamInFloat32 | FlashStub { .. } => (Estimated, Nothing),
        FlashInferWorkspace { .. } | FlashStubScratchTight { .. } => (Estimated, Anything),
        WeightsMayUnpack { growth, cards, .. } => (Estimated, WithOtherPackages(share(growth, cards))),
        Fp8KernelsAbsent => (Estimated, Uncounted(FP8_SCRATCH)),
        FormatKernelsAbsent { largest_matrix: bytes, .. } | ExpertsStacked { bytes } => {
            (Estimated, Uncounted(bytes))
        }
        CheckpointDiffers { stored, counted, .. } if stored <= counted => (Model, Nothing),
        CheckpointDiffers { stored: whole, counted, cards }
        | CheckpointPartlyLoaded { expected: whole, loaded: counted, cards } => {
            (Estimated, Uncounted(share(whole.saturating_sub(counted), cards)))
        }

        MathAttention { .. } | ReferenceKernel { .. } | GraphUnused => {
            (CaveatKind::Avoidable, Stake::Avoidable)
        }

        FloatRead => (UnknownFloat, Nothing),
        IntegerRead { is_guess: true, may_be_single: true } => (UnknownValue, Guessed(Guess::Comparison)),
        IntegerRead { is_guess: true, .. } => (UnknownValue, Guessed(Guess::MaskTest)),
        CountRead { is_guess: true, is_zero: false, .. } => (UnknownValue, Guessed(Guess::Selection)),
        CountRead { is_guess: true, .. } => (UnknownValue, Guessed(Guess::EmptySelection)),
        IntegerRead { .. } | CountRead { .. } | FloatUsedElsewhere => (UnknownValue, Nothing),
        NativeRead | PinnedWrite | SharedTensor => (UnknownValue, Nothing),
        PlaceholderUsed(value) if is_unbounded(value) => (UnknownValue, Anything),
        UntraceableFloat
        | FloatMayDecide
        | EarlyStopping
        | PlaceholderUsed(Placeholder { is_float: true, .. }) => (UnknownValue, Guessed(Guess::Float)),
        PlaceholderUsed(_) => (UnknownValue, Nothing),
        LoopEnded { was_growing: false, had_more_items: false } => (UnknownValue, Nothing),
        LoopEnded { .. } | BroadcastSkipped { .. } => (UnknownValue, Anything),

        LibraryThreadFailed { .. } | RetriesEnded { .. } | LookedAhead { .. } => (Incomplete, Nothing),
        NoOptimizer { .. } | IdleOptimizer | GrowingOptimizerState | WeightsWithoutState { .. } => {
            (Incomplete, Anything)
        }
        TooManyRanks { .. } | BatchesMayVary { .. } | LastBatchesChanged | LoaderFailed { .. } => {
            (Incomplete, Anything)
        }

        LanguageModelOnly => (Model, Anything),
        StaleCache { .. } | WeightsFromConfig { .. } | RemoteCodeUnused { .. } => (Model, Nothing),
        TaskGuessed { .. } | NoArchitecture { .. } | HeadLeftOut { .. } => (Model, Nothing),
        OtherArchitecture { .. } | Float16ForBfloat16 | InputGuessed { .. } => (Model, Nothing),
        ImagesNotFed { .. } | AudioNotFed { .. } | NoImageToken | TowerResized { .. } => (Model, Nothing),
        ImageScaledDown { .. } | ClipCut { .. } | SizeRounded { .. } | Requantized { .. } => (Model, Nothing),
        ExpertsInFloat32 | ExpertsLeftWhole | CheckpointUnlisted | WeightsUnpacked { .. } => (Model, Nothing),
    }
}

/// Whether it sets a size that no run can bound. The shapes that follow from tokens and routes are real ones.
pub(crate) fn is_unbounded(value: Placeholder) -> bool {
    match value.used_as {
        _ if value.is_bounded => false,
        Use::Size => !value.is_plausible || !value.is_shape,
        Use::Bound => !value.is_plausible && !value.is_shape,
        Use::Branch | Use::Integer => false,
    }
}

/// The caveat for a fact that holds whatever the run's figures.
pub fn caveat_of(fact: &Fact) -> Caveat {
    let (kind, stake) = stake(fact);
    Caveat { decisive: stake == Stake::Anything, ..Caveat::new(kind, words::of(fact)) }
}

/// Gives a run its caveats, and widens its margin by what was not counted. Each fact comes with the line that
/// was running. The run has its devices, its failed allocations and its server already.
pub fn weigh(facts: &[(Fact, Option<Line>)], run: &mut Run, ran_out: bool) {
    // On a card with no limit, work can finish that is too large.
    let spare =
        run.spare().filter(|_| !ran_out && run.devices.iter().all(|device| device.excess().is_none()));
    let exceeds_spare = |bytes| spare.is_some_and(|spare| bytes > spare);

    let mut caveats = Vec::new();
    let largest_workspace = facts.iter().filter_map(|(fact, _)| workspace(fact)).max();
    for (fact, line) in
        facts.iter().filter(|(fact, _)| workspace(fact).is_none_or(|it| Some(it) == largest_workspace))
    {
        let (kind, stake) = stake(fact);
        let names_a_line =
            matches!(kind, CaveatKind::UnknownValue | CaveatKind::UnknownFloat | CaveatKind::UncoveredCall);
        let mut caveat = caveat_of(fact).at(line.clone().filter(|_| names_a_line));
        match stake {
            // vLLM catches such a failure, and goes on without what it was making.
            Stake::Nothing => caveat.decisive = kind == CaveatKind::UncoveredCall && run.serving.is_some(),
            Stake::Less if !run.ooms.is_empty() => {
                caveats.push(Caveat {
                    message: words::after_running_out(fact),
                    decisive: true,
                    ..caveat.clone()
                });
            }
            Stake::Less | Stake::Anything => {}
            Stake::Uncounted(bytes) => {
                (caveat.decisive, caveat.uncounted) = (exceeds_spare(bytes), Some(bytes))
            }
            Stake::WithOtherPackages(bytes) => caveat.decisive = exceeds_spare(bytes),
            Stake::Guessed(guess) => caveat.guess = Some(guess),
            Stake::Avoidable => {
                caveats.extend(avoidable::caveat(fact, line, run));
                continue;
            }
        }
        if (caveat.decisive || is_worth_a_note(fact, kind, run)) && !caveats.contains(&caveat) {
            caveats.push(caveat);
        }
    }

    let uncounted: Bytes = caveats.iter().filter_map(|caveat| caveat.uncounted).sum();
    for Device { margin, .. } in &mut run.devices {
        *margin = margin.map(|margin| margin + uncounted);
    }
    run.caveats.splice(0..0, caveats);
}

/// Of the workspaces that were estimated, only the largest is named.
fn workspace(fact: &Fact) -> Option<Bytes> {
    if let Fact::ConvolutionWorkspace { bytes } = fact { Some(*bytes) } else { None }
}

/// Whether a fact that cannot change the verdict is shown.
fn is_worth_a_note(fact: &Fact, kind: CaveatKind, run: &Run) -> bool {
    match (fact, kind) {
        (Fact::HookMissing { on_miss: OnMiss::Speed, .. }, _) => false,
        // A read of an integer has a note of its own.
        (Fact::PlaceholderUsed(value), _) if !value.is_float => false,
        // No user's request was served, so what the engine computed and timed is of no interest.
        (_, CaveatKind::UnknownFloat | CaveatKind::UnknownValue | CaveatKind::VirtualTime) => {
            run.server().is_none()
        }
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use vramscope_report::{Oom, Verdict};

    use super::*;
    use crate::{Pressure, set_verdict};

    /// A run that leaves 4 GiB of a card of 24, and has a margin of 1.
    fn judged(facts: &[Fact], ooms: Vec<Oom>) -> Run {
        let [capacity, peak_reserved, margin] = [24, 20, 1].map(Bytes::gib).map(Some);
        let device = Device { capacity, peak_reserved, margin, ..Device::default() };
        let (ran_out, mut run) = (!ooms.is_empty(), Run { devices: vec![device], ooms, ..Run::default() });
        weigh(&Vec::from_iter(facts.iter().map(|fact| (fact.clone(), None))), &mut run, ran_out);
        set_verdict(&mut run, Pressure { ran_out, ..Pressure::default() });
        run
    }

    #[test]
    fn uncounted_bytes_widen_the_margin_and_can_turn_the_verdict() {
        for (gib, verdict, decisive) in
            [(2, Verdict::Fits, false), (4, Verdict::Tight, false), (5, Verdict::Tight, true)]
        {
            let fact = Fact::ExpertsStacked { bytes: Bytes::gib(gib) };
            let run = judged(&[fact.clone(), fact], Vec::new());
            assert_eq!(run.devices[0].margin, Some(Bytes::gib(1 + gib)));
            assert_eq!((run.verdict, run.caveats[0].decisive), (verdict, decisive));
        }
    }

    #[test]
    fn an_overestimate_is_decisive_only_if_memory_runs_out() {
        let is_decisive = |ooms| {
            judged(&[Fact::WentWithoutFlash { version: 2 }], ooms).caveats.iter().any(|it| it.decisive)
        };
        assert_eq!([is_decisive(Vec::new()), is_decisive(vec![Oom::default()])], [false, true]);
    }
}
