//! Runs the user's own program.

use std::{
    ffi::OsString,
    path::PathBuf,
    process::Stdio,
    thread,
    time::{Duration, Instant},
};

use rustix::process::Signal;
use vramscope_gpus::VirtualGpu;
use vramscope_record::{BOUNDLESS_VARIABLE, WORLD_VARIABLE};
use vramscope_report::{Bytes, Caveat, CaveatKind, Guard, Report, Verdict};

use crate::{
    Progress,
    assemble::{Ending, Findings, add_need},
    child::{Child, TICK},
    error::{Error, Result},
    guard::{self, Guarded},
    interrupts::Interrupts,
    python, snapshots,
    stage::{Stage, read_records},
};

/// The run on a boundless card may take this long, beyond three times the first run.
const SIZING_TIME: Duration = Duration::from_secs(20);

pub struct Program {
    pub command: Vec<OsString>,
    /// With none, the real device is measured.
    pub gpu: Option<VirtualGpu>,
    /// With none, the best that the system offers.
    pub guard: Option<Guard>,
    /// Stop after this many optimizer steps.
    pub steps: Option<u64>,
    /// Where to save a snapshot with its history.
    pub snapshot: Option<PathBuf>,
    /// Run one rank, which stands for a job of this size.
    pub world_size: Option<u32>,
    /// Fetch only the headers of the weights that come from the Hub.
    pub no_weights: bool,
}

impl Program {
    /// Adds the run to `report`, however the program ends.
    pub fn run(&self, report: &mut Report, progress: &mut dyn FnMut(Progress)) -> Result<()> {
        python::locate(self.command.first().ok_or(Error::Input("there is no command to run".into()))?)?;
        let guard = if self.gpu.is_some() { guard::choose(self.guard)? } else { Guard::None };
        report.program = self.command.iter().map(|word| word.to_string_lossy().into()).collect();
        (report.gpu, report.guard) = (self.gpu.map(VirtualGpu::describe), Some(guard));

        let (mut interrupts, started) = (Interrupts::catch()?, Instant::now());
        let (findings, ending) = self.launch(guard, None, &mut interrupts, progress)?;
        findings.describe_setup(report);
        let mut run = findings.judge(ending);

        if run.verdict == Verdict::Oom {
            // Only a guarded dry run can safely be run twice.
            let second_guard = if guard == Guard::None { guard::choose(None).ok() } else { Some(guard) };
            let mut boundless = None;
            if let Some(guard) = second_guard.filter(|_| self.gpu.is_some()) {
                progress(Progress::Sizing);
                let deadline = Instant::now() + SIZING_TIME + started.elapsed() * 3;
                let (findings, ending) = self.launch(guard, Some(deadline), &mut interrupts, &mut |_| ())?;
                boundless = Some(findings.judge(ending));
            }
            add_need(&mut run, boundless);
        }
        let was_refused =
            |error: &String| error.contains("Permission denied") || error.contains("Read-only file");
        if guard != Guard::None && run.error.as_ref().is_some_and(was_refused) {
            let message = "The file guard may have refused this write. Have the program write to a new file in \
                           the working directory, or add --allow-writes if nothing that it writes matters.";
            run.caveats.push(Caveat::new(CaveatKind::Environment, message));
        }
        run.caveats.extend(self.world_size.map(|size| {
            let message = format!(
                "Rank 0 ran alone, and stands for {size} ranks. Every other was taken to send what it sent. Real \
                 ranks differ somewhat, and the stages of a pipeline differ a lot."
            );
            Caveat::new(CaveatKind::Estimated, message)
        }));
        report.runs.push(run);
        Ok(())
    }

    /// Runs the command once. With a `sizing_deadline` it runs in silence, on a boundless card.
    fn launch(
        &self,
        guard: Guard,
        sizing_deadline: Option<Instant>,
        interrupts: &mut Interrupts,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<(Findings, Ending)> {
        let mut stage = Stage::new(self.gpu)?;
        if let Some(size) = self.world_size {
            stage.set(WORLD_VARIABLE, size.to_string());
        }
        if self.no_weights {
            let cache = stage.folder("hub")?;
            ["HF_HUB_CACHE", "VRAMSCOPE_NO_WEIGHTS"].into_iter().for_each(|name| stage.set(name, &cache));
        }
        let mut guarded = Guarded::new(guard, &stage, &self.command[0])?;
        let command = guarded.command.args(&self.command[1..]);
        command.env("VRAMSCOPE_STEPS", self.steps.unwrap_or(0).to_string());
        let snapshot = self.snapshot.as_ref().filter(|_| sizing_deadline.is_none());
        let snapshots = stage.folder("snapshots")?;
        command.envs(snapshot.map(|_| ("VRAMSCOPE_SNAPSHOTS", &snapshots)));
        let mut child = if sizing_deadline.is_some() {
            command
                .env(BOUNDLESS_VARIABLE, "1")
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(Stdio::null());
            Child::in_background(command)?
        } else {
            Child::in_foreground(command)?
        };

        let mut cut_short = false;
        let exit_code = loop {
            if let Some(code) = child.exit_code()? {
                break code;
            }
            if let Some(signal) = interrupts.poll() {
                child.signal(signal);
            }
            if sizing_deadline.is_some_and(|deadline| Instant::now() > deadline || interrupts.any()) {
                child.signal(Signal::KILL);
                cut_short = true;
            }
            progress(look_at(&stage));
            thread::sleep(TICK);
        };
        let mut findings =
            Findings::gather(&read_records(&stage.records_folder())?, self.gpu, guarded.mirror.as_deref())?;
        if let Some(target) = snapshot {
            match snapshots::collect(&snapshots, target) {
                Ok(0) => findings
                    .unmeasured("No snapshot was saved: the program was killed, or never used the GPU."),
                Ok(_) => {}
                Err(error) => findings.unmeasured(&format!("The snapshot could not be saved: {error}.")),
            }
        }
        Ok((findings, Ending { exit_code, interrupted: cut_short || interrupts.any() }))
    }
}

fn look_at(stage: &Stage) -> Progress {
    // A record that is still being made can be skipped: this is only the progress line.
    let summaries = vramscope_record::read_summaries(&stage.records_folder()).unwrap_or_default();
    let gauges = summaries.iter().flat_map(|summary| &summary.gauges).filter(|gauge| gauge.allocations > 0);
    gauges.max_by_key(|gauge| gauge.peak_allocated).map_or(Progress::Starting, |gauge| Progress::Running {
        steps: summaries.iter().map(|summary| summary.steps).max().unwrap_or(0),
        allocated: Bytes(gauge.allocated),
        peak_allocated: Bytes(gauge.peak_allocated),
        peak_reserved: Bytes(gauge.peak_reserved),
    })
}
