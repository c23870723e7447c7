//! The cards that this process sees.

use std::{env, sync::OnceLock};

use vramscope_gpus::VirtualGpu;

use crate::error::{Error, Result};

/// The newest CUDA whose interfaces are covered. A driver runs every older runtime too.
pub const DRIVER_VERSION: i32 = 13_020;

static FIXED: OnceLock<Option<VirtualGpu>> = OnceLock::new();

/// The machine's cards. NVML sees them all.
pub fn gpu() -> Result<VirtualGpu> {
    FIXED.get().copied().unwrap_or_else(VirtualGpu::from_env).ok_or(Error::NoDevice)
}

/// The cards from here on. Until CUDA is used, a forked child may still choose others.
pub fn fix() -> Result<VirtualGpu> {
    FIXED.get_or_init(VirtualGpu::from_env).ok_or(Error::NoDevice)
}

/// The cards that CUDA sees, by ordinal. As in CUDA, the first call fixes them.
pub fn visible() -> &'static [u32] {
    static VISIBLE: OnceLock<Vec<u32>> = OnceLock::new();
    VISIBLE.get_or_init(|| match (fix(), env::var("CUDA_VISIBLE_DEVICES")) {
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

/// Each card has a PCI bus of its own.
pub fn pci_bus(card: u32) -> u32 {
    card + 1
}

/// The CUDA ordinal of a visible card.
pub fn ordinal(card: u32) -> i32 {
    visible().iter().position(|visible| *visible == card).map_or(-1, |index| index as i32)
}
