//! The cards that this process sees.

use std::{env, sync::OnceLock};

use vramscope_gpus::{Cluster, VirtualGpu};
use vramscope_protocol::variables;

use crate::error::{Error, Result};

/// The newest supported CUDA, as 1000 * major + 10 * minor. A driver runs every older runtime too.
pub const DRIVER_VERSION: i32 = 13_020;

static FROZEN: OnceLock<Option<VirtualGpu>> = OnceLock::new();

/// The machine's cards. NVML sees them all.
pub fn gpu() -> Result<VirtualGpu> {
    FROZEN.get().copied().unwrap_or_else(VirtualGpu::from_env).ok_or(Error::NoDevice)
}

/// Reads the cards from the environment for the last time. This waits for the first use of CUDA, because
/// until then a forked child may still choose other cards.
pub fn freeze() -> Result<VirtualGpu> {
    FROZEN.get_or_init(VirtualGpu::from_env).ok_or(Error::NoDevice)
}

/// The cards that CUDA sees, by ordinal. As in CUDA, they never change after the first call.
pub fn visible() -> &'static [u32] {
    static VISIBLE: OnceLock<Vec<u32>> = OnceLock::new();
    VISIBLE.get_or_init(|| match (freeze(), env::var("CUDA_VISIBLE_DEVICES")) {
        (Ok(gpu), Ok(list)) => gpu.visible(&list),
        (Ok(gpu), Err(_)) => (0..gpu.count).collect(),
        (Err(_), _) => Vec::new(),
    })
}

/// The card that has this CUDA ordinal.
pub fn card(ordinal: i32) -> Result<u32> {
    if visible().is_empty() {
        return Err(Error::NoDevice);
    }
    usize::try_from(ordinal).ok().and_then(|index| visible().get(index).copied()).ok_or(Error::InvalidDevice)
}

/// Which of a job's machines this process is on.
pub fn machine() -> u32 {
    env::var(variables::MACHINE).ok().and_then(|number| number.parse().ok()).unwrap_or(0)
}

/// The size of the job that this one rank stands for.
pub fn world_size() -> Option<u32> {
    env::var(variables::WORLD_SIZE).ok()?.parse().ok()
}

/// Which rank of that job it is.
pub fn rank() -> Option<u32> {
    env::var(variables::RANK).ok()?.parse().ok()
}

/// Ranks that all run here share a machine. Otherwise a launcher may say how many do.
pub fn cluster(gpu: VirtualGpu) -> Cluster {
    if world_size().is_none() {
        return Cluster { cards_per_machine: Some(gpu.count), ..gpu.cluster };
    }
    let launched = env::var("LOCAL_WORLD_SIZE").ok().and_then(|ranks| ranks.parse().ok());
    Cluster { launched: launched.filter(|ranks| *ranks > 1), ..gpu.cluster }
}

/// Each card has a PCI bus of its own.
pub fn pci_bus(card: u32) -> u32 {
    card + 1
}

/// The CUDA ordinal of a visible card.
pub fn ordinal(card: u32) -> i32 {
    visible().iter().position(|visible| *visible == card).map_or(-1, |index| index as i32)
}
