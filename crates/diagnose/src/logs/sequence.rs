//! One failure leaves several messages: libraries repeat it, and a launcher then kills the other ranks.

use vramscope_report::{Cause, Oom};

/// Keeps the messages that add something, in the order that they were given in.
pub fn without_repeats(mut ooms: Vec<Oom>) -> Vec<Oom> {
    let mut index = ooms.len();
    while index > 0 {
        index -= 1;
        let repeats =
            |other: &usize| *other != index && is_repeat(&ooms[index], &ooms[*other], *other < index);
        if let Some(original) = (0..ooms.len()).find(repeats) {
            let repeat = ooms[index].clone();
            if repeat.cause == ooms[original].cause || index < original {
                complete(&mut ooms[original], repeat);
            }
            ooms.remove(index);
        }
    }
    ooms
}

/// A message with figures of its own is never a repeat.
fn is_repeat(oom: &Oom, of: &Oom, comes_later: bool) -> bool {
    let is_on_host = |oom: &Oom| oom.cause == Cause::HostMemory;
    let is_killed_afterwards = is_on_host(oom) && oom.probable && comes_later;
    let is_same_failure =
        is_on_host(oom) == is_on_host(of) && oom.rank.zip(of.rank).is_none_or(|(one, other)| one == other);
    let says_less = match (oom.probable, of.probable) {
        _ if of.requested.is_some() => true,
        (true, false) => true,
        (false, true) => false,
        _ => comes_later,
    };
    oom.requested.is_none() && (is_killed_afterwards || (is_same_failure && says_less))
}

/// The repeat may be the one that names the rank, or has the traceback.
fn complete(oom: &mut Oom, repeat: Oom) {
    oom.rank = oom.rank.or(repeat.rank);
    oom.during = oom.during.or(repeat.during);
    if oom.file.is_none() {
        (oom.file, oom.line) = (repeat.file, repeat.line);
    }
}
