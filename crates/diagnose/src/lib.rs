//! Why memory ran out: one set of rules for runs and snapshots.

mod growth;

pub use growth::{Allocation, Climb, Growth, Pile, Ticket};
use vramscope_report::{Bytes, Cause, Oom, Site};

/// Gives a failed allocation its cause. `piling` has the lines whose memory was piling up at that moment,
/// largest first.
pub fn explain(oom: Oom, piling: &[Site]) -> Oom {
    let (cause, piled) = (oom.diagnose(), piling.iter().map(|site| site.bytes).sum::<Bytes>());
    // The request may itself be for a larger copy of the pile.
    let room_without = piled + piled + oom.free.unwrap_or_default();
    let is_the_reason = oom.requested.is_some_and(|requested| requested <= room_without)
        && oom.allocated.is_some_and(|allocated| piled.share_of(allocated) >= Pile::LEAST_SHARE);
    match piling.first() {
        Some(site) if is_the_reason && !matches!(cause, Cause::OtherProcesses | Cause::RequestTooLarge) => {
            Oom { cause: Cause::Growth, growth: Some(site.clone()), ..oom }
        }
        _ => Oom { cause, ..oom },
    }
}

#[cfg(test)]
mod tests {
    use vramscope_report::Line;

    use super::*;

    #[test]
    fn a_pile_is_the_cause_only_if_the_request_would_have_fitted_without_it() {
        let cause = |requested, piled| {
            let [requested, allocated, reserved, free] =
                [requested, 10_000, 11_500, 50].map(Bytes::mib).map(Some);
            let oom = Oom { requested, allocated, reserved, free, ..Oom::default() };
            explain(oom, &[Site::new(&Line { file: "a.py".into(), line: 1 }, Bytes::mib(piled))]).cause
        };
        assert_eq!(cause(100, 9000), Cause::Growth);
        assert_eq!(cause(100, 60), Cause::Fragmentation);
        assert_eq!(cause(8000, 500), Cause::Full);
    }
}
