//! Books an estimate of NCCL's own buffers in the ledger, at the moments when NCCL would allocate them.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::{c_int, c_void},
    mem,
    sync::LazyLock,
};

use vramscope_gpus::overheads::{CARDS_IN_A_MACHINE, Direction, NcclVersion};
use vramscope_report::{Bytes, Requester};

use crate::{
    abi::{Handle, new_handle},
    collectives::Kind,
    config,
    error::Result,
    global::Global,
    machine,
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Buffer {
    Collectives,
    Peer(usize, Direction),
}

/// Those of one rank of a communicator.
pub struct Buffers {
    card: u32,
    ranks: usize,
    rank: usize,
    /// Each has a handle in the ledger.
    booked: BTreeMap<Buffer, Handle>,
}

/// The version of the real library, which torch links to. With none, it is taken to be new.
static VERSION: LazyLock<NcclVersion> = LazyLock::new(|| {
    let mut version = c_int::MAX;
    // SAFETY: both names are C strings, NCCL defines the function with this signature, and null is `None`.
    let get_version = unsafe {
        let library = libc::dlopen(c"libnccl.so.2".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let function = libc::dlsym(library, c"ncclGetVersion".as_ptr());
        mem::transmute::<*mut c_void, Option<extern "C" fn(&mut c_int) -> c_int>>(function)
    };
    get_version.map(|get_version| get_version(&mut version));
    NcclVersion(version)
});

impl Buffers {
    /// PyTorch makes many communicators that it never uses, but the first on a card is always used.
    pub fn new(card: u32, ranks: usize, rank: usize) -> Result<Self> {
        /// The cards that have the library's own part, which is never given back.
        static STARTED: Global<BTreeSet<u32>> = Global::new();
        let (mut started, mut buffers) =
            (STARTED.lock()?, Self { card, ranks, rank, booked: BTreeMap::new() });
        let is_first = !started.contains(&card);
        if is_first {
            buffers.book(config::gpu()?.card.nccl_library(ranks))?;
            started.insert(card);
        }
        if is_first || !VERSION.connects_lazily() {
            buffers.connect(Buffer::Collectives)?;
        }
        Ok(buffers)
    }

    /// Books what a call of this kind needs, unless an earlier one has.
    pub fn connect_for(&mut self, kind: Kind) -> Result {
        let Self { ranks, rank, .. } = *self;
        // Peers on other machines share the buffers of the network.
        let first_neighbour = rank - rank % CARDS_IN_A_MACHINE as usize;
        // The reading for a communicator of two ranks has their buffers for each other in it.
        let is_own_connection = |peer: &usize| ranks > 2 && *peer != rank && *peer < ranks;
        let peers = (first_neighbour..).take(CARDS_IN_A_MACHINE as usize).filter(is_own_connection);
        let is_used = |&(peer, direction): &(usize, Direction)| match (kind, direction) {
            (Kind::AllToAll, _) => true,
            (Kind::Send { peer: to } | Kind::Gather { root: Some(to) }, Direction::Send) => peer == to,
            (Kind::Receive { peer: from }, Direction::Receive) => peer == from,
            (Kind::Gather { root: Some(root) }, Direction::Receive) => root == rank,
            _ => false,
        };
        self.connect(Buffer::Collectives)?;
        let connections = peers.flat_map(|peer| [(peer, Direction::Send), (peer, Direction::Receive)]);
        connections
            .filter(is_used)
            .try_for_each(|(peer, direction)| self.connect(Buffer::Peer(peer, direction)))
    }

    pub fn release(&mut self) -> Result {
        mem::take(&mut self.booked)
            .into_values()
            .try_for_each(|buffer| machine::lock()?.memory.release(buffer))
    }

    fn connect(&mut self, buffer: Buffer) -> Result {
        if !self.booked.contains_key(&buffer) {
            let size = match buffer {
                Buffer::Collectives => config::gpu()?.card.nccl_communicator(self.ranks, *VERSION),
                Buffer::Peer(_, direction) => config::gpu()?.card.nccl_connection(direction),
            };
            self.booked.insert(buffer, self.book(size)?);
        }
        Ok(())
    }

    fn book(&self, size: Bytes) -> Result<Handle> {
        let handle = new_handle();
        machine::lock()?.create(handle, Some(Requester::Nccl), self.card, size.0 as usize)?;
        Ok(handle)
    }
}
