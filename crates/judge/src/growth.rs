//! What the probe recorded of growth, by source line.

use std::collections::HashMap;

use vramscope_diagnose::{
    growth::{accumulation_warning, growth_warning},
    rank_sites,
};
use vramscope_protocol::{
    growth::{Accumulation, Growth},
    journal::Origin,
};
use vramscope_report::{Bytes, Caveat, Device, Site};

/// Adds bytes up by source line, largest first.
pub fn sites(held: impl Iterator<Item = (u32, u64)>, origins: &HashMap<u32, Origin>) -> Vec<Site> {
    rank_sites(held.filter_map(|(id, bytes)| Some((origins.get(&id)?.line()?, None, Bytes(bytes)))))
}

pub fn grew(
    device: &Device,
    growths: &[Growth],
    origins: &HashMap<u32, Origin>,
    stopped: bool,
) -> Option<Caveat> {
    let sites = sites(growths.iter().map(|growth| (growth.line, growth.bytes)), origins);
    growth_warning(device, growths, &sites, stopped)
}

/// A loop that only loads data is meant to grow, and is left out.
pub fn accumulated(
    device: &Device,
    accumulations: &[Accumulation],
    origins: &HashMap<u32, Origin>,
) -> Option<Caveat> {
    let accumulations = accumulations.iter().filter(|accumulation| !accumulation.is_loading);
    accumulation_warning(
        device,
        &sites(accumulations.map(|accumulation| (accumulation.line, accumulation.bytes)), origins),
    )
}
