use serde::{Deserialize, Serialize};

use crate::Bytes;

/// What one process held on one card.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Device {
    pub index: u32,
    pub rank: u32,
    pub capacity: Option<Bytes>,
    /// The CUDA context. It is an estimate, and no part of the other figures.
    pub context: Option<Bytes>,
    /// The parameters and buffers, once the model is on the device.
    pub load_allocated: Option<Bytes>,
    pub peak_allocated: Bytes,
    pub peak_reserved: Bytes,
    /// The most that the driver was seen to give the process, with its context and other libraries.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peak_process: Option<Bytes>,
    pub at_peak: Option<Split>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub other_includes: Option<OtherParts>,
    /// The source lines that hold the most at the peak, largest first.
    pub top_sites: Vec<Site>,
}

impl Device {
    /// The most that the process took from the card: the reserved peak and the context.
    pub fn footprint(&self) -> Bytes {
        self.peak_reserved + self.context.unwrap_or_default()
    }

    /// The least that a card must have, were nothing lost to fragmentation.
    pub fn least_needed(&self) -> Bytes {
        self.peak_allocated + self.context.unwrap_or_default()
    }

    /// What was left of the card at the reserved peak.
    pub fn spare(&self) -> Option<Bytes> {
        self.capacity.map(|capacity| capacity.saturating_sub(self.footprint()))
    }
}

/// What a process held in the host's RAM.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Host {
    /// The parameters and buffers of a model that runs on the CPU.
    pub weights: Option<Bytes>,
    /// All of the process, with Python and its libraries.
    pub peak_resident: Bytes,
}

/// What the allocated peak was made of. The parts sum to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Split {
    pub parameters: Bytes,
    pub gradients: Bytes,
    pub optimizer: Bytes,
    pub activations: Bytes,
    pub kv_cache: Option<Bytes>,
    pub other: Bytes,
}

/// The parts of [`Split::other`] that have a name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OtherParts {
    pub buffers: Bytes,
    pub optimizer_temporaries: Bytes,
    pub workspaces: Bytes,
}

/// A line of source.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Line {
    pub file: String,
    pub line: u32,
}

/// A line of source, and the bytes that it allocated and that are still held.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Site {
    pub file: String,
    pub line: u32,
    pub bytes: Bytes,
    /// The library lines under this one that hold the most of it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub within: Vec<Site>,
}
