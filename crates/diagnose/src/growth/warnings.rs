//! The caveats about growth. Each names the first of `sites`, the lines that grew, largest first.

use vramscope_protocol::growth::Growth;
use vramscope_report::{Bytes, Caveat, CaveatKind, Device, Site};

/// Slower growth takes hundreds of thousands of steps to matter, as a list of losses does.
const LEAST_FOR_EACH_STEP: u64 = 32 << 10;
/// In a run that got to its end, a smaller accumulation, or a smaller share of the peak, is not worth a warning.
const LEAST_ACCUMULATION: Bytes = Bytes::mib(64);
const LEAST_SHARE: f64 = 0.25;

/// Memory that grew in each of the last steps. If the run was `stopped` there, it would have gone on growing.
pub fn growth_warning(device: &Device, growth: &[Growth], sites: &[Site], stopped: bool) -> Option<Caveat> {
    let steps = u64::from(growth.first()?.steps);
    let bytes: u64 = growth.iter().map(|line| line.bytes).sum();
    let rate = bytes / steps;
    if rate < LEAST_FOR_EACH_STEP {
        return None;
    }
    let outlook = match device.capacity.map(|capacity| capacity.saturating_sub(device.least_needed())) {
        Some(left) => format!("At that rate the card is full after about {} more", left.0 / rate),
        None => "A longer run will need more".into(),
    };
    let message =
        format!("Memory grew in each of the last {steps} steps, by {} in all. {outlook}.", Bytes(bytes));
    Some(Caveat { decisive: stopped, ..warning(sites, message) })
}

/// Memory that accumulated in a loop, and made much of the peak.
pub fn accumulation_warning(device: &Device, sites: &[Site]) -> Option<Caveat> {
    let bytes = sites.iter().map(|site| site.bytes).sum::<Bytes>().min(device.peak());
    if bytes < LEAST_ACCUMULATION || bytes.share_of(device.peak()) < LEAST_SHARE {
        return None;
    }
    let message = format!(
        "Memory grew from one turn of a loop to the next, and this growth reached {bytes}. Look for a list or a \
         sum that keeps tensors, or a cycle that waits for gc.collect()."
    );
    Some(warning(sites, message))
}

/// The allocator's cache grew in each of the last steps, while the work did not.
pub fn cache_warning(growth: Bytes) -> Caveat {
    warning(
        &[],
        format!(
            "Reserved memory grew in each of the last three steps, by {growth} in all, and tensors did not."
        ),
    )
}

fn warning(sites: &[Site], message: String) -> Caveat {
    let (file, line) = sites.first().map(|site| (site.file.clone(), site.line)).unzip();
    Caveat { file, line, ..Caveat::new(CaveatKind::Climbing, message) }
}
