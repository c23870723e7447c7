//! Copies and collectives.

use vramscope_report::Wiring;

use crate::{KernelTime, Model, Spread};

/// A copy of pageable memory goes through the driver's own buffer, at about the rate of one core's `memcpy`.
const PAGEABLE_RATE: f64 = 10e9;
const COPY_SPREAD: Spread = Spread { low: 0.8, high: 1.6 };
/// No table has the driver's paging. At best its two directions overlap, and at worst it waits on page tables.
const PAGING_SPREAD: Spread = Spread::both_ways(2.0);
const NVLINK_SPREAD: Spread = Spread::both_ways(1.25);
/// The machine decides these: in the tables, the same cards differ by more than this from one to another.
const UNKNOWN_WIRING: Spread = Spread { low: 0.8, high: 6.0 };
/// A network of known rate still has its switches, and its other users.
const NETWORK_SPREAD: Spread = Spread { low: 0.75, high: 2.0 };

/// Where a copy goes, other than within one card.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    Pinned,
    Pageable,
    /// The driver moves managed memory.
    Managed,
    BetweenCards,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Collective {
    AllReduce,
    /// All-gather and reduce-scatter, in which each rank has one part of the bytes.
    Ring,
    AllToAll,
    /// Broadcast and reduce, in which all the bytes pass each rank.
    Chain,
    /// Between two ranks, which may be on one machine even if the others are not.
    Pair {
        is_local: bool,
    },
}

/// The ranks of a communicator, and the machines that they are on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Group {
    pub ranks: u64,
    pub machines: u64,
}

impl Model<'_> {
    pub(crate) fn copy(&self, route: Route, bytes: u64) -> KernelTime {
        let (rate, peak) = match route {
            Route::Pinned | Route::Managed => (self.rates.host_copy, self.rates.pcie),
            Route::Pageable => (self.rates.host_copy.min(PAGEABLE_RATE), self.rates.pcie),
            Route::BetweenCards => {
                let (peak, share, _) = self.local_link();
                (peak * share, peak)
            }
        };
        let (bytes, latency) = (bytes as f64, self.constants.traffic.latency);
        let spread = if route == Route::Managed { PAGING_SPREAD } else { COPY_SPREAD };
        transfer(latency + bytes / rate, spread, bytes / peak)
    }

    /// The group of the job's first so many ranks.
    pub fn consecutive(&self, ranks: u64) -> Group {
        Group { ranks, machines: ranks.div_ceil(self.rates.cards_per_machine.into()) }
    }

    pub fn machine_of(&self, rank: u32) -> u32 {
        rank / self.rates.cards_per_machine
    }

    pub fn wiring(&self, ranks: u32) -> Wiring {
        Wiring {
            machines: ranks.div_ceil(self.rates.cards_per_machine),
            cards_per_machine: ranks.min(self.rates.cards_per_machine),
            nvlink: self.rates.nvlink.is_some(),
            network_gbits: self.rates.network * 8.0 / 1e9,
            network_is_assumed: !self.has_network,
        }
    }

    /// `bytes` is the size of the whole buffer, as nccl-tests gives it. The algorithms are those of NCCL's
    /// `tuning.cc`.
    pub fn collective(&self, collective: Collective, group: Group, bytes: u64) -> KernelTime {
        let (links, bytes) = (&self.constants.links, bytes as f64);
        let [ranks, machines] = [group.ranks, group.machines].map(|count| count.max(1) as f64);
        let (neighbours, others) = (ranks / machines, (ranks - 1.0) / ranks);
        let (laps, sent) = match collective {
            _ if ranks == 1.0 => (0.0, 0.0),
            Collective::AllReduce => (2.0, 2.0 * others * bytes),
            Collective::Ring | Collective::AllToAll => (1.0, others * bytes),
            Collective::Chain => (1.0, bytes),
            Collective::Pair { .. } => (0.0, bytes),
        };
        // From Hopper on, the NVLink switch adds the ranks' parts up itself.
        let has_sums_in_switch =
            self.rates.capability.0 >= 9 && self.rates.nvlink.is_some() && neighbours > 4.0;
        let sent_here = match collective {
            Collective::Pair { is_local } => f64::from(u8::from(is_local)) * sent,
            _ if neighbours == 1.0 => 0.0,
            Collective::AllReduce if has_sums_in_switch => bytes * (1.0 + 1.0 / neighbours),
            _ => sent,
        };
        let (peak, share, spread) = self.local_link();
        let hops = laps * (neighbours - 1.0) * links.hop;
        let within = sent_here / (peak * share);
        // A ring leaves a machine through the ports of all its ranks there at once.
        let sent_away = match collective {
            Collective::Pair { is_local } => (!is_local).then_some(sent),
            _ if machines == 1.0 => None,
            Collective::AllToAll => Some(bytes * (ranks - neighbours) / ranks),
            _ => Some(sent / neighbours),
        };
        let Some(sent_away) = sent_away else {
            return transfer(links.latency + hops + within, spread, sent_here / peak);
        };
        let tree = hops + links.network_latency * (laps * machines.log2()).max(1.0);
        let ring = machines * hops + laps * (machines - 1.0) * links.network_hop + links.network_latency;
        let latency = match collective {
            Collective::Ring if neighbours > 1.0 => ring,
            _ => tree,
        };
        let seconds = links.latency + latency + within.max(sent_away / (self.rates.network * links.network));
        let spread = if self.has_network { NETWORK_SPREAD } else { UNKNOWN_WIRING };
        transfer(seconds, spread, (sent_here / peak).max(sent_away / self.rates.network))
    }

    /// Between two cards of one machine: the peak rate, the share of it that is reached, and how sure that is.
    fn local_link(&self) -> (f64, f64, Spread) {
        match self.rates.nvlink {
            Some(rate) => (rate, self.constants.links.nvlink, NVLINK_SPREAD),
            None => (self.rates.pcie, self.constants.links.pcie, UNKNOWN_WIRING),
        }
    }
}

fn transfer(seconds: f64, spread: Spread, at_peak: f64) -> KernelTime {
    KernelTime { seconds, spread, peak_compute: 0.0, peak_memory: at_peak }
}
