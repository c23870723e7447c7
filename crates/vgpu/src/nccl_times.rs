//! Describes NCCL's calls to the clock: where their ranks are, and which messages other ranks wait for.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use vramscope_cost::{Collective, Group, Model};

use crate::{
    clock::Messages,
    collectives::{self, Call, Kind},
    config,
    error::Result,
    global::Global,
    members::Members,
    timing,
};

static LARGEST_GROUP: AtomicU32 = AtomicU32::new(0);
/// The ranks that this one has sent to or received from, and the count of messages on each channel.
static PAIRS: Global<(BTreeSet<u32>, BTreeMap<u64, u64>)> = Global::new();

/// The size of the job, if a collective has had other ranks.
pub fn largest_group() -> Option<u32> {
    Some(LARGEST_GROUP.load(Relaxed)).filter(|ranks| *ranks > 1).map(|it| config::world_size().unwrap_or(it))
}

/// What the clock needs to know of a communicator.
pub struct Route {
    /// The same in each of its ranks.
    id: u64,
    members: Members,
    /// Whether those are its true ranks in the job.
    has_members: bool,
    group: Option<Group>,
}

/// It is the same in every process.
fn number(of: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(of)
}

impl Route {
    /// Until it is told otherwise, it has the job's first ranks.
    pub fn new(name: &str, size: usize, own: usize) -> Self {
        let members = Members { ranks: (0..size as u32).collect(), own };
        Self { id: number(name), members, has_members: false, group: None }
    }

    pub fn set_members(&mut self, members: Members) {
        (self.id, self.members, self.has_members) = (number(&members.ranks), members, true);
    }

    fn group(&mut self, model: &Model) -> Group {
        let ranks = &self.members.ranks;
        *self.group.get_or_insert_with(|| {
            let machines = BTreeSet::from_iter(ranks.iter().map(|rank| model.machine_of(*rank)));
            Group { ranks: ranks.len() as u64, machines: machines.len() as u64 }
        })
    }

    /// The ranks at this end and the other, and a number for their communicator unless they are the job's.
    fn ends(&self, call: &Call, peer: usize) -> (u32, u32, u64) {
        let Members { ranks, own } = &self.members;
        match call.peer_in_job.zip(config::rank()) {
            _ if self.has_members => (ranks[*own], ranks.get(peer).copied().unwrap_or_default(), 0),
            Some((peer, own)) => (own, peer, 0),
            None => (*own as u32, peer as u32, self.id),
        }
    }

    /// Only a pipeline's stages do different work, so other ranks are taken to get to a collective together.
    fn messages(&mut self, calls: &[Call], is_all_to_all: bool) -> Result<Messages> {
        let (mut messages, (peers, counts)) = (Messages::default(), &mut *PAIRS.lock()?);
        // PyTorch also builds its gathers and scatters from sends, for which no other rank is started.
        let is_alone = config::world_size().is_some();
        for call in calls.iter().filter(|call| !is_all_to_all && (call.peer_in_job.is_some() || !is_alone)) {
            if let Kind::Send { peer } | Kind::Receive { peer } = call.kind {
                let ((own, peer, within), sends) =
                    (self.ends(call, peer), matches!(call.kind, Kind::Send { .. }));
                let channel = number((within, if sends { [own, peer] } else { [peer, own] }));
                let count = counts.entry(channel).and_modify(|count| *count += 1).or_default();
                if sends { &mut messages.given } else { &mut messages.needed }
                    .push(number((channel, *count)));
                peers.insert(peer);
            }
        }
        if messages.given.is_empty() && messages.needed.is_empty() {
            // Two groups may have the same ranks.
            let count = counts.entry(self.id).and_modify(|count| *count += 1).or_default();
            if peers.iter().any(|peer| self.members.ranks.contains(peer)) {
                let message = vec![number((self.id, *count))];
                return Ok(Messages { given: message.clone(), needed: message });
            }
        }
        Ok(messages)
    }
}

/// `calls` are one group.
pub fn launch(calls: &[Call]) -> Result {
    let Some(first) = calls.first() else { return Ok(()) };
    let (ranks, rank) = collectives::size_and_rank(first.communicator)?;
    LARGEST_GROUP.fetch_max(ranks as u32, Relaxed);
    let (mut named, mut peers, mut sent, mut received) = (Vec::new(), Vec::new(), 0, 0);
    for call in calls {
        let bytes = call.chunk_bytes();
        match call.kind {
            Kind::Reduce { root: None, .. } => named.push(("all_reduce", Collective::AllReduce, bytes)),
            Kind::Reduce { .. } => named.push(("reduce", Collective::Chain, bytes)),
            Kind::Broadcast { .. } => named.push(("broadcast", Collective::Chain, bytes)),
            Kind::ReduceScatter { .. } => named.push(("reduce_scatter", Collective::Ring, bytes * ranks)),
            Kind::Gather { .. } => named.push(("all_gather", Collective::Ring, bytes * ranks)),
            Kind::AllToAll => named.push(("all_to_all", Collective::AllToAll, bytes * ranks)),
            Kind::Send { peer } => {
                peers.push((call, peer));
                sent += bytes;
            }
            Kind::Receive { peer } => {
                peers.push((call, peer));
                received += bytes;
            }
        }
    }
    // This is how PyTorch writes an all-to-all.
    let is_all_to_all = peers.iter().any(|(_, peer)| *peer == rank);
    let described = timing::with_model(|model| {
        collectives::with_route(first.communicator, |route| {
            // Links carry both ways at once.
            if is_all_to_all {
                named.push(("all_to_all", Collective::AllToAll, sent.max(received)));
            } else if !peers.is_empty() {
                let mut ends = peers.iter().map(|(call, peer)| route.ends(call, *peer));
                let is_local = ends.all(|(own, peer, _)| model.machine_of(own) == model.machine_of(peer));
                named.push(("send_recv", Collective::Pair { is_local }, sent.max(received)));
            }
            let sized =
                Vec::from_iter(named.iter().map(|&(_, collective, bytes)| (collective, bytes as u64)));
            Ok((model.group(named[0].0, route.group(model), &sized), route.messages(calls, is_all_to_all)?))
        })?
    });
    if let Some((kernel, messages)) = described.transpose()? {
        timing::exchange(first.stream, &kernel, &messages);
    }
    Ok(())
}
