//! Replays a snapshot's trace through PyTorch's own allocator, on the virtual GPU.

use std::{fs, mem, path::PathBuf};

use vramscope_gpus::{CARDS, VirtualGpu};
use vramscope_judge::{Ending, find_needs};
use vramscope_launch::{Context, Result, Scratch, Worker};
use vramscope_protocol::{
    files::{REPLAY_ALLOCATE, REPLAY_EMPTY_CACHE, REPLAY_FREE},
    variables,
    worker::{Reply, Request, Role},
};
use vramscope_report::{Bytes, Caveat, CaveatKind, Device, Guard, Report, Run};
use vramscope_snapshot::{Script, Step};

pub struct WhatIf {
    pub python: PathBuf,
    /// A value for `PYTORCH_CUDA_ALLOC_CONF`.
    pub settings: String,
    /// With none, a card that has as much room as the snapshot's had when it ran out.
    pub gpu: Option<VirtualGpu>,
}

impl WhatIf {
    pub fn run(&self, script: &Script, report: &mut Report) -> Result<Run> {
        let card = &CARDS[0];
        let with_room = |room: Bytes| VirtualGpu::new(card, room + card.context());
        let known = self.gpu.or(script.room.map(|room| with_room(room.min(VirtualGpu::MAX_CAPACITY))));
        // A snapshot does not say how large its card was. This is larger than any.
        let gpu = known.unwrap_or(with_room(Bytes::gib(512)));

        let mut result = [(gpu, self.replay(script, gpu, report)?)];
        find_needs(&mut result, |_| Ok(vec![Some(self.replay(script, gpu.without_limit(), report)?)]))?;
        let [(_, mut run)] = result;
        let settings = if self.settings.is_empty() { "the default settings" } else { &self.settings };
        run.what_if = Some(match (self.gpu, script.room) {
            (Some(gpu), _) => format!("{settings}, on one {} ({})", gpu.describe().name, gpu.capacity),
            (None, Some(room)) => format!("{settings}, in the {room} that it had"),
            (None, None) => settings.into(),
        });
        // The replay has no categories or lines of its own.
        for device in run.devices.iter_mut().chain(&mut run.boundless) {
            let Device { peak_allocated, peak_reserved, capacity, context, .. } = *device;
            let (capacity, context) = known.and(capacity.zip(context)).unzip();
            let (index, timeline) = (script.device, mem::take(&mut device.detail.timeline));
            *device = Device { index, peak_allocated, peak_reserved, capacity, context, ..Device::default() };
            device.detail.timeline = timeline;
        }
        run.caveats.extend(caveats(script));
        Ok(run)
    }

    fn replay(&self, script: &Script, gpu: VirtualGpu, report: &mut Report) -> Result<Run> {
        let mut scratch = Scratch::new(Some(gpu))?;
        scratch.set_allocator(Some(&self.settings));
        scratch.set(variables::VALUES, "off");
        let words = script.steps.iter().flat_map(|step| match *step {
            Step::Allocate { size, stream } => [REPLAY_ALLOCATE, size, stream],
            Step::Free { block } => [REPLAY_FREE, block, 0],
            Step::EmptyCache => [REPLAY_EMPTY_CACHE, 0, 0],
        });
        let path = scratch.root().join("script");
        fs::write(&path, words.flat_map(u64::to_ne_bytes).collect::<Vec<_>>())
            .to("write the trace to TMPDIR")?;

        let mut worker = Worker::start(&self.python, Role::Replay, scratch, Guard::None)?;
        worker.send(&Request::Replay { path })?;
        let exit_code = match worker.receive()? {
            Reply::Done { exit_code, .. } => exit_code,
            other => return Err(worker.unexpected(&other)),
        };
        // Its record is whole once it has ended.
        worker.try_receive()?;
        let findings = worker.scratch.findings(&worker.scratch.records_folder(), Some(gpu), None)?;
        let mut setup = Report::default();
        findings.describe_setup(&mut setup);
        report.versions.extend(setup.versions);
        Ok(findings.judge(Ending::by_itself(exit_code)))
    }
}

fn caveats(script: &Script) -> impl Iterator<Item = Caveat> {
    let late = (script.from_before_recording > Bytes::ZERO).then(|| {
        format!(
            "{} was allocated before the trace began. The replay allocates that afresh, so it starts from a \
             tidier cache than the program had.",
            script.from_before_recording
        )
    });
    let pools =
        script.has_private_pools.then(|| "The replay has no private pools, and the program had.".into());
    let cut =
        script.room.map(|_| "The trace ends where the program ran out. It may need more after that.".into());
    let estimated = late.into_iter().chain(pools).map(|message| Caveat::new(CaveatKind::Estimated, message));
    estimated.chain(cut.map(|message: String| Caveat::new(CaveatKind::Incomplete, message)))
}
