//! Why an allocation failed.

use vramscope_report::{Bytes, Cause, Device, Oom, Site};

/// No CUDA context is this large. Less than this outside the allocator is what any program has.
pub(crate) const LARGEST_CONTEXT: Bytes = Bytes::gib(2);
/// A large card loses some GiB to NCCL in every job. Up to this share, that is not what filled it.
const NORMAL_OVERHEAD: f64 = 0.05;
/// In a log, this many times the allocator's memory is too much to be the program's own libraries.
const DWARFS: f64 = 4.0;
/// The allocator serves a small request from a new segment of up to this size.
const SEGMENT: Bytes = Bytes::mib(20);
/// Every allocator wastes a few percent of the card. Removing that would only put off the failure.
const NORMAL_WASTE: f64 = 0.05;
/// Growth that is a smaller share of what is allocated is not the cause.
const LEAST_GROWTH: f64 = 0.02;

/// The cause that the figures of a failed allocation support by themselves.
pub fn cause(oom: &Oom) -> Cause {
    let Some(requested) = oom.requested else { return Cause::Unknown };
    if oom.capacity.is_some_and(|capacity| requested > capacity) {
        return Cause::RequestTooLarge;
    }
    let (Some(cached), Some(reserved), Some(free)) = (oom.cached(), oom.reserved, oom.free) else {
        return Cause::Unknown;
    };
    let capacity = oom.capacity.unwrap_or(reserved + free);
    let others = oom.held_by_others().unwrap_or_default();
    let is_in_the_way = |held: Bytes| held > LARGEST_CONTEXT && held + free > requested;
    if oom.requested_by.is_some() {
        return if is_in_the_way(others) { Cause::OtherProcesses } else { Cause::OutsideAllocator };
    }
    let outside =
        held_outside(oom).filter(|held| held.share_of(capacity) > NORMAL_OVERHEAD).unwrap_or_default();
    let (held, holder) =
        if others > outside { (others, Cause::OtherProcesses) } else { (outside, Cause::OutsideAllocator) };
    if requested <= free {
        // The card had room for the tensor, but perhaps not for its segment.
        match oom.limit {
            Some(limit) if reserved + requested.max(SEGMENT) > limit => Cause::Limit,
            _ if free > requested + SEGMENT => Cause::Unknown,
            _ if is_in_the_way(held) => holder,
            _ => Cause::Full,
        }
    } else if is_in_the_way(held) && held > cached {
        holder
    } else if cached + free >= requested && cached.share_of(capacity) > NORMAL_WASTE {
        Cause::Fragmentation
    } else {
        Cause::Full
    }
}

/// The cause of an error in a log. Older versions of PyTorch never say what the process held, so the sizes
/// have to suggest it.
pub(crate) fn cause_in_log(oom: &Oom) -> Cause {
    let is_dwarfed = |(outside, reserved): (Bytes, Bytes)| outside.0 as f64 > DWARFS * reserved.0 as f64;
    if let (Some(held), Some(requested), Some(limit), None) =
        (oom.process, oom.requested, oom.limit, oom.capacity)
    {
        // A Mac has no card, and only this limit.
        return if requested > limit {
            Cause::RequestTooLarge
        } else if held + requested > limit.saturating_sub(SEGMENT) {
            Cause::Limit
        } else {
            Cause::Unknown
        };
    }
    // cudaMallocAsync keeps no segments of its own. Some versions of XPU do not say what was free.
    let reserved = oom.reserved.or(oom.allocated);
    let at_most_free =
        oom.capacity.zip(reserved).map(|(capacity, reserved)| capacity.saturating_sub(reserved));
    let oom = &Oom { reserved, free: oom.free.or(at_most_free), ..oom.clone() };
    match cause(oom) {
        Cause::OutsideAllocator
            if oom.process.is_none() && held_outside(oom).zip(oom.reserved).is_some_and(is_dwarfed) =>
        {
            Cause::OtherProcesses
        }
        cause => cause,
    }
}

/// Corrects a cause from the whole work, which ran on a card with no limit. NCCL, graphs and other code are the
/// cause if it would fit without them, and not otherwise.
pub fn weigh_outside(oom: &Oom, whole: &Device) -> Cause {
    let Some(capacity) = oom.capacity.filter(|_| oom.requested_by.is_none()) else { return oom.cause };
    let fits_without = whole.peak() + whole.context.unwrap_or_default() <= capacity;
    let fits_with = whole.peak() + whole.overhead() <= capacity;
    match oom.cause {
        Cause::Full | Cause::Fragmentation if fits_without && !fits_with => Cause::OutsideAllocator,
        Cause::OutsideAllocator if !fits_without => Cause::Full,
        cause => cause,
    }
}

