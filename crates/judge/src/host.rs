//! What the processes of a dry run held in the host's RAM.

use std::{collections::BTreeMap, ops::Range};

use vramscope_record::HostUsage;
use vramscope_report::{Bytes, Host, HostPeaks, RankOnHost};

pub struct HostUser {
    pub rank: Option<u32>,
    pub peaks: HostPeaks,
    pub life: Range<u64>,
}

pub fn sum_up(users: &[HostUser]) -> Option<Host> {
    let mut by_rank = BTreeMap::<u32, Vec<&HostUser>>::new();
    for user in users {
        by_rank.entry(user.rank.unwrap_or(0)).or_default().push(user);
    }
    let of_rank = |(rank, users): (u32, Vec<_>)| Some(RankOnHost { rank, peaks: most_together(&users)? });
    let ranks = by_rank.into_iter().filter_map(of_rank).collect();
    let counted = most_together(&Vec::from_iter(users))?;
    Some(Host { counted: Some(counted), ranks, ..Host::default() })
}

/// As on a card, processes that were alive together are taken to have had their peaks together.
fn most_together(users: &[&HostUser]) -> Option<HostPeaks> {
    let at = |moment: u64| -> HostPeaks {
        let alive = users.iter().filter(|user| user.life.start == moment || user.life.contains(&moment));
        alive.map(|user| user.peaks).sum()
    };
    users.iter().map(|user| at(user.life.start)).reduce(|most, then| HostPeaks {
        peak_tensors: most.peak_tensors.max(then.peak_tensors),
        peak_pinned: most.peak_pinned.max(then.peak_pinned),
        peak_managed: most.peak_managed.max(then.peak_managed),
        peak_total: most.peak_total.max(then.peak_total),
    })
}

pub fn counted(HostUsage { tensors, pinned, total }: HostUsage) -> HostPeaks {
    let [peak_tensors, peak_pinned, peak_total] = [tensors, pinned, total].map(Bytes);
    HostPeaks { peak_tensors, peak_pinned, peak_total, ..HostPeaks::default() }
}

pub fn spilled(managed: Bytes) -> HostPeaks {
    HostPeaks { peak_managed: managed, peak_total: managed, ..HostPeaks::default() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_add_up_and_stages_that_follow_each_other_do_not() {
        let user = |rank, tensors, life| HostUser {
            rank: Some(rank),
            peaks: counted(HostUsage { tensors, pinned: 0, total: tensors }),
            life,
        };
        let host = sum_up(&[user(0, 5, 0..3), user(1, 2, 1..3), user(0, 6, 4..9)]).unwrap();
        assert_eq!(host.counted.unwrap().peak_tensors, Bytes(7));
        let ranks: Vec<_> = host.ranks.iter().map(|it| (it.rank, it.peaks.peak_total.0)).collect();
        assert_eq!(ranks, [(0, 6), (1, 2)]);
    }
}
