//! Causes in plain words, and what to do about them.

use vramscope_report::{Bytes, Cause, CaveatKind, Device, Oom, Requester, Run, Site, Source, Verdict};

use crate::{
    cause::held_outside,
    fragmentation::is_serious,
    logs::advice::{Platform, for_activity, for_wording, how_to_check},
};

const EXPANDABLE: &str = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True";
const LEAK_ADVICE: &str =
    "Look for a list or a sum that keeps tensors, and use .item(), .cpu() or torch.no_grad().";
const MAX_LEAKS: usize = 3;
/// From this share of the peak, activations are worth recomputing.
const MANY_ACTIVATIONS: f64 = 0.25;

fn size(size: Option<Bytes>) -> String {
    size.map_or("an unknown amount".into(), |size| size.to_string())
}

/// The cause in a few words.
pub fn cause_in_words(oom: &Oom) -> &'static str {
    match oom.cause {
        Cause::Full => "the card was full",
        Cause::Fragmentation => "fragmentation",
        Cause::OtherProcesses if oom.process.is_none() => "most likely, other processes held the card",
        Cause::OtherProcesses => "other processes held the card",
        Cause::Limit => "it reached its own limit",
        Cause::RequestTooLarge => "one tensor is larger than the card",
        Cause::Growth => "growth",
        Cause::OutsideAllocator => "memory outside PyTorch's allocator",
        Cause::KvCache => "too little was left for the KV cache",
        Cause::HostMemory => "the host's RAM",
        Cause::SharedMemory => "a kernel's shared memory",
        Cause::Unknown if oom.requested.is_none() => "the message has no figures",
        Cause::Unknown => "the figures do not show why",
    }
}

/// What happened, as a headline.
pub fn in_a_sentence(oom: &Oom) -> String {
    let ran_out = if oom.probable { "It probably ran out" } else { "It ran out" };
    match oom.cause {
        Cause::HostMemory => format!("{ran_out} of the host's RAM, and not of the card's memory."),
        Cause::SharedMemory => {
            "A kernel asked for too much shared memory, which is not the card's memory.".into()
        }
        _ => format!("{ran_out} of memory: {}.", cause_in_words(oom)),
    }
}

/// The change to the allocator's settings that removes most fragmentation; `None` if it has been made.
fn better_settings(settings: Option<&str>) -> Option<String> {
    let settings = settings.unwrap_or_default().replace(' ', "");
    match (settings.contains("expandable_segments:True"), settings.contains("max_split_size_mb")) {
        (true, true) => Some("Drop max_split_size_mb, which keeps large free blocks from being used.".into()),
        (true, false) => None,
        (false, true) => Some(format!("Drop max_split_size_mb, and set {EXPANDABLE}.")),
        (false, false) => Some(format!("Set {EXPANDABLE}.")),
    }
}

fn fragmentation_advice(settings: Option<&str>) -> String {
    let otherwise = "No setting is left to try: pad inputs to fewer sizes, and use fewer streams and pools.";
    better_settings(settings).unwrap_or(otherwise.into())
}

