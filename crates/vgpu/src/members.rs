//! Which ranks of a `--world-size` job are in each group. With no other rank to ask, only the agent knows.

use std::{cell::Cell, sync::Arc};

use crate::global::Global;

/// The start of the name of a network, in a communicator's config, that the agent gives it to name its group.
const TAG: &str = "vramscope-group-";

#[derive(Clone)]
pub struct Members {
    /// By their ranks in the job.
    pub ranks: Arc<[u32]>,
    /// This rank's place among them.
    pub own: usize,
}

static GROUPS: Global<Vec<Members>> = Global::new();

thread_local! {
    /// The rank in the job at the other end of the next send or receive.
    pub static NEXT_PEER: Cell<Option<u32>> = const { Cell::new(None) };
}

/// Returns the group's number.
pub fn add(members: Members) -> usize {
    GROUPS.lock().map_or(0, |mut groups| {
        groups.push(members);
        groups.len() - 1
    })
}

/// The group that a communicator's `network` names, or else the one that is being made.
pub fn find(network: Option<&str>) -> Option<Members> {
    let groups = GROUPS.lock().ok()?;
    let number = network.and_then(|name| name.strip_prefix(TAG)?.parse::<usize>().ok());
    number.map_or(groups.last(), |number| groups.get(number)).cloned()
}