/// Fills in the cause of a failed allocation. `growing` has the lines whose memory was accumulating at that
/// moment, largest first.
pub fn explain(oom: Oom, growing: &[Site]) -> Oom {
    let cause = cause(&oom);
    let grown: Bytes = growing.iter().map(|site| site.bytes).sum();
    // The growth counts twice, because the request may itself be for a larger copy of what has grown.
    let room_without_growth = grown + grown + oom.free.unwrap_or_default();
    let is_growth = oom.requested.is_some_and(|requested| requested <= room_without_growth)
        && oom.allocated.is_some_and(|allocated| grown.share_of(allocated) >= LEAST_GROWTH)
        && !matches!(cause, Cause::OtherProcesses | Cause::RequestTooLarge);
    match growing.first() {
        Some(site) if is_growth => Oom { cause: Cause::Growth, growth: Some(site.clone()), ..oom },
        _ => Oom { cause, ..oom },
    }
}

/// What this process held outside the allocator. If its total is not known, other processes are in this too.
pub(crate) fn held_outside(oom: &Oom) -> Option<Bytes> {
    let total = oom.process.or_else(|| Some(oom.capacity?.saturating_sub(oom.free?)))?;
    Some(total.saturating_sub(oom.reserved.or(oom.allocated)?))
}

#[cfg(test)]
mod tests {
    use vramscope_report::Line;

    use super::*;

    fn on_24_gib(requested: u64, allocated: u64, reserved: u64, free: u64) -> Oom {
        let [requested, allocated, reserved, free] =
            [requested, allocated, reserved, free].map(|size| Some(Bytes::mib(size)));
        Oom { requested, allocated, reserved, free, capacity: Some(Bytes::gib(24)), ..Oom::default() }
    }

    #[test]
    fn the_figures_decide_the_cause() {
        assert_eq!(cause(&on_24_gib(500, 23_800, 23_900, 100)), Cause::Full);
        assert_eq!(cause(&on_24_gib(2000, 15_000, 23_900, 100)), Cause::Fragmentation);
        assert_eq!(cause(&on_24_gib(30_000, 0, 0, 24_000)), Cause::RequestTooLarge);
        let capped = Oom { limit: Some(Bytes::gib(12)), ..on_24_gib(500, 12_000, 12_100, 12_000) };
        assert_eq!(cause(&capped), Cause::Limit);
    }

    #[test]
    fn other_processes_are_blamed_only_for_what_is_known_to_be_theirs() {
        let holding =
            |mib: Option<u64>| Oom { process: mib.map(Bytes::mib), ..on_24_gib(500, 2000, 2100, 100) };
        assert_eq!(cause(&holding(Some(2600))), Cause::OtherProcesses);
        assert_eq!(cause(&holding(Some(24_400))), Cause::OutsideAllocator);
        assert_eq!(cause(&holding(None)), Cause::OutsideAllocator);
    }

    #[test]
    fn nccl_is_the_cause_only_if_the_whole_work_would_fit_without_it() {
        let weigh = |cause, peak| {
            let [peak_allocated, context, nccl] = [peak, 500, 900].map(Bytes::mib).map(Some);
            let whole = Device { peak_allocated, context, nccl, ..Device::default() };
            weigh_outside(&Oom { cause, ..on_24_gib(500, 23_000, 23_100, 70) }, &whole)
        };
        assert_eq!(weigh(Cause::Full, 23_500), Cause::OutsideAllocator);
        assert_eq!(weigh(Cause::OutsideAllocator, 30_000), Cause::Full);
        assert_eq!(weigh(Cause::Fragmentation, 20_000), Cause::Fragmentation);
    }

    #[test]
    fn a_little_cache_on_a_full_card_is_not_fragmentation() {
        assert_eq!(cause(&on_24_gib(90, 23_800, 23_990, 10)), Cause::Full);
    }

    #[test]
    fn an_accumulation_is_the_cause_only_if_the_request_would_have_fitted_without_it() {
        let cause_with = |requested, accumulated| {
            let [requested, allocated, reserved, free] =
                [requested, 10_000, 11_500, 50].map(Bytes::mib).map(Some);
            let oom = Oom { requested, allocated, reserved, free, ..Oom::default() };
            explain(oom, &[Site::new(&Line { file: "a.py".into(), line: 1 }, Bytes::mib(accumulated))]).cause
        };
        assert_eq!(cause_with(100, 9000), Cause::Growth);
        assert_eq!(cause_with(100, 60), Cause::Fragmentation);
        assert_eq!(cause_with(8000, 500), Cause::Full);
    }
}
