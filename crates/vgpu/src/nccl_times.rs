//! Puts NCCL's calls on the clock. Every rank is taken to get to a collective at the same time.

use vramscope_cost::Collective;
use vramscope_gpus::overheads::CARDS_IN_A_MACHINE;

use crate::{
    collectives::{self, Call, Kind},
    error::Result,
    timing,
};

/// `calls` are one group.
pub fn launch(calls: &[Call]) -> Result {
    let Some(first) = calls.first() else { return Ok(()) };
    let (ranks, rank) = collectives::size_and_rank(first.communicator)?;
    let bytes_of = |is_wanted: fn(&Kind) -> bool| -> usize {
        calls.iter().filter(|call| is_wanted(&call.kind)).map(Call::chunk_bytes).sum()
    };
    let peer_of = |call: &Call| match call.kind {
        Kind::Send { peer } | Kind::Receive { peer } => Some(peer),
        _ => None,
    };
    let peers: Vec<_> = calls.iter().filter_map(peer_of).collect();
    // Links carry both ways at once.
    let paired = bytes_of(|kind| matches!(kind, Kind::Send { .. }))
        .max(bytes_of(|kind| matches!(kind, Kind::Receive { .. })));
    let machine = |rank: usize| rank / CARDS_IN_A_MACHINE as usize;

    let mut named: Vec<_> = calls.iter().filter_map(|call| whole(call, ranks)).collect();
    if peers.contains(&rank) {
        // This is how PyTorch writes an all-to-all.
        named.push(("all_to_all", Collective::AllToAll, paired));
    } else if !peers.is_empty() {
        let is_local = peers.iter().all(|peer| machine(*peer) == machine(rank));
        named.push(("send_recv", Collective::Pair { is_local }, paired));
    }
    let sized: Vec<_> = named.iter().map(|(_, kind, bytes)| (*kind, ranks as u64, *bytes as u64)).collect();
    timing::collectives(named[0].0, &sized, first.stream);
    Ok(())
}

/// The name, kind and whole size of a call that all ranks make.
fn whole(call: &Call, ranks: usize) -> Option<(&'static str, Collective, usize)> {
    let bytes = call.chunk_bytes();
    Some(match call.kind {
        Kind::Reduce { root: None, .. } => ("all_reduce", Collective::AllReduce, bytes),
        Kind::Reduce { .. } => ("reduce", Collective::Chain, bytes),
        Kind::Broadcast { .. } => ("broadcast", Collective::Chain, bytes),
        Kind::ReduceScatter { .. } => ("reduce_scatter", Collective::Ring, bytes * ranks),
        Kind::Gather { .. } => ("all_gather", Collective::Ring, bytes * ranks),
        Kind::AllToAll => ("all_to_all", Collective::AllToAll, bytes * ranks),
        Kind::Send { .. } | Kind::Receive { .. } => return None,
    })
}
