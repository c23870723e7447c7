//! What the probe recorded of growth, by source line.

use std::collections::HashMap;

use vramscope_diagnose::{
    growth::{climb_warning, pile_warning},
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

pub fn climbed(
    device: &Device,
    climbs: &[Growth],
    origins: &HashMap<u32, Origin>,
    stopped: bool,
) -> Option<Caveat> {
    let sites = sites(climbs.iter().map(|climb| (climb.line, climb.bytes)), origins);
    climb_warning(device, climbs, &sites, stopped)
}

/// A loop that only loads data is meant to grow, and is left out.
pub fn piled(device: &Device, piles: &[Accumulation], origins: &HashMap<u32, Origin>) -> Option<Caveat> {
    let piles = piles.iter().filter(|pile| !pile.is_loading);
    pile_warning(device, &sites(piles.map(|pile| (pile.line, pile.bytes)), origins))
}
