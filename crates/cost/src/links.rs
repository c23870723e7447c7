//! Copies and collectives.

use vramscope_gpus::overheads::CARDS_IN_A_MACHINE;

use crate::{KernelTime, Model, Spread};

/// A copy of pageable memory goes through the driver's own buffer, at about the rate of one core's `memcpy`.
const PAGEABLE_RATE: f64 = 10e9;
const COPY_SPREAD: Spread = Spread { low: 0.8, high: 1.6 };
/// No table has the driver's paging. At best its two directions overlap, and at worst it waits on page tables.
const PAGING_SPREAD: Spread = Spread::both_ways(2.0);
const NVLINK_SPREAD: Spread = Spread::both_ways(1.25);
/// The machine decides these: in the tables, the same cards differ by more than this from one to another.
const UNKNOWN_WIRING: Spread = Spread { low: 0.8, high: 6.0 };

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

impl Collective {
    /// What a rank sends to these peers and receives from them.
    pub fn between(rank: usize, peers: &[usize]) -> Self {
        let machine = |rank: usize| rank / CARDS_IN_A_MACHINE as usize;
        Self::Pair { is_local: peers.iter().all(|peer| machine(*peer) == machine(rank)) }
    }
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

    /// `bytes` is the size of the whole buffer, as nccl-tests gives it.
    pub fn collective(&self, collective: Collective, ranks: u64, bytes: u64) -> KernelTime {
        let (links, ranks, bytes) = (&self.constants.links, ranks.max(1) as f64, bytes as f64);
        let neighbours = ranks.min(CARDS_IN_A_MACHINE.into());
        let others = (ranks - 1.0) / ranks;
        let (laps, sent) = match collective {
            _ if ranks == 1.0 => (0.0, 0.0),
            Collective::AllReduce => (2.0, 2.0 * others * bytes),
            Collective::Ring | Collective::AllToAll => (1.0, others * bytes),
            Collective::Chain => (1.0, bytes),
            Collective::Pair { .. } => (0.0, bytes),
        };
        let (peak, share, spread) = self.local_link();
        let within = links.latency + laps * (neighbours - 1.0) * links.hop + sent / (peak * share);
        // A ring leaves a machine through all of its cards' ports at once.
        let sent_away = match collective {
            Collective::Pair { is_local } => (!is_local).then_some(sent),
            _ if ranks == neighbours => None,
            Collective::AllToAll => Some(bytes * (ranks - neighbours) / ranks),
            _ => Some(sent / neighbours),
        };
        let Some(sent_away) = sent_away else { return transfer(within, spread, sent / peak) };
        // Between machines NCCL uses trees, so the steps grow only with the logarithm.
        let latency = links.network_latency * (laps * (ranks / neighbours).log2()).max(1.0);
        let seconds = latency + within.max(sent_away / (self.rates.network * links.network));
        transfer(seconds, UNKNOWN_WIRING, (sent / peak).max(sent_away / self.rates.network))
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
