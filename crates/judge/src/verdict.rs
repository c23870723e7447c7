//! Decides whether work fitted. `run`, `fit`, `bench` and `track` all come here.

use vramscope_report::{Bytes, Caveat, CaveatKind, Device, Run, Verdict};

/// The signs that work came near the card's limit, or went over it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pressure {
    /// It ended for want of memory.
    pub ran_out: bool,
    /// An allocation failed, and it went on.
    pub caught_error: bool,
    /// The allocator had to give its cache back.
    pub cache_freed: bool,
}

/// Sets the verdict of a run whose devices, failed allocations and error are filled in.
pub fn set_verdict(run: &mut Run, pressure: Pressure) {
    run.verdict = if pressure.ran_out {
        Verdict::Oom
    } else if run.error.is_some() {
        Verdict::Unknown
    } else if let Some(reason) = why_tight(run, pressure) {
        run.caveats.push(reason);
        Verdict::Tight
    } else if run.caveats.iter().any(|caveat| caveat.kind == CaveatKind::Tight || is_doubt(caveat)) {
        Verdict::Tight
    } else {
        Verdict::Fits
    };
}

/// Whether it keeps a run from a plain `fits`. The rest of a program that `--steps` cut off does not.
fn is_doubt(caveat: &Caveat) -> bool {
    caveat.decisive && !caveat.is_asked_for
}

fn why_tight(run: &Run, pressure: Pressure) -> Option<Caveat> {
    if pressure.caught_error {
        let message = "It ran out of memory, caught the error and went on. What it asked for does not fit.";
        let (file, line) = run.ooms.last().map(|oom| (oom.file.clone(), oom.line)).unwrap_or_default();
        return Some(Caveat { file, line, ..Caveat::decisive(CaveatKind::Tight, message) });
    }
    if let Some(device) = run.devices.iter().find(|device| device.is_overbooked()) {
        let message = format!(
            "The processes on card {} took turns here. If their peaks come together, they need {}.",
            device.card(),
            device.least_needed()
        );
        return Some(Caveat::decisive(CaveatKind::Tight, message));
    }
    if let Some(managed) = run.devices.iter().filter_map(|device| device.managed).max_by_key(|it| it.on_host)
        && managed.on_host > Bytes::ZERO
    {
        let message = format!(
            "Of {} of managed memory, such as a paged optimizer's state, {} has no room on the card and is in \
             the host's RAM. It crosses PCIe each time that it is used. The time counts that where it is \
             prefetched, as bitsandbytes does.",
            managed.peak, managed.on_host
        );
        return Some(Caveat::decisive(CaveatKind::Tight, message));
    }
    if pressure.cache_freed {
        let message = "The allocator had to give its cache back to make room, which is slow on a real card.";
        return Some(Caveat::new(CaveatKind::Tight, message));
    }
    let has_uncounted = run.caveats.iter().any(|caveat| caveat.uncounted.is_some());
    run.devices.iter().find_map(|device| within_margin(device, has_uncounted))
}

fn within_margin(device: &Device, has_uncounted: bool) -> Option<Caveat> {
    let margin = device.margin.filter(|margin| device.spare().is_some_and(|spare| spare < *margin))?;
    let estimates = match [device.nccl, device.cuda_graphs].map(|size| size > Some(Bytes::ZERO)) {
        _ if has_uncounted => "Some memory is estimated or not counted",
        [false, false] => "The CUDA context is an estimate",
        [true, false] => "The CUDA context and NCCL's buffers are estimates",
        [false, true] => "The CUDA context and the graphs are estimates",
        [true, true] => "The CUDA context, NCCL's buffers and the graphs are estimates",
    };
    Some(Caveat::new(
        CaveatKind::Tight,
        format!("Less than {margin} is left. {estimates}, and may take that."),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gravest_sign_decides() {
        let calm = Pressure::default();
        let table = [
            (calm, 1, None, Verdict::Fits),
            (calm, 3, None, Verdict::Tight),
            (Pressure { cache_freed: true, ..calm }, 1, None, Verdict::Tight),
            (Pressure { caught_error: true, ..calm }, 1, None, Verdict::Tight),
            (Pressure { cache_freed: true, ..calm }, 1, Some("KeyError"), Verdict::Unknown),
            (Pressure { ran_out: true, ..calm }, 1, Some("OutOfMemoryError"), Verdict::Oom),
        ];
        for (pressure, margin, error, expected) in table {
            let [capacity, peak_reserved, context, margin] = [10, 7, 1, margin].map(Bytes::gib).map(Some);
            let device = Device { capacity, peak_reserved, context, margin, ..Device::default() };
            let mut run = Run { devices: vec![device], error: error.map(Into::into), ..Run::default() };
            set_verdict(&mut run, pressure);
            assert_eq!((run.verdict, run.caveats.len()), (expected, usize::from(expected == Verdict::Tight)));
        }
    }
}
