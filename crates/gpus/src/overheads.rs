//! Estimates of what NCCL, CUDA graphs and a server's context take from a card. `docs/accuracy.md`
//! has the readings behind them.

use vramscope_report::Bytes;

use crate::Card;

/// A larger job is taken to run on machines of this many cards.
pub const CARDS_IN_A_MACHINE: u32 = 8;

/// The driver's recommended size for memory that is multicast. FlashInfer rounds each of its buffers up to it.
pub const MULTICAST_GRANULARITY: Bytes = Bytes::mib(512);

/// The context of an inference server's rank. It grows as kernels are loaded, and the server takes that growth
/// from its cache.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ServerContext {
    pub bare: Bytes,
    pub grown: Bytes,
}

/// NCCL's version, as `ncclGetVersion` gives it.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct NcclVersion(pub i32);

impl NcclVersion {
    /// Since 2.22, a communicator gets its buffers when they are first used, and only for that algorithm.
    pub fn connects_lazily(self) -> bool {
        self >= Self(22_200)
    }
}

/// One direction of a connection between two ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Direction {
    Send,
    Receive,
}

/// What decides how many channels NCCL opens. A lone rank has them all, on any card.
enum Peers {
    None,
    OverPcie,
    OneOverNvlink,
    MoreOverNvlink,
}

impl Card {
    /// Whether the NVLink switch between such cards can copy and reduce, as it can from Hopper on.
    pub fn has_multicast(&self) -> bool {
        self.nvlink && self.capability.0 >= 9
    }

    /// Fitted to what vLLM logs on Ampere and Hopper.
    pub fn server_context(&self, ranks: u32) -> ServerContext {
        let (context, growth) = (self.context(), Bytes(self.context().0 * 22 / 100));
        if ranks > 1 {
            // NCCL has set aside the threads' stacks already, which are most of a large card's growth.
            return ServerContext {
                bare: context.saturating_sub(growth.min(Bytes::mib(72))),
                grown: context,
            };
        }
        let for_hopper = Bytes::mib(if self.capability.0 >= 9 { 100 } else { 0 });
        ServerContext { bare: context.saturating_sub(growth), grown: context + for_hopper }
    }

    /// What NCCL takes once in each process, beyond its communicators.
    pub fn nccl_library(&self, ranks: usize) -> Bytes {
        // The total with one communicator hardly depends on the number of ranks.
        let with_one = match self.peers(ranks) {
            Peers::None => 556,
            Peers::OverPcie => 128,
            Peers::OneOverNvlink | Peers::MoreOverNvlink => 920,
        };
        Bytes::mib(with_one).saturating_sub(self.rings(ranks))
    }

    /// The buffers for the collectives of one communicator.
    pub fn nccl_communicator(&self, ranks: usize, version: NcclVersion) -> Bytes {
        // NCCL reduces inside the switch for three ranks or more.
        let has_switch = self.has_multicast() && ranks > 2;
        let unused_algorithms = if has_switch && !version.connects_lazily() { 1860 } else { 0 };
        self.rings(ranks) + Bytes::mib(unused_algorithms)
    }

    /// The buffers for sending to one peer or receiving from it, of which each channel has its own.
    pub fn nccl_connection(&self, direction: Direction) -> Bytes {
        let channels = if self.nvlink { 32 } else { 2 };
        Bytes::mib(channels * if direction == Direction::Send { 2 } else { 10 })
    }

    fn peers(&self, ranks: usize) -> Peers {
        match (ranks, self.nvlink) {
            (..=1, _) => Peers::None,
            (_, false) => Peers::OverPcie,
            (2, true) => Peers::OneOverNvlink,
            (_, true) => Peers::MoreOverNvlink,
        }
    }

    fn rings(&self, ranks: usize) -> Bytes {
        Bytes::mib(match self.peers(ranks) {
            Peers::None => 388,
            Peers::OverPcie => 64,
            Peers::OneOverNvlink => 544,
            Peers::MoreOverNvlink => 688,
        })
    }
}

/// What the driver takes for one executable graph.
pub fn cuda_graph(kernels: u64) -> Bytes {
    Bytes((96 + 10 * kernels) << 10)
}

/// The room to leave for the error in these estimates, on top of [`Card::margin`].
pub fn margin(nccl: Bytes, cuda_graphs: Bytes) -> Bytes {
    // NCCL's buffers also depend on the machine's wiring and on its network, which no reading covers.
    let for_nccl = if nccl == Bytes::ZERO { nccl } else { Bytes(nccl.0 / 2).max(Bytes::mib(256)) };
    for_nccl + cuda_graphs
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_one_communicator(card: &str, ranks: usize, version: i32) -> Bytes {
        let card = crate::find(card).unwrap();
        card.nccl_library(ranks) + card.nccl_communicator(ranks, NcclVersion(version))
    }

    #[test]
    fn a_servers_context_grows_by_what_vllm_logs() {
        for (card, ranks, logged_gib) in [("h100", 1, 0.25), ("h100", 2, 0.07), ("rtx-3090", 1, 0.07)] {
            let ServerContext { bare, grown } = crate::find(card).unwrap().server_context(ranks);
            let growth = grown.saturating_sub(bare).share_of(Bytes::gib(1));
            assert!((growth - logged_gib).abs() < 0.01, "{ranks} x {card}: {growth}");
        }
    }

    #[test]
    fn nvlink_and_the_version_decide_what_nccl_takes_and_the_ranks_hardly_do() {
        for (card, ranks, version, mib) in [
            ("h100", 2, 22_705, 920),
            ("h100", 64, 22_705, 920),
            ("h100", 8, 22_105, 2780),
            ("h100", 2, 22_105, 920),
            ("a100-80gb", 8, 22_105, 920),
            ("h100", 1, 22_809, 556),
            ("l4", 4, 22_705, 128),
        ] {
            assert_eq!(with_one_communicator(card, ranks, version), Bytes::mib(mib), "{ranks} x {card}");
        }
    }
}
