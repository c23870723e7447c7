//! Describes NCCL's calls to the clock. Every rank is taken to get to a collective at the same time.

use vramscope_cost::Collective;

use crate::{
    collectives::{self, Call, Kind},
    error::Result,
    timing,
};

/// `calls` are one group.
pub fn launch(calls: &[Call]) -> Result {
    let Some(first) = calls.first() else { return Ok(()) };
    let (ranks, rank) = collectives::size_and_rank(first.communicator)?;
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
                peers.push(peer);
                sent += bytes;
            }
            Kind::Receive { peer } => {
                peers.push(peer);
                received += bytes;
            }
        }
    }
    // Links carry both ways at once.
    if peers.contains(&rank) {
        // This is how PyTorch writes an all-to-all.
        named.push(("all_to_all", Collective::AllToAll, sent.max(received)));
    } else if !peers.is_empty() {
        named.push(("send_recv", Collective::between(rank, &peers), sent.max(received)));
    }
    let sized: Vec<_> = named.iter().map(|&(_, collective, bytes)| (collective, bytes as u64)).collect();
    timing::run_with(first.stream, |model| model.group(named[0].0, ranks as u64, &sized));
    Ok(())
}
