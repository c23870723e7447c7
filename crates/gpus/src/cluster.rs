//! How the cards of a large job are joined.

use serde::{Deserialize, Serialize};

/// What the user has said of it. The card's own reference system gives the rest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cluster {
    /// The cards that share NVLink or PCIe.
    pub cards_per_machine: Option<u32>,
    /// What joins the machines, in Gbit/s for each card.
    pub network_gbits: Option<f64>,
    /// The ranks that the program's launcher starts on a machine.
    #[serde(skip)]
    pub launched: Option<u32>,
}