/// What happened, why, and what to do. `settings` are the allocator's.
pub fn failure(oom: &Oom, run: &Run, settings: Option<&str>) -> String {
    let who = oom.rank.map_or("It".into(), |rank| format!("Rank {rank}"));
    let place =
        oom.file.as_ref().zip(oom.line).map(|(file, line)| format!(" at {file}:{line}")).unwrap_or_default();
    let asking = oom.requested.map(|size| format!(", asking for {size}")).unwrap_or_default();
    let holding = oom.allocated.map(|size| format!(" with {size} allocated")).unwrap_or_default();
    let ran_out = if oom.probable { "probably ran out" } else { "ran out" };
    let sentences = [
        // The headline has said as much.
        Some(format!("{who} {ran_out}{place}{asking}{holding}."))
            .filter(|it| *it != format!("It {ran_out}.")),
        for_wording(oom).or_else(|| Some(from_figures(oom, run, settings))),
        oom.allocated.zip(oom.capacity).filter(|(allocated, capacity)| allocated > capacity).map(|(_, capacity)| {
            format!("It held more than the card's {capacity}: the driver had spilled to the host's RAM, as under Windows and WSL.")
        }),
        for_activity(oom).map(Into::into),
        (run.source == Source::Log).then(|| how_to_check(oom)),
    ];
    sentences.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

fn from_figures(oom: &Oom, run: &Run, settings: Option<&str>) -> String {
    let platform = Platform::of(oom);
    let monitor = platform.monitor();
    let is_avoidable =
        run.caveats.iter().any(|caveat| caveat.decisive && caveat.kind == CaveatKind::Avoidable);
    let has_better_advice = is_avoidable || !run.suggestions.is_empty() || oom.during.is_some();
    match oom.cause {
        Cause::Full if has_better_advice => "The card was full.".into(),
        Cause::Full => format!("The card was full. {}", against_a_full_card(run)),
        Cause::Fragmentation => format!(
            "That is fragmentation: {} was reserved and unused, in pieces too small for it. {}",
            size(oom.cached()),
            platform.against_fragmentation().map_or_else(|| fragmentation_advice(settings), Into::into)
        ),
        Cause::Growth => {
            let holder = oom.growth.as_ref().map(|site| format!(" {} holds {} of it.", site.place(), site.bytes));
            format!(
                "That is growth: memory piles up with each turn of a loop.{} {LEAK_ADVICE} If it is meant to \
                 grow, as a KV cache is, use fewer turns or a smaller batch.",
                holder.unwrap_or_default()
            )
        }
        Cause::OtherProcesses if oom.process.is_none() => format!(
            "{} of the card was held outside this allocator. That is most likely other processes, although the \
             message does not rule out this one's own libraries. Find them with {monitor}.",
            size(held_outside(oom))
        ),
        Cause::OtherProcesses if run.source == Source::Virtual => format!(
            "The program's other processes held {} of the same card, with their CUDA contexts.",
            size(oom.held_by_others())
        ),
        Cause::OtherProcesses => format!(
            "Other processes held {} of the card. Find them with {monitor}, or use another card.",
            size(oom.held_by_others())
        ),
        Cause::OutsideAllocator => oom.requested_by.map_or_else(|| crowded_out(oom, run), |by| refused(oom, by)),
        Cause::Limit => format!(
            "The card had room, but the process was limited to {}. Raise its memory fraction.",
            size(oom.limit)
        ),
        Cause::RequestTooLarge if has_better_advice => "That one tensor is larger than the card.".into(),
        Cause::RequestTooLarge => {
            "That one tensor is larger than the card. Check its shape: look for a broadcast, or a very long input.".into()
        }
        Cause::Unknown if oom.requested.zip(oom.free).is_some_and(|(requested, free)| requested <= free) => {
            "The card seemed to have room, so something else refused it: a limit on the process or on one \
             allocation, or another process at that moment."
                .into()
        }
        Cause::Unknown | Cause::KvCache | Cause::HostMemory | Cause::SharedMemory => {
            format!("The message has too few figures to say why. See who holds the card with {monitor}.")
        }
    }
}

/// Only the changes that would shrink what holds the peak, and that are not in use.
fn against_a_full_card(run: &Run) -> String {
    let capacity = run.fullest().and_then(|device| device.capacity);
    let Some((device, split)) = run.boundless.as_ref().and_then(|device| Some((device, device.at_peak?)))
    else {
        return "Use a smaller batch or length, gradient checkpointing, a narrower dtype, or a larger card."
            .into();
    };
    let state = split.gradients + split.optimizer;
    let fixed = split.parameters + state;
    if capacity.is_none_or(|capacity| fixed + device.overhead() < capacity) {
        let has_activations =
            run.could_recompute && split.activations.share_of(device.peak()) > MANY_ACTIVATIONS;
        let checkpointing = if has_activations { ", gradient checkpointing," } else { "," };
        format!("Use a smaller batch or input{checkpointing} or a larger card.")
    } else if state == Bytes::ZERO {
        format!(
            "The weights take {fixed}, so a smaller batch will not help. Make them narrower, or use more cards or a larger one."
        )
    } else {
        format!(
            "The weights, their gradients and the optimizer's state take {fixed}, so a smaller batch will not help. \
             Train fewer weights, or use more cards or a larger one."
        )
    }
}

/// The advice for when memory outside the allocator left no room for its request.
fn crowded_out(oom: &Oom, run: &Run) -> String {
    let held = size(held_outside(oom));
    if oom.process.is_none() {
        return format!(
            "{held} of the card was held outside PyTorch's allocator. The figures do not show whether by other \
             processes, or by this one's NCCL and extensions. {} shows who holds what.",
            Platform::of(oom).monitor()
        );
    }
    let own = run
        .devices
        .iter()
        .find(|device| Some(device.index) == oom.device && device.rank == oom.rank.unwrap_or(0));
    let Some(device) = run.boundless.as_ref().or(own).filter(|_| run.source == Source::Virtual) else {
        return format!(
            "This process itself held {held} outside PyTorch's allocator: its CUDA context, and what NCCL, CUDA \
             graphs or other libraries took. Have those take less, or use a larger card."
        );
    };
    let parts = [
        (device.outside_allocator, "other code takes", "have that code take less"),
        (device.nccl, "NCCL takes an estimated", "use fewer process groups"),
        (device.cuda_graphs, "CUDA graphs take an estimated", "capture fewer graphs"),
    ];
    let (mut takers, mut fixes) = (Vec::new(), vec!["Make the work smaller"]);
    for (bytes, who, fix) in parts {
        if let Some(bytes) = bytes.filter(|bytes| *bytes > Bytes::ZERO) {
            takers.push(format!("{who} {bytes}"));
            fixes.push(fix);
        }
    }
    format!(
        "The program's own memory outside PyTorch's allocator leaves too little room: {}. {}, or use a larger card.",
        takers.join(", and "),
        fixes.join(", ")
    )
}

/// The advice for a failed request that did not go through the allocator.
fn refused(oom: &Oom, by: Requester) -> String {
    let who = match by {
        Requester::Nccl => "That is an estimate of NCCL's buffers, which lie",
        Requester::CudaGraphs => "That is an estimate of the driver's memory for a CUDA graph, which lies",
        Requester::OtherCode => "Other code asked CUDA for that directly,",
    };
    let fix =
        match oom.cached().filter(|cached| Some(*cached + oom.free.unwrap_or_default()) >= oom.requested) {
            Some(cached) => {
                format!("PyTorch kept {cached} in its cache: call torch.cuda.empty_cache() before that line.")
            }
            None => "Make the work smaller, or use a larger card.".into(),
        };
    format!("{who} outside PyTorch's allocator, and {} was free. {fix}", size(oom.free))
}

/// A sentence or two about each of the largest leaks that a snapshot shows on a device.
pub fn leaks(device: &Device) -> Vec<String> {
    let leaks = device.snapshot.iter().flat_map(|found| &found.leaks).take(MAX_LEAKS);
    let describe = |leak: &Site| {
        format!("What {} allocates piles up step after step, to {}. {LEAK_ADVICE}", leak.place(), leak.bytes)
    };
    leaks.map(describe).collect()
}

/// What to do if a snapshot shows serious fragmentation on a device.
pub fn fragmentation(device: &Device, settings: Option<&str>) -> Option<String> {
    if device.statistics.is_some_and(|found| found.is_fragmented) {
        return Some(over_reserved(device.peak_reserved?.saturating_sub(device.peak()), settings));
    }
    let found = &device.snapshot.as_ref()?.fragmentation;
    found.is_serious.then(|| match found.reserved_beyond_peak {
        Some(beyond) => {
            let what_if = better_settings(settings).map(|_| " `--what-if SETTINGS` shows what that changes.");
            over_reserved(beyond, settings) + what_if.unwrap_or_default()
        }
        None => format!(
            "There is fragmentation: {} is free in segments that cannot be given back. {}",
            found.unusable,
            fragmentation_advice(settings)
        ),
    })
}

/// What to do if it is the allocator's waste that makes a run tight.
pub fn waste(run: &Run, settings: Option<&str>) -> Option<String> {
    let device = run.fullest().filter(|_| run.verdict == Verdict::Tight && !run.is_in_doubt())?;
    let reserved = device.peak_reserved?;
    is_serious(device.peak(), reserved)
        .then(|| over_reserved(reserved.saturating_sub(device.peak()), settings))
}

fn over_reserved(beyond: Bytes, settings: Option<&str>) -> String {
    let advice = fragmentation_advice(settings);
    format!("There is fragmentation: the allocator reserved {beyond} more than tensors ever needed. {advice}")
}
