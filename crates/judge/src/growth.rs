//! What the probe recorded of growth, by source line.

use std::collections::HashMap;

use vramscope_diagnose::{
    growth::{accumulation_warning, cache_warning, growth_warning},
    rank_sites,
};
use vramscope_protocol::{
    growth::Accumulation,
    journal::{Entry, Origin},
};
use vramscope_record::Record;
use vramscope_report::{Bytes, Caveat, Device, Site};

type Origins = HashMap<u32, Origin>;

/// Adds bytes up by source line, largest first.
fn sites(held: impl Iterator<Item = (u32, u64)>, origins: &Origins) -> Vec<Site> {
    rank_sites(held.filter_map(|(id, bytes)| Some((origins.get(&id)?.line()?, None, Bytes(bytes)))))
}

pub fn accumulated<'a>(all: impl IntoIterator<Item = &'a Accumulation>, origins: &Origins) -> Vec<Site> {
    sites(all.into_iter().map(|each| (each.line, each.bytes)), origins)
}

/// Notes on a device what accumulated there, and gives the gravest warning about it.
pub fn describe(device: &mut Device, record: &Record, origins: &Origins, stopped: bool) -> Option<Caveat> {
    let (accumulations, growths) = record.entries.iter().find_map(|entry| match entry {
        Entry::Growth { index, accumulations, growths } if *index == device.index => {
            Some((accumulations, growths))
        }
        _ => None,
    })?;
    device.detail.accumulated = accumulated(accumulations, origins);
    let growing = sites(growths.iter().map(|growth| (growth.line, growth.bytes)), origins);
    // A loop that only loads data is meant to grow.
    let unintended = accumulated(accumulations.iter().filter(|each| !each.is_loading), origins);
    let cache_growth = record.summary.devices[device.index as usize].cache_growth();
    growth_warning(device, growths, &growing, stopped)
        .or_else(|| accumulation_warning(device, &unintended))
        .or_else(|| cache_growth.map(Bytes).map(cache_warning))
}
