//! What a dry run says of the figures that it could only estimate.

use std::collections::BTreeSet;

use vramscope_gpus::overheads::CARDS_IN_A_MACHINE;
use vramscope_report::{Bytes, Caveat, CaveatKind, Device, Run};

pub fn nccl_caveat(devices: &[Device]) -> Option<Caveat> {
    let most = devices.iter().filter_map(|device| device.nccl).max().filter(|most| *most > Bytes::ZERO)?;
    let message = format!(
        "NCCL's buffers are estimated, at up to {most} for a rank. That is for one machine, with NCCL's default \
         settings."
    );
    Some(Caveat::new(CaveatKind::Estimated, message))
}

/// For a job of `size` ranks, of which only one or a few ran.
pub fn stand_for_ranks(run: &mut Run, size: u32) {
    run.caveats.push(absent_ranks_caveat(&run.devices, size));
    if let Some(host) = &mut run.host {
        let ranks = size.min(CARDS_IN_A_MACHINE);
        let fullest = host.ranks.iter().map(|rank| rank.peaks).max_by_key(|peaks| peaks.peak_total);
        host.counted = fullest.map(|one| std::iter::repeat_n(one, ranks as usize).sum());
        host.like_ranks = Some(ranks);
    }
}

pub fn absent_ranks_caveat(devices: &[Device], size: u32) -> Caveat {
    let ranks: BTreeSet<_> = devices.iter().map(|device| device.rank).collect();
    let who = match &ranks.iter().map(u32::to_string).collect::<Vec<_>>()[..] {
        [] => "One rank ran alone, and stands".into(),
        [only] => format!("Rank {only} ran alone, and stands"),
        [most @ .., last] => format!("Ranks {} and {last} ran, and stand", most.join(", ")),
    };
    let message = format!(
        "{who} for {size} ranks. The others were assumed to send the same messages. Real ranks differ somewhat."
    );
    Caveat::new(CaveatKind::Estimated, message)
}
