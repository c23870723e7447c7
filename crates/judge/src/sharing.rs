//! What the processes of a run take from each other, where they use one card.

use std::{cmp::Reverse, ops::Range};

use vramscope_report::{Bytes, Caveat, CaveatKind, Device, Neighbours};

/// One process on one card. If it has only a context there, the device has no peaks.
pub struct CardUser {
    pub device: Device,
    pub machine: u32,
    pub local_rank: Option<u32>,
    pub life: Range<u64>,
}

impl CardUser {
    fn shares_card_with(&self, other: &Self) -> bool {
        (self.machine, self.device.card()) == (other.machine, other.device.card())
    }
}

/// Gives each device the most that others held beside it.
///
/// A dry run's clock says nothing about whose peak comes when, and an allocator keeps what it has reserved.
/// So processes that were alive together are taken to have had their peaks together.
pub fn add_neighbours(users: &mut [CardUser]) {
    for index in 0..users.len() {
        let own = &users[index];
        let others = || {
            let all = users.iter().enumerate().filter(|(other, _)| *other != index).map(|(_, other)| other);
            all.filter(|other| other.shares_card_with(own))
        };
        let at = |moment: u64| {
            let alive = others().filter(|other| other.life.contains(&moment));
            alive.fold(Neighbours::default(), |sum, other| sum.including(&other.device))
        };
        let moments = others().map(|other| other.life.start).chain([own.life.start]);
        let most = moments.filter(|moment| own.life.contains(moment)).map(at).max_by_key(Neighbours::taken);
        users[index].device.neighbours = most.filter(|most| most.processes > 0);
    }
}

/// Names each rank that uses a card which is another's. `count` is the number of cards.
pub fn misplaced(users: &[CardUser], count: u32) -> Vec<Caveat> {
    let caveat = |user: &CardUser| {
        let (Device { rank, .. }, card, local) = (&user.device, user.device.card(), user.local_rank?);
        let is_beside = |other: &&CardUser| {
            other.shares_card_with(user)
                && other.life.start < user.life.end
                && user.life.start < other.life.end
        };
        let ranks = users.iter().filter(is_beside).filter_map(|other| Some((other.local_rank?, other)));
        let (_, owner) =
            ranks.min_by_key(|(local, _)| (*local != card, *local)).filter(|it| it.0 != local)?;
        // A barrier puts a few bytes on a rank's own card, although all its work may be on another.
        let works_there = |other: &CardUser| other.device.peak() >= user.device.peak().min(Bytes::mib(1));
        let has_its_own = users.iter().any(|other| {
            other.local_rank == Some(local) && other.device.card() != card && works_there(other)
        });
        let what = match user.device.peak() {
            Bytes::ZERO => "has a CUDA context".into(),
            peak => format!("holds {peak}"),
        };
        let fix = match (has_its_own, local < count) {
            (true, _) => "Call torch.cuda.set_device first, and give torch.load a map_location.",
            (false, true) => "Call torch.cuda.set_device with its local rank.",
            (false, false) => "To give each rank a card of its own, raise --count.",
        };
        let message =
            format!("Rank {rank} {what} on card {card}, which rank {} uses. {fix}", owner.device.rank);
        let (file, line) = user.device.top_sites.first().map(|site| (site.file.clone(), site.line)).unzip();
        Some(Caveat {
            file,
            line,
            decisive: !has_its_own,
            ..Caveat::new(CaveatKind::OtherProcesses, message)
        })
    };
    users.iter().filter_map(caveat).collect()
}

/// Keeps the fullest of the processes that had the same rank and card.
pub fn fullest_of_each(users: Vec<CardUser>) -> Vec<Device> {
    let mut devices: Vec<_> = users.into_iter().map(|user| user.device).collect();
    devices.retain(|device| device.peak_allocated.is_some());
    let fullness = |it: &Device| (it.managed_on_host(), it.least_needed() + it.managed_on_card(), it.peak());
    devices.sort_by_key(|device| (device.rank, device.card(), Reverse(fullness(device))));
    devices.dedup_by(|lesser, kept| {
        let same = (lesser.rank, lesser.card()) == (kept.rank, kept.card());
        if same && let (Some(more), Some(taken)) = (lesser.taken(), kept.taken()) {
            kept.peak_reserved = kept.peak_reserved.map(|own| own + more.saturating_sub(taken));
        }
        same
    });
    devices
}

#[cfg(test)]
mod tests {
    use super::*;

    fn user(rank: u32, card: u32, gib: u64, life: Range<u64>) -> CardUser {
        let (peak, context) = (Some(Bytes::gib(gib)), Some(Bytes::gib(1)));
        let device = Device {
            rank,
            index: card,
            peak_allocated: peak,
            peak_reserved: peak,
            context,
            ..Device::default()
        };
        CardUser { device, machine: 0, local_rank: Some(rank), life }
    }

    #[test]
    fn only_processes_that_are_alive_together_on_one_card_add_up() {
        let mut users = [user(0, 0, 1, 0..9), user(0, 0, 4, 1..3), user(0, 0, 6, 4..6), user(0, 1, 9, 0..9)];
        add_neighbours(&mut users);
        assert_eq!(users.map(|user| user.device.least_needed()), [9, 7, 9, 10].map(Bytes::gib));
    }

    #[test]
    fn a_rank_on_the_wrong_card_is_named() {
        let said = |users: &[CardUser]| -> Vec<_> {
            misplaced(users, 2).into_iter().map(|it| (it.message[..30].to_owned(), it.decisive)).collect()
        };
        let named = |decisive| [("Rank 1 holds 2.00 GiB on card ".to_owned(), decisive)];
        let (first, second) = (|| user(0, 0, 5, 0..9), || user(1, 0, 2, 0..9));
        assert_eq!(said(&[first(), second()]), named(true));
        assert_eq!(said(&[first(), second(), user(1, 1, 5, 0..9)]), named(false));
        assert_eq!(said(&[first(), second(), user(1, 1, 0, 0..9)]), named(true));
        assert_eq!(said(&[user(0, 1, 5, 0..9), user(1, 0, 5, 0..9)]), []);
    }
}
