//! How the card's capacity divides, and what a dry run counted in the host's RAM.

use vramscope_report::{Bytes, Cause, Device, Host, Oom, Run};

use crate::table::{Columns, Table};

/// Less of the host's RAM than this decides nothing about which machine to rent.
const WORTH_SHOWING: Bytes = Bytes::mib(256);

/// The rows above the capacity add up to it. There are none where only the allocator's figures are known.
pub fn card(device: &Device, run: &Run) -> Table {
    // On a real card, programs outside the run are known only from an error of its one process.
    let is_alone = device.context_measured && run.devices.len() == 1;
    let crowded_out = run.ooms.last().filter(|oom| is_alone && oom.cause == Cause::OtherProcesses);
    let strangers = crowded_out.and_then(Oom::held_by_others).min(device.spare()).unwrap_or_default();
    let others = device.neighbours.map(|all| all.taken());
    // On a real card, one reading has NCCL and the kernels that were loaded late in it too.
    let (how, outside) = match device.context_measured {
        true => ("measured", "NCCL, kernels, and what other code took"),
        false => ("estimated", "what other code took from CUDA directly"),
    };
    let managed = match device.managed_on_host() {
        Bytes::ZERO => "such as a paged optimizer's state".into(),
        on_host => format!("and {on_host} more in the host's RAM"),
    };
    let shown = |size: Option<Bytes>| size.filter(|size| *size > Bytes::ZERO && device.context.is_some());
    let plus = |size| shown(size).map(|size| size.to_string());
    let minus = |size| shown(size).map(|size| format!("-{size}"));
    let parts = [
        ("PyTorch's allocator", plus(device.peak_reserved), "the reserved peak"),
        ("outside the allocator", plus(device.outside_allocator), outside),
        ("managed memory", plus(Some(device.managed_on_card())), &managed),
        ("CUDA context", plus(device.context), how),
        ("NCCL", plus(device.nccl), "estimated"),
        ("CUDA graphs", plus(device.cuda_graphs), "estimated"),
        ("never held together", minus(device.never_together), "those peaks came at different times"),
        ("other processes", plus(others), "on the same card, with their contexts"),
        ("other programs", plus(Some(strangers)), "when it ran out"),
        ("spare", plus(device.spare().map(|spare| spare.saturating_sub(strangers))), ""),
        ("beyond the card", minus(device.excess()), ""),
        ("capacity", plus(device.capacity), ""),
    ];
    Table::of_figures("On the card", parts)
}

pub fn host(host: &Host) -> Option<Table> {
    let machine = host.counted.filter(|machine| machine.peak_total >= WORTH_SHOWING)?;
    let ranks = host.ranks.iter().filter(|_| host.ranks.len() > 1 || host.like_ranks.is_some());
    let mut rows: Vec<_> = ranks.map(|one| (format!("rank {}", one.rank), one.peaks)).collect();
    rows.push((host.like_ranks.map_or("the machine".into(), |ranks| format!("{ranks} such ranks")), machine));
    let columns = Columns::of(&rows)
        .add("", |(name, _)| Some(name))
        .add("CPU tensors", |(_, peaks)| Some(peaks.peak_tensors))
        .add("pinned", |(_, peaks)| Some(peaks.peak_pinned))
        .add("managed", |(_, peaks)| (machine.peak_managed > Bytes::ZERO).then_some(peaks.peak_managed))
        .add("at one time", |(_, peaks)| Some(peaks.peak_total));
    Some(Table::of_columns("In the host's RAM, on top of Python and its libraries", &columns.built, ""))
}
